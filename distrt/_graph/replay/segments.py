"""Captures a program as segments, each one CUDA graph, with host tasks between them.

A capture freezes addresses, so every array that a segment reads must have a fixed one. Such an
array is a constant, an earlier segment's result, or a copy in the pool of an input or of a host
task's result.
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
from distrt._graph.replay.interpreter import Interpreter, Resumable, Step, run_steps

Action = Callable[[list[Any]], object]


def in_few_segments(
    instructions: Sequence[Instruction], backend: Backend, capturable: Collection[Instruction]
) -> list[Instruction]:
    """Move host work that does not touch the device ahead of the segment that it would split."""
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
    """A captured program: a list of actions that launch CUDA graphs or run host tasks."""

    interpreter: Interpreter
    #: The registers before a run, including the arrays that the segments write their results to.
    initial: list[Any]
    #: The actions of each section between the program's `YIELD` instructions.
    sections: Sequence[Sequence[Action]]

    def running(self, inputs: Sequence[Array]) -> Resumable[list[Array]]:
        registers = self.interpreter.registers_for(inputs, self.initial)
        for number, actions in enumerate(self.sections):
            if number:
                yield
            launch(_run_actions, actions, registers)
        return [registers[register] for register in self.interpreter.outputs]


def _run_actions(actions: Sequence[Action], registers: list[Any]) -> None:
    for action in actions:
        action(registers)


class CapturingRun:
    """One real run, in which each segment is captured and then launched.

    If a capture fails, the rest is interpreted, so the transfers and the results stay the same.
    """

    def __init__(
        self,
        interpreter: Interpreter,
        capturable: Collection[Instruction],
        backend: Backend,
        pool: GraphPool,
    ) -> None:
        self._interpreter, self._capturable = interpreter, capturable
        self._backend, self._pool = backend, pool
        self._initial = interpreter.initial.copy()
        #: The actions of the running section, which is the last of `_sections`.
        self._actions: list[Action] = []
        self._sections = [self._actions]
        #: The registers as a replay sees them. Their arrays are borrowed from the pool.
        self._registers: list[Any] = []
        #: The registers that own pool memory. Clearing one lets the pool reuse that memory.
        self._owners: list[Any] = []
        #: Arrays that a host task may still refer to, and that the pool must not reuse.
        self._held: list[Array] = []
        self.failure: str | None = None

    def running(self, inputs: Sequence[Array], copies_inputs: bool) -> Resumable[list[Array]]:
        interpreter = self._interpreter
        self._registers, self._owners = (
            interpreter.registers_for(inputs),
            interpreter.registers_for(inputs),
        )
        for value, register in zip(interpreter.program.inputs, interpreter.inputs, strict=True):
            if copies_inputs and value.backend is self._backend:
                self._pin_address(register, "C")
        try:
            for number, section in enumerate(interpreter.sections):
                if number:
                    yield
                    self._actions = []
                    self._sections.append(self._actions)
                launch(self._run, section)
        finally:
            self._owners, self._held = [], []
        return [self._registers[register] for register in interpreter.outputs]

    def captured(self) -> Captured:
        assert self.failure is None
        return Captured(self._interpreter, self._initial, self._sections)

    def _run(self, section: slice) -> None:
        pairs = zip(
            self._interpreter.program.instructions[section],
            self._interpreter.steps[section],
            strict=True,
        )
        for is_segment, group in itertools.groupby(pairs, lambda p: p[0] in self._capturable):
            members = list(group)
            steps = [step for _, step in members]
            if self.failure is None and is_segment:
                self._capture(steps)
            if self.failure is not None:
                run_steps(steps, self._registers)
            elif not is_segment:
                self._run_on_host(members)

    def _capture(self, steps: Sequence[Step]) -> None:
        try:
            graph = self._pool.capture(functools.partial(run_steps, steps, self._owners))
        except CaptureError as error:
            self.failure = str(error)
            return
        for step in steps:
            for register in step.results:
                if (shard := self._owners[register]) is not None:
                    self._registers[register] = self._initial[register] = self._pool.borrowed(shard)
        self._add(timed("CUDA graph", lambda registers: graph()))

    def _run_on_host(self, members: Sequence[tuple[Instruction, Step]]) -> None:
        together: list[tuple[Any, ...]] = []
        for instruction, step in members:
            if not together:
                self._actions.append(functools.partial(run_steps, together))
            together.append(tuple(step))
            if self._run_task(instruction, step):
                together = []

    def _run_task(self, instruction: Instruction, step: Step) -> bool:
        """Run a host task. Returns whether it added actions that copy the task's results."""
        registers, owners, actions = self._registers, self._owners, len(self._actions)
        own = [
            register
            for argument, register in zip(instruction.arguments, step.arguments, strict=True)
            if getattr(argument, "backend", None) is self._backend
        ]
        operands = [registers[register] for register in own]
        run_steps([step], registers)
        # A task without results may keep its operand, as the gradient-ready hook does.
        holds_operands = not (step.results or instruction.releases_operands)
        for value, register in zip(instruction.results, step.results, strict=True):
            shard = owners[register] = registers[register]
            if shard is None or value.backend is not self._backend:
                continue
            if any(self._backend.xp.may_share_memory(shard, operand) for operand in operands):
                holds_operands = True
            else:
                self._pin_address(register, "K")
        if holds_operands:
            self._held += [owners[register] for register in own]
        for register in step.freed:
            owners[register] = None
        return len(self._actions) > actions

    def _pin_address(self, register: int, order: str) -> None:
        """Make every run copy the array in `register` to one fixed address."""
        self._owners[register] = self._pool.empty_like(self._registers[register], order)
        place = self._pool.borrowed(self._owners[register])
        self._add(self._backend.bind(functools.partial(_copy, place, register)))

    def _add(self, action: Action) -> None:
        self._actions.append(action)
        action(self._registers)


def _copy(place: Array, register: int, registers: list[Any]) -> None:
    place[...] = registers[register]
    registers[register] = place
