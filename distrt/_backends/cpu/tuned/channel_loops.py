"""The loops of batch norm, and of the sums and the ReLUs around it.

A flag switches each optional step, whose array is otherwise not read, so that a loop is compiled
only once per dtype. An output may be one of the inputs.

Sums over rows are taken in float32 within a group of rows, and in float64 across groups. The
summing loops go from the last group to the first, so they start on what the previous op left in the
cache, and end on what the next loop reads first. They take one row at a time, with the sums in
memory, because reading several rows at once defeats the processor's prefetching.
"""

from __future__ import annotations

import numpy as np

from distrt._backends.base import Array
from distrt._backends.cpu.tuned.compiler import loop
from distrt._backends.cpu.tuned.intrinsics import LANES, load, repeated, store, vectorized
from distrt._backends.cpu.tuned.simd import where

_relu = vectorized(lambda x: where(x < 0.0, 0.0, x))
_where_active = vectorized(lambda y, grad: where(y.like(0.0) >= y, 0.0, grad))


@loop
def group_moments(start: int, stop: int, groups: Array, x: Array) -> None:
    """For each group: an estimate of its mean, and the sums of deviations and of their squares."""
    height, width = x.shape
    for group in range(stop - 1, start - 1, -1):
        top, end = height * group // len(groups), height * (group + 1) // len(groups)
        guesses, sums, squares = groups[group, 0], groups[group, 1], groups[group, 2]
        for i in range(0, width, LANES):
            count, guess = width - i, repeated(0.0)
            for eighths in range(1, 8, 2):
                guess += load(x, (top + (end - top) * eighths // 8, i), count) * 0.25
            store(guesses, i, count, guess)
            store(sums, i, count, repeated(0.0))
            store(squares, i, count, repeated(0.0))
        for row in range(top, end):
            for i in range(0, width, LANES):
                count = width - i
                deviation = load(x, (row, i), count) - load(guesses, i, count)
                store(sums, i, count, load(sums, i, count) + deviation)
                store(squares, i, count, load(squares, i, count) + deviation * deviation)


@loop
def merge_moments(moments: Array, groups: Array, height: int) -> None:
    """Fills two float64 rows of zeros with the mean and the biased variance."""
    means, variances = moments[0], moments[1]
    for group in range(len(groups)):
        size = height * (group + 1) // len(groups) - height * group // len(groups)
        for i in range(len(means)):
            # All is measured from the first guess, so that no large sums are subtracted.
            offset = np.float64(groups[group, 0, i]) - groups[0, 0, i]
            means[i] += size * offset + groups[group, 1, i]
            variances[i] += groups[group, 2, i] + offset * (2 * groups[group, 1, i] + size * offset)
    for i in range(len(means)):
        offset = means[i] / height
        variance = variances[i] / height - offset * offset
        variances[i] = 0.0 if variance < 0 else variance
        means[i] = groups[0, 0, i] + offset if np.isfinite(offset) else np.nan


@loop
def normalize(
    start: int,
    stop: int,
    out: Array,
    x: Array,
    mean: Array,
    scale: Array,
    bias: Array,
    addend: Array,
    adds: bool,
    rectifies: bool,
) -> None:
    width = x.shape[1]
    for row in range(start, stop):
        for i in range(0, width, LANES):
            at, count = (row, i), width - i
            centred = load(x, at, count) - load(mean, i, count)
            value = centred * load(scale, i, count) + load(bias, i, count)
            if adds:
                other = load(addend, at, count)
                # Storing rounds half precision, as an op of its own would have.
                store(out, at, count, value)
                value = load(out, at, count) + other
            store(out, at, count, _relu(value) if rectifies else value)


@loop
def group_gradient_sums(
    start: int,
    stop: int,
    groups: Array,
    grad: Array,
    x: Array,
    mean: Array,
    masked: Array,
    y: Array,
    addend: Array,
    adds: bool,
    rectifies: bool,
) -> None:
    """Each group's sums of `grad * (x - mean)` and of `grad`.

    With `rectifies`, `grad` (plus `addend`) first goes back through the ReLU that gave `y`, and is
    stored in `masked`.
    """
    height, width = x.shape
    for group in range(stop - 1, start - 1, -1):
        top, end = height * group // len(groups), height * (group + 1) // len(groups)
        products, sums = groups[group, 0], groups[group, 1]
        for i in range(0, width, LANES):
            store(products, i, width - i, repeated(0.0))
            store(sums, i, width - i, repeated(0.0))
        for row in range(top, end):
            for i in range(0, width, LANES):
                at, count = (row, i), width - i
                centred = load(x, at, count) - load(mean, i, count)
                incoming = load(grad, at, count)
                if rectifies:
                    if adds:
                        incoming += load(addend, at, count)
                    store(masked, at, count, _where_active(load(y, at, count), incoming))
                    incoming = load(masked, at, count)
                store(products, i, count, load(products, i, count) + centred * incoming)
                store(sums, i, count, load(sums, i, count) + incoming)


@loop
def merge_sums(totals: Array, groups: Array) -> None:
    for group in range(len(groups)):
        for kind in range(len(totals)):
            for i in range(totals.shape[1]):
                totals[kind, i] += groups[group, kind, i]


@loop
def input_gradient(
    start: int,
    stop: int,
    out: Array,
    grad: Array,
    x: Array,
    mean: Array,
    slope: Array,
    shift: Array,
    scale: Array,
) -> None:
    width = x.shape[1]
    for row in range(start, stop):
        for i in range(0, width, LANES):
            at, count = (row, i), width - i
            centred = load(x, at, count) - load(mean, i, count)
            shared = centred * load(slope, i, count) + load(shift, i, count)
            store(out, at, count, (load(grad, at, count) - shared) * load(scale, i, count))
