"""The control channel, on which ranks ask what the others are doing and detect deadlocks.

A waiting rank serves it between polls. A watchdog thread serves it while the rank computes.
Deadlock detection follows the wait-for graph: a probe passes from each waiting rank to the rank
that it waits for, until it returns to its origin or reaches a rank that has exited.
"""

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from distrt._layout.formatting import name_ranks
from distrt._layout.world import world
from distrt._transport.connection import IN_TRANSFER, link
from distrt._transport.watchdog.status import NO_ANSWER, Status, stack_of, user_line

_WATCHDOG_PERIOD = 0.2
_SURVEY_SECONDS = 2.0


class AwaitedMessage(NamedTuple):
    """An edge of the wait-for graph: the `number`th message of `peer` with the tag `channel`."""

    peer: int
    channel: int
    number: int


class Control:
    """This rank's end of the control channel. `control` is the only instance.

    A message is the name of an `_on_` method and its arguments. Every use of MPI holds the lock.
    """

    def __init__(self) -> None:
        #: What this rank is doing, once it has waited for a while or reached its exit.
        self.status: Status | None = None
        self.awaited: AwaitedMessage | None = None
        self.exited = False
        #: Why the current wait can never end, once another rank has shown that.
        self.verdict: str | None = None
        #: The headline and the remedy, once a transfer with this rank has failed on another.
        self.peer_failure: tuple[str, str] | None = None
        #: The ranks that have said that they are ending the job.
        self.claims: set[int] = set()
        self._comm: Any = None
        self._lock = threading.RLock()
        self._stop = threading.Event()
        self._watchdog: threading.Thread | None = None
        self._poll: Callable[[], None] | None = None
        self._sending: list[Any] = []
        self._receiving: list[Any] = []
        self._sent: list[int] = []
        self._received = 0
        self._survey = 0
        self._answers: dict[int, Status] = {}

    @property
    def is_open(self) -> bool:
        return self._comm is not None and link.mpi is not None

    def open(self) -> None:
        self._comm = link.comm.Dup()
        self._sent = [0] * world.size
        if link.mpi.Query_thread() == link.mpi.THREAD_MULTIPLE:
            self._watchdog = threading.Thread(target=self._watch, name="distrt", daemon=True)
            self._watchdog.start()

    def stop_watchdog(self) -> None:
        self._stop.set()
        if self._watchdog is not None:
            self._watchdog.join()

    def close(self) -> None:
        """Receive the messages still in flight, as MPI requires. All ranks call this together."""
        expected = sum(self._comm.alltoall(self._sent))
        for _ in range(expected - self._received):
            self._comm.recv()
        link.mpi.Request.Waitall(self._sending + self._receiving)
        self._comm = None

    def serve(self) -> None:
        """Act on the messages that have arrived. Never blocks on another rank."""
        with self._lock:
            # An MPI probe that finds nothing still advances MPI, so a second one may find a
            # message.
            for _ in range(2):
                while (message := self._comm.improbe()) is not None:
                    self._received += 1
                    self._receiving.append(message.irecv())
            arriving, self._receiving = self._receiving, []
            for request in arriving:
                done, content = request.test()
                if done:
                    getattr(self, content[0])(*content[1])
                else:
                    self._receiving.append(request)
            self._sending = [request for request in self._sending if not request.Test()]

    def serve_for(self, seconds: float, until: Callable[[], bool] = bool) -> None:
        deadline = time.monotonic() + seconds
        self.serve()
        while not until() and time.monotonic() < deadline:
            time.sleep(0.005)
            self.serve()

    def survey(self) -> dict[int, Status]:
        """Ask every rank what it is doing, and wait a limited time for the answers."""
        with self._lock:
            self._survey += 1
            self._answers = {world.rank: self._own_status()}
            self._post_to_all(self._on_question, world.rank, self._survey)
        self.serve_for(_SURVEY_SECONDS, until=lambda: len(self._answers) == world.size)
        return {rank: self._answers.get(rank, NO_ANSWER) for rank in range(world.size)}

    def claim(self) -> None:
        """Tell the others that this rank is ending the job."""
        self.claims.add(world.rank)
        self._post_to_all(self._on_claim, world.rank)

    def probe(self, awaited: AwaitedMessage) -> None:
        """Send a probe along the wait-for graph. If it finds a deadlock, `verdict` is set later."""
        self._post(awaited.peer, self._on_probe, [(world.rank, awaited)])

    def check_on(self, peers: tuple[int, ...]) -> None:
        """Ask whether one of `peers` left in the middle of the transfer under way."""
        for peer in peers:
            if peer != world.rank:
                self._post(peer, self._on_check, world.rank)

    def tell_of_failure(self, peers: tuple[int, ...], headline: str, remedy: str) -> None:
        """Tell `peers` that their transfer has failed here, so that they stop waiting for it."""
        for peer in peers:
            if peer != world.rank:
                self._post(peer, self._on_failure, headline, remedy)

    def set_poll(self, poll: Callable[[], None] | None) -> None:
        """Have the watchdog thread call `poll` regularly. An earlier one has ended on return."""
        with self._lock:
            self._poll = poll

    def _watch(self) -> None:
        while not self._stop.wait(_WATCHDOG_PERIOD):
            with self._lock:
                self.serve()
                if self._poll is not None:
                    self._poll()

    def _post(self, peer: int, handler: Callable[..., None], *arguments: Any) -> None:
        with self._lock:
            self._sent[peer] += 1
            self._sending.append(self._comm.isend((handler.__name__, arguments), peer))

    def _post_to_all(self, handler: Callable[..., None], *arguments: Any) -> None:
        for peer in range(world.size):
            if peer != world.rank:
                self._post(peer, handler, *arguments)

    def _own_status(self) -> Status:
        if (status := self.status) is not None:
            return status
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        return Status("is busy", *user_line(frame), stack=stack_of(frame))

    def _on_question(self, asker: int, survey: int) -> None:
        self._post(asker, self._on_answer, world.rank, survey, self._own_status())

    def _on_answer(self, rank: int, survey: int, status: Status) -> None:
        if survey == self._survey:
            self._answers[rank] = status

    def _on_claim(self, rank: int) -> None:
        self.claims.add(rank)
        # This process is about to be killed, and what it has printed would be lost.
        flush_output()

    def _on_probe(self, path: list[tuple[int, AwaitedMessage]]) -> None:
        # Read the state before the count, which the main thread may be increasing. Then a message
        # that is unsent now was also unsent in that state.
        own_awaited, exited = self.awaited, self.exited
        waiter, awaited = path[-1]
        # A busy channel advances whatever the program does, so only its own wait holds it up.
        if awaited.channel in (background := link.background.copy()):
            own_awaited, exited = background[awaited.channel], False
        if link.sent[awaited.channel][waiter] >= awaited.number:
            return
        if exited:
            verdict = f"rank {world.rank} has exited, but rank {waiter} is waiting for it"
            self._post(waiter, self._on_verdict, verdict)
        elif own_awaited is None:
            return
        elif path[0] == (world.rank, own_awaited):
            self.verdict = f"{name_ranks({rank for rank, _ in path})} are waiting for each other"
        elif (world.rank, own_awaited) not in path:
            self._post(own_awaited.peer, self._on_probe, [*path, (world.rank, own_awaited)])

    def _on_check(self, waiter: int) -> None:
        if self.exited and link.refusal is IN_TRANSFER:
            verdict = f"rank {world.rank} has exited in the middle of a transfer"
            self._post(waiter, self._on_verdict, verdict)

    def _on_verdict(self, verdict: str) -> None:
        self.verdict = verdict

    def _on_failure(self, headline: str, remedy: str) -> None:
        self.peer_failure = (headline, remedy)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        # A stream may be closed, broken or replaced by None.
        with contextlib.suppress(Exception):
            stream.flush()


control = Control()
