"""Shards whose channels (dimension 1) are last in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from distrt._backends.base import Array
from distrt._backends.cpu.tuned.arrays import raw
from distrt._layout.dtypes import DType

#: With fewer channels, most of a vector would be idle.
FEWEST_CHANNELS = 4
_LINE_BYTES = 64


def _moved(shard: Array) -> Array:
    return shard.transpose(0, *range(2, shard.ndim), 1)


def is_channels_last(shard: Array) -> bool:
    return _moved(shard).flags.c_contiguous


def pixels(shard: Array) -> Array:
    """A contiguous matrix with a column per channel. Of a channels-last shard it is a view."""
    return raw(np.ascontiguousarray(_moved(shard))).reshape(-1, shard.shape[1])


def empty_channels_last(shape: Sequence[int], dtype: DType) -> Array:
    """It starts a cache line, so that a vector in it seldom spans two."""
    batch, channels, *plane = shape
    memory = np.empty(math.prod(shape) * dtype._numpy.itemsize + _LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _LINE_BYTES
    moved: Array = np.ndarray((batch, *plane, channels), dtype._numpy, memory, start)
    return moved.transpose(0, -1, *range(1, len(shape) - 1))
