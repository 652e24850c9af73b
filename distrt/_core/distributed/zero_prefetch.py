"""ZeRO stage 3's prefetching: gathers parameters in buckets, ahead of the ops that use them.

A pass is a run of gathers on one placement. It ends when the program turns from forward to backward
or back, or makes a gather with which a pass has begun before. The next pass that begins with the
same gather is expected to go on in the same way. Its gathers are divided into buckets, and each
bucket travels while the ops of the one before it run.

A wrong guess costs only time. An op whose operand has not been prefetched, or has been written
since, gathers it as usual. A graph's replay comes through here too, so it needs no pass of its own.

The ranks of a placement see the same gathers in the same order, and nothing else decides what is
sent: neither timing, nor whether a parameter has been garbage collected. One rank may write to its
shard alone, though. So the ranks ask each other about writes in the first pass that prefetches an
operand, and go on asking if there was one.
"""

from __future__ import annotations

import bisect
import math
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Container, Hashable, Sequence
from typing import NamedTuple

from distrt import _transport as transport
from distrt._backends import Array, Kernel, backend_for
from distrt._backends.plans import plan_cache
from distrt._core.distributed import buckets, zero
from distrt._core.distributed.zero_collectives import Started, ZeroCollectives
from distrt._core.executor import EAGER
from distrt._core.state import override, state
from distrt._core.tensor import Tensor, storage_of
from distrt._core.tensor.storage import Memory, Storage
from distrt._core.tensor.views import refresh
from distrt._core.trace.origins import current_origin, tracking
from distrt._layout.placement import Placement
from distrt._layout.spec import Spec

#: The shares of `prefetch_bytes` that a bucket may take, and that must be in flight before no more
#: buckets are started. One bucket in use, the second share and one more bucket add up to the whole.
_BUCKET_SHARE, _IN_FLIGHT_SHARE = 0.4, 0.2
#: A longer pass is cut here, and only this many schedules are remembered for each placement.
_MOST_USES, _MOST_SCHEDULES = 8192, 64
_REASON = "ZeRO keeps parameters in shards, and gathers them ahead of their use"
_ASK = transport.CollectiveDescriptor(
    "ZeRO: asking whether a prefetched parameter has been written since. If only some ranks write "
    "to it in the middle of a step, call enable_zero with prefetch_bytes=0"
)


class Source(NamedTuple):
    """How an operand was made from a parameter, so that it can be made again ahead of its use."""

    parameter: weakref.ref[Tensor]
    #: What the parameter had when the operand was made.
    storage: Storage
    spec: Spec
    prefetch_bytes: int
    #: The views and casts that lead from the parameter to the operand.
    steps: tuple[Callable[[Tensor], Tensor], ...]
    #: Equal for operands that were made in the same way from the same parameter.
    key: Hashable

    def then(self, step: Callable[[Tensor], Tensor], key: Hashable) -> Source:
        return self._replace(steps=(*self.steps, step), key=(self.key, key))

    def make(self) -> Tensor | None:
        """The operand as it would be now, or None if the parameter is gone or has been replaced."""
        tensor = self.parameter()
        if tensor is None or tensor._storage is not self.storage or tensor._spec is not self.spec:
            return None
        with override(executor=EAGER, grad_enabled=False, autocast=()):
            refresh(tensor)
            for step in self.steps:
                tensor = step(tensor)
        return tensor


def source_of(tensor: Tensor) -> Source | None:
    """The source of a parameter that may be prefetched, or of its view or its cast by autocast."""
    if tensor._leaf is not None and (bound := tensor._leaf.prefetch_bytes):
        storage, spec = storage_of(tensor), tensor._spec
        key = id(tensor), storage, spec, bound
        return Source(weakref.ref(tensor), storage, spec, bound, (), key)
    if tensor._cast_from is not None:
        source, writes = tensor._cast_from
        return source if source.storage.memory.writes == writes else None
    view = tensor._view
    if view is None or view.is_void or view.step.moves or view.step.call is None:
        return None
    parent = source_of(view.parent)
    return parent and parent.then(view.step.take, view.step.call)


class Use(NamedTuple):
    """One gather of an operand."""

    #: Identifies it from one pass to the next.
    key: Hashable
    in_backward: bool
    source: Source
    #: The operand's spec, which has the `gather_axis`.
    spec: Spec


def prefetching(op: str, source: Source, spec: Spec, gather: Kernel) -> Kernel:
    """Wrap `gather(shard, lineage)` for one use of an operand, so that it is prefetched."""
    key = op, state.in_backward, state.is_recomputing, source.key
    use = Use(key, state.in_backward, source, spec)
    # A graph that keeps this function must keep the parameter too.
    return _Gather(use, gather, source.parameter(), state.executor.written_memory).run


class _Gather(NamedTuple):
    use: Use
    blocking: Kernel
    parameter: Tensor | None
    #: What the graph that has recorded this gather writes. A replay counts its writes too late.
    written: Container[Memory]

    def run(self, shard: Array, lineage: int) -> Array:
        placement = self.use.spec.layout.placement
        assert placement is not None
        prefetcher = _prefetchers[placement]
        try:
            is_written = self.use.source.storage.memory in self.written
            whole = prefetcher.take(self.use, shard, lineage, is_written)
            return self.blocking(shard, lineage) if whole is None else whole
        except transport.DivergenceError:
            # The ranks may have seen different passes. The new epoch makes their old transfers end.
            _prefetchers[placement] = _Prefetcher(prefetcher.epoch + 1)
            raise


class _Schedule:
    """The uses of one pass, divided into buckets of consecutive ones."""

    def __init__(self, uses: Sequence[Use], replaced: _Schedule | None) -> None:
        self.uses = uses
        known = {} if replaced is None else replaced.asks_until
        #: For each use, the last pass in which the ranks ask each other about writes.
        self.asks_until: dict[Hashable, float] = {
            use.key: known[use.key] for use in uses if use.key in known
        }
        #: Whether the latest pass that followed this schedule stopped before its end.
        self.was_cut_short = False
        self.bound = min(use.source.prefetch_bytes for use in uses)
        self._positions: defaultdict[Hashable, list[int]] = defaultdict(list)
        #: For each position, the end of its bucket.
        self.ends: list[int] = []
        self.sizes = [zero.gathered_nbytes(use.spec) for use in uses]
        nbytes = 0
        for position, (use, size) in enumerate(zip(uses, self.sizes, strict=True)):
            self._positions[use.key].append(position)
            if nbytes + size > _BUCKET_SHARE * self.bound:
                self.ends += [position] * (position - len(self.ends))
                nbytes = 0
            nbytes += size
        self.ends += [len(uses)] * (len(uses) - len(self.ends))

    def find(self, use: Use, start: int) -> int | None:
        """The next position of `use` from `start` on, or else its first."""
        positions = self._positions.get(use.key)
        if positions is None:
            return None
        return positions[bisect.bisect_left(positions, start) % len(positions)]

    def begins_with(self, uses: Sequence[Use]) -> bool:
        return [use.key for use in self.uses[: len(uses)]] == [use.key for use in uses]


class _Prefetched(NamedTuple):
    whole: Array
    #: How often the parameter had been written when it was sent. None if it was not there to send.
    writes: int | None


class _Bucket:
    """The all-gathers of consecutive uses, one for each dtype and mesh axis, while they travel."""

    def __init__(self, schedule: _Schedule, start: int, lineage: int, epoch: int) -> None:
        self.positions = range(start, schedule.ends[start])
        self.nbytes = sum(schedule.sizes[start : self.positions.stop])
        self._began = time.perf_counter()
        self._writes: dict[int, int] = {}
        self._transfers: list[tuple[list[int], ZeroCollectives, Started]] = []
        kinds = defaultdict(list)
        for position in self.positions:
            spec = schedule.uses[position].spec
            kinds[spec.dtype, spec.gather_axis].append(position)
        for positions in kinds.values():
            collectives = _collectives(tuple([schedule.uses[each].spec for each in positions]))
            shards = [self._shard(each, schedule.uses[each]) for each in positions]
            started = collectives.start_all_gather(shards, lineage, epoch)
            self._transfers.append((positions, collectives, started))

    def _shard(self, position: int, use: Use) -> Array:
        operand = use.source.make()
        if operand is None:
            # No op can ask for it, but another rank may still have it, and send it.
            assert use.spec.local_shape is not None
            return backend_for(use.spec.layout.device).empty(use.spec.local_shape, use.spec.dtype)
        self._writes[position] = use.source.storage.memory.writes
        return operand._data

    def finish(self) -> dict[int, _Prefetched]:
        """Wait for the transfers, and return the gathered operands by position."""
        found = {}
        while self._transfers:
            positions, collectives, started = self._transfers.pop(0)
            work = started.work
            if tracking.listeners:
                origin = current_origin()._replace(reason=_REASON, explicit=True)
                work = collectives.timing(origin, "all_gather").in_background(work, self._began)
            work.finish()
            for position, whole in zip(positions, collectives.wholes(started), strict=True):
                found[position] = _Prefetched(whole, self._writes.get(position))
        return found


@plan_cache(1024)
def _collectives(specs: Sequence[Spec]) -> ZeroCollectives:
    descriptor = transport.CollectiveDescriptor(
        f"ZeRO: prefetching {len(specs)} parameters (shapes {buckets.fingerprint(specs)}), the "
        f"first of them {specs[0]}"
    )
    assert specs[0].gather_axis is not None
    return ZeroCollectives(specs, specs[0].gather_axis, descriptor)


class _Prefetcher:
    """Follows the passes on one placement."""

    def __init__(self, epoch: int = 0) -> None:
        self.epoch = epoch
        #: Whether the next use begins a pass, whatever it is.
        self.is_pass_over = True
        self._passes = 0
        #: By the key of their first use, and also by that and the key of the use before it, which
        #: tells apart the passes of a model that repeats its first layer. The newest come last.
        self._schedules: dict[Hashable, _Schedule] = {}
        #: The uses of the present pass so far, and the schedule that it is expected to follow.
        self._seen: list[Use] = []
        self._names: Sequence[Hashable] = ()
        self._schedule: _Schedule | None = None
        #: The position of the use that is expected next, and the first that has not been started.
        self._next = self._unstarted = 0
        self._in_flight: deque[_Bucket] = deque()
        self._arrived: dict[int, _Prefetched] = {}

    def take(self, use: Use, shard: Array, lineage: int, is_written: bool) -> Array:
        """Note `use`, and return its gathered operand, or None if the caller must gather it."""
        if self._begins_pass(use):
            self._begin_pass(use)
        else:
            self._seen.append(use)
        schedule = self._schedule
        position = None if schedule is None else schedule.find(use, self._next)
        if schedule is None or position is None:
            return None
        if not (position == self._next or self._next < position < self._unstarted):
            # Prefetching goes on from here once the program has followed the schedule again.
            self._restart_at(position + 1)
            return None

        if position == self._unstarted:
            self._start(schedule, lineage)
        while position not in self._arrived:
            self._arrived.clear()
            self._arrived = self._in_flight.popleft().finish()
        whole, writes = self._arrived.pop(position)
        self._next = position + 1
        memory, collectives = use.source.storage.memory, _collectives((use.spec,))
        is_written = is_written or memory.writes != writes
        # Another library's writes are not counted, so they are found by comparing.
        is_written = is_written or (memory.is_foreign and collectives.differs(whole, shard))
        asks = schedule.asks_until.setdefault(use.key, self._passes) >= self._passes
        if (asks or is_written) and transport.current.agree(collectives.group, _ASK, 0, is_written):
            schedule.asks_until[use.key], whole = math.inf, None

        while self._unstarted < len(schedule.uses) and (
            sum(bucket.nbytes for bucket in self._in_flight) < _IN_FLIGHT_SHARE * schedule.bound
        ):
            self._start(schedule, lineage)
        transport.current.progress()
        return whole

    def _start(self, schedule: _Schedule, lineage: int) -> None:
        self._in_flight.append(_Bucket(schedule, self._unstarted, lineage, self.epoch))
        self._unstarted = self._in_flight[-1].positions.stop

    def _restart_at(self, position: int) -> None:
        """Drop all that has been prefetched."""
        self._next = self._unstarted = position
        self._arrived.clear()
        while self._in_flight:
            self._in_flight.popleft().finish()

    def _begins_pass(self, use: Use) -> bool:
        if self.is_pass_over or len(self._seen) == _MOST_USES:
            return True
        first, schedule = self._seen[0], self._schedule
        if use.in_backward != first.in_backward or use.key == first.key:
            return True
        return use.key in self._schedules and (schedule is None or schedule.find(use, 0) is None)

    def _begin_pass(self, first: Use) -> None:
        seen, schedules = self._seen, self._schedules
        if seen:
            learnt = self._learnt(seen)
            for name in self._names:
                schedules.pop(name, None)
                schedules[name] = learnt
            while len(schedules) > _MOST_SCHEDULES:
                del schedules[next(iter(schedules))]
        self._names = (seen[-1].key if seen else None, first.key), first.key
        self._schedule = schedules.get(self._names[0]) or schedules.get(first.key)
        self._seen, self.is_pass_over = [first], False
        self._passes += 1
        self._restart_at(0)

    def _learnt(self, seen: Sequence[Use]) -> _Schedule:
        """The schedule for the next pass like the one that has just made the uses `seen`."""
        followed = self._schedule
        if followed is not None and followed.begins_with(seen):
            # A pass that stops early once, as at an exception, leaves the schedule as it is.
            is_short, was_short = len(seen) < len(followed.uses), followed.was_cut_short
            followed.was_cut_short = is_short
            if not (is_short and was_short):
                return followed
        return _Schedule(seen, followed)


_prefetchers: defaultdict[Placement, _Prefetcher] = defaultdict(_Prefetcher)


def end_pass(placement: Placement) -> None:
    """Keep what follows apart from the gathers so far. All ranks of `placement` call this."""
    _prefetchers[placement].is_pass_over = True


def forget_passes() -> object:
    """Start afresh, in a fork. Returns what was dropped, which the fork must not free."""
    dropped = dict(_prefetchers)
    _prefetchers.clear()
    return dropped
