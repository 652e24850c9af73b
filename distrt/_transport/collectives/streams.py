"""Ordering a transfer against the other work of a GPU."""

import functools
from typing import Any

from distrt._backends import Array, Backend
from distrt._backends.cuda.events import StreamEvent
from distrt._transport.collectives.rounds import Round, Rounds

#: Errands that the GPU may not have ended and that nobody has joined. They hold their arrays,
#: which CuPy's pool would otherwise hand to new work on the stream that made them.
_unjoined: dict["SideStreamWork", None] = {}


def mark(backend: Backend) -> StreamEvent:
    """The back end's GPU must be current."""
    return StreamEvent(backend.xp.cuda)


@functools.cache
def _side_stream(backend: Backend) -> Any:
    # With a high priority, its short kernels do not queue behind the blocks of backward's.
    return backend.bind(backend.xp.cuda.Stream)(non_blocking=True, priority=-1)


class SideStreamWork:
    """Work on `array` beside the current stream, which follows only what is on that stream now."""

    def __init__(self, backend: Backend, array: Array) -> None:
        self._backend, self._array = backend, array
        self._side = _side_stream(backend)
        self._start = backend.bind(mark)(backend)
        self._end: Any = None
        for work in [work for work in _unjoined if work.is_done]:
            del _unjoined[work]

    @property
    def is_done(self) -> bool:
        return self._end is not None and self._end.done

    def run(self, rounds: Rounds) -> Rounds:
        """`rounds`, with the side stream current only while their own code runs."""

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
        self._array = None
