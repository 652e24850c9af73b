"""A program as segments, each captured as one launch, and the host's tasks between them.

A capture freezes addresses. So every array that a segment reads lies at a fixed one: it is a
constant, an earlier segment's result, or a copy in the pool of an input or of a host task's result.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from distrt._backends import Array, Backend
from distrt._backends.graph_pool import CaptureError, GraphPool
from distrt._core.launch import launch
from distrt._core.tasks import Effect, timed
from distrt._graph.program import Instruction
from distrt._graph.replay.interpreter import Pausing, Replay, Step, run_steps

Stage = Callable[[list[Any]], object]


def in_few_segments(
    instructions: Sequence[Instruction], backend: Backend, capturable: Collection[Instruction]
) -> list[Instruction]:
    """Work that has nothing to do with the device goes ahead of the segment that it would cut."""
    ordered: list[Instruction] = []
    segment: list[Instruction] = []
    for each in instructions:
        if each in capturable:
            segment.append(each)
            continue
        if each.task.effect is Effect.ALWAYS or backend in each.backends:
            ordered += segment
            segment = []
        ordered.append(each)
    return ordered + segment


class Captured(NamedTuple):
    replay: Replay
    #: The slots before a run, with the places where the segments will leave their results.
    initial: list[Any]
    #: What there is to do between the program's pauses.
    pieces: Sequence[Sequence[Stage]]

    def running(self, inputs: Sequence[Array]) -> Pausing[list[Array]]:
        slots = self.replay.slots_for(inputs, self.initial)
        for number, stages in enumerate(self.pieces):
            if number:
                yield
            launch(_run_stages, stages, slots)
        return [slots[slot] for slot in self.replay.outputs]


def _run_stages(stages: Sequence[Stage], slots: list[Any]) -> None:
    for stage in stages:
        stage(slots)


class CapturingRun:
    """One real run, in which each segment is captured and then launched.

    If a capture fails, the run goes on without, so its transfers and results are still the same.
    """

    def __init__(
        self, replay: Replay, capturable: Collection[Instruction], backend: Backend, pool: GraphPool
    ) -> None:
        self._replay, self._capturable = replay, capturable
        self._backend, self._pool = backend, pool
        self._initial = replay.initial.copy()
        #: Those of the piece that is running, which is the last of `_pieces`.
        self._stages: list[Stage] = []
        self._pieces = [self._stages]
        #: The slots as a replay has them. Their arrays are borrowed from the pool.
        self._slots: list[Any] = []
        #: The slots as the segments have them. Dropping an array here lets the pool reuse it.
        self._owners: list[Any] = []
        #: What a host task may still refer to.
        self._held: list[Array] = []
        self.failure: str | None = None

    def running(self, inputs: Sequence[Array], copies_inputs: bool) -> Pausing[list[Array]]:
        replay = self._replay
        self._slots, self._owners = replay.slots_for(inputs), replay.slots_for(inputs)
        for value, slot in zip(replay.program.inputs, replay.inputs, strict=True):
            if copies_inputs and value.backend is self._backend:
                self._fix(slot, "C")
        try:
            for number, piece in enumerate(replay.pieces):
                if number:
                    yield
                    self._stages = []
                    self._pieces.append(self._stages)
                launch(self._run, piece)
        finally:
            self._owners, self._held = [], []
        return [self._slots[slot] for slot in replay.outputs]

    def captured(self) -> Captured:
        assert self.failure is None
        return Captured(self._replay, self._initial, self._pieces)

    def _run(self, piece: slice) -> None:
        pairs = zip(
            self._replay.program.instructions[piece], self._replay.steps[piece], strict=True
        )
        for is_segment, group in itertools.groupby(pairs, lambda p: p[0] in self._capturable):
            members = list(group)
            steps = [step for _, step in members]
            if self.failure is None and is_segment:
                self._capture(steps)
            if self.failure is not None:
                run_steps(steps, self._slots)
            elif not is_segment:
                self._run_on_host(members)

    def _capture(self, steps: Sequence[Step]) -> None:
        try:
            graph = self._pool.capture(functools.partial(run_steps, steps, self._owners))
        except CaptureError as error:
            self.failure = str(error)
            return
        for step in steps:
            for slot in step.results:
                if (shard := self._owners[slot]) is not None:
                    self._slots[slot] = self._initial[slot] = self._pool.borrowed(shard)
        self._add(timed("CUDA graph", lambda slots: graph()))

    def _run_on_host(self, members: Sequence[tuple[Instruction, Step]]) -> None:
        together: list[tuple[Any, ...]] = []
        for instruction, step in members:
            if not together:
                self._stages.append(functools.partial(run_steps, together))
            together.append(tuple(step))
            if self._run_task(instruction, step):
                together = []

    def _run_task(self, instruction: Instruction, step: Step) -> bool:
        """Returns whether it has added stages that copy the results."""
        slots, owners, stages = self._slots, self._owners, len(self._stages)
        own = [
            slot
            for argument, slot in zip(instruction.arguments, step.arguments, strict=True)
            if getattr(argument, "backend", None) is self._backend
        ]
        operands = [slots[slot] for slot in own]
        run_steps([step], slots)
        # A task without results may hand its operand on, as a gradient is.
        holds_operands = not (step.results or instruction.lets_go)
        for value, slot in zip(instruction.results, step.results, strict=True):
            shard = owners[slot] = slots[slot]
            if shard is None or value.backend is not self._backend:
                continue
            if any(self._backend.xp.may_share_memory(shard, operand) for operand in operands):
                holds_operands = True
            else:
                self._fix(slot, "K")
        if holds_operands:
            self._held += [owners[slot] for slot in own]
        for slot in step.finished:
            owners[slot] = None
        return len(self._stages) > stages

    def _fix(self, slot: int, order: str) -> None:
        """Have every run copy what is in `slot` to one address."""
        self._owners[slot] = self._pool.empty_like(self._slots[slot], order)
        place = self._pool.borrowed(self._owners[slot])
        self._add(self._backend.bind(functools.partial(_copy, place, slot)))

    def _add(self, stage: Stage) -> None:
        self._stages.append(stage)
        stage(self._slots)


def _copy(place: Array, slot: int, slots: list[Any]) -> None:
    place[...] = slots[slot]
    slots[slot] = place
