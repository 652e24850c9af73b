"""Sums and means in float32, whose bits do not depend on timing or on where a shard lies."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from distrt._backends.base import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.cuda import copies, elementwise
from distrt._backends.cuda.arrays import C_TYPES, PACK_BYTES, struct
from distrt._backends.cuda.compiler import Launcher, boolean, divided_up, kernel, power_of_two
from distrt._backends.cuda.copies import packed
from distrt._backends.cuda.elementwise import Formula, Shape
from distrt._backends.orders import Allocation, memory_order
from distrt._layout.spec import Spec

_FLOAT32 = np.dtype(np.float32)
#: As in kernels/reductions.cu.
_THREADS = 256
#: Enough blocks to fill a large GPU. It is not the device's own figure, so all GPUs add alike.
_BLOCKS = 1024
#: Thresholds on the rows that one thread adds: the fewest that are worth a block, the most that are
#: not worth a second launch, and the most that keep the rounding error small.
_FEW_ROWS, _SOME_ROWS, _MANY_ROWS = 8, 32, 512


class _Pass(NamedTuple):
    launcher: Launcher
    grid: int
    summation: np.ndarray[Any, Any]
    #: The number of sums that it makes.
    size: int


def _launcher(dtype: np.dtype[Any], width: int, folds: bool) -> Launcher:
    return kernel("reductions.cu", f"sum_rows<{C_TYPES[dtype]}, {width}, {boolean(folds)}>")


def _pass(dtype: np.dtype[Any], batches: int, rows: int, columns: int) -> tuple[_Pass, int]:
    """A launch that sums dense (batches, rows, columns) over rows, and how many rows it leaves."""
    width = PACK_BYTES // dtype.itemsize
    folds = columns == 1 and rows % width == 0
    if folds:
        rows //= width
    elif columns % width:
        width = 1
    packs = divided_up(columns, width)
    across = min(power_of_two(packs), 32 if rows > _FEW_ROWS else _THREADS)
    down = min(_THREADS // across, power_of_two(divided_up(rows, 4)))
    blocks = divided_up(packs, across) * divided_up(batches, _THREADS // across // down)
    parts = 1
    if rows > down * _SOME_ROWS:
        in_one_launch = _SOME_ROWS * _THREADS // min(power_of_two(columns), 32)
        parts = min(divided_up(rows, down * _FEW_ROWS), divided_up(_BLOCKS, blocks), in_one_launch)
        parts = max(parts, divided_up(rows, down * _MANY_ROWS))
    summation = struct(batches, rows, packs, parts, divided_up(rows, parts), down, across)
    launcher = _launcher(dtype, width, folds)
    return _Pass(launcher, blocks * parts, summation, batches * parts * columns), parts


def _passes(dtype: np.dtype[Any], groups: list[tuple[int, bool]]) -> list[_Pass]:
    """`groups` has the sizes of a dense array, each with whether it is summed over."""
    sizes = [size for size, _ in groups]
    summed = [index for index, (_, is_summed) in enumerate(groups) if is_summed]
    passes = []
    for index in sorted(summed, key=lambda index: -sizes[index]):
        batches, columns = math.prod(sizes[:index]), math.prod(sizes[index + 1 :])
        while sizes[index] > 1:
            found, sizes[index] = _pass(dtype, batches, sizes[index], columns)
            passes.append(found)
            dtype = _FLOAT32
    return passes or [_pass(dtype, 1, 1, math.prod(sizes))[0]]


def _run(xp: Any, passes: list[_Pass], x: Array, count: int) -> Array:
    for each in passes:
        sums, divisor = xp.empty(each.size, _FLOAT32), count if each is passes[-1] else 1
        each.launcher(each.grid, _THREADS, sums, x, each.summation, np.float32(divisor))
        x = sums
    return x


def sum_of_rows(xp: Any, matrix: Array, count: int) -> Array:
    """The sum of a dense, aligned float32 matrix's rows, divided by `count`."""
    rows, columns = matrix.shape
    return _run(xp, _passes(_FLOAT32, [(rows, True), (columns, False)]), matrix, count)


def _summing_order(spec: Spec, shape: Shape, dims: Shape) -> Shape:
    """The memory order in which a shard is summed. One that lies otherwise is copied first.

    It comes from the spec, since replicas must get the same bits wherever their shards came from.
    """
    # A sum over the pixels of each channel most likely follows a convolution.
    if spec.is_contiguous and spec.ndim == 4 and dims in ((2, 3), (0, 2, 3)):
        return (0, 2, 3, 1)
    return memory_order(shape, [tuple(spec.strides)])


def sum_over_dims(op: Any, ctx: KernelContext) -> Kernel | None:
    spec = ctx.operands[0]
    assert spec is not None and spec.local_shape is not None
    dtype, shape, dims = spec.dtype._numpy, spec.local_shape, tuple(sorted(op.dims))
    if dtype not in copies.FLOATS or 0 in shape:
        return None
    order = _summing_order(spec, shape, dims)
    long = [dim for dim in order if shape[dim] > 1]
    groups = [
        (math.prod(shape[dim] for dim in group), is_summed)
        for is_summed, group in itertools.groupby(long, dims.__contains__)
    ]
    passes = _passes(dtype, groups)
    kept = [dim for dim in range(len(shape)) if op.keepdim or dim not in dims]
    kept_order = tuple(kept.index(dim) for dim in order if dim in kept)
    sizes, _, axes = Allocation.ordered(ctx.shape, _FLOAT32, kept_order)
    xp, is_permuted = ctx.xp, list(order) != sorted(order)

    def run(x: Array) -> Array:
        x = packed(x.transpose(order) if is_permuted else x)
        out = _run(xp, passes, x, op.count).reshape(sizes)
        return out if axes is None else out.transpose(axes)

    return run


def sum_backward(op: Any, ctx: KernelContext) -> Kernel | None:
    """The gradient of a sum or a mean."""
    dtype = ctx.outputs[0].dtype._numpy
    if dtype not in copies.FLOATS:
        return None
    formula = Formula((dtype,), dtype, "x0 / x1", numbers=1, switch="reductions")
    xp, shape, count = ctx.xp, ctx.shape, np.float32(op.count)

    def run(x: Array) -> Array:
        if x.ndim and not op.keepdim:
            x = xp.expand_dims(x, op.dims)
        return elementwise.evaluate(xp, formula, shape, x, count)

    return run


def sample_launchers() -> Iterable[Launcher]:
    yield _launcher(np.dtype(np.float16), 8, False)
    yield _launcher(_FLOAT32, 4, True)
