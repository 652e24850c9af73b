"""Max and average pooling of batches, with the channels last. A sequence is an image of one row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from distrt._backends.base import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.cpu.tuned import parallel
from distrt._backends.cpu.tuned.channels import FEWEST_CHANNELS, empty_channels_last, pixels
from distrt._backends.cpu.tuned.compiler import loop
from distrt._backends.cpu.tuned.intrinsics import LANES, element, load, repeated, store, vectorized
from distrt._backends.cpu.tuned.simd import where
from distrt._layout import dtypes

#: Positions in a plane are kept in float32 lanes, which count no further.
_LARGEST_PLANE = 1 << 24

_by_winner = vectorized(
    lambda rival, best, new, old: where((rival > best) | rival.isnan(), new, old)
)


@loop
def _maxima(
    start: int, stop: int, out: Array, indices: Array, x: Array, rows: Array, columns: Array
) -> None:
    """`rows` and `columns` have the start, the stop and the step of each window."""
    width, channels = x.shape[2:]
    places = np.empty(channels, np.float32)
    for line in range(start, stop):
        image, i = divmod(line, len(rows))
        for j in range(len(columns)):
            for c in range(0, channels, LANES):
                count = channels - c
                best = repeated(-np.inf)
                place = repeated(np.float32(rows[i, 0] * width + columns[j, 0]))
                row = rows[i, 0]
                while row < rows[i, 1]:
                    column = columns[j, 0]
                    while column < columns[j, 1]:
                        rival = load(x, (image, row, column, c), count)
                        place = _by_winner(rival, best, np.float32(row * width + column), place)
                        best = _by_winner(rival, best, rival, best)
                        column += columns[j, 2]
                    row += rows[i, 2]
                store(out, (image, i, j, c), count, best)
                store(places, c, count, place)
            for c in range(channels):
                indices[image, i, j, c] = np.int32(places[c])


@loop
def _scatter(start: int, stop: int, out: Array, grad: Array, indices: Array) -> None:
    for image in range(start, stop):
        plane = out[image]
        for position in range(plane.shape[0]):
            for c in range(plane.shape[1]):
                plane[position, c] = 0
        for position in range(grad.shape[1]):
            for c in range(grad.shape[2]):
                index = np.uint64(indices[image, position, c])
                # A caller who was given the indices may have changed them.
                if index < plane.shape[0]:
                    plane[index, c] += element(grad, (image, position, c))


@loop
def _weighted_sums(start: int, stop: int, out: Array, x: Array, rows: Any, columns: Any) -> None:
    """`rows` and `columns` are made by `_packed`."""
    _, height, width, channels = out.shape
    row_ends, row_positions, row_weights = rows
    column_ends, column_positions, column_weights = columns
    for line in range(start, stop):
        image, i = divmod(line, height)
        for j in range(width):
            for c in range(0, channels, LANES):
                count, total = channels - c, repeated(0.0)
                for row in range(row_ends[i], row_ends[i + 1]):
                    part = repeated(0.0)
                    for column in range(column_ends[j], column_ends[j + 1]):
                        at = image, row_positions[row], column_positions[column], c
                        part += load(x, at, count) * column_weights[column]
                    total += part * row_weights[row]
                store(out, (image, i, j, c), count, total)


def _packed(outputs: Sequence[Sequence[tuple[int, float]]]) -> tuple[Array, Array, Array]:
    """Where the terms of each output end, after a zero, and all their positions and weights."""
    terms = [term for each in outputs for term in each]
    positions = np.array([position for position, _ in terms], np.int64)
    weights = np.array([weight for _, weight in terms], np.float32)
    return np.cumsum([0, *map(len, outputs)]), positions, weights


def _is_batch(ctx: KernelContext, spatial: int) -> bool:
    return spatial <= 2 and len(ctx.shape) == spatial + 2 and ctx.shape[1] >= FEWEST_CHANNELS


def _images(shard: Array) -> Array:
    return pixels(shard).reshape(len(shard), -1, shard.shape[-1], shard.shape[1])


def _planes(shard: Array) -> Array:
    return pixels(shard).reshape(len(shard), -1, shard.shape[1])


def max_pool(op: Any, ctx: KernelContext) -> Kernel | None:
    dtype, spec = ctx.outputs[0].dtype, ctx.operands[0]
    assert spec is not None
    sizes = spec.shape[2:]
    if not (_is_batch(ctx, len(op.windows)) and dtype.is_floating_point):
        return None
    if np.prod(sizes) > _LARGEST_PLANE:
        return None
    members = [[range(1)], *(w.members(size) for w, size in zip(op.windows, sizes, strict=True))]
    rows, columns = (np.array([(r.start, r.stop, r.step) for r in each]) for each in members[-2:])

    def kernel(x: Array) -> tuple[Array, Array]:
        out, indices = (empty_channels_last(ctx.shape, each) for each in (dtype, dtypes.int64))
        arrays = map(_images, (out, indices, x))
        parallel.run(_maxima, len(x) * len(rows), 3 * x.size, *arrays, rows, columns)
        return out, indices

    return kernel


def max_pool_backward(op: Any, ctx: KernelContext) -> Kernel | None:
    def kernel(grad: Array, indices: Array) -> Array:
        out = empty_channels_last(ctx.shape, dtypes.float32)
        parallel.run(_scatter, len(out), 3 * out.size, *map(_planes, (out, grad, indices)))
        return out

    return kernel if _is_batch(ctx, len(op.sizes)) else None


def average_pool(op: Any, ctx: KernelContext) -> Kernel | None:
    """The kernel of average pooling. The backward pass is the same op with other weights."""
    if not _is_batch(ctx, len(op.filters)):
        return None
    tables = [_packed([[(0, 1.0)]]), *map(_packed, op.terms())][-2:]

    def kernel(x: Array) -> Array:
        out = empty_channels_last(ctx.shape, ctx.outputs[0].dtype)
        images = _images(out)
        lines, work = len(images) * images.shape[1], 2 * max(x.size, out.size)
        parallel.run(_weighted_sums, lines, work, images, _images(x), *tables)
        return out

    return kernel
