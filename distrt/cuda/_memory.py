"""How much of a GPU's memory this process uses."""

from __future__ import annotations

from collections.abc import Callable
from operator import methodcaller

from distrt._backends.cuda import gpus
from distrt._backends.cuda.memory import MemoryTracker, Usage
from distrt.cuda._devices import GpuLike, backend_named

_NOW, _PEAKS = methodcaller("now"), methodcaller("peaks")


def memory_allocated(device: GpuLike = None) -> int:
    """The bytes in tensors and in the pools of `nn.Graph`s. Each is rounded up to 512.

    >>> flow.cuda.memory_allocated() % 512
    0
    """
    return _usage("memory_allocated", device, _NOW).allocated


def max_memory_allocated(device: GpuLike = None) -> int:
    """The highest `memory_allocated` since the start, or since `reset_peak_memory_stats`.

    >>> flow.cuda.max_memory_allocated() >= flow.cuda.memory_allocated()
    True
    """
    return _usage("max_memory_allocated", device, _PEAKS).allocated


def memory_reserved(device: GpuLike = None) -> int:
    """The bytes taken from the driver: those that are allocated, and those kept for reuse.

    >>> flow.cuda.memory_reserved() >= flow.cuda.memory_allocated()
    True
    """
    return _usage("memory_reserved", device, _NOW).reserved


def max_memory_reserved(device: GpuLike = None) -> int:
    """The highest `memory_reserved` since the start, or since `reset_peak_memory_stats`.

    >>> flow.cuda.max_memory_reserved() >= flow.cuda.memory_reserved()
    True
    """
    return _usage("max_memory_reserved", device, _PEAKS).reserved


def _usage(op: str, device: GpuLike, measure: Callable[[MemoryTracker], Usage]) -> Usage:
    if device is None and not gpus.gpu_count():
        return Usage()
    backend = backend_named(op, device)
    return backend.bind(measure)(backend.memory_tracker)


def reset_peak_memory_stats(device: GpuLike = None) -> None:
    """Start both peaks anew from the present values.

    >>> if flow.cuda.is_available():
    ...     flow.cuda.reset_peak_memory_stats()
    """
    backend = backend_named("reset_peak_memory_stats", device)
    backend.bind(backend.memory_tracker.reset_peaks)()


def mem_get_info(device: GpuLike = None) -> tuple[int, int]:
    """The free and the total bytes of a GPU, as its driver counts them over all processes.

    >>> if flow.cuda.is_available():
    ...     free, total = flow.cuda.mem_get_info()
    """
    backend = backend_named("mem_get_info", device)
    free, total = backend.bind(backend.xp.cuda.runtime.memGetInfo)()
    return free, total


def empty_cache() -> None:
    """Give the memory that is kept for reuse back to the driver, for other processes to have.

    >>> flow.cuda.empty_cache()
    """
    for backend in set(gpus.in_use.values()):
        backend.bind(backend.memory_tracker.empty_cache)()
