"""Softmax, its logarithm and cross-entropy, along the dimension that is innermost in memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from distrt._backends.base import Array, Kernel
from distrt._backends.cpu.tuned import parallel
from distrt._backends.cpu.tuned.arrays import LONGEST_ROW, empty_in_order, flat, rows
from distrt._backends.cpu.tuned.compiling import loop, subroutine
from distrt._backends.cpu.tuned.vectors import (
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
from distrt._backends.site import Site

_COST = 4


@subroutine
def _exponentiate(powers: Array, x: Array, row: int) -> tuple[float, float]:
    """Fill `powers` with exp(row - its peak). Gives the peak and the sum."""
    width = x.shape[1]
    peaks, sums = repeated(-np.inf), repeated(0.0)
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
        peak, whole = _exponentiate(powers, x, row)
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


@loop
def _cross_entropy(
    start: int,
    stop: int,
    losses: Array,
    peaks: Array,
    totals: Array,
    x: Array,
    labels: Array,
    ignored: int,
) -> None:
    powers = np.empty(x.shape[1] + LANES, np.float32)
    for row in range(start, stop):
        peaks[row], totals[row] = _exponentiate(powers, x, row)
        label = labels[row]
        if label != ignored and 0 <= label < x.shape[1]:
            losses[row] = np.log(totals[row]) - (element(x, (row, label)) - peaks[row])
        else:
            losses[row] = 0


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
    ignored: int,
) -> None:
    width = x.shape[1]
    for row in range(start, stop):
        label, peak = labels[row], peaks[row]
        counts = label != ignored and 0 <= label < width
        incoming = element(grad, row) if counts else np.float32(0)
        share = incoming / totals[row]
        for i in range(0, width, LANES):
            store(out, (row, i), width - i, exp(load(x, (row, i), width - i) - peak) * share)
        if counts:
            store(out, (row, label), 1, exp(load(x, (row, label), 1) - peak) * share - incoming)


class _Rows:
    """The shards of an op that works along `dim`, as matrices with that dimension last."""

    def __init__(self, site: Site, operand: int, dim: int) -> None:
        spec = site.operands[operand]
        assert spec is not None
        self._site = site
        self._width = spec.shape[dim]
        self._order = [*range(dim), *range(dim + 1, spec.ndim), dim]
        #: Along another dimension, NumPy is faster than a transposing copy.
        self.are_suitable = spec.strides[dim] == 1 and self._width <= LONGEST_ROW

    def of(self, array: Array) -> Array:
        return rows(array.transpose(self._order), self._width)

    def mapped(self, compiled: Any, inputs: list[Array], *others: Any) -> Array:
        out = empty_in_order(self._site.shape, self._site.outputs[0].dtype, self._order)
        matrices = [self.of(array) for array in (out, *inputs)]
        parallel.run(compiled, len(matrices[0]), _COST * out.size, *matrices, *others)
        return out


def _labels(labels: Array) -> Array:
    return flat(labels.astype(np.int64, copy=False))


def softmax(op: Any, site: Site) -> Kernel | None:
    along, takes_log = _Rows(site, 0, op.dim), op.name == "log_softmax"
    return (lambda x: along.mapped(_softmax, [x], takes_log)) if along.are_suitable else None


def softmax_backward(op: Any, site: Site) -> Kernel | None:
    along, took_log = _Rows(site, 1, op.dim), op.name == "log_softmax_backward"

    def kernel(grad: Array, y: Array) -> Array:
        return along.mapped(_softmax_backward, [grad, y], took_log)

    return kernel if along.are_suitable else None


def cross_entropy(op: Any, site: Site) -> Kernel | None:
    along = _Rows(site, 0, op.dim)

    def kernel(x: Array, labels: Array) -> list[Array]:
        outputs = [np.empty(site.shape, np.float32) for _ in range(3)]
        arguments = *map(flat, outputs), along.of(x), _labels(labels), op.ignore_index
        parallel.run(_cross_entropy, labels.size, _COST * x.size, *arguments)
        return outputs

    return kernel if along.are_suitable else None


def cross_entropy_backward(op: Any, site: Site) -> Kernel | None:
    along = _Rows(site, 1, op.dim)

    def kernel(grad: Array, x: Array, labels: Array, peak: Array, whole: Array) -> Array:
        per_sample = _labels(labels), flat(grad), flat(peak), flat(whole)
        return along.mapped(_cross_entropy_backward, [x], *per_sample, op.ignore_index)

    return kernel if along.are_suitable else None
