"""Capturing kernels as CUDA graphs, whose memory comes from a private pool."""

from __future__ import annotations

import dataclasses
import gc
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from distrt._backends.base import Array, Backend
from distrt._backends.cuda import switches
from distrt._backends.cuda.fixed_addresses import FixedAddresses
from distrt._backends.graph_pool import CaptureError, GraphPool

if TYPE_CHECKING:
    from distrt._backends.context import KernelContext

_settings = operator.attrgetter(*(field.name for field in dataclasses.fields(switches.Settings)))


class _Blocks:
    """The allocator behind a private pool. It takes blocks from the ordinary one, and keeps them.

    The capture can then reuse the blocks that an uncaptured run left in the cache, and the memory
    counters see them. They are kept because CuPy trims a pool that runs out of memory, even while
    graphs still write to it.
    """

    def __init__(self, cuda: Any) -> None:
        self._allocate, self._stream = cuda.get_allocator(), cuda.get_current_stream()
        self.taken: list[Any] = []

    def __call__(self, nbytes: int) -> Any:
        # The cache is kept by stream, and this is the stream on which the graphs will run.
        with self._stream:
            self.taken.append(self._allocate(nbytes))
        return self.taken[-1]


class CudaGraphPool(GraphPool):
    """The `GraphPool` of a GPU. Create it while that GPU is the current one."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._xp = backend, backend.xp
        cuda = self._xp.cuda
        # The default stream cannot be captured, and a blocking one would tie it to the capture.
        self._stream = cuda.Stream(non_blocking=True)
        self._blocks = _Blocks(cuda)
        self._pool = cuda.MemoryPool(self._blocks)
        self._fixed = FixedAddresses(cuda)
        weakref.finalize(self, _release, backend, self._pool, self._blocks).atexit = False

    @contextmanager
    def _current(self) -> Iterator[None]:
        cuda, index = self._xp.cuda, self._backend.device.index
        with cuda.Device(index), self._stream, cuda.using_allocator(self._pool.malloc):
            yield

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        try:
            with self._current(), _without_collection(), _without_uploads(self._xp):
                graph = self._captured(work)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
        else:
            return self._backend.bind(_Graph(graph, self).launch)
        # Outside the handler, so that the first error's frames let go of the pool's arrays.
        raise CaptureError(reason)

    def _captured(self, work: Callable[[], object]) -> Any:
        self._stream.begin_capture()
        try:
            work()
        except BaseException:
            # This takes the stream out of capture, and then raises if the capture was spoiled.
            with suppress(RuntimeError):
                self._stream.end_capture()
            raise
        return self._stream.end_capture()

    def empty_like(self, array: Array, order: str) -> Array:
        with self._current():
            return self._xp.empty_like(array, order=order)

    def borrowed(self, array: Array) -> Array:
        if array.size == 0:
            return array
        cuda, block, index = self._xp.cuda, array.data.mem, self._backend.device.index
        # `may_share_memory` compares the blocks' addresses first, so the block stays the same.
        memory = cuda.UnownedMemory(block.ptr, block.size, self, index)
        pointer = cuda.MemoryPointer(memory, array.data.ptr - block.ptr)
        with cuda.Device(index):
            return self._xp.ndarray(array.shape, array.dtype, pointer, array.strides)

    def addresses(self, arrays: Sequence[Array]) -> Hashable:
        return tuple([(array.data.ptr, array.strides) for array in arrays])

    def fixing_addresses(
        self, results: Callable[[], Iterable[Array]]
    ) -> AbstractContextManager[None]:
        return self._fixed.running(results)

    def conditions(self) -> Hashable:
        return tuple(_settings(switches.settings))

    def can_capture(self, op: Any, ctx: KernelContext) -> bool | None:
        if self._backend.tuned_kernel(op, ctx) is not None:
            return True
        return False if op.waits_for_device else None


class _Graph:
    """A CUDA graph with a reference to its pool, which CuPy's graph would not keep alive."""

    def __init__(self, graph: Any, pool: CudaGraphPool) -> None:
        self._graph, self._pool = graph, pool

    def launch(self) -> None:
        self._graph.launch()


def _release(backend: Backend, pool: Any, blocks: _Blocks) -> None:
    """Free a pool. No wait is needed: a block's next user is queued behind the last launch."""
    backend.bind(pool.free_all_blocks)()
    blocks.taken.clear()


@contextmanager
def _without_uploads(xp: Any) -> Iterator[None]:
    """Forbid uploads. CuPy reuses their pinned source at once, so a replay would read garbage."""
    allocate, capturing = xp.get_default_pinned_memory_pool().malloc, threading.get_ident()

    def guarded(nbytes: int) -> Any:
        if threading.get_ident() == capturing:
            raise CaptureError("a host array was uploaded")
        return allocate(nbytes)

    xp.cuda.set_pinned_memory_allocator(guarded)
    try:
        yield
    finally:
        xp.cuda.set_pinned_memory_allocator(allocate)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Pause garbage collection, since freeing device memory synchronises and spoils a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
