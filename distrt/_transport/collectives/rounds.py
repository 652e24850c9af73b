"""Transfers as generators, so that the same code serves blocking and asynchronous calls.

The generator starts messages or GPU work, and yields a `Round` for what it must wait for. A
blocking call waits for each round at once. An async channel tests it at each `progress()`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from distrt._transport.collectives import wire
from distrt._transport.connection import DATA, link
from distrt._transport.interface import PeerArrays
from distrt._transport.watchdog.control import AwaitedMessage
from distrt._transport.watchdog.waiting import wait


class Round(NamedTuple):
    """What a transfer waits for before its next step: MPI requests or a GPU event."""

    #: Requests for messages whose senders may be anywhere in their programs.
    receives: Sequence[tuple[AwaitedMessage, Any]] = ()
    #: Requests that complete without more help from other ranks, once `receives` have.
    requests: Sequence[Any] = ()
    nbytes: int = 0
    #: A `StreamEvent` in a GPU's work.
    event: Any = None

    def is_over(self) -> bool:
        if self.event is not None:
            return self.event.done
        arrived = all(request.Test() for _, request in self.receives)
        return arrived and all(request.Test() for request in self.requests)

    def wait(self, description: str, ranks: tuple[int, ...]) -> None:
        spin = wire.spin_seconds(self.nbytes)
        if self.event is not None:
            wait(self.is_over, description, ranks, None, spin)
        for awaited, request in self.receives:
            wait(request.Test, description, ranks, awaited, spin)
        for request in self.requests:
            wait(request.Test, description, ranks, None, spin)


Rounds = Iterator[Round]
#: Starts the messages of a send list and a receive list. No array is empty.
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
