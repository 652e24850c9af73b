"""Layer norm and RMS norm, which is layer norm with a mean of zero."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from distrt._backends.base import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.cpu.tuned import parallel
from distrt._backends.cpu.tuned.arrays import LONGEST_ROW, flat, rows
from distrt._backends.cpu.tuned.compiler import loop
from distrt._backends.cpu.tuned.intrinsics import LANES, first, load, repeated, store, total

#: The number of rows in each partial sum of the parameters' gradients.
_GROUP = 64


@loop
def _forward(
    start: int,
    stop: int,
    out: Array,
    means: Array,
    rstds: Array,
    x: Array,
    weight: Array,
    bias: Array,
    eps: float,
    centers: bool,
) -> None:
    width = x.shape[1]
    for row in range(start, stop):
        sums = squares = repeated(0.0)
        if centers:
            for i in range(0, width, LANES):
                sums += load(x, (row, i), width - i)
        mean = means[row] = total(sums) / np.float32(width)
        for i in range(0, width, LANES):
            deviation = first(width - i, load(x, (row, i), width - i) - mean, 0.0)
            squares += deviation * deviation
        rstd = rstds[row] = 1 / np.sqrt(total(squares) / width + eps)
        for i in range(0, width, LANES):
            count = width - i
            normal = (load(x, (row, i), count) - mean) * rstd
            store(out, (row, i), count, normal * load(weight, i, count) + load(bias, i, count))


@loop
def _backward(
    start: int,
    stop: int,
    out: Array,
    partials: Array,
    grad: Array,
    x: Array,
    weight: Array,
    means: Array,
    rstds: Array,
    centers: bool,
) -> None:
    width = x.shape[1]
    for row in range(start * _GROUP, min(stop * _GROUP, len(x))):
        mean, rstd, group = means[row], rstds[row], row // _GROUP
        sums = products = repeated(0.0)
        for i in range(0, width, LANES):
            count = width - i
            incoming = load(grad, (row, i), count)
            normal = first(count, (load(x, (row, i), count) - mean) * rstd, 0.0)
            of_weight, of_bias = (group, 0, i), (group, 1, i)
            store(partials, of_weight, count, load(partials, of_weight, count) + incoming * normal)
            store(partials, of_bias, count, load(partials, of_bias, count) + incoming)
            scaled = incoming * load(weight, i, count)
            sums += scaled
            products += scaled * normal
        shift = total(sums) / width if centers else 0.0
        slope = total(products) / width
        for i in range(0, width, LANES):
            count = width - i
            normal = (load(x, (row, i), count) - mean) * rstd
            scaled = load(grad, (row, i), count) * load(weight, i, count)
            store(out, (row, i), count, (scaled - (normal * slope + shift)) * rstd)


def _filled_in(array: Array | None, size: int, default: float) -> Array:
    if array is None:
        return np.full(size, default, np.float32)
    return flat(array.astype(np.float32, copy=False))


def _normalizer(op: Any, ctx: KernelContext, eps: float, centers: bool) -> Kernel:
    width, dtype = math.prod(op.features), ctx.outputs[0].dtype._numpy
    samples = ctx.shape[: -len(op.features)]

    def kernel(x: Array, weight: Array | None, bias: Array | None = None) -> tuple[Array, ...]:
        out = np.empty(x.shape, dtype)
        mean, rstd = np.empty(samples, np.float32), np.empty(samples, np.float32)
        outputs = rows(out, width), flat(mean), flat(rstd)
        inputs = rows(x, width), _filled_in(weight, width, 1), _filled_in(bias, width, 0)
        parallel.run(_forward, mean.size, 3 * x.size, *outputs, *inputs, eps, centers)
        return (out, mean, rstd) if centers else (out, rstd)

    return kernel


def layer_norm(op: Any, ctx: KernelContext) -> Kernel | None:
    if math.prod(op.features) > LONGEST_ROW:
        return None
    return _normalizer(op, ctx, op.eps, centers=True)


def rms_norm(op: Any, ctx: KernelContext) -> Kernel | None:
    if math.prod(op.features) > LONGEST_ROW:
        return None
    return _normalizer(op, ctx, op.eps_for(ctx.dtype), centers=False)


def backward(op: Any, ctx: KernelContext) -> Kernel | None:
    width, dtype = math.prod(op.features), ctx.outputs[0].dtype._numpy
    if width > LONGEST_ROW:
        return None

    def kernel(grad: Array, x: Array, weight: Array | None, mean: Array | None, rstd: Array) -> Any:
        out = np.empty(x.shape, dtype)
        partials = np.zeros((-(-rstd.size // _GROUP), 2, width), np.float32)
        inputs = rows(grad, width), rows(x, width), _filled_in(weight, width, 1)
        statistics = _filled_in(mean, rstd.size, 0), flat(rstd), mean is not None
        parallel.run(
            _backward, len(partials), 5 * x.size, rows(out, width), partials, *inputs, *statistics
        )
        if not op.affine:
            return out
        sums = partials.sum(axis=0, dtype=np.float64)
        return out, *(each.astype(np.float32).reshape(op.features) for each in sums)

    return kernel
