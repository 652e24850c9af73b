"""CUDA events that the host can poll without blocking."""

from __future__ import annotations

from typing import Any

#: cudaErrorNotReady.
_NOT_READY = 600


def is_complete(cuda: Any, event: Any) -> bool:
    """Poll `event`. Raises if a kernel has failed, where CuPy's `Event.done` would stay false."""
    status = cuda.runtime.eventQuery(event.ptr)
    if status and status != _NOT_READY:
        raise cuda.runtime.CUDARuntimeError(status)
    return not status


class StreamEvent:
    """An event that is recorded on the current stream when it is created."""

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self.event = cuda.Event(disable_timing=True)
        self.event.record(cuda.get_current_stream())

    @property
    def done(self) -> bool:
        return is_complete(self._cuda, self.event)
