"""Giving chosen allocations the same address each time that some code runs.

A CUDA graph reads its inputs at fixed addresses. Gradients that transfers or additions have made
come from CuPy's pool, whose free blocks change places from one training step to the next.
"""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from distrt._backends.base import Array

#: Identifies an allocation within a run: its size and call stack, and how many allocations with
#: both came before it. The stack is included because background transfers allocate at moments that
#: differ from run to run.
_Key = tuple[Hashable, int]
#: The stack depth in a key: enough to see past CuPy and the back end, but not beyond distrt.
_CALLERS = 8


class FixedAddresses:
    """Implements `GraphPool.fixing_addresses`."""

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        #: The allocations that held the last run's results, with their blocks once they have some.
        self._blocks: dict[_Key, _Block | None] = {}

    @contextmanager
    def running(self, results: Callable[[], Iterable[Array]]) -> Iterator[None]:
        run = _Run(self._cuda, self._blocks)
        self._blocks = {}
        try:
            with self._cuda.using_allocator(run.malloc):
                yield
            keys = [run.keys.get(array.data.mem.ptr) for array in results()]
            self._blocks = {key: run.blocks.get(key) for key in keys if key is not None}
        finally:
            # A private pool that was made during the run goes on calling its allocator.
            run.blocks = {}


class _Run:
    """The allocator of one run. Any request that has no entry in `blocks` is an ordinary one."""

    def __init__(self, cuda: Any, blocks: dict[_Key, _Block | None]) -> None:
        self._cuda, self._allocate = cuda, cuda.get_allocator()
        self._counts: Counter[Hashable] = Counter()
        self.blocks = blocks
        #: The latest allocation at each address.
        self.keys: dict[int, _Key] = {}

    def malloc(self, nbytes: int) -> Any:
        request = nbytes, _callers(sys._getframe().f_back)
        key = request, self._counts[request]
        self._counts[request] += 1
        if nbytes and key in self.blocks:
            block = self.blocks[key]
            if block is None or not block.is_free():
                block = self.blocks[key] = _Block(self._cuda, self._allocate(nbytes), nbytes)
            pointer = block.lend()
        else:
            pointer = self._allocate(nbytes)
        self.keys[pointer.mem.ptr] = key
        return pointer


def _callers(frame: FrameType | None) -> tuple[int, ...]:
    functions: list[int] = []
    while frame is not None and len(functions) < _CALLERS:
        functions.append(id(frame.f_code))
        frame = frame.f_back
    return tuple(functions)


class _Loan:
    """The owner of a lent block's memory. It lives as long as any array uses the block."""

    def __init__(self, pointer: Any) -> None:
        self.pointer = pointer


class _Block:
    """Memory that is kept out of CuPy's pool, and lent to one allocation at a time."""

    def __init__(self, cuda: Any, pointer: Any, nbytes: int) -> None:
        self._cuda, self._pointer, self._nbytes = cuda, pointer, nbytes
        self._home = self._current_queue()
        self._loan: Callable[[], _Loan | None] = lambda: None

    def _current_queue(self) -> tuple[int, int]:
        return self._cuda.runtime.getDevice(), self._cuda.get_current_stream().ptr

    def is_free(self) -> bool:
        """As in CuPy's pool, only the same stream may reuse it: kernels may still be queued."""
        return self._loan() is None and self._current_queue() == self._home

    def lend(self) -> Any:
        cuda, pointer = self._cuda, self._pointer
        loan = _Loan(pointer)
        self._loan = weakref.ref(loan)
        memory = cuda.UnownedMemory(pointer.ptr, self._nbytes, loan, pointer.device_id)
        return cuda.MemoryPointer(memory, 0)
