"""Adds kernels and transfers up to the time of a step, including overlap and waiting for peers."""

from __future__ import annotations

import bisect
import time
from array import array
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

#: A background transfer is taken to have started at most about this many kernels ago.
_REMEMBERED = 100_000


class Clock:
    """One rank's simulated time, assuming that it never waits for another rank."""

    def __init__(self) -> None:
        self.now = 0.0
        self.computing = 0.0
        #: The total time of blocking transfers. Those in the background pause meanwhile, so the
        #: times below leave it out.
        self._blocked = 0.0
        self._links_free_at = 0.0
        #: Samples of real and of simulated time, to convert the start of a transfer.
        self._moments, self._readings = array("d", [0]), array("d", [0])

    def compute(self, seconds: float) -> None:
        self.computing += seconds
        self._advance_to(self.now + seconds)

    def transfer(
        self, seconds: float, background_since: float | None = None, occupied: float = 0.0
    ) -> None:
        """Add a transfer. Transfers use the links one at a time.

        An asynchronous one is added when it is awaited, with the real time at which it was started.
        It has held up the kernels beside it for `occupied` of its seconds.
        """
        if background_since is None:
            self._blocked += seconds
            self._advance_to(self.now + seconds)
            return
        start = self._readings[max(bisect.bisect(self._moments, background_since) - 1, 0)]
        self._links_free_at = max(start, self._links_free_at) + seconds
        self._advance_to(max(self.now + occupied, self._links_free_at + self._blocked))

    def _advance_to(self, now: float) -> None:
        self.now = now
        if len(self._moments) > 2 * _REMEMBERED:
            del self._moments[:_REMEMBERED], self._readings[:_REMEMBERED]
        self._moments.append(time.perf_counter())
        self._readings.append(now - self._blocked)


class SyncPoint(NamedTuple):
    """A blocking transfer, which starts when all of its ranks have reached it."""

    #: Identifies the transfer, and is the same on all of its ranks.
    key: Hashable
    #: When the rank reaches it, by its own clock, from the start of the step.
    arrival: float


def waiting_times(ranks: Sequence[Sequence[SyncPoint]]) -> list[float]:
    """The total time that each rank waits for the others. In a pipeline, that is the bubble."""
    queues = [_numbered(sync_points)[::-1] for sync_points in ranks]
    expected = Counter(point.key for queue in queues for point in queue)
    waited = [0.0] * len(ranks)
    present: dict[Hashable, dict[int, float]] = {}
    moving = list(range(len(ranks)))

    def release(key: Hashable) -> None:
        arrivals = present.pop(key)
        start = max(arrivals.values())
        for rank, arrival in arrivals.items():
            waited[rank] += start - arrival
        expected[key] -= len(arrivals)
        moving.extend(arrivals)

    while moving or present:
        if not moving:
            # Unrelated transfers with equal keys have made a cycle. Release the earliest one.
            release(min(present, key=lambda key: max(present[key].values())))
        elif queues[rank := moving.pop()]:
            key, arrival = queues[rank].pop()
            present.setdefault(key, {})[rank] = arrival + waited[rank]
            if len(present[key]) == expected[key]:
                release(key)
    return waited


def _numbered(sync_points: Sequence[SyncPoint]) -> list[SyncPoint]:
    """Make the keys unique by numbering the repeats of each."""
    seen: Counter[Hashable] = Counter()
    numbered = []
    for key, arrival in sync_points:
        seen[key] += 1
        numbered.append(SyncPoint((key, seen[key]), arrival))
    return numbered
