"""Softmax, its logarithm and cross-entropy, along the dimension that is innermost in memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from distrt._backends.base import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.cpu.tuned import parallel
from distrt._backends.cpu.tuned.arrays import LONGEST_ROW, empty_in_order, flat, rows
from distrt._backends.cpu.tuned.compiler import loop, subroutine
from distrt._backends.cpu.tuned.intrinsics import (
    LANES,
    element,
    exp,
    first,
    greatest,
    load,
    maximum,
    repeated,
    store,
    total,
)

_COST = 4
_LOWEST = float(np.finfo(np.float32).min)
_NO_WEIGHT = np.empty(0, np.float32)


@subroutine
def _exponentiate(powers: Array, x: Array, row: int, lowest: float) -> tuple[float, float]:
    """Fill `powers` with exp(row - its peak). Gives the peak, at least `lowest`, and the sum."""
    width = x.shape[1]
    peaks, sums = repeated(lowest), repeated(0.0)
    for i in range(0, width, LANES):
        peaks = maximum(peaks, first(width - i, load(x, (row, i), width - i), -np.inf))
    peak = greatest(peaks)
    for i in range(0, width, LANES):
        power = first(width - i, exp(load(x, (row, i), width - i) - peak), 0.0)
        store(powers, i, LANES, power)
        sums += power
    return peak, total(sums)


@loop
def _softmax(start: int, stop: int, out: Array, x: Array, takes_log: bool) -> None:
    width = x.shape[1]
    powers = np.empty(width + LANES, np.float32)
    for row in range(start, stop):
        peak, whole = _exponentiate(powers, x, row, -np.inf)
        if takes_log:
            logarithm = np.log(whole)
            for i in range(0, width, LANES):
                store(out, (row, i), width - i, load(x, (row, i), width - i) - peak - logarithm)
        else:
            for i in range(0, width, LANES):
                store(out, (row, i), width - i, load(powers, i, LANES) * (1 / whole))


@loop
def _softmax_backward(
    start: int, stop: int, out: Array, grad: Array, y: Array, took_log: bool
) -> None:
    width = y.shape[1]
    for row in range(start, stop):
        sums = repeated(0.0)
        for i in range(0, width, LANES):
            incoming = load(grad, (row, i), width - i)
            sums += incoming if took_log else incoming * load(y, (row, i), width - i)
        whole = total(sums)
        for i in range(0, width, LANES):
            incoming, value = load(grad, (row, i), width - i), load(y, (row, i), width - i)
            result = incoming - exp(value) * whole if took_log else (incoming - whole) * value
            store(out, (row, i), width - i, result)


class _Target(NamedTuple):
    """The settings that turn labels into target distributions. See `_ops/losses/logits.py`."""

    #: The class weights. It is empty if there are none.
    weight: Array
    ignored: int
    #: The class of the shard's first column.
    first_class: int
    #: The part of the target that label smoothing spreads, and what each class gets of that.
    smoothing: np.float32
    smoothed: np.float32


@subroutine
def _at_label(target: _Target, label: int) -> np.float32:
    """The target at the label of a sample that counts, apart from what smoothing adds."""
    kept = np.float32(1) - target.smoothing
    return kept * target.weight[label] if 0 <= label < len(target.weight) else kept


@subroutine
def _distance(x: Array, row: int, peak: float, target: _Target, label: int) -> np.float32:
    """The sum of `target * (peak - x)` over the row of a sample that counts."""
    width, column, result = x.shape[1], label - target.first_class, np.float32(0)
    if 0 <= column < width:
        result = _at_label(target, label) * (peak - element(x, (row, column)))
    if target.smoothing:
        sums = repeated(0.0)
        for i in range(0, width, LANES):
            sums += first(width - i, (peak - load(x, (row, i), width - i)) * target.smoothed, 0.0)
        result += total(sums)
    return result


@loop
def _cross_entropy(
    start: int,
    stop: int,
    losses: Array,
    peaks: Array,
    totals: Array,
    x: Array,
    labels: Array,
    target: _Target,
    with_gradient: bool,
) -> None:
    """With `with_gradient`, each row of `x` is overwritten by the gradient of its loss."""
    width = x.shape[1]
    powers = np.empty(width + LANES, np.float32)
    for row in range(start, stop):
        peak, whole = peaks[row], totals[row] = _exponentiate(powers, x, row, -np.inf)
        label = labels[row]
        counts = label != target.ignored and 0 <= label < width
        losses[row] = at_label = mass = smoothed = np.float32(0)
        if counts:
            at_label, smoothed = _at_label(target, label), target.smoothed
            mass = at_label + target.smoothing
            losses[row] = _distance(x, row, peak, target, label) + mass * np.log(whole)
        if with_gradient:
            factor = mass / whole
            for i in range(0, width, LANES):
                store(x, (row, i), width - i, load(powers, i, LANES) * factor - smoothed)
            if counts:
                store(x, (row, label), 1, load(powers, label, 1) * factor - smoothed - at_label)


@loop
def _cross_entropy_block(
    start: int,
    stop: int,
    distances: Array,
    peaks: Array,
    totals: Array,
    masses: Array,
    x: Array,
    labels: Array,
    target: _Target,
) -> None:
    width = x.shape[1]
    powers = np.empty(width + LANES, np.float32)
    for row in range(start, stop):
        peaks[row], totals[row] = _exponentiate(powers, x, row, _LOWEST)
        label = labels[row]
        distances[row] = masses[row] = 0
        if label != target.ignored:
            distances[row] = _distance(x, row, peaks[row], target, label)
            masses[row] = target.smoothed * width
            if 0 <= label - target.first_class < width:
                masses[row] += _at_label(target, label)


@loop
def _cross_entropy_backward(
    start: int,
    stop: int,
    out: Array,
    x: Array,
    labels: Array,
    grad: Array,
    peaks: Array,
    totals: Array,
    target: _Target,
) -> None:
    width = x.shape[1]
    for row in range(start, stop):
        label, peak = labels[row], peaks[row]
        incoming = element(grad, row) if label != target.ignored else np.float32(0)
        at_label, smoothed = _at_label(target, label), incoming * target.smoothed
        factor = incoming * (at_label + target.smoothing) / totals[row]
        for i in range(0, width, LANES):
            power = exp(load(x, (row, i), width - i) - peak)
            store(out, (row, i), width - i, power * factor - smoothed)
        column = label - target.first_class
        if 0 <= column < width:
            power = exp(load(x, (row, column), 1) - peak)
            store(out, (row, column), 1, power * factor - smoothed - incoming * at_label)


class _Rows:
    """The shards of an op that works along `dim`, as matrices with that dimension last."""

    def __init__(self, ctx: KernelContext, operand: int, dim: int) -> None:
        spec = ctx.operands[operand]
        assert spec is not None
        self._ctx = ctx
        self._width = len(ctx.held(operand, dim))
        self._order = [*range(dim), *range(dim + 1, spec.ndim), dim]
        #: Along another dimension, NumPy is faster than a transposing copy.
        self.are_suitable = spec.strides[dim] == 1 and self._width <= LONGEST_ROW

    def of(self, array: Array) -> Array:
        return rows(array.transpose(self._order), self._width)

    def restored(self, matrix: Array, like: Array) -> Array:
        """The inverse of `of`, for a matrix that was made of the shard `like`."""
        moved = matrix.view(like.dtype).reshape([like.shape[dim] for dim in self._order])
        return moved.transpose(np.argsort(self._order))

    def mapped(self, compiled: Any, inputs: list[Array], *others: Any) -> Array:
        out = empty_in_order(self._ctx.shape, self._ctx.outputs[0].dtype, self._order)
        matrices = [self.of(array) for array in (out, *inputs)]
        parallel.run(compiled, len(matrices[0]), _COST * out.size, *matrices, *others)
        return out


def _labels(labels: Array) -> Array:
    return flat(labels.astype(np.int64, copy=False))


def softmax(op: Any, ctx: KernelContext, takes_log: bool = False) -> Kernel | None:
    along = _Rows(ctx, 0, op.dim)
    return (lambda x: along.mapped(_softmax, [x], takes_log)) if along.are_suitable else None


def softmax_backward(op: Any, ctx: KernelContext, took_log: bool = False) -> Kernel | None:
    along = _Rows(ctx, 1, op.dim)

    def kernel(grad: Array, y: Array) -> Array:
        return along.mapped(_softmax_backward, [grad, y], took_log)

    return kernel if along.are_suitable else None


log_softmax = functools.partial(softmax, takes_log=True)
log_softmax_backward = functools.partial(softmax_backward, took_log=True)


def _targets(op: Any, ctx: KernelContext, operand: int) -> Callable[[Array | None], _Target] | None:
    """A function from class weights to a `_Target`. None if there are weights and smoothing."""
    if ctx.operands[operand + 2] is not None and op.smoothing:
        return None
    held, count = op.classes(ctx, operand)
    smoothing = np.float32(op.smoothing), np.float32(op.smoothing / count)
    numbers = op.ignore_index, held.start, *smoothing
    return lambda weight: _Target(_NO_WEIGHT if weight is None else flat(weight), *numbers)


def cross_entropy(op: Any, ctx: KernelContext) -> Kernel | None:
    along, target = _Rows(ctx, 0, op.dim), _targets(op, ctx, 0)
    if target is None or not along.are_suitable:
        return None

    def kernel(x: Array, labels: Array, weight: Array | None) -> list[Array]:
        outputs, matrix = [np.empty(ctx.shape, np.float32) for _ in range(3)], along.of(x)
        if not matrix.flags.writeable:  # Numba refuses a loop that might write to it
            matrix = matrix.copy()
        arguments = *map(flat, outputs), matrix, _labels(labels), target(weight), op.with_gradient
        parallel.run(_cross_entropy, labels.size, _COST * x.size, *arguments)
        return [*outputs, along.restored(matrix, x)] if op.with_gradient else outputs

    return kernel


def cross_entropy_blocks(op: Any, ctx: KernelContext) -> Kernel | None:
    along, target = _Rows(ctx, 0, op.dim), _targets(op, ctx, 0)
    if target is None or not along.are_suitable or ctx.shape[op.dim] > 1:
        return None

    def kernel(x: Array, labels: Array, weight: Array | None) -> list[Array]:
        outputs = [np.empty(ctx.shape, np.float32) for _ in range(4)]
        arguments = *map(flat, outputs), along.of(x), _labels(labels), target(weight)
        parallel.run(_cross_entropy_block, labels.size, _COST * x.size, *arguments)
        return outputs

    return kernel


def cross_entropy_backward(op: Any, ctx: KernelContext) -> Kernel | None:
    along, target = _Rows(ctx, 1, op.dim), _targets(op, ctx, 1)
    if target is None or not along.are_suitable:
        return None

    def kernel(
        grad: Array, x: Array, labels: Array, weight: Array | None, peak: Array, whole: Array
    ) -> Array:
        per_sample = _labels(labels), flat(grad), flat(peak), flat(whole)
        return along.mapped(_cross_entropy_backward, [x], *per_sample, target(weight))

    return kernel
