"""Finds a rank's peak memory, and divides it into parameters, gradients and other uses.

The run is divided into intervals, each of which ends with an optimizer's step.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from distrt._backends.meta.events import Allocation
from distrt._layout.spec import Spec

USES = ("parameters", "gradients", "optimizer_state", "activations", "other")

#: After this many allocations and releases a tracker drops its history, and cannot replay.
_MOST_CHANGES = 1_000_000

Shape = tuple[int, ...]
#: Gives the size that an allocation of the running rank would have on some rank.
Size = Callable[[Allocation], int]


@dataclass(slots=True, eq=False)
class Record:
    """An allocation, and what it is known to be used for."""

    allocation: Allocation
    #: Records are numbered in order of allocation.
    number: int
    #: One of `USES`, or None until it is seen in such a role.
    use: str | None = None


class Peak(NamedTuple):
    """The moment of highest memory use in one interval."""

    nbytes: int
    records: list[Record]
    #: Records with lower numbers were allocated before the interval.
    first_number: int


class MemoryTracker:
    """Tracks the live allocations on one type of device, and the peak of each interval."""

    def __init__(self) -> None:
        self.live: dict[Allocation, Record] = {}
        self.is_used = False
        self._numbers = itertools.count()
        self._total = 0
        #: The history. A record appears at its allocation and again at its release, and None ends
        #: an interval.
        self._changes: list[Record | None] | None = []
        self._begin_interval()

    def _begin_interval(self) -> None:
        self._first_number = self._peak_number = next(self._numbers)
        self._peak = self._total
        self._released_since_peak: list[Record] = []

    def add(self, allocation: Allocation) -> None:
        record = Record(allocation, next(self._numbers))
        self.live[allocation], self.is_used = record, True
        self._total += allocation.nbytes
        self._note(record)
        if self._total > self._peak:
            self._peak, self._peak_number = self._total, record.number
            self._released_since_peak = []

    def remove(self, allocation: Allocation) -> None:
        record = self.live.pop(allocation)
        self._total -= allocation.nbytes
        self._note(record)
        if record.number <= self._peak_number:
            self._released_since_peak.append(record)

    def end_interval(self) -> Peak:
        # Copy, since the garbage collector may release an allocation at any moment.
        kept = [
            record for record in self.live.copy().values() if record.number <= self._peak_number
        ]
        records = list({*kept, *self._released_since_peak})
        peak = Peak(self._peak, records, self._first_number)
        self._note(None)
        self._begin_interval()
        return peak

    def _note(self, change: Record | None) -> None:
        if self._changes is not None:
            self._changes.append(change)
            if len(self._changes) > _MOST_CHANGES:
                self._changes = None

    @property
    def can_replay(self) -> bool:
        return self._changes is not None

    def replay(self, size: Size) -> list[Peak]:
        """The peak of each interval if the allocations had other sizes, such as another rank's."""
        assert self._changes is not None
        other, peaks = MemoryTracker(), []
        resized: dict[Record, Allocation] = {}
        originals: dict[Record, Record] = {}
        for record in self._changes.copy():
            if record is None:
                peak = other.end_interval()
                # Both trackers have counted the same records and intervals, so their numbers agree.
                peaks.append(peak._replace(records=[originals[each] for each in peak.records]))
            elif record in resized:
                other.remove(resized.pop(record))
            else:
                allocation = Allocation(size(record.allocation), record.allocation.device_type)
                other.add(allocation)
                resized[record], originals[other.live[allocation]] = allocation, record
        return peaks


def shard_bytes(spec: Spec, rank: int) -> int:
    box = spec.layout.box(spec.shape, rank)
    return 0 if box is None else math.prod(map(len, box)) * spec.dtype.itemsize


def size_on(rank: int) -> Size:
    """The sizes on `rank`. Memory that is not known to be a shard, like scratch, keeps its size."""
    of_spec = functools.cache(functools.partial(shard_bytes, rank=rank))
    return lambda allocation: of_spec(allocation.spec) if allocation.spec else allocation.nbytes


def canonical_shape(shape: Shape) -> Shape:
    """The sorted sizes other than 1, which a shape has in common with its transposes."""
    return tuple(sorted(size for size in shape if size != 1))


def by_use(
    step: list[Peak], gradient_keys: Collection[tuple[Shape, int]], size: Size
) -> dict[str, int]:
    """Divide the highest peak of a step into `USES`.

    A gradient that has yet to be summed over ranks or micro-batches is not a `.grad`, and a graph's
    replay does not label its buffers. Such gradients are recognised by `gradient_keys`: their
    canonical shape and their size in bytes.
    """
    totals = dict.fromkeys(USES, 0)
    for record in max(step, key=lambda peak: peak.nbytes).records:
        if record.use is not None:
            use = record.use
        elif record.number < step[0].first_number:
            use = "other"
        elif (canonical_shape(record.allocation.shape), record.allocation.nbytes) in gradient_keys:
            use = "gradients"
        else:
            use = "activations"
        totals[use] += size(record.allocation)
    return totals
