"""Decides which arrays of a fake rank hold real values.

A script needs some values to run at all: the order of its samples, token ids, seeds. So local CPU
tensors stay real NumPy arrays as long as they are small and computed from real ones.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from distrt._backends.base import Array
from distrt._backends.meta.arrays import MetaArray
from distrt._backends.meta.memory import Block, real_block, track
from distrt._backends.meta.placeholders import SMALL

#: Integer arrays stay real up to a larger size, since scripts depend on indices and token ids.
_MOST_INDICES = 1 << 22


def block_of(array: Array) -> Block | None:
    if isinstance(array, MetaArray):
        return array.block
    return real_block(array) if isinstance(array, np.ndarray) else None


def is_known(operand: Any) -> bool:
    """Whether an array or a number has the value that it would have in a real run."""
    block = block_of(operand)
    return block is None or block.is_known


def bool_guess_of(array: Array) -> bool:
    block = block_of(array)
    return block is not None and block.bool_guess


def mark_unknown(array: Array, bool_guess: bool = False) -> None:
    """Record that unknown values have been written into `array`."""
    block = array.block if isinstance(array, MetaArray) else track(array)
    block.is_known, block.bool_guess = False, bool_guess


def is_worth_computing(size: int, dtype: np.dtype[Any], largest_operand: int) -> bool:
    if dtype.kind != "i" or dtype.itemsize < 4:
        return size <= SMALL
    return size <= max(_MOST_INDICES, largest_operand)
