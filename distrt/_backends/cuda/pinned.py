"""Pinned host memory, and a pool of staging buffers for asynchronous copies."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

import numpy as np

from distrt._backends.base import Array
from distrt._backends.cuda.memory import OutOfMemoryError
from distrt._layout.formatting import format_bytes

HostArray = np.ndarray[Any, Any]

#: cudaErrorMemoryAllocation.
_NO_MEMORY = 2


def pinned_empty(xp: Any, shape: tuple[int, ...], dtype: Any) -> HostArray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size == 0:
        return np.empty(shape, dtype)
    try:
        buffer = xp.cuda.alloc_pinned_memory(size)
    except xp.cuda.runtime.CUDARuntimeError as error:
        if error.status != _NO_MEMORY:
            raise
        raise OutOfMemoryError(
            f"The host cannot pin another {format_bytes(size)} of memory."
        ) from None
    return np.frombuffer(buffer, np.uint8, size).view(dtype).reshape(shape)


def is_pinned(xp: Any, array: HostArray) -> bool:
    runtime = xp.cuda.runtime
    return array.size > 0 and (
        runtime.pointerGetAttributes(array.ctypes.data).type == runtime.memoryTypeHost
    )


class Buffers:
    """A pool of pinned buffers of `nbytes` each. They are reused, since pinning stalls the GPU.

    Copies go on the current stream. Offsets count bytes of C-contiguous arrays.
    """

    def __init__(self, backend: Any, nbytes: int) -> None:
        self.nbytes = nbytes
        self._backend, self._cuda = backend, backend.xp.cuda
        self._free: list[Array] = []
        #: Batches of buffers that the GPU may still be reading, each with the event that frees it.
        self._lent: deque[tuple[Any, list[Array]]] = deque()

    def take(self) -> Array:
        while not self._free and self._lent and self._lent[0][0].done:
            self._free += self._lent.popleft()[1]
        if self._free:
            return self._free.pop()
        return self._backend.pinned_empty((self.nbytes,), np.dtype(np.uint8))

    def give_back(self, buffers: list[Array], after: Any = None) -> None:
        """Return buffers to the pool. With an event as `after`, they are reused only after it."""
        if after is None:
            self._free += buffers
        else:
            self._lent.append((after, buffers))

    def backlog(self, most: int) -> Any:
        """The event after which at most `most` batches are in use, or None if it is so now."""
        return self._lent[-most - 1][0] if len(self._lent) > most else None

    def download(self, array: Array, offset: int, host: Array) -> None:
        kind = self._cuda.runtime.memcpyDeviceToHost
        self._copy(host.ctypes.data, array.data.ptr + offset, host.nbytes, kind)

    def upload(self, array: Array, offset: int, host: Array) -> None:
        kind = self._cuda.runtime.memcpyHostToDevice
        self._copy(array.data.ptr + offset, host.ctypes.data, host.nbytes, kind)

    def _copy(self, target: int, source: int, nbytes: int, kind: int) -> None:
        stream = self._cuda.get_current_stream()
        self._cuda.runtime.memcpyAsync(target, source, nbytes, kind, stream.ptr)
