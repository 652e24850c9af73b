"""Peak memory statistics and a clear out-of-memory error, on top of CuPy's memory pool."""

from __future__ import annotations

import collections
import functools
from dataclasses import dataclass
from typing import Any

from distrt._layout.formatting import format_bytes


class OutOfMemoryError(RuntimeError, MemoryError):
    """A GPU has no room for an allocation. Tensors that exist already are unharmed.

    >>> issubclass(flow.cuda.OutOfMemoryError, RuntimeError)
    True
    """


@dataclass(slots=True)
class Usage:
    allocated: int = 0
    reserved: int = 0


class MemoryTracker:
    """Wraps CuPy's allocator to record peak usage. Its methods refer to the current GPU.

    The pools of CUDA graphs take their blocks from here too, and so count as allocated.
    """

    def __init__(self, cupy: Any) -> None:
        self._cuda = cupy.cuda
        self._peaks: dict[int, Usage] = collections.defaultdict(Usage)
        allocator = cupy.cuda.get_allocator()
        owner = getattr(allocator, "__self__", None)
        #: The pool behind the allocator. A program's own allocator is kept, but if it is not a
        #: pool, this is None and nothing can be counted.
        self.pool: Any = owner if hasattr(owner, "used_bytes") else None
        if self.pool is not None:
            cupy.cuda.set_allocator(self._counting(allocator))

    def _counting(self, allocate: Any) -> Any:
        all_peaks = self._peaks
        used_bytes, total_bytes = self.pool.used_bytes, self.pool.total_bytes

        def malloc(size: int) -> Any:
            try:
                pointer = allocate(size)
            except MemoryError:
                raise self._exhausted(size) from None
            peaks = all_peaks[pointer.device_id]
            if used_bytes() > peaks.allocated:
                peaks.allocated = used_bytes()
            if total_bytes() > peaks.reserved:
                peaks.reserved = total_bytes()
            return pointer

        return malloc

    def _exhausted(self, size: int) -> OutOfMemoryError:
        free, total = self._cuda.runtime.memGetInfo()
        limit = self.pool.get_limit()
        limited = f" CuPy's pool is limited to {format_bytes(limit)}." if limit else ""
        return OutOfMemoryError(
            f"CUDA out of memory: cuda:{self._cuda.runtime.getDevice()} has no room for "
            f"{format_bytes(size)}. This process has {format_bytes(self.pool.used_bytes())} in use "
            f"and {format_bytes(self.pool.total_bytes())} reserved, and {format_bytes(free)} of "
            f"the GPU's {format_bytes(total)} is free.{limited}\nUse a smaller batch, autocast or "
            "more GPUs, or delete the tensors that are no longer needed."
        )

    def now(self) -> Usage:
        if self.pool is None:
            raise RuntimeError(
                "GPU memory cannot be counted, because CuPy's allocator was replaced with one that "
                "is not a memory pool. Ask that allocator instead."
            )
        return Usage(self.pool.used_bytes(), self.pool.total_bytes())

    def peaks(self) -> Usage:
        now, peaks = self.now(), self._peaks[self._cuda.runtime.getDevice()]
        return Usage(max(now.allocated, peaks.allocated), max(now.reserved, peaks.reserved))

    def reset_peaks(self) -> None:
        self._peaks[self._cuda.runtime.getDevice()] = self.now()

    def empty_cache(self) -> None:
        if self.pool is not None and self.pool.total_bytes():
            self.pool.free_all_blocks()


#: One for the process, since CuPy has one allocator.
tracker_for = functools.cache(MemoryTracker)
