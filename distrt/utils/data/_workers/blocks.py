"""Blocks of memory that a worker shares with the main process.

A block is an anonymous file. It takes no room in /dev/shm, has no name that could be left behind,
and is freed by the kernel with its last mapping. No descriptor stays open once both sides have
mapped it.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from collections import deque
from collections.abc import Iterable

import numpy as np

from distrt._core.tensor.host import HostArray

#: Anything smaller is quicker to send than to share.
SMALLEST_SHARED = 64 << 10
#: Linux allows a process 65,530 mappings. Beyond this many, batches are copied out of their blocks.
_MOST_MAPPINGS = 16384

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value


class _ProcessState:
    """What this process tracks across the blocks of all its loaders."""

    def __init__(self) -> None:
        self.mappings: weakref.WeakSet[Mapping] = weakref.WeakSet()
        self.forks = 0

    def count_fork(self) -> None:
        self.forks += 1


_process = _ProcessState()
os.register_at_fork(before=_process.count_fork)


class Mapping:
    """A file in this process's memory. Python's `mmap` would keep a descriptor open for each."""

    def __init__(self, descriptor: int, size: int, flags: int = 0) -> None:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.address: int = _libc.mmap(None, size, access, mmap.MAP_SHARED | flags, descriptor, 0)
        if self.address == _MAP_FAILED:
            code = ctypes.get_errno()
            raise OSError(code, f"cannot map {size} bytes of shared memory: {os.strerror(code)}")
        self.size = size
        # Exit handlers may still read batches.
        weakref.finalize(self, _libc.munmap, self.address, size).atexit = False
        _process.mappings.add(self)


class BlockRef:
    """The `base` of every array in a block, so the block is in use exactly while this is alive."""

    def __init__(self, mapping: Mapping, size: int) -> None:
        self._mapping = mapping
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (mapping.address, False),
        }


class Block:
    """A worker's side of a block. Raises OSError if the system has no such memory to give."""

    def __init__(self, number: int, size: int) -> None:
        if not hasattr(os, "memfd_create"):
            raise OSError("this system has no anonymous files")
        self.number = number
        #: The file descriptor, which is closed once it has been sent to the main process.
        self.descriptor: int | None = os.memfd_create("distrt-batch")
        try:
            # With the pages reserved, a shortage is an error here and not a SIGBUS later.
            os.posix_fallocate(self.descriptor, 0, size)
            self.mapping = Mapping(self.descriptor, size, mmap.MAP_POPULATE)
        except OSError:
            self.close_descriptor()
            raise
        self.is_free = False
        #: The number of the last job that took it.
        self.job = 0
        #: How many of its bytes that job asked for.
        self.used = 0
        self._ref: weakref.ref[BlockRef] | None = None

    def bytes(self) -> HostArray:
        ref = (self._ref and self._ref()) or BlockRef(self.mapping, self.used)
        self._ref = weakref.ref(ref)
        return np.asarray(ref)

    @property
    def is_referenced_in_worker(self) -> bool:
        return self._ref is not None and self._ref() is not None

    def close_descriptor(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None


class BlockAllocator:
    """Allocates one worker's blocks, and reuses those that the main process has returned.

    Both sides forget a block that no job has used for `max_idle_jobs` jobs. If it is part of a
    batch that the program still holds, its memory lasts as long as that batch.
    """

    def __init__(self, max_idle_jobs: int) -> None:
        #: The numbers of blocks that the main process has finished with. Another thread adds them.
        self.returned: deque[int] = deque()
        #: The blocks of the current job.
        self.taken: list[Block] = []
        self._blocks: dict[int, Block] = {}
        self._max_idle_jobs = max_idle_jobs
        self._made = 0
        self._job = 0

    def take(self, size: int) -> Block | None:
        """A block of at least `size` bytes, or None if there is no shared memory to be had."""
        while self.returned:
            if block := self._blocks.get(self.returned.popleft()):
                block.is_free = True
        fitting = [
            block
            for block in self._blocks.values()
            if block.is_free and size <= block.mapping.size <= 2 * size
        ]
        if fitting:
            block = max(fitting, key=lambda block: block.job)
        else:
            self._made += 1
            try:
                block = self._blocks[self._made] = Block(self._made, _with_headroom(size))
            except OSError:
                return None
        block.is_free, block.job, block.used = False, self._job, size
        self.taken.append(block)
        return block

    def end_job(self, lent: Iterable[Block]) -> list[int]:
        """Free the job's other blocks. Returns the numbers of those that are now forgotten."""
        for block in set(self.taken).difference(lent):
            block.is_free = not block.is_referenced_in_worker
        self.taken = []
        self._job += 1
        idle = [
            n for n, block in self._blocks.items() if self._job - block.job > self._max_idle_jobs
        ]
        for number in idle:
            self._blocks.pop(number).close_descriptor()
        return idle


def _with_headroom(size: int) -> int:
    """Round up by at most an eighth, so that batches of similar sizes fit each other's blocks."""
    step = max(mmap.PAGESIZE, 1 << max(size.bit_length() - 4, 0))
    return -(-size // step) * step


class MappedBlocks:
    """The main process's side of one worker's blocks."""

    def __init__(self) -> None:
        self._mappings: dict[int, Mapping] = {}
        #: Filled by finalisers, which can run on any thread and between any two lines.
        self._finished: deque[int] = deque()

    def add(self, number: int, descriptor: int) -> None:
        try:
            self._mappings[number] = Mapping(descriptor, os.fstat(descriptor).st_size)
        finally:
            os.close(descriptor)

    def borrow(self, number: int, size: int) -> HostArray:
        """A block's first bytes. The worker leaves them alone until no array refers to them."""
        ref = BlockRef(self._mappings[number], size)
        weakref.finalize(ref, _release, self._finished, number, _process.forks).atexit = False
        array = np.asarray(ref)
        return array.copy() if len(_process.mappings) > _MOST_MAPPINGS else array

    def take_finished(self) -> list[int]:
        return [self._finished.popleft() for _ in range(len(self._finished))]

    def forget(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._mappings.pop(number, None)

    def forget_all(self) -> None:
        self._mappings.clear()


def _release(finished: deque[int], number: int, forks_before: int) -> None:
    # A process that was forked meanwhile may still read the batch, so the block is never reused.
    if _process.forks == forks_before:
        finished.append(number)
