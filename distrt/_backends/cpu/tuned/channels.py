"""Helpers for channels-last shards, whose dimension 1 is innermost in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from distrt._backends.base import Array
from distrt._backends.cpu.tuned.arrays import raw
from distrt._backends.cpu.tuned.gemm.memory import empty, swapped
from distrt._layout.dtypes import DType

#: With fewer channels, most of a vector would be idle.
FEWEST_CHANNELS = 4


def _moved(shard: Array) -> Array:
    return shard.transpose(0, *range(2, shard.ndim), 1)


def is_channels_last(shard: Array) -> bool:
    return _moved(shard).flags.c_contiguous


def pixels(shard: Array) -> Array:
    """A contiguous matrix with a column per channel. Of a channels-last shard it is a view."""
    moved = _moved(shard)
    if not moved.flags.c_contiguous:
        if shard.flags.c_contiguous and shard.dtype == np.float32:
            moved = swapped(shard.reshape(*shard.shape[:2], -1))
        else:
            moved = moved.copy()
    return raw(moved).reshape(-1, shard.shape[1])


def empty_channels_last(shape: Sequence[int], dtype: DType) -> Array:
    """A new channels-last array, aligned to a cache line so that few vectors span two lines."""
    batch, channels, *plane = shape
    memory = empty(math.ceil(math.prod(shape) * dtype._numpy.itemsize / 4))
    moved: Array = np.ndarray((batch, *plane, channels), dtype._numpy, memory)
    return moved.transpose(0, -1, *range(1, len(shape) - 1))
