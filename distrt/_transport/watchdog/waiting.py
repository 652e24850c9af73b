"""The polling loop in which a rank waits for others, with its deadlock checks and timeout."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from distrt._layout.formatting import name_ranks
from distrt._layout.world import world
from distrt._transport.connection import link
from distrt._transport.watchdog.control import AwaitedMessage, control
from distrt._transport.watchdog.failure import end_stuck_job, remove_report, say, write_report
from distrt._transport.watchdog.status import (
    Status,
    current_scope,
    stack_of,
    tabulate,
    user_line,
)

#: How long a wait polls without sleeping, unless the caller expects data to be flowing.
_SPIN_SECONDS = 0.005
#: A sleep is this fraction of the wait so far, which bounds the time lost to oversleeping.
_SLEEP_FRACTION = 1 / 32
_LONGEST_SLEEP = 0.01
#: A wait that lasts this long is made known to the other ranks and to the launcher.
_LONG_WAIT = 0.2
_PROBE_PERIOD = 0.5

SAME_CALLS = (
    "Every rank must make the same calls on global tensors, in the same order. Look for a branch "
    "on the rank or on local data, or a loop that is longer on some ranks."
)


def wait(
    done: Callable[[], object],
    description: str,
    ranks: tuple[int, ...],
    awaited: AwaitedMessage | None = None,
    spin: float = _SPIN_SECONDS,
) -> None:
    """Poll until `done()`. End the job on a deadlock or a timeout.

    Args:
        done: Tests whether the wait is over.
        description: Names the transfer in reports.
        ranks: The ranks that take part.
        awaited: The message to wait for, if its sender may be anywhere in its program. None if
            all of `ranks` are known to be in this transfer.
        spin: Seconds to poll without sleeping. MPI moves data only while it is polled.
    """
    for _ in range(link.spins):
        if done():
            return
    start = time.monotonic()
    long_wait = None
    try:
        while not done():
            if link.background:
                link.advance_background()
            waited = time.monotonic() - start
            if waited < spin:
                os.sched_yield()
            else:
                pause(waited - spin)
            if waited > _LONG_WAIT:
                long_wait = long_wait or _LongWait(status_here(description, ranks), awaited)
                long_wait.poll(waited)
    finally:
        if awaited is not None:
            link.waited += time.monotonic() - start
        if long_wait is not None:
            long_wait.end()


@contextlib.contextmanager
def watched(description: str, ranks: tuple[int, ...]) -> Iterator[None]:
    """Give a library call that may block on `ranks` the checks and the timeout of `wait`.

    The watchdog thread makes the checks, so the call must release the GIL.
    """
    start, thread = time.monotonic(), threading.get_ident()
    long_wait = None

    def poll() -> None:
        nonlocal long_wait
        if (waited := time.monotonic() - start) > _LONG_WAIT:
            if long_wait is None:
                frame = sys._current_frames()[thread]
                status = Status(description, *user_line(frame), group=ranks, stack=stack_of(frame))
                long_wait = _LongWait(status, None)
            long_wait.poll(waited)

    control.set_poll(poll)
    try:
        yield
    finally:
        control.set_poll(None)
        if long_wait is not None:
            long_wait.end()


def pause(waited: float) -> None:
    """Sleep for a time that grows with the time waited so far."""
    time.sleep(min(waited * _SLEEP_FRACTION, _LONGEST_SLEEP))


def status_here(description: str, ranks: tuple[int, ...]) -> Status:
    """The status of this thread, which is in the transfer that `description` names."""
    # Take the caller's frame. A reference to this one would be a cycle, which would keep the
    # stack's tensors alive until garbage collection.
    frame = sys._getframe(1)
    return Status(description, *user_line(frame), current_scope(), ranks, stack_of(frame))


def hash_seed_advice() -> str:
    """A last line for a report of divergence, if the order of a set could be its cause."""
    if not link.hash_seeds_differ:
        return ""
    return (
        "\nThese ranks also have different hash seeds, so a loop over a set of strings takes a "
        "different order on each. Set PYTHONHASHSEED=0 for all of them, as `distrt run` does."
    )


def end_diverged_job(verdict: str) -> NoReturn:
    end_stuck_job(f"the ranks have diverged: {verdict}", SAME_CALLS + hash_seed_advice())


class _LongWait:
    """Publishes a long wait, probes for deadlock, and warns or times out."""

    def __init__(self, status: Status, awaited: AwaitedMessage | None) -> None:
        description, ranks = status.activity, status.group
        self._ranks = ranks
        self._awaited = awaited
        self._status = status._replace(activity=f"waits in {description}")
        self._next_service = self._next_probe = 0.0
        self._warned = False
        # A step of an async channel may wait inside another wait.
        self._outer = control.status, control.awaited
        control.status, control.awaited = self._status, awaited
        peers = [awaited.peer] if awaited else [rank for rank in ranks if rank != world.rank]
        self._report = f"waiting-{world.rank}.txt"
        line = f"waiting for {name_ranks(peers)} in {description} at {self._status.place}\n"
        write_report(self._report, line)

    def poll(self, waited: float) -> None:
        if waited < self._next_service:
            return
        self._next_service = waited + 0.02
        control.serve()
        if control.peer_failure is not None:
            end_stuck_job(*control.peer_failure)
        if control.verdict is not None:
            end_diverged_job(control.verdict)
        if waited > link.timeout:
            end_stuck_job(
                f"timed out: rank {world.rank} has waited {link.timeout:g} s for other ranks",
                "If they are only slow, raise DISTRT_TIMEOUT (distrt run --timeout).",
                stacks=True,
            )
        if waited > self._next_probe:
            self._next_probe = waited + max(_PROBE_PERIOD, min(waited / 8, 2.0))
            if self._awaited is None:
                control.check_on(self._ranks)
            else:
                control.probe(self._awaited)
        if waited > link.warn_after and not self._warned:
            self._warned = True
            self._say_who_is_missing()

    def end(self) -> None:
        control.status, control.awaited = self._outer
        control.verdict = None
        remove_report(self._report)

    def _say_who_is_missing(self) -> None:
        statuses = control.survey()
        present = [rank for rank in self._ranks if statuses[rank].group == self._ranks]
        missing = {rank: statuses[rank] for rank in self._ranks if rank not in present}
        if missing and world.rank == min(present):
            shown = {rank: statuses[rank] for rank in self._ranks}
            say(
                f"distrt: still waiting for {name_ranks(missing)} after {link.warn_after:g} s. "
                f"The job ends if the wait reaches {link.timeout:g} s.\n{tabulate(shown)}"
            )
