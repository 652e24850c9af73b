"""What is in a rank's memory when it is fullest."""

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

#: A ledger that has seen more allocations and releases than this forgets their order.
_MOST_CHANGES = 1_000_000

Shape = tuple[int, ...]
#: The bytes that one of the running rank's allocations would have on some rank.
Size = Callable[[Allocation], int]


@dataclass(slots=True, eq=False)
class Record:
    """An allocation, and what has been found out about it."""

    allocation: Allocation
    #: Blocks are numbered in the order in which they are made.
    number: int
    #: One of `USES`, or None until it is seen in such a role.
    use: str | None = None


class Peak(NamedTuple):
    """The fullest moment of a stretch of the run."""

    nbytes: int
    records: list[Record]
    #: Blocks with lower numbers were made before the stretch.
    first_number: int


class MemoryTracker:
    """The allocations on one type of device."""

    def __init__(self) -> None:
        self.live: dict[Allocation, Record] = {}
        self.is_used = False
        self._numbers = itertools.count()
        self._total = 0
        #: A block stands for its making and then for its release, and None ends a stretch.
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
        # A copy, since the garbage collector may release a block at any moment.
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
        """The peak of each stretch, had the same blocks come and gone with other sizes."""
        assert self._changes is not None
        other, peaks = MemoryTracker(), []
        resized: dict[Record, Allocation] = {}
        originals: dict[Record, Record] = {}
        for record in self._changes.copy():
            if record is None:
                peak = other.end_interval()
                # Both ledgers have counted the same blocks and stretches, so their numbers agree.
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
    """What is not known to be a tensor's shard, such as a kernel's scratch, keeps its size."""
    of_spec = functools.cache(functools.partial(shard_bytes, rank=rank))
    return lambda allocation: of_spec(allocation.spec) if allocation.spec else allocation.nbytes


def canonical_shape(shape: Shape) -> Shape:
    """What a shape has in common with its transposes."""
    return tuple(sorted(size for size in shape if size != 1))


def by_use(
    step: list[Peak], gradient_keys: Collection[tuple[Shape, int]], size: Size
) -> dict[str, int]:
    """The bytes at the highest of the peaks of a step, which add up to it.

    A gradient that has yet to be summed over ranks or micro-batches is not a `.grad`, and a graph
    replays its work without saying what it is for. So it is known by its outline and its bytes.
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
