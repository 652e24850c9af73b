"""3x3 convolutions of stride 1 with a quarter of the multiplications, by Winograd's F(4x4, 3x3).

Transformed values lie in blocks of (36 planes, rows, `PANEL` channels), so that a plane can be
either operand of a product. Images are transformed a few tiles at a time.

A transform spreads a NaN or an infinity over a whole tile, so the direct sums are taken instead
if a result is not finite.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from distrt._backends.base import Array, Kernel
from distrt._backends.cpu.tuned import parallel
from distrt._backends.cpu.tuned.compiler import subroutine
from distrt._backends.cpu.tuned.convolution import direct, transforms
from distrt._backends.cpu.tuned.convolution.geometry import Geometry, cached_pass
from distrt._backends.cpu.tuned.convolution.transforms import KERNEL, POINTS, TAPS, TILE
from distrt._backends.cpu.tuned.gemm.memory import LINE, empty, offsets, workspace
from distrt._backends.cpu.tuned.gemm.pointers import at, loop
from distrt._backends.cpu.tuned.gemm.products import (
    MULTIPLICATIONS_PER_COPY,
    partition,
    split_evenly,
    thread_count,
)
from distrt._backends.cpu.tuned.gemm.tiles import HEIGHT, PANEL, multiply, tile_height
from distrt._backends.cpu.tuned.simd import LANES

#: With fewer pixels than this in the batch, transforming the filters costs more than it saves.
_FEWEST_PIXELS = 40
#: The most tiles that are transformed at once: few if the transformed filters are kept, and many if
#: they are not, to amortise transforming them again.
_FEW_TILES, _MANY_TILES = 18, 66
#: The most filters whose transforms a thread keeps.
_MOST_KEPT = 128 * 128
#: The features whose gradient is transformed back at once.
_FEATURES = 16
#: The columns of `_places`, and the last of them.
_FIELDS, _CORNER = 6, 5
#: The stride between threads' overflow flags, padded to avoid false sharing.
_CHECK = 2 * LINE
_ADJACENT, _ZEROS = np.arange(PANEL), np.zeros(PANEL, np.float32)


def suits(geometry: Geometry) -> bool:
    axes = geometry.rows, geometry.columns
    return (
        geometry.groups == 1
        and all((axis.kernel, axis.stride, axis.dilation) == (KERNEL, 1, 1) for axis in axes)
        and geometry.channels % 16 == geometry.features % 16 == 0
        and all(min(axis.image, axis.features) >= TILE for axis in axes)
        and geometry.positions >= _FEWEST_PIXELS
    )


def _places(shape: tuple[int, ...], covered: tuple[int, ...], top: int, left: int) -> Array:
    """For each tile that covers part of the shape `covered`, its square in images of `shape`.

    A row has what `transforms` takes as a place, and then the offset of the square's corner.
    """
    batch, height, width, channels = shape
    sample, row, column = np.meshgrid(
        np.arange(batch),
        np.arange(0, covered[1], TILE) - top,
        np.arange(0, covered[2], TILE) - left,
        indexing="ij",
    )
    corner = ((sample * height + row) * width + column) * channels
    fields = np.broadcast_arrays(row, column, height, width, channels, corner)
    return np.stack(fields, axis=-1).reshape(-1, _FIELDS)


def _plane(rows: int) -> int:
    """The distance between planes. The extra line keeps them out of each other's cache sets."""
    return rows * PANEL + LINE


_FILTER_PLANE, _SUM_PLANE = _plane(PANEL), _plane(_FEATURES)


def _filter_lines(features: int, channels: int, depth: int) -> Array:
    """The cache lines in a block of a weight with `channels`, for a product's steps to prefetch."""
    lines = offsets((features, channels * TAPS), (PANEL * TAPS // LINE, LINE))
    return lines[np.arange(POINTS * depth) * len(lines) // (POINTS * depth)]


def _panels(channels: int) -> int:
    return -(-channels // PANEL)


@subroutine
def _multiply_planes(
    height: int,
    width: int,
    depth: int,
    a: Any,
    a_plane: int,
    rows: Any,
    steps: Any,
    b: Any,
    b_plane: int,
    out: Any,
    out_plane: int,
    targets: Any,
    accumulates: bool,
    ahead: Any,
    ahead_steps: Any,
) -> None:
    """`multiply` in every plane, each of which prefetches with another `depth` of `ahead_steps`."""
    for point in range(POINTS):
        i = 0
        for remaining in range(-(-height // HEIGHT), 0, -1):
            lines = tile_height(height - i, remaining)
            multiply(
                lines,
                width,
                depth,
                at(a, point * a_plane),
                at(rows, i),
                steps,
                at(b, point * b_plane),
                at(out, point * out_plane),
                at(targets, i),
                at(_ZEROS, 0),
                accumulates,
                ahead,
                at(ahead_steps, point * depth),
            )
            i += lines


@subroutine
def _transform_filters(
    depth: int, width: int, weight: Any, stride: int, is_flipped: bool, out: Any
) -> None:
    """A block of filters, in the order of their memory, whose features are `stride` apart."""
    if is_flipped:
        for k in range(depth):
            for j in range(0, width, LANES):
                source, target = at(weight, k * stride + j * TAPS), at(out, k * PANEL + j)
                transforms.from_filters(source, TAPS, True, target, _FILTER_PLANE)
    else:
        for j in range(0, width, LANES):
            for k in range(depth):
                source, target = at(weight, j * stride + k * TAPS), at(out, k * PANEL + j)
                transforms.from_filters(source, stride, False, target, _FILTER_PLANE)


@subroutine
def _channel(c: int, plane: int) -> int:
    """Where a channel starts in consecutive blocks."""
    return c // PANEL * POINTS * plane + c % PANEL


@loop
def _correlate_parts(
    start: int,
    stop: int,
    out: Array,
    x: Array,
    weight: Array,
    bias: Array,
    parts: Array,
    checks: Array,
    memory: Array,
    own_size: int,
    block: int,
    plane: int,
    keeps: bool,
    is_flipped: bool,
    patches: Array,
    tiles: Array,
    filter_lines: Array,
    panel_rows: Array,
) -> None:
    channels, stride = x.shape[3], weight.shape[1] * TAPS
    channel_stride, column_stride = (stride, TAPS) if is_flipped else (TAPS, stride)
    for part in range(start, stop):
        _, _, top, bottom, left, right = parts[part]
        sums, check = at(memory, part * own_size), at(checks, part * _CHECK)
        inputs = at(sums, POINTS * plane)
        for first in range(top, bottom, block):
            count = min(block, bottom - first)
            for i in range(count):
                place = at(patches, (first + i) * _FIELDS)
                for c in range(0, channels, PANEL):
                    corner = at(x, place[_CORNER] + c)
                    target = at(inputs, _channel(c, plane) + i * PANEL)
                    transforms.from_patch(min(PANEL, channels - c), corner, place, target, plane)
            filters = at(inputs, -(-channels // PANEL) * POINTS * plane)
            for column in range(left, right, PANEL):
                columns = min(PANEL, right - column)
                for c in range(0, channels, PANEL):
                    depth = min(PANEL, channels - c)
                    source = at(weight, c * channel_stride + column * column_stride)
                    if first == top or not keeps:
                        _transform_filters(depth, columns, source, stride, is_flipped, filters)
                    following = at(source, PANEL * channel_stride)
                    if c + PANEL >= channels:
                        following = at(weight, (column + PANEL) * column_stride)
                    _multiply_planes(
                        count,
                        columns,
                        depth,
                        at(inputs, _channel(c, plane)),
                        plane,
                        at(panel_rows, 0),
                        at(_ADJACENT, 0),
                        filters,
                        _FILTER_PLANE,
                        sums,
                        plane,
                        at(panel_rows, 0),
                        c > 0,
                        following,
                        at(filter_lines, 0),
                    )
                    if keeps:
                        filters = at(filters, POINTS * _FILTER_PLANE)
                for i in range(count):
                    place = at(tiles, (first + i) * _FIELDS)
                    corner, point = at(out, place[_CORNER] + column), at(sums, i * PANEL)
                    transforms.to_tile(
                        columns, point, plane, at(bias, column), corner, place, check
                    )


def _work(tiles: int, channels: int, features: int) -> int:
    return 2 * tiles * POINTS * channels * features // MULTIPLICATIONS_PER_COPY


def _correlation(
    shape: tuple[int, ...],
    patches: Array,
    channels: int,
    is_flipped: bool,
    fallback: Callable[[], Kernel],
) -> Kernel:
    """Makes images of `shape` from the `patches` of others with `channels`."""
    width, tiles = shape[3], _places(shape, shape, 0, 0)
    work = _work(len(tiles), channels, width)
    keeps = channels * width <= _MOST_KEPT and len(tiles) > _MANY_TILES
    block = min(_FEW_TILES if keeps else _MANY_TILES, len(tiles))
    filter_blocks = _panels(channels) * _panels(width) if keeps else 1
    own_size = POINTS * ((1 + _panels(channels)) * _plane(block) + filter_blocks * _FILTER_PLANE)
    filter_lines = _filter_lines(PANEL, width if is_flipped else channels, PANEL)
    tables = patches, tiles, filter_lines, offsets((block, PANEL))
    layout = own_size, block, _plane(block), keeps, is_flipped, *tables
    zeros = np.zeros(width, np.float32)

    def compute(x: Array, weight: Array, bias: Array | None) -> Array:
        # Threads that share the tiles each transform all filters, and the others all patches.
        parts = partition(thread_count(work), 1, len(tiles), width, len(tiles) < width)
        out, checks = empty(*shape), np.zeros(len(parts) * _CHECK, np.float32)
        arrays = out, x, weight, zeros if bias is None else bias, parts, checks
        memory = workspace(len(parts) * own_size)
        parallel.run(_correlate_parts, len(parts), work, *arrays, memory, *layout)
        return fallback()(x, weight, bias) if np.count_nonzero(checks) else out

    return compute


@cached_pass
def feature_map(geometry: Geometry) -> Kernel:
    shape = geometry.map_shape
    patches = _places(geometry.image_shape, shape, geometry.rows.before, geometry.columns.before)
    return _correlation(
        shape, patches, geometry.channels, False, lambda: direct.feature_map(geometry)
    )


@cached_pass
def image(geometry: Geometry) -> Kernel:
    shape = geometry.image_shape
    top, left = (KERNEL - 1 - axis.before for axis in (geometry.rows, geometry.columns))
    patches = _places(geometry.map_shape, shape, top, left)
    return _correlation(shape, patches, geometry.features, True, lambda: direct.image(geometry))


@loop
def _weight_parts(
    start: int,
    stop: int,
    out: Array,
    image: Array,
    feature_map: Array,
    parts: Array,
    checks: Array,
    memory: Array,
    own_size: int,
    block: int,
    plane: int,
    patches: Array,
    tiles: Array,
    filter_lines: Array,
    panel_rows: Array,
) -> None:
    channels = image.shape[3]
    for part in range(start, stop):
        top, bottom = parts[part]
        sums, check = at(memory, part * own_size), at(checks, part * _CHECK)
        inputs = at(sums, POINTS * _SUM_PLANE)
        grads = at(inputs, POINTS * plane)
        for first in range(0, len(tiles), block):
            count = min(block, len(tiles) - first)
            for i in range(count):
                place = at(tiles, (first + i) * _FIELDS)
                for f in range(top, bottom, PANEL):
                    corner = at(feature_map, place[_CORNER] + f)
                    target = at(grads, _channel(f - top, plane) + i * PANEL)
                    transforms.from_tile(min(PANEL, bottom - f), corner, place, target, plane)
            for c in range(0, channels, PANEL):
                columns = min(PANEL, channels - c)
                for i in range(count):
                    place = at(patches, (first + i) * _FIELDS)
                    corner = at(image, place[_CORNER] + c)
                    transforms.from_patch(columns, corner, place, at(inputs, i * PANEL), plane)
                for f in range(top, bottom, _FEATURES):
                    filters = at(out, (f * channels + c) * TAPS)
                    _multiply_planes(
                        _FEATURES,
                        columns,
                        count,
                        at(grads, _channel(f - top, plane)),
                        plane,
                        at(_ADJACENT, 0),
                        at(panel_rows, 0),
                        inputs,
                        plane,
                        sums,
                        _SUM_PLANE,
                        at(panel_rows, 0),
                        False,
                        filters,
                        at(filter_lines, 0),
                    )
                    for i in range(_FEATURES):
                        for j in range(0, columns, LANES):
                            point = at(sums, i * PANEL + j)
                            target = at(filters, (i * channels + j) * TAPS)
                            transforms.to_filters(point, _SUM_PLANE, target, first > 0, check)


@cached_pass
def weight(geometry: Geometry) -> Kernel:
    channels, features, shape = geometry.channels, geometry.features, geometry.map_shape
    tiles = _places(shape, shape, 0, 0)
    patches = _places(geometry.image_shape, shape, geometry.rows.before, geometry.columns.before)
    work = _work(len(tiles), channels, features)
    block = math.ceil(len(tiles) / math.ceil(len(tiles) / _MANY_TILES))
    filter_lines = _filter_lines(_FEATURES, channels, block)
    layout = (
        block,
        _plane(block),
        patches,
        tiles,
        filter_lines,
        offsets((max(block, _FEATURES), PANEL)),
    )

    def compute(image: Array, feature_map: Array) -> Array:
        threads = min(thread_count(work), features // _FEATURES)
        parts = np.array(split_evenly(features, threads, _FEATURES))
        grad_blocks = _panels(features // threads + _FEATURES - 1)
        own_size = POINTS * (_SUM_PLANE + (1 + grad_blocks) * _plane(block))
        out, checks = empty(features, channels, TAPS), np.zeros(threads * _CHECK, np.float32)
        arrays = out, image, feature_map, parts, checks, workspace(threads * own_size)
        parallel.run(_weight_parts, threads, work, *arrays, own_size, *layout)
        return direct.weight(geometry)(image, feature_map) if np.count_nonzero(checks) else out

    return compute
