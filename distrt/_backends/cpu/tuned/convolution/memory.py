"""Operands in the order and at the addresses where the products want them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from distrt._backends.base import Array
from distrt._backends.cpu.tuned import parallel
from distrt._backends.cpu.tuned.convolution.pointers import at, loop
from distrt._backends.cpu.tuned.convolution.tiles import transpose
from distrt._backends.cpu.tuned.lanes import LANES

#: The elements in a cache line.
LINE = 16
#: The columns that one piece of a transposition covers.
_STRIP = 256


def empty(*shape: int) -> Array:
    """A float32 array that starts a cache line, so that no vector in it has to span two."""
    size = math.prod(shape)
    memory = np.empty(size + LINE, np.float32)
    start = -memory.ctypes.data // memory.itemsize % LINE
    return memory[start : start + size].reshape(shape)


@functools.lru_cache(maxsize=512)
def offsets(*dimensions: tuple[int, int]) -> Array:
    """Where the elements of an array lie, given the size and the stride of each dimension."""
    table = np.zeros(1, np.int64)
    for size, stride in dimensions:
        table = np.add.outer(table, np.arange(size) * stride).ravel()
    return table


@loop
def _swap(start: int, stop: int, out: Array, x: Array) -> None:
    _, height, width = x.shape
    strips = -(-width // _STRIP)
    for piece in range(start, stop):
        first, column = piece // strips * height * width, piece % strips * _STRIP
        for row in range(0, height, LANES):
            source = at(x, first + row * width + column)
            target = at(out, first + column * height + row)
            transpose(height - row, min(_STRIP, width - column), source, width, target, height)


def swapped(x: Array) -> Array:
    """The transposes of a contiguous stack of matrices, as another."""
    count, height, width = x.shape
    if 1 in (height, width):
        return x.reshape(count, width, height)
    out = empty(count, width, height)
    parallel.run(_swap, count * -(-width // _STRIP), 2 * x.size, out, x)
    return out


def channels_last(images: Array) -> Array:
    """Images in any memory order, as a contiguous (batch, height, width, channels)."""
    pixels = images.transpose(0, 2, 3, 1)
    if images.flags.c_contiguous and not pixels.flags.c_contiguous:
        return swapped(images.reshape(*images.shape[:2], -1)).reshape(pixels.shape)
    return np.ascontiguousarray(pixels)


def padded(pixels: Array, margins: Sequence[tuple[int, int]]) -> Array:
    """With zeros before and after the rows and the columns. A negative margin counts as none."""
    (top, bottom), (left, right) = ((max(before, 0), max(after, 0)) for before, after in margins)
    if not (top or bottom or left or right):
        return pixels
    batch, height, width, channels = pixels.shape
    out = empty(batch, top + height + bottom, left + width + right, channels)
    out[:, :top] = out[:, top + height :] = out[:, :, :left] = out[:, :, left + width :] = 0
    out[:, top : top + height, left : left + width] = pixels
    return out
