"""Estimates a layout's time and memory from the trace alone, to decide which ones get a trial.

The estimates are meant to be lower bounds. They are never reported: only a trial's figures are.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distrt._core.distributed.zero_setup import default_prefetch_bytes
from distrt._layout.placement import Placement
from distrt._layout.sbp import B, Sbp
from distrt._planning import costs
from distrt._planning.observer import JobConfig
from distrt.auto._problem import Problem
from distrt.auto._splits import Split, Trace

#: Forward takes at least this share of both passes.
_FORWARD = 0.2
#: Adam reads a parameter, its gradient and two moments, and writes all but the gradient.
_ADAM_ACCESSES = 7


class Axis(NamedTuple):
    """What one mesh axis splits."""

    batch: Sbp
    splits: frozenset[Split] = frozenset()


class Candidate(NamedTuple):
    """A strategy without its ZeRO stage and recomputation."""

    mesh: Placement
    axes: tuple[Axis, ...]
    zero_axis: int = 0


class _Effects(NamedTuple):
    """What happens along a mesh axis if only the parameters of one `Split` are split on it."""

    #: The busiest rank's share of a node's work, by the node's position, if it is divided.
    shares: dict[int, float]
    #: The bytes of each tensor that is reduced, forward or backward, or gathered, or routed.
    reduced: list[int]
    gathered: list[int]
    routed: list[int]


class Estimates:
    def __init__(self, problem: Problem, job: JobConfig, trace: Trace) -> None:
        self._job, self._trace, self._problem = job, trace, problem
        self._shapes = [parameter._spec.shape for parameter in problem.model.parameters()]
        self._batch_shape = problem.batch_shape()
        used = {number for work in trace.works for number in work.operands}
        self._is_trained = np.array(
            [
                problem.trains and parameter.requires_grad and number in used
                for number, parameter in enumerate(problem.model.parameters())
            ]
        )
        self._seconds = np.array([work.seconds for work in trace.works]) * problem.micro_batches
        self._has_batch = np.array([w.outputs[0] not in trace.weights for w in trace.works], bool)
        self._has_flops = np.array([work.has_flops for work in trace.works], bool)
        #: Backward takes about twice as long as forward.
        self.passes = 3 if problem.trains else 1
        # The search asks for these again after every trial.
        self._effects = functools.cache(self._propagate)
        self._shard_bytes = functools.cache(self._find_shard_bytes)
        self._is_replicated = functools.cache(self._find_replicated)
        self.bytes_in_transit = functools.cache(self._bytes_in_transit)
        self.compute_seconds = functools.cache(self._compute_seconds)
        self.blocking_seconds = functools.cache(self._blocking_seconds)

    def _propagate(self, split: Split, parts: int) -> _Effects:
        """Follow the split from the parameters through the ops, as the solver will."""
        works, nbytes, weights, _ = self._trace
        dims, shares, routed = dict(split.dims), {}, []
        reduced, gathered = set[int](), set[int]()
        for position in split.works:
            work = works[position]
            tensors = {n: each for n, each in enumerate(work.operands) if each is not None}
            held = {n: dims[each] for n, each in tensors.items() if each in dims}
            fitting = [
                factor
                for factor in work.factors
                if held.items() <= factor.operands.items()
                and not (factor.must_divide and factor.size % parts)
            ]
            if not (held and fitting):
                gathered.update(tensors[n] for n in held)
                continue
            factor = fitting[0]
            shares[position] = _largest_share(factor.size, parts)
            if factor.is_routed:
                routed.append(nbytes[work.outputs[0]])
                continue
            if factor.output is None:
                reduced.add(work.outputs[0])
            else:
                dims |= dict.fromkeys(work.outputs, factor.output)
            # The gradient of an operand that lacks the factor is a partial sum, and that of one
            # which was sliced to fit is split.
            for n in tensors.keys() - held.keys():
                if tensors[n] not in weights and self._problem.trains:
                    (gathered if n in factor.operands else reduced).add(tensors[n])
        sizes = [[nbytes[each] for each in sorted(moved)] for moved in (reduced, gathered)]
        return _Effects(shares, sizes[0], sizes[1], routed)

    def _batch_share(self, candidate: Candidate, without: int | None = None) -> float:
        """The busiest rank's share of the batch, leaving out the axis `without`."""
        share = 1.0
        for dim, size in enumerate(self._batch_shape):
            pairs = enumerate(zip(candidate.axes, candidate.mesh._shape, strict=True))
            parts = [n for a, (axis, n) in pairs if axis.batch._dim == dim and a != without]
            share *= _largest_share(size, math.prod(parts))
        return share

    def _collective(self, kind: str, mesh: Placement, axis: int, sizes: Iterable[float]) -> float:
        ranks = mesh._ranks_along([axis], (0,) * len(mesh._shape))
        if len(ranks) == 1:
            return 0.0
        hardware, per_node = self._job.hardware, self._job.gpus_per_node
        return sum(
            costs.collective_load(hardware, kind, ranks, ranks[0], per_node, int(size)).seconds
            for size in sizes
        )

    def _transfers(self, candidate: Candidate, axis: int, split: Split) -> tuple[float, float]:
        """The time of the reductions and routing that `split` needs, and that of its gathers."""
        parts = candidate.mesh._shape[axis]
        effects, share = self._effects(split, parts), self._batch_share(candidate, without=axis)

        def seconds(kind: str, sizes: list[int], share: float) -> float:
            each = self._collective(kind, candidate.mesh, axis, [size * share for size in sizes])
            return each * self._problem.micro_batches

        routing = seconds("route", effects.routed, share / parts)
        reductions = seconds("all_reduce", effects.reduced, share)
        return routing + reductions, seconds("all_gather", effects.gathered, share)

    def divides_work(self, split: Split, parts: int) -> bool:
        """Whether any op can use the shards as they are. If not, splitting them is ZeRO's job."""
        works = self._effects(split, parts).shares
        return any(self._seconds[position] and self._has_batch[position] for position in works)

    def cost_of(self, candidate: Candidate, axis: int, split: Split) -> float:
        """The seconds that `split` adds to `candidate` on an axis that splits nothing yet."""
        shares = self._effects(split, candidate.mesh._shape[axis]).shares
        work = sum(self._seconds[position] * (1 - share) for position, share in shares.items())
        saved = work * self._batch_share(candidate) * self.passes
        return float(sum(self._transfers(candidate, axis, split)) - saved)

    def _compute_seconds(self, candidate: Candidate) -> float:
        """The time of the forward kernels."""
        batch_share = self._batch_share(candidate)
        shares = np.where(self._has_batch, batch_share, 1.0)
        for number, axis in enumerate(candidate.axes):
            if not axis.splits:
                continue
            parts, without = candidate.mesh._shape[number], self._batch_share(candidate, number)
            # The solver may scatter a partial sum, and so divide the small ops that follow it.
            own = np.where(self._has_flops, batch_share / without, 1 / parts)
            for split in axis.splits:
                for position, share in self._effects(split, parts).shares.items():
                    own[position] = share
            shares *= own * np.where(self._has_batch, without / batch_share, 1)
        # Splitting does not shorten the start of a kernel, and the smallest takes little else.
        latency = np.minimum(self._seconds, min(filter(None, self._seconds), default=0))
        return math.fsum(latency + (self._seconds - latency) * shares)

    def _blocking_seconds(self, candidate: Candidate) -> float:
        """The time of the activations' reductions and routing."""
        return math.fsum(
            self._transfers(candidate, number, split)[0]
            for number, axis in enumerate(candidate.axes)
            for split in axis.splits
        )

    def _find_shard_bytes(self, candidate: Candidate) -> NDArray[np.float64]:
        nbytes = np.array(self._trace.nbytes[: len(self._shapes)], float)
        for axis, parts in zip(candidate.axes, candidate.mesh._shape, strict=True):
            for split in axis.splits:
                for number, dim in split.dims.items():
                    nbytes[number] *= _largest_share(self._shapes[number][dim], parts)
        return nbytes

    def _find_replicated(self, axis: Axis) -> NDArray[np.bool_]:
        """For each parameter, whether `axis` leaves it whole."""
        flags = np.ones(len(self._shapes), bool)
        flags[[number for split in axis.splits for number in split.dims]] = False
        return flags

    def with_data_parallelism(self, candidate: Candidate, stage: int, compute: float) -> float:
        """The time `compute` of both passes, and all that data parallelism and Adam add to it."""
        trained, zero_axis = self._shard_bytes(candidate) * self._is_trained, candidate.zero_axis
        # An all-gather and a reduce-scatter each take half the time of an all-reduce.
        replicas = [
            np.where(self._is_replicated(axis) & (axis.batch is not B), parts, 1)
            for axis, parts in zip(candidate.axes, candidate.mesh._shape, strict=True)
        ]
        each_rank = trained / np.prod(replicas, axis=0)
        halves = {
            axis: self._collective("all_gather", candidate.mesh, axis, [each_rank @ (n * (n > 1))])
            for axis, n in enumerate(replicas)
        }
        reduction = max(
            half * (1 if a == zero_axis and stage > 1 else 2) for a, half in halves.items()
        )
        if stage == 3:
            # Two gathers, which autocast may halve, can overlap both passes.
            seconds = max(compute, reduction + halves[zero_axis])
        else:
            # The reduction cannot start during forward, and nothing overlaps the final gather.
            seconds = max(compute, compute * _FORWARD + reduction) + bool(stage) * halves[zero_axis]
        hardware = self._job.hardware
        moved = _ADAM_ACCESSES * self.state_bytes(candidate, stage)[2] / 2
        return seconds + moved / (hardware.memory_gb_per_s * 1e9 * hardware.efficiency)

    def state_bytes(self, candidate: Candidate, stage: int) -> tuple[float, float, float]:
        """A rank's bytes of parameters, of gradients and of optimizer state."""
        nbytes, axis = self._shard_bytes(candidate), candidate.zero_axis
        parts = np.where(self._is_replicated(candidate.axes[axis]), candidate.mesh._shape[axis], 1)
        parameters, gradients, moment = (
            nbytes / parts if stage >= n else nbytes for n in (3, 2, 1)
        )
        trained = self._is_trained
        return parameters.sum(), gradients[trained].sum(), 2 * moment[trained].sum()

    def _bytes_in_transit(self, candidate: Candidate, stage: int) -> float:
        """The most that ZeRO holds of whole gradients and, at stage 3, of gathered parameters."""
        nbytes = self._shard_bytes(candidate)
        return max(stage - 1, 0) * float(default_prefetch_bytes(map(int, nbytes)) + nbytes.max())


def _largest_share(size: int, parts: int) -> float:
    return -(-size // parts) / size if size else 1.0
