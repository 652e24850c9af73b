"""Tracks the memory that meta arrays would take, from allocation until the last view is freed."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from distrt._backends.meta.events import Allocation, listeners
from distrt._layout.device import DEVICE_TYPES


@dataclass(slots=True)
class MemoryUsage:
    """The bytes allocated on one type of device."""

    live: int = 0
    peak: int = 0


usage = {device_type: MemoryUsage() for device_type in DEVICE_TYPES}


class Block:
    """The storage that an array and its views share.

    Listeners get its `allocation`, which they can keep without keeping the block alive.
    """

    __slots__ = ("allocation", "bool_guess", "is_known")

    def __init__(self, nbytes: int, device_type: str, shape: tuple[int, ...] = ()) -> None:
        self.allocation = allocation = Allocation(nbytes, device_type, shape)
        #: Whether it holds the values that a real run would.
        self.is_known = False
        #: The value that its elements are guessed to have, if they are bools.
        self.bool_guess = False
        counter = usage[device_type]
        counter.live += nbytes
        if counter.live > counter.peak:
            counter.peak = counter.live
        for listener in listeners:
            listener.allocated(allocation)

    def __del__(self) -> None:
        allocation = self.allocation
        usage[allocation.device_type].live -= allocation.nbytes
        for listener in listeners:
            listener.released(allocation)


#: The blocks of real arrays, by the id of the array that owns the memory.
_real: dict[int, Block] = {}


def _owner(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def real_block(array: np.ndarray[Any, Any]) -> Block | None:
    return _real.get(id(_owner(array)))


def track(array: np.ndarray[Any, Any]) -> Block:
    """Count the memory of a real NumPy array from now on. A mapped file counts as 0 bytes."""
    owner = _owner(array)
    block = _real.get(id(owner))
    if block is None:
        block = _real[id(owner)] = Block(owner.nbytes if owner.flags.owndata else 0, "cpu")
        block.is_known = True
        weakref.finalize(owner, _real.pop, id(owner)).atexit = False
    return block
