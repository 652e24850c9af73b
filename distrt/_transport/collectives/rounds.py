"""A transfer as a series of waits, so that one piece of code serves in front and in the background.

Such a transfer is a generator. It starts messages or work on a GPU, and yields what it must wait
for. A blocking call waits at once, and a lane looks again whenever it is poked.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from distrt._transport.collectives import wire
from distrt._transport.connection import DATA, link
from distrt._transport.interface import PeerArrays
from distrt._transport.watchdog.control import AwaitedMessage
from distrt._transport.watchdog.waiting import wait


class Round(NamedTuple):
    #: Requests for messages whose senders may be anywhere in their programs.
    receives: Sequence[tuple[AwaitedMessage, Any]] = ()
    #: Requests that need nothing more from other ranks once those messages have come.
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
#: Starts the messages for (sends, receives): arrays that are not empty, at most one per peer.
Post = Callable[[PeerArrays, PeerArrays], Round]


def post_now(sends: PeerArrays, receives: PeerArrays) -> Round:
    """The `Post` for ranks that are all inside one blocking transfer."""
    requests, nbytes = [], 0
    for post, arrays in ((link.comm.Irecv, receives), (link.comm.Isend, sends)):
        for peer, array in arrays:
            nbytes += array.nbytes
            requests += [post((chunk, link.mpi.BYTE), peer, DATA) for chunk in wire.chunks(array)]
    return Round((), requests, nbytes)


def run_now(rounds: Rounds, description: str, ranks: tuple[int, ...]) -> None:
    for step in rounds:
        try:
            step.wait(description, ranks)
        except BaseException:
            link.abandoned.append((step, rounds))
            raise
