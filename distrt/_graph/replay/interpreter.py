"""The interpreter, which runs a program's tasks in order, with no dispatch and no tape."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from distrt._backends import Array, Kernel
from distrt._core.launch import launch
from distrt._graph.program import YIELD, Program, Value

Result = TypeVar("Result")
#: A run that is suspended at each of its program's `YIELD` instructions.
Resumable = Generator[None, None, Result]


def run_to_completion(run: Resumable[Result]) -> Result:
    try:
        while True:
            next(run)
    except StopIteration as stop:
        result: Result = stop.value
        return result


class Step(NamedTuple):
    """An instruction whose values have been replaced by indices into a list of registers."""

    run: Kernel
    arguments: list[int]
    results: list[int]
    returns_many: bool
    #: The registers that are dead after this step.
    freed: list[int]


class Interpreter:
    """Runs one task after another, and frees each value after its last use."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._registers: dict[Value, int] = {}
        #: The registers before a run: constants, and None for the rest.
        self.initial: list[Any] = []
        self.inputs = [self._register(value) for value in program.inputs]
        self.outputs = [self._register(value) for value in program.outputs]

        steps = []
        needed = set(self.outputs)
        for each in reversed(program.instructions):
            arguments = [self._register(argument) for argument in each.arguments]
            results = [self._register(value) for value in each.results]
            freed = [
                register
                for register in dict.fromkeys(arguments + results)
                if register not in needed
            ]
            needed.update(freed)
            steps.append((each.task.run, arguments, results, each.returns_many, freed))
        self.steps = list(map(Step._make, reversed(steps)))
        ends = [n for n, each in enumerate(program.instructions, 1) if each.task is YIELD]
        #: The sections: the runs of steps between `YIELD` instructions.
        self.sections = [slice(*bounds) for bounds in itertools.pairwise([0, *ends, len(steps)])]
        # A plain tuple is unpacked faster.
        self._tuples = [steps[::-1][section] for section in self.sections]

    def _register(self, argument: Any) -> int:
        if not isinstance(argument, Value):
            self.initial.append(argument)
            return len(self.initial) - 1
        if argument not in self._registers:
            self._registers[argument] = self._register(argument.constant)
        return self._registers[argument]

    def registers_for(self, inputs: Sequence[Array], initial: list[Any] | None = None) -> list[Any]:
        registers = (self.initial if initial is None else initial).copy()
        for register, shard in zip(self.inputs, inputs, strict=True):
            registers[register] = shard
        return registers

    def running(self, inputs: Sequence[Array]) -> Resumable[list[Array]]:
        registers = self.registers_for(inputs)
        for number, section in enumerate(self._tuples):
            if number:
                yield
            launch(run_steps, section, registers)
        return [registers[register] for register in self.outputs]


def run_steps(
    steps: Iterable[tuple[Kernel, list[int], list[int], bool, list[int]]], registers: list[Any]
) -> None:
    for run, arguments, results, returns_many, freed in steps:
        result = run(*[registers[register] for register in arguments])
        if returns_many:
            for register, value in zip(results, result, strict=True):
                registers[register] = value
        elif results:
            registers[results[0]] = result
        result = value = None
        for register in freed:
            registers[register] = None
