"""3x3 convolutions of stride 1 with a quarter of the multiplications, by Winograd's F(4x4, 3x3).

Transformed values lie in blocks of (36 planes, rows, `PANEL` channels), so that a plane can be
either operand of a product. Images are transformed a few tiles at a time.

A transform spreads a NaN or an infinity over a whole tile, so the direct sums are taken instead
if a result is not finite.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from distrt._backends.base import Array
from distrt._backends.cpu.tuned import parallel
from distrt._backends.cpu.tuned.compiling import subroutine
from distrt._backends.cpu.tuned.convolution import direct, transforms
from distrt._backends.cpu.tuned.convolution.geometry import Geometry
from distrt._backends.cpu.tuned.convolution.memory import LINE, empty, offsets
from distrt._backends.cpu.tuned.convolution.pointers import at, loop
from distrt._backends.cpu.tuned.convolution.products import MULTIPLICATIONS_PER_COPY, thread_count
from distrt._backends.cpu.tuned.convolution.tiles import HEIGHT, PANEL, multiply
from distrt._backends.cpu.tuned.convolution.transforms import KERNEL, POINTS, TAPS, TILE
from distrt._backends.cpu.tuned.lanes import LANES

#: The most tiles that are transformed at once, if the filters are transformed once or every time.
_FEW_TILES, _MANY_TILES = 24, 66
_WEIGHT_TILES = 66
#: The most filters whose transforms a thread keeps.
_MOST_KEPT = 128 * 128
#: The features whose gradient is transformed back at once.
_FEATURES = 16
_FIELDS = 6


def suits(geometry: Geometry) -> bool:
    axes = geometry.rows, geometry.columns
    return (
        geometry.groups == 1
        and all((axis.kernel, axis.stride, axis.dilation) == (KERNEL, 1, 1) for axis in axes)
        and geometry.channels % 16 == geometry.features % 16 == 0
        and all(min(axis.image, axis.features) >= TILE for axis in axes)
    )


@functools.lru_cache(maxsize=128)
def _places(shape: tuple[int, ...], covered: tuple[int, ...], top: int, left: int) -> Array:
    """For each tile that covers part of a height and width, its square in an image of `shape`.

    A row has what `transforms` takes as a place, and then the offset of the square's corner.
    """
    batch, height, width, channels = shape
    sample, row, column = np.meshgrid(
        np.arange(batch),
        np.arange(0, covered[0], TILE) - top,
        np.arange(0, covered[1], TILE) - left,
        indexing="ij",
    )
    corner = ((sample * height + row) * width + column) * channels
    fields = np.broadcast_arrays(row, column, height, width, channels, corner)
    return np.stack(fields, axis=-1).reshape(-1, _FIELDS)


def _plane(rows: int) -> int:
    """The distance between planes. The extra line keeps them out of each other's cache sets."""
    return rows * PANEL + LINE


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
    zeros: Any,
    accumulates: bool,
    ahead: Any,
    pace: int,
) -> None:
    tiles = -(-height // HEIGHT)
    for point in range(POINTS):
        i = 0
        for tile in range(tiles):
            lines = HEIGHT if tiles - tile > 2 else -((i - height) // (tiles - tile))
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
                zeros,
                accumulates,
                ahead,
                pace,
            )
            ahead = at(ahead, pace * depth)
            i += lines


@loop
def _correlate_parts(
    start: int,
    stop: int,
    column_parts: int,
    block: int,
    keeps: bool,
    x: Array,
    patches: Array,
    weight: Array,
    is_flipped: bool,
    bias: Array,
    out: Array,
    tiles: Array,
    inputs: Array,
    filters: Array,
    sums: Array,
    checks: Array,
    adjacent: Array,
    panel_rows: Array,
    zeros: Array,
) -> None:
    channels, width = x.shape[3], out.shape[3]
    plane, filter_plane = sums.shape[2], filters.shape[3]
    row_parts, panel_count = len(checks) // column_parts, -(-width // PANEL)
    channel_stride, column_stride = TAPS, channels * TAPS
    if is_flipped:
        channel_stride, column_stride = width * TAPS, TAPS
    for part in range(start, stop):
        row_part, column_part = divmod(part, column_parts)
        top, bottom = len(tiles) * row_part // row_parts, len(tiles) * (row_part + 1) // row_parts
        left = panel_count * column_part // column_parts * PANEL
        right = min(panel_count * (column_part + 1) // column_parts * PANEL, width)
        own_inputs, own_sums = at(inputs, part * inputs[0].size), at(sums, part * POINTS * plane)
        for first in range(top, bottom, block):
            count = min(block, bottom - first)
            for i in range(count):
                place = at(patches, (first + i) * _FIELDS)
                for c in range(0, channels, LANES):
                    target = at(own_inputs, c // PANEL * POINTS * plane + i * PANEL + c % PANEL)
                    transforms.from_patch(at(x, place[_FIELDS - 1] + c), place, target, plane)
            slot = part * filters.shape[1]
            for column in range(left, right, PANEL):
                columns = min(PANEL, right - column)
                for c in range(0, channels, PANEL):
                    depth = min(PANEL, channels - c)
                    own_filters = at(filters, slot * POINTS * filter_plane)
                    slot += keeps
                    if first == top or not keeps:
                        source = at(weight, c * channel_stride + column * column_stride)
                        for n in range(depth * columns // LANES):
                            if is_flipped:
                                k, j = divmod(n, columns // LANES)
                            else:
                                j, k = divmod(n, depth)
                            transforms.from_filters(
                                at(source, k * channel_stride + j * LANES * column_stride),
                                column_stride,
                                is_flipped,
                                at(own_filters, k * PANEL + j * LANES),
                                filter_plane,
                            )
                    _multiply_planes(
                        count,
                        columns,
                        depth,
                        at(own_inputs, c // PANEL * POINTS * plane),
                        plane,
                        at(panel_rows, 0),
                        at(adjacent, 0),
                        own_filters,
                        filter_plane,
                        own_sums,
                        plane,
                        at(panel_rows, 0),
                        at(zeros, 0),
                        c > 0,
                        own_sums,
                        0,
                    )
                for i in range(count):
                    place = at(tiles, (first + i) * _FIELDS)
                    for j in range(0, columns, LANES):
                        transforms.to_tile(
                            at(own_sums, i * PANEL + j),
                            plane,
                            at(bias, column + j),
                            at(out, place[_FIELDS - 1] + column + j),
                            place,
                            at(checks, part * checks.shape[1]),
                        )


def _tables(rows: int) -> tuple[Array, Array, Array]:
    return offsets((PANEL, 1)), offsets((rows, PANEL)), np.zeros(PANEL, np.float32)


def _correlate(
    out: Array, x: Array, weight: Array, bias: Array | None, top: int, left: int, is_flipped: bool
) -> bool:
    """Says whether all results are finite. `top` and `left` are the padding of `x`."""
    channels, width = x.shape[3], out.shape[3]
    tiles = _places(out.shape, out.shape[1:3], 0, 0)
    multiplications = len(tiles) * POINTS * channels * width
    threads = thread_count(2 * multiplications)
    keeps = channels * width <= _MOST_KEPT and len(tiles) > _MANY_TILES
    # Threads that share the tiles each transform all filters, and the others all patches.
    column_parts = math.gcd(threads, _panels(width)) if len(tiles) < width else 1
    block = min(_FEW_TILES if keeps else _MANY_TILES, len(tiles))
    slots = _panels(channels) * _panels(width) if keeps else 1
    checks = np.zeros((threads, 2 * LINE), np.float32)
    parallel.run(
        _correlate_parts,
        threads,
        2 * multiplications // MULTIPLICATIONS_PER_COPY,
        *(column_parts, block, keeps),
        *(x, _places(x.shape, out.shape[1:3], top, left)),
        *(weight.ravel(), is_flipped, np.zeros(width, np.float32) if bias is None else bias),
        *(out, tiles),
        empty(threads, _panels(channels), POINTS, _plane(block)),
        empty(threads, slots, POINTS, _plane(PANEL)),
        empty(threads, POINTS, _plane(block)),
        checks,
        *_tables(block),
    )
    return not checks.any()


def feature_map(geometry: Geometry, image: Array, weight: Array, bias: Array | None) -> Array:
    out = empty(*geometry.map_shape)
    if _correlate(out, image, weight, bias, geometry.rows.before, geometry.columns.before, False):
        return out
    return direct.feature_map(geometry, image, weight, bias)


def image(geometry: Geometry, feature_map: Array, weight: Array, bias: Array | None) -> Array:
    out = empty(*geometry.image_shape)
    top, left = (KERNEL - 1 - axis.before for axis in (geometry.rows, geometry.columns))
    if _correlate(out, feature_map, weight, bias, top, left, True):
        return out
    return direct.image(geometry, feature_map, weight, bias)


@loop
def _weight_parts(
    start: int,
    stop: int,
    block: int,
    image: Array,
    patches: Array,
    feature_map: Array,
    tiles: Array,
    out: Array,
    inputs: Array,
    grads: Array,
    sums: Array,
    checks: Array,
    adjacent: Array,
    panel_rows: Array,
    zeros: Array,
) -> None:
    channels, strips = image.shape[3], feature_map.shape[3] // _FEATURES
    plane, sum_plane = inputs.shape[2], sums.shape[2]
    for part in range(start, stop):
        top = strips * part // len(checks) * _FEATURES
        height = strips * (part + 1) // len(checks) * _FEATURES - top
        own_inputs, own_grads = at(inputs, part * POINTS * plane), at(grads, part * grads[0].size)
        own_sums = at(sums, part * POINTS * sum_plane)
        for first in range(0, len(tiles), block):
            count = min(block, len(tiles) - first)
            for i in range(count):
                place = at(tiles, (first + i) * _FIELDS)
                for f in range(0, height, LANES):
                    target = at(own_grads, f // PANEL * POINTS * plane + i * PANEL + f % PANEL)
                    corner = at(feature_map, place[_FIELDS - 1] + top + f)
                    transforms.from_tile(corner, place, target, plane)
            for c in range(0, channels, PANEL):
                columns = min(PANEL, channels - c)
                for i in range(count):
                    place = at(patches, (first + i) * _FIELDS)
                    for j in range(0, columns, LANES):
                        corner = at(image, place[_FIELDS - 1] + c + j)
                        transforms.from_patch(corner, place, at(own_inputs, i * PANEL + j), plane)
                for f in range(0, height, _FEATURES):
                    _multiply_planes(
                        _FEATURES,
                        columns,
                        count,
                        at(own_grads, f // PANEL * POINTS * plane + f % PANEL),
                        plane,
                        at(adjacent, 0),
                        at(panel_rows, 0),
                        own_inputs,
                        plane,
                        own_sums,
                        sum_plane,
                        at(panel_rows, 0),
                        at(zeros, 0),
                        False,
                        own_sums,
                        0,
                    )
                    for i in range(_FEATURES):
                        for j in range(0, columns, LANES):
                            transforms.to_filters(
                                at(own_sums, i * PANEL + j),
                                sum_plane,
                                at(out, ((top + f + i) * channels + c + j) * TAPS),
                                first > 0,
                                at(checks, part * checks.shape[1]),
                            )


def weight(geometry: Geometry, image: Array, feature_map: Array) -> Array:
    channels, features, covered = geometry.channels, geometry.features, feature_map.shape[1:3]
    tiles = _places(feature_map.shape, covered, 0, 0)
    multiplications = len(tiles) * POINTS * channels * features
    strips = features // _FEATURES
    threads = min(thread_count(2 * multiplications), strips)
    block = math.ceil(len(tiles) / math.ceil(len(tiles) / _WEIGHT_TILES))
    out = empty(features, channels, TAPS)
    checks = np.zeros((threads, 2 * LINE), np.float32)
    parallel.run(
        _weight_parts,
        threads,
        2 * multiplications // MULTIPLICATIONS_PER_COPY,
        block,
        *(image, _places(image.shape, covered, geometry.rows.before, geometry.columns.before)),
        *(feature_map, tiles, out),
        empty(threads, POINTS, _plane(block)),
        empty(threads, _panels(math.ceil(strips / threads) * _FEATURES), POINTS, _plane(block)),
        empty(threads, POINTS, _plane(_FEATURES)),
        checks,
        *_tables(max(block, _FEATURES)),
    )
    return direct.weight(geometry, image, feature_map) if checks.any() else out
