"""Runs asynchronous transfers on a side stream, ordered against the other work of the GPU."""

import functools
from typing import Any

from distrt._backends import Backend
from distrt._backends.cuda.events import StreamEvent
from distrt._transport.collectives.rounds import Round, Rounds

#: Work that may still be running and has not been joined. Each entry keeps its arrays alive, since
#: CuPy's pool would otherwise reuse the memory on the stream that allocated it.
_unjoined: dict["SideStreamWork", None] = {}


def mark(backend: Backend) -> StreamEvent:
    """Record an event on the current stream. The back end's GPU must be current."""
    return StreamEvent(backend.xp.cuda)


@functools.cache
def _side_stream(backend: Backend) -> Any:
    # With a high priority, its short kernels do not queue behind the long ones of backward.
    return backend.bind(backend.xp.cuda.Stream)(non_blocking=True, priority=-1)


class SideStreamWork:
    """Work on the side stream, which runs after what is on the current stream now.

    `arrays` is any object that keeps the work's arrays alive.
    """

    def __init__(self, backend: Backend, arrays: object) -> None:
        self._backend, self._arrays = backend, arrays
        self._side = _side_stream(backend)
        self._start = backend.bind(mark)(backend)
        self._end: Any = None
        for work in [work for work in _unjoined if work.is_done]:
            del _unjoined[work]

    @property
    def is_done(self) -> bool:
        return self._end is not None and self._end.done

    def run(self, rounds: Rounds) -> Rounds:
        """Yield `rounds`, making the side stream current only while their code runs."""

        def whole() -> Rounds:
            self._side.wait_event(self._start.event)
            yield from rounds
            self._end = mark(self._backend)
            _unjoined[self] = None

        def advance() -> Round | None:
            with self._side:
                return next(steps, None)

        steps = whole()
        yield from iter(self._backend.bind(advance), None)

    def join(self) -> None:
        """Make later work on the current stream follow this. The host does not wait."""
        if self in _unjoined:
            stream = self._backend.bind(self._backend.xp.cuda.get_current_stream)()
            self._backend.bind(stream.wait_event)(self._end.event)
            del _unjoined[self]
        self._arrays = None
