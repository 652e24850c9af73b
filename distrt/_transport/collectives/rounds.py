"""Transfers as generators, so that the same code serves blocking and asynchronous calls.

The generator starts messages or GPU work, and yields a `Round` for what it must wait for. A
blocking call waits for each round at once. An async channel tests it whenever it is polled.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from distrt._transport.collectives import wire
from distrt._transport.connection import DATA, link
from distrt._transport.interface import PeerArrays
from distrt._transport.watchdog.control import AwaitedMessage
from distrt._transport.watchdog.waiting import wait


class Round(NamedTuple):
    """What a transfer waits for before its next step: MPI requests, a GPU event or a turn."""

    #: Requests for messages whose senders may be anywhere in their programs.
    receives: Sequence[tuple[AwaitedMessage, Any]] = ()
    #: Requests that are sure to complete, since the peers are in this transfer.
    requests: Sequence[Any] = ()
    nbytes: int = 0
    #: A `StreamEvent` in a GPU's work.
    event: Any = None
    #: Any other test. Once it is true, it stays so.
    condition: Callable[[], bool] | None = None

    def is_over(self) -> bool:
        if self.event is not None:
            return self.event.done
        return self.have_messages_moved() if self.condition is None else self.condition()

    def have_messages_moved(self) -> bool:
        # A request is false once a test has found it complete.
        arrived = all(request.Test() for _, request in self.receives if request)
        return arrived and all(request.Test() for request in self.requests if request)

    def awaited(self) -> AwaitedMessage | None:
        """The first message that had not arrived at the last test."""
        return next((message for message, request in self.receives if request), None)

    def wait(self, description: str, ranks: tuple[int, ...]) -> None:
        spin = wire.spin_seconds(self.nbytes)
        if self.event is not None or self.condition is not None:
            wait(self.is_over, description, ranks, None, spin)
        for awaited, request in self.receives:
            wait(request.Test, description, ranks, awaited, spin)
        for request in self.requests:
            wait(request.Test, description, ranks, None, spin)


Rounds = Iterator[Round]
#: Starts the messages of a send list and a receive list. An empty array makes no message.
Post = Callable[[PeerArrays, PeerArrays], Round]


def post_now(sends: PeerArrays, receives: PeerArrays) -> Round:
    """The `Post` of a blocking transfer."""
    requests, nbytes = [], 0
    for post, arrays in ((link.comm.Irecv, receives), (link.comm.Isend, sends)):
        for peer, array in arrays:
            nbytes += array.nbytes
            requests += [post((chunk, link.mpi.BYTE), peer, DATA) for chunk in wire.chunks(array)]
    return Round((), requests, nbytes)


def run_now(rounds: Rounds, description: str, ranks: tuple[int, ...]) -> None:
    """Run a transfer to its end, waiting for each round."""
    for step in rounds:
        try:
            step.wait(description, ranks)
        except BaseException:
            link.abandoned.append((step, rounds))
            raise
