"""Lists the meshes to try and what each of their axes splits, and turns a choice into sbps."""

from __future__ import annotations

import glob
import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from fnmatch import fnmatchcase

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import LinearConstraint, milp

from distrt._layout.placement import Placement
from distrt._layout.sbp import B, Sbp, split
from distrt.auto._estimates import Axis, Candidate, Estimates
from distrt.auto._problem import Problem
from distrt.auto._splits import Split, Trace

_BY_SAMPLE, _BY_POSITION = split(0), split(1)
#: A neighbour of a candidate adds or drops the splits of one kind. This many kinds are tried.
_MOST_KINDS = 6
#: A kind with less than this share of the parameters is not worth adding.
_NEGLIGIBLE = 0.02
#: The weight of memory against time in the choice that saves memory. It is high enough to split
#: nearly every weight, and too low to pay for a gather in every block to split the last few.
_WORTH_OF_MEMORY = 4


class Candidates:
    def __init__(
        self, problem: Problem, trace: Trace, estimates: Estimates, node_size: int
    ) -> None:
        self._problem, self._trace, self._estimates = problem, trace, estimates
        self._node_size = node_size
        self._samples, self._has_positions = problem.batch_shape()[0], problem.has_positions()
        self._experts = frozenset(each for each in trace.splits if each.is_stack)

        self._common: set[Axis] = set()

        # Two splits conflict if one op reads both, since an axis splits only one of its factors.
        readers = defaultdict(list)
        for number, each in enumerate(trace.splits):
            for position in each.works:
                readers[position].append(number)
        self._conflicts = sorted({tuple(each) for each in readers.values() if len(each) > 1})

        parameters = list(problem.model.parameters())
        kinds: defaultdict[Hashable, list[Split]] = defaultdict(list)
        for each in trace.splits:
            dims = sorted((parameters[n]._spec.shape, dim) for n, dim in each.dims.items())
            kinds[len(each.works), *dims].append(each)
        #: The splits that correspond in a model's repeated blocks. The largest kind comes first.
        self._kinds = sorted(kinds.values(), key=lambda kind: -sum(map(self._nbytes, kind)))
        self._negligible = _NEGLIGIBLE * sum(trace.nbytes[: len(parameters)])

    def _nbytes(self, each: Split) -> int:
        return sum(self._trace.nbytes[number] for number in each.dims)

    def initial(self) -> Iterator[Candidate]:
        """Every mesh with every way to use its axes. Plain data parallelism comes first."""
        ranks = self._problem.placement
        if self._problem.keeps_mesh:
            for flags in itertools.product([True, False], repeat=len(ranks._shape)):
                yield from self._uses(ranks, flags)
            return
        count = len(ranks._ranks)
        yield from self._uses(ranks, [True])
        yield from self._uses(ranks, [False])
        for size in range(2, count // 2 + 1):
            if count % size == 0:
                # The ranks along the second axis are neighbours, and so have the fastest links.
                mesh = Placement(ranks.type, ranks.ranks.reshape(-1, size))
                yield from self._uses(mesh, [True, False])
                if size == self._node_size:
                    # Hybrid sharding: ZeRO within each node, and replicas between the nodes.
                    yield Candidate(Placement(ranks.type, mesh.ranks.T), (Axis(_BY_SAMPLE),) * 2)

    def _uses(self, mesh: Placement, is_data_axis: Sequence[bool]) -> Iterator[Candidate]:
        """The candidates in which the data axes split the samples, and the others the model."""
        plain = Candidate(mesh, tuple(Axis(_BY_SAMPLE if each else B) for each in is_data_axis))
        choices = [
            self._data_axis(mesh._shape[axis]) if flag else self._model_axis(plain, axis)
            for axis, flag in enumerate(is_data_axis)
        ]
        for axes in itertools.product(*choices):
            if sum(not self._experts.isdisjoint(axis.splits) for axis in axes) < 2:
                yield Candidate(mesh, axes, self._zero_axis(axes))

    def is_common(self, candidate: Candidate) -> bool:
        """Whether it is data parallelism, with or without Megatron-LM's splits within a node."""
        return all(
            axis.batch is _BY_SAMPLE or (axis in self._common and size <= self._node_size)
            for axis, size in zip(candidate.axes, candidate.mesh._shape, strict=True)
        )

    def _zero_axis(self, axes: Sequence[Axis]) -> int:
        if self._problem.zero is not None:
            return self._problem.zero[1]
        return next((number for number, axis in enumerate(axes) if axis.batch is not B), 0)

    def _data_axis(self, size: int) -> list[Axis]:
        with_experts = [Axis(_BY_SAMPLE, self._experts)] if self._experts and size > 1 else []
        return [Axis(_BY_SAMPLE), *with_experts]

    def _model_axis(self, plain: Candidate, axis: int) -> list[Axis]:
        size = plain.mesh._shape[axis]
        if size == 1:
            return []
        splits = [each for each in self._trace.splits if self._estimates.divides_work(each, size)]
        seconds = np.array([self._estimates.cost_of(plain, axis, each) for each in splits])
        nbytes = np.array([self._nbytes(each) for each in splits])
        is_expert = np.array([each.is_stack for each in splits], bool)
        frugal = seconds - _WORTH_OF_MEMORY * np.abs(seconds).sum() * nbytes / max(nbytes.sum(), 1)
        smallest = self._cheapest(splits, np.where(is_expert, 0, frugal))
        by_expert = self._cheapest(splits, np.where(is_expert, 2 * frugal, frugal))
        fastest = self._cheapest(splits, seconds)
        self._common |= {Axis(B, smallest), Axis(B, by_expert)}
        found = [Axis(B, each) for each in (smallest, by_expert, fastest) if each]
        if self._has_positions and smallest:
            # Sequence parallelism.
            found.append(Axis(_BY_POSITION, smallest))
        if self._has_positions and self._samples % len(plain.mesh._ranks):
            # Context parallelism, for ranks that splitting the samples would leave idle.
            found.append(Axis(_BY_POSITION))
        return list(dict.fromkeys(found))

    def _cheapest(self, splits: Sequence[Split], cost: NDArray[np.float64]) -> frozenset[Split]:
        """The splits with the least total cost that do not conflict, by an integer program."""
        if not (cost < 0).any():
            return frozenset()
        matrix = np.zeros((len(self._conflicts) + 1, len(self._trace.splits)))
        for row, numbers in enumerate(self._conflicts):
            matrix[row, list(numbers)] = 1
        columns = [self._trace.splits.index(each) for each in splits]
        solution = milp(
            cost / np.abs(cost).max(),
            constraints=LinearConstraint(matrix[:, columns], ub=1),
            integrality=1,
            bounds=(0, 1),
            options={"mip_rel_gap": 0},
        )
        return frozenset(itertools.compress(splits, (solution.x > 0.5) & (cost < 0)))

    def neighbours(self, candidate: Candidate) -> Iterator[Candidate]:
        """The candidates with one kind of split more or fewer on an axis that splits the model."""
        for number, axis in enumerate(candidate.axes):
            if axis.batch is _BY_SAMPLE:
                continue
            size = candidate.mesh._shape[number]
            kinds = [
                kind
                for kind in self._kinds
                if sum(map(self._nbytes, kind)) > self._negligible or axis.splits & set(kind)
                if self._estimates.divides_work(kind[0], size)
            ]
            changed = [self._toggled(axis.splits, kind) for kind in kinds]
            for splits in [each for each in changed if each != axis.splits][:_MOST_KINDS]:
                axes = list(candidate.axes)
                axes[number] = axis._replace(splits=splits)
                yield candidate._replace(axes=tuple(axes))

    def _toggled(self, splits: frozenset[Split], kind: Sequence[Split]) -> frozenset[Split]:
        if not splits.isdisjoint(kind):
            return splits.difference(kind)
        for new in kind:
            if all(set(new.works).isdisjoint(each.works) for each in splits):
                splits |= {new}
        return splits

    def sbps(self, candidate: Candidate) -> dict[str, tuple[Sbp, ...]]:
        """The patterns for `flow.distribute`. A "*" replaces the numbers if all blocks agree."""
        model = self._problem.model
        dims = [{n: d for s in axis.splits for n, d in s.dims.items()} for axis in candidate.axes]
        chosen = {
            parameter: tuple(split(each[number]) if number in each else B for each in dims)
            for number, parameter in enumerate(model.parameters())
        }
        members = [*model.named_parameters(remove_duplicate=False)]
        patterns: dict[str, tuple[Sbp, ...]] = {}
        for name, parameter in model.named_parameters():
            sbp, exact = chosen[parameter], glob.escape(name)
            general = re.sub(r"(?<![^.])\d+(?![^.])", "*", exact)
            if general not in patterns and set(sbp) != {B}:
                holds = all(chosen[each] == sbp for n, each in members if fnmatchcase(n, general))
                patterns[general if holds else exact] = sbp
        return patterns
