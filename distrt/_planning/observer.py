"""Records one fake rank's allocations, kernels and transfers until it has made a steady step."""

from __future__ import annotations

import gc
import math
import sys
from collections import ChainMap, Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from distrt._backends.context import KernelContext
from distrt._backends.meta.events import Allocation, Listener, listeners
from distrt._core.state import state
from distrt._core.tensor import Tensor, pytree
from distrt._core.trace.events import Transfer
from distrt._layout import spec as specs
from distrt._layout.spec import Spec
from distrt._layout.world import world
from distrt._planning import costs, fake_world
from distrt._planning.clock import Clock, SyncPoint
from distrt._planning.devices import Hardware
from distrt._planning.memory import (
    MemoryTracker,
    Peak,
    Shape,
    by_use,
    canonical_shape,
    shard_bytes,
    size_on,
)
from distrt._planning.rank_groups import Grouping, group_ranks
from distrt._transport.watchdog.status import user_line
from distrt.nn import Parameter
from distrt.optim import Optimizer

#: Steps to run. The first creates the optimizer's state, and one-off work often follows it.
STEPS = 3
#: Stop waiting for a rarely used optimizer once another has stepped this often.
MOST_STEPS = 16

T = TypeVar("T")


class JobConfig(NamedTuple):
    """The job that is being planned."""

    ranks: int
    gpus_per_node: int
    hardware: Hardware
    #: The CPU, for work on CPU tensors in a GPU job.
    host: Hardware


class TransferKey(NamedTuple):
    """The fields that the transfers in one row of the report have in common."""

    file: str
    line: int
    op: str
    kind: str
    explicit: bool
    backward: bool
    reason: str


@dataclass
class Observation:
    """One rank's memory, transfers and time in a steady step."""

    #: The rank that the script ran as.
    run_as: int
    #: How often the optimizer whose steps count has stepped.
    steps: int
    device_type: str
    memory: dict[str, int]
    #: The bytes of all `.grad`s when the optimizers step.
    gradients: int
    startup_peak: int
    #: The peak of CPU tensors over the whole run, if the step's tensors are on a GPU.
    host_peak: int
    transfers: list[tuple[TransferKey, int, costs.LinkLoad]]
    computing: float
    busy: float
    sync_points: list[SyncPoint]
    #: The first placeholder note for each line of the user's code.
    notes: dict[str, str]
    grouping: Grouping
    imports_mpi: bool
    #: The observations derived from this run for its followers in `grouping`.
    followers: dict[int, Observation] = field(default_factory=dict)


@dataclass
class _Interval:
    """The part of the run between two consecutive steps of any optimizers."""

    start: float
    start_computing: float
    #: Each transfer, with its load and the time at which the rank reached it.
    transfers: list[tuple[Transfer, costs.LinkLoad, float]] = field(default_factory=list)
    #: How often each kernel ran.
    contexts: Counter[KernelContext] = field(default_factory=Counter)
    peaks: dict[str, Peak] = field(default_factory=dict)
    #: The optimizer whose step ended it.
    ended_by: Hashable = None
    #: Each gradient that this step used, by its parameter's id.
    gradients: dict[int, Spec] = field(default_factory=dict)


class Observer(Listener):
    """Listens to a fake rank and builds its `Observation`.

    Once it has seen enough steps it calls `stop`, which does not return, and it calls it again at
    any later work. `exchange(value, ranks)` returns the corresponding values of those ranks' runs.
    """

    def __init__(
        self,
        job: JobConfig,
        stop: Callable[[], None],
        exchange: Callable[[Any, list[int]], list[Any]],
    ) -> None:
        self._job, self._stop, self._exchange = job, stop, exchange
        self._trackers = {"cpu": MemoryTracker(), "cuda": MemoryTracker()}
        self._clock = Clock()
        self._intervals = [_Interval(0.0, 0.0)]
        self._steps: Counter[Hashable] = Counter()
        self._kernels = 0
        self._kernel_seconds: dict[tuple[KernelContext, str], float] = {}
        self._parameter_specs: set[Spec] = set()
        self._forward_shapes: set[Shape] = set()
        self._notes: dict[str, str] = {}
        self._has_enough = False

    def allocated(self, allocation: Allocation) -> None:
        self._trackers[allocation.device_type].add(allocation)

    def released(self, allocation: Allocation) -> None:
        self._trackers[allocation.device_type].remove(allocation)

    def ran(self, op: Any, ctx: KernelContext) -> None:
        if self._has_enough:
            self._stop()
        out = ctx.outputs[0]
        hardware = self._hardware_for(out.layout.device.type)
        if (seconds := self._kernel_seconds.get((ctx, hardware.name))) is None:
            seconds = costs.kernel_seconds(hardware, op, ctx)
            self._kernel_seconds[ctx, hardware.name] = seconds
            if state.grad_enabled and any(each and not each.is_number for each in ctx.operands):
                self._forward_shapes.add(canonical_shape(ctx.shape))
        self._clock.compute(seconds)
        self._intervals[-1].contexts[ctx] += 1
        self._kernels += 1
        if not self._steps and self._kernels.bit_count() == 1:
            # A script that never steps may have let go of its model by the time that it ends.
            self._find_parameters()

    def copied(self, nbytes: int, source: str, target: str, count: int) -> None:
        hardware = self._hardware_for(target)
        self._clock.compute(count * costs.copy_seconds(hardware, nbytes // count, source != target))

    def _hardware_for(self, device_type: str) -> Hardware:
        is_host = device_type == "cpu" and self._trackers["cuda"].is_used
        return self._job.host if is_host else self._job.hardware

    def transferred(self, event: Transfer) -> None:
        if event.in_recording:
            return
        load = self._load(event, world.rank)
        self._intervals[-1].transfers.append((event, load, self._clock.now))
        since = event.start if event.in_background else None
        self._clock.transfer(load.seconds, since, load.occupied)

    def _load(self, event: Transfer, rank: int) -> costs.LinkLoad:
        return costs.transfer_load(self._job.hardware, event, self._job.gpus_per_node, rank)

    def guessed(self, note: str) -> None:
        self._notes.setdefault(user_line(sys._getframe())[0], note)

    def exchange(self, value: Any) -> list[Any]:
        self._find_parameters()
        return self._exchange(value, self._grouping().leaders)

    def _grouping(self, step: Iterable[_Interval] = ()) -> Grouping:
        contexts = {ctx for interval in step for ctx in interval.contexts}
        used = {spec for ctx in contexts for spec in (*ctx.operands, *ctx.outputs) if spec}
        # This rank knows other placements' work only by its specs, which cached plans keep alive.
        live = specs.live_specs()
        used.update(self._parameter_specs)
        # Ignore the one-rank partial sums through which a local tensor passes when it becomes
        # global.
        passed_through = {
            spec.layout.placement
            for spec in live
            if spec.layout.is_partial and spec.layout.mesh_shape == (1,)
        }
        placements = {spec.layout.placement for spec in live} - passed_through
        placements.update(spec.layout.placement for spec in used)
        used.update(s for s in live if s.box is None and s.layout.placement in placements)
        ranks, gpus_per_node = self._job.ranks, self._job.gpus_per_node
        return group_ranks(filter(None, placements), used, ranks, gpus_per_node)

    def stepped(self, optimizer: Any) -> None:
        if self._has_enough:
            self._stop()
        if not self._steps:
            self._find_parameters()
        parameters = _parameters_of(optimizer)
        self.mark_parameters(parameters)
        states = list(getattr(optimizer, "state", {}).values())
        self._mark(pytree.flatten(states)[0], "optimizer_state")
        self._intervals[-1].gradients = {
            id(p): p.grad._spec
            for p in parameters
            if p.grad is not None and p.grad._data is not None
        }
        key = _identity(optimizer)
        self._steps[key] += 1
        self._end_interval(key)
        self._has_enough = self._steps[key] >= MOST_STEPS or (
            min(self._steps.values()) >= STEPS
            and all(self._steps[_identity(each)] for each in _optimizers())
        )
        if self._has_enough:
            self._stop()

    def _end_interval(self, ended_by: Hashable) -> None:
        interval = self._intervals[-1]
        interval.ended_by = ended_by
        interval.peaks = {name: tracker.end_interval() for name, tracker in self._trackers.items()}
        self._intervals.append(_Interval(self._clock.now, self._clock.computing))

    def _find_parameters(self) -> None:
        """Find all live parameters, including those that no optimizer has."""
        parameters: list[Tensor] = [*instances(Parameter)]
        if parameters and not self._steps:
            # Their layouts may have changed since.
            self._parameter_specs.clear()
        self.mark_parameters(parameters)

    def mark_parameters(self, parameters: list[Tensor]) -> None:
        self._parameter_specs.update(parameter._spec for parameter in parameters)
        self._mark(parameters, "parameters")
        self._mark([p.grad for p in parameters if p.grad is not None], "gradients")

    def _mark(self, tensors: Iterable[Tensor], use: str) -> None:
        for tensor in tensors:
            if (allocation := fake_world.allocation_of(tensor)) is None:
                continue
            record = self._trackers[allocation.device_type].live[allocation]
            record.use = record.use or use
            if tensor._data.nbytes == allocation.nbytes:
                allocation.spec = allocation.spec or tensor._spec

    def observation(self) -> Observation:
        """Stop observing, and return the result."""
        self._has_enough = True
        self._find_parameters()
        self._end_interval(None)
        _, first, end = self._steady_step()
        grouping = self._grouping(self._intervals[first:end])
        own = self._observation_of(world.rank, grouping)
        if not all(tracker.can_replay for tracker in self._trackers.values()):
            return own
        ranks = [rank for rank, leader in grouping.followers.items() if leader == world.rank]
        return replace(own, followers={r: self._observation_of(r, grouping) for r in ranks})

    def _observation_of(self, rank: int, grouping: Grouping) -> Observation:
        """Derive `rank`'s figures, assuming the same work on its own shards and links."""
        steps, first, end = self._steady_step()
        step, after = self._intervals[first:end], self._intervals[end]
        device_type = "cuda" if any(each.peaks["cuda"].nbytes for each in step) else "cpu"
        size = size_on(rank)
        peaks = {
            name: [each.peaks[name] for each in self._intervals[:end]]
            if rank == world.rank
            else tracker.replay(size)[:end]
            for name, tracker in self._trackers.items()
        }

        transfers, sync_points = [], []
        # The step's start, shifted below by how much longer that rank's links take than this one's.
        start = step[0].start
        for event, own_load, arrival in (transfer for each in step for transfer in each.transfers):
            load = self._load(event, rank)
            transfers.append((_key_of(event), event.nbytes, load))
            delay = load.seconds - own_load.seconds
            if not event.in_background:
                sync_points.append(SyncPoint(_sync_key(event), arrival - start))
            start -= max(delay, 0) if event.in_background else delay

        gradients = ChainMap(*[each.gradients for each in step]).values()
        return Observation(
            run_as=world.rank,
            steps=steps,
            device_type=device_type,
            memory=by_use(peaks[device_type][first:], self._gradient_keys(), size),
            gradients=sum(shard_bytes(spec, rank) for spec in gradients),
            startup_peak=_highest(peaks[device_type][:first]),
            host_peak=_highest(peaks["cpu"]) if device_type == "cuda" else 0,
            transfers=transfers,
            computing=after.start_computing - step[0].start_computing,
            busy=after.start - start,
            sync_points=sync_points,
            notes=self._notes,
            grouping=grouping,
            imports_mpi="mpi4py.MPI" in sys.modules,
        )

    def _gradient_keys(self) -> set[tuple[Shape, int]]:
        """The (canonical shape, bytes) of parameter shards whose shape no activation has."""
        return {
            (canonical_shape(shape), math.prod(shape) * spec.dtype.itemsize)
            for spec in self._parameter_specs
            for shape in (spec.local_shape, spec.computed.local_shape)
            if shape is not None and canonical_shape(shape) not in self._forward_shapes
        }

    def _steady_step(self) -> tuple[int, int, int]:
        """Return the number of steps, and the range of intervals of the step to report.

        A step is one cycle of the optimizer that steps least often, among those that step
        repeatedly.
        """
        ends: dict[Hashable, list[int]] = {}
        for number, interval in enumerate(self._intervals):
            if interval.ended_by is not None:
                ends.setdefault(interval.ended_by, []).append(number + 1)
        if repeated := [each for each in ends.values() if len(each) > 1]:
            rounds = min(repeated, key=lambda each: (len(each), -each[-1]))
            if len(rounds) > 2 and self._is_short_batch(*rounds[-3:]):
                return len(rounds), rounds[-3], rounds[-2]
            return len(rounds), rounds[-2], rounds[-1]
        if ends:
            return 1, 0, max(each[0] for each in ends.values())
        return 0, 0, len(self._intervals) - 1

    def _is_short_batch(self, before: int, first: int, end: int) -> bool:
        """Whether a step repeats the one before it on smaller tensors, as at an epoch's end."""

        def extent(intervals: list[_Interval]) -> tuple[int, int]:
            runs = [(ctx.outputs[0], n) for each in intervals for ctx, n in each.contexts.items()]
            return sum(n for _, n in runs), sum(n * spec.numel for spec, n in runs)

        kernels_before, size_before = extent(self._intervals[before:first])
        kernels, size = extent(self._intervals[first:end])
        return kernels >= kernels_before and size < size_before


def planned_job() -> JobConfig | None:
    """The job that `distrt plan` is planning, if this process is one of its fake ranks."""
    return next((each._job for each in listeners if isinstance(each, Observer)), None)


def _highest(peaks: list[Peak]) -> int:
    return max((peak.nbytes for peak in peaks), default=0)


def _key_of(event: Transfer) -> TransferKey:
    what = event.op, event.kind, event.explicit, event.in_backward, event.reason
    return TransferKey(event.filename, event.lineno, *what)


def _sync_key(event: Transfer) -> Hashable:
    if event.source is None or event.target is None:
        return hash(event.ranks), event.nbytes
    return hash(event.source.placement), hash(event.target.placement), event.nbytes


def instances(kind: type[T]) -> list[T]:
    # `isinstance` would trigger any lazy proxy among the script's objects.
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def _optimizers() -> list[Optimizer]:
    return [each for each in instances(Optimizer) if _parameters_of(each)]


def _parameters_of(optimizer: Any) -> list[Tensor]:
    # An optimizer that wraps another need not have parameter groups.
    return [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]


def _identity(optimizer: Any) -> Hashable:
    """A key that stays the same for an optimizer that a loop recreates in each step."""
    return type(optimizer), *map(id, _parameters_of(optimizer))
