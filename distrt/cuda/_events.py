"""CUDA events, which mark a point in a GPU's queue of work for waiting and for timing."""

from __future__ import annotations

from typing import Any

from distrt._backends.cuda import CudaBackend
from distrt._backends.cuda.events import is_complete
from distrt._core.tasks import refuse_while_recording
from distrt.cuda._devices import backend_named


class Event:
    """A point in the work of the GPU on which it is first recorded.

    With `blocking`, a thread that waits for it sleeps instead of spinning.

    >>> start, end = flow.cuda.Event(enable_timing=True), flow.cuda.Event(enable_timing=True)
    >>> if flow.cuda.is_available():
    ...     start.record()
    ...     end.record()
    ...     end.synchronize()
    ...     milliseconds = start.elapsed_time(end)
    """

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        if interprocess:
            raise NotImplementedError("Event: interprocess=True is not supported.")
        self._is_timed, self._blocks = enable_timing, blocking
        self._backend: CudaBackend | None = None
        self._event: Any = None

    def record(self, stream: None = None) -> None:
        """Record the event after the work that has been queued so far."""
        _check_stream("record", stream)
        refuse_while_recording("Event.record", "marks a time", "Do this around the graph's call.")
        backend = backend_named("Event.record", None)
        if self._backend is None:
            create = backend.bind(backend.xp.cuda.Event)
            self._event = create(block=self._blocks, disable_timing=not self._is_timed)
            self._backend = backend
        elif backend.device != self._backend.device:
            raise RuntimeError(
                f"Event.record: the event belongs to {self._backend.device}, but the current GPU "
                f"is {backend.device}. Make another event."
            )
        backend.bind(self._event.record)()

    def query(self) -> bool:
        """Whether the GPU has reached the event. One that was never recorded counts as reached."""
        backend = self._backend
        return backend is None or backend.bind(is_complete)(backend.xp.cuda, self._event)

    def synchronize(self) -> None:
        """Wait until the GPU has reached the event."""
        if self._backend is None or self.query():
            return
        if self._backend.before_host_read is not None:
            self._backend.before_host_read()
        self._backend.bind(self._event.synchronize)()

    def wait(self, stream: None = None) -> None:
        """Make the current GPU's later work wait for the event. The host does not wait."""
        _check_stream("wait", stream)
        if self._backend is not None:
            backend = backend_named("Event.wait", None)
            backend.bind(lambda: backend.xp.cuda.get_current_stream().wait_event(self._event))()

    def elapsed_time(self, end_event: Event) -> float:
        """The milliseconds from this event to `end_event`. The GPU must have reached both."""
        if not isinstance(end_event, Event):
            raise TypeError(f"elapsed_time: expected an Event, not {type(end_event).__name__}.")
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("elapsed_time: make both events with enable_timing=True.")
        if self._backend is None or end_event._backend is None:
            raise ValueError("elapsed_time: record both events first.")
        if self._backend.device != end_event._backend.device:
            raise RuntimeError(
                f"elapsed_time: the events are on {self._backend.device} and "
                f"{end_event._backend.device}. Record both on one GPU."
            )
        if not (self.query() and end_event.query()):
            raise RuntimeError(
                "elapsed_time: the GPU has not reached both events. Call end_event.synchronize()."
            )
        return self._backend.bind(self._backend.xp.cuda.get_elapsed_time)(
            self._event, end_event._event
        )


def _check_stream(op: str, stream: object) -> None:
    if stream is not None:
        raise TypeError(f"Event.{op}: each GPU has one stream, so leave `stream` out.")
