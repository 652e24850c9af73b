"""Aligned buffers, offset tables and transposition for the matrix products."""

from __future__ import annotations

import ctypes
import math
import threading

import numpy as np

from distrt._backends.base import Array
from distrt._backends.cpu.tuned import parallel
from distrt._backends.cpu.tuned.gemm.pointers import at, loop
from distrt._backends.cpu.tuned.gemm.tiles import transpose
from distrt._backends.cpu.tuned.simd import LANES

#: The elements in a cache line.
LINE = 16
#: The columns that one piece of a transposition covers.
_STRIP = 256


def empty(*shape: int) -> Array:
    """A float32 array that starts a cache line, so that no vector in it has to span two."""
    memory = np.empty(math.prod(shape) + LINE, np.float32)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))
    return np.ndarray(shape, np.float32, memory, -address % (LINE * memory.itemsize))


class _Workspace(threading.local):
    memory = empty(0)


_workspace = _Workspace()


def workspace(size: int) -> Array:
    """This thread's buffer of at least `size` elements. Reusing it keeps it in the CPU's cache."""
    if _workspace.memory.size < size:
        _workspace.memory = empty(size)
    return _workspace.memory


def offsets(*dimensions: tuple[int, int]) -> Array:
    """The offset of each element of an array, given the size and the stride of each dimension."""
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
    """Transposes each matrix of a contiguous stack. The result is contiguous too."""
    count, height, width = x.shape
    if 1 in (height, width):
        return x.reshape(count, width, height)
    out = empty(count, width, height)
    parallel.run(_swap, count * -(-width // _STRIP), 2 * x.size, out, x)
    return out
