"""Running a program, with no dispatch and no tape."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from distrt._backends import Array, Kernel
from distrt._core.launch import launch
from distrt._graph.program import PAUSE, Program, Value

Result = TypeVar("Result")
#: A run that yields at each of its program's pauses.
Pausing = Generator[None, None, Result]


def to_the_end(run: Pausing[Result]) -> Result:
    try:
        while True:
            next(run)
    except StopIteration as stop:
        result: Result = stop.value
        return result


class Step(NamedTuple):
    """An instruction whose values are positions in a list of slots."""

    run: Kernel
    arguments: list[int]
    results: list[int]
    returns_many: bool
    #: What nothing needs afterwards.
    finished: list[int]


class Replay:
    """Runs one task after another. A value is let go after its last use, for its memory's sake."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._slots: dict[Value, int] = {}
        #: The slots before a run: constants, and None for the rest.
        self.initial: list[Any] = []
        self.inputs = [self._slot(value) for value in program.inputs]
        self.outputs = [self._slot(value) for value in program.outputs]

        steps = []
        needed = set(self.outputs)
        for each in reversed(program.instructions):
            arguments = [self._slot(argument) for argument in each.arguments]
            results = [self._slot(value) for value in each.results]
            finished = [slot for slot in dict.fromkeys(arguments + results) if slot not in needed]
            needed.update(finished)
            steps.append((each.task.run, arguments, results, each.returns_many, finished))
        self.steps = list(map(Step._make, reversed(steps)))
        ends = [n for n, each in enumerate(program.instructions, 1) if each.task is PAUSE]
        #: The stretches of steps between the pauses.
        self.pieces = [slice(*bounds) for bounds in itertools.pairwise([0, *ends, len(steps)])]
        # A plain tuple is unpacked faster.
        self._tuples = [steps[::-1][piece] for piece in self.pieces]

    def _slot(self, argument: Any) -> int:
        if not isinstance(argument, Value):
            self.initial.append(argument)
            return len(self.initial) - 1
        if argument not in self._slots:
            self._slots[argument] = self._slot(argument.constant)
        return self._slots[argument]

    def slots_for(self, inputs: Sequence[Array], initial: list[Any] | None = None) -> list[Any]:
        slots = (self.initial if initial is None else initial).copy()
        for slot, shard in zip(self.inputs, inputs, strict=True):
            slots[slot] = shard
        return slots

    def running(self, inputs: Sequence[Array]) -> Pausing[list[Array]]:
        slots = self.slots_for(inputs)
        for number, piece in enumerate(self._tuples):
            if number:
                yield
            launch(run_steps, piece, slots)
        return [slots[slot] for slot in self.outputs]


def run_steps(
    steps: Iterable[tuple[Kernel, list[int], list[int], bool, list[int]]], slots: list[Any]
) -> None:
    for run, arguments, results, returns_many, finished in steps:
        result = run(*[slots[slot] for slot in arguments])
        if returns_many:
            for slot, value in zip(results, result, strict=True):
                slots[slot] = value
        elif results:
            slots[results[0]] = result
        result = value = None
        for slot in finished:
            slots[slot] = None
