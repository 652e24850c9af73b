"""Resizing 8-bit images in Pillow's fixed-point arithmetic, on the calling thread.

A pixel is four bytes in one uint32. Only a filter across rows vectorises, so the filter along the
rows runs on transposed strips.
"""

from __future__ import annotations

import numpy as np

from distrt._backends.base import Array
from distrt._backends.cpu.tuned.compiler import loop, subroutine

#: The bits after the point in a weight.
PRECISION = 22
#: The rows in a strip. Few enough that a strip of a large photograph stays in the cache.
_STRIP = 64


@subroutine
def _filter(out: Array, rows: Array, starts: Array, weights: Array, length: int) -> None:
    """out[i] is the weighted sum of the rows from starts[i] on, over their first `length` bytes."""
    sums = np.empty(length, np.int32)
    for i in range(len(starts)):
        for j in range(length):
            sums[j] = 1 << (PRECISION - 1)
        for tap in range(weights.shape[1]):
            weight = weights[i, tap]
            # Taps past the last row have the weight 0.
            if weight:
                row = rows[starts[i] + tap]
                for j in range(length):
                    sums[j] += row[j] * weight
        target = out[i]
        for j in range(length):
            target[j] = min(max(np.int32(sums[j] >> PRECISION), np.int32(0)), np.int32(255))


@subroutine
def _transpose(out: Array, pixels: Array, height: int, width: int) -> None:
    for x in range(width):
        for y in range(height):
            out[x, y] = pixels[y, x]


@loop
def resize_height(pixels: Array, starts: Array, weights: Array) -> Array:
    out = np.empty((len(starts), pixels.shape[1]), np.uint32)
    _filter(out.view(np.uint8), pixels.view(np.uint8), starts, weights, 4 * out.shape[1])
    return out


@loop
def resize_width(pixels: Array, starts: Array, weights: Array) -> Array:
    height, width = pixels.shape
    columns = np.empty((width, _STRIP), np.uint32)
    filtered = np.empty((len(starts), _STRIP), np.uint32)
    out = np.empty((height, len(starts)), np.uint32)
    for top in range(0, height, _STRIP):
        count = min(_STRIP, height - top)
        _transpose(columns, pixels[top:], count, width)
        _filter(filtered.view(np.uint8), columns.view(np.uint8), starts, weights, 4 * count)
        _transpose(out[top:], filtered, len(starts), count)
    return out


@loop
def look_up(planes: Array, pixels: Array, tables: Array) -> None:
    """planes[c, i] = tables[c, byte c of pixel i], for three channels."""
    for i in range(planes.shape[1]):
        planes[0, i] = tables[0, pixels[i, 0]]
        planes[1, i] = tables[1, pixels[i, 1]]
        planes[2, i] = tables[2, pixels[i, 2]]
