"""The forward-backward program, and the schedule that runs it for a call's micro-batches."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from typing import TypeVar

from distrt._backends import Array
from distrt._graph.passes import optimised
from distrt._graph.passes.pipelining import Phases
from distrt._graph.program import Instruction, Program, Value
from distrt._graph.replay.capture import CapturePools, Runner
from distrt._graph.replay.interpreter import Resumable, run_to_completion
from distrt._layout.schedule import Action, Work

Result = TypeVar("Result")


class ForwardBackward:
    """Runs forward and backward for each micro-batch.

    Micro-batches that are in flight together use different slots, which share no memory.
    """

    def __init__(
        self,
        preparing: list[Instruction],
        phases: Phases,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        kept: Sequence[Value],
        pools: CapturePools,
    ) -> None:
        """`preparing` writes the copies of weights that all micro-batches read."""
        self._capture_pools = pools
        self._preparing = (
            Runner(Program([], preparing, []), pools, "weights") if preparing else None
        )
        later = {*outputs, *(value for each in phases.scheduled for value in each.reads)}
        early = _made_for(later, phases.early)
        shared = _made_for(later.union(*(each.reads for each in phases.early)), phases.shared)
        self._shared_count = len(shared)
        self._shared = self._beforehand(Program([], phases.shared, shared))
        self._early = self._beforehand(Program([*inputs, *shared], phases.early, early))
        self._program = optimised(
            Program([*inputs, *early, *shared], phases.scheduled, outputs, kept)
        )
        self._slots: dict[int, Runner] = {}

    def _beforehand(self, program: Program) -> Runner | None:
        return self._runner(optimised(program), "unscheduled") if program.instructions else None

    def _runner(self, program: Program, pool_name: str) -> Runner:
        copied = max(len(program.inputs) - self._shared_count, 0)
        return Runner(program, self._capture_pools, pool_name, copied=copied)

    @property
    def programs(self) -> list[Program]:
        runners = self._preparing, self._shared, self._early
        return [*(each.program for each in runners if each), self._program]

    def inputs_for(
        self, shards: Sequence[Array], cache: dict[ForwardBackward, list[Array]]
    ) -> Sequence[Array]:
        """Run the phases before the schedule, and return the scheduled program's inputs.

        All micro-batches of a call pass the same `cache`.
        """
        if self not in cache:
            if self._preparing is not None:
                self._preparing([])
            cache[self] = [] if self._shared is None else self._shared([], captures=False)
        shared = cache[self]
        early = [] if self._early is None else self._early([*shards, *shared], captures=False)
        return [*shards, *early, *shared]

    def slot(self, number: int) -> Runner:
        if number not in self._slots:
            self._slots[number] = self._runner(self._program, f"slot {number}")
        return self._slots[number]


def _made_for(readers: Collection[Value], instructions: Sequence[Instruction]) -> list[Value]:
    made = [value for each in instructions for value in each.results]
    return [value for value in made if value in readers and not value.owner.is_external]


def run_micro_batches(
    runs: Sequence[Resumable[Result]], schedule: Sequence[Action]
) -> list[Result]:
    """Run the micro-batches by `schedule`, or in turn if it is empty, and return their results.

    Each run yields once before its first section, and between sections. The runs begin and end in
    order. Each draws its random keys in its first section, so any schedule numbers them alike.
    """
    if not schedule:
        return list(map(run_to_completion, runs))
    last = max(action.stage for action in schedule)
    results = []
    with ExitStack() as stack:
        for run in runs:
            next(stack.enter_context(closing(run)))
        for work, stage, number in schedule:
            # The last stage's forward and backward passes are a single section.
            if work is Work.BACKWARD and stage == 0:
                results.append(run_to_completion(runs[number]))
            elif work is not Work.BACKWARD or stage < last:
                next(runs[number])
    return results
