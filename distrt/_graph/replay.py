"""Running a program, with no dispatch and no tape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from distrt._backends import Array
from distrt._core.launch import launch
from distrt._graph.chains import fuse_chains
from distrt._graph.dead_work import drop_dead_work
from distrt._graph.patterns import fuse_patterns
from distrt._graph.program import Program, Value

PASSES = (drop_dead_work, fuse_patterns, fuse_chains)


class Replay:
    """An optimised program. Each value is let go after its last use, so its memory is reused."""

    def __init__(self, program: Program) -> None:
        for improve in PASSES:
            improve(program)
        self.program = program
        self._slots: dict[Value, int] = {}
        self._initial: list[Any] = []
        self._inputs = [self._slot(value) for value in program.inputs]
        self._outputs = [self._slot(value) for value in program.outputs]

        steps = []
        needed = set(self._outputs)
        for each in reversed(program.instructions):
            arguments = [self._slot(argument) for argument in each.arguments]
            results = [self._slot(value) for value in each.results]
            finished = [slot for slot in dict.fromkeys(arguments + results) if slot not in needed]
            needed.update(finished)
            steps.append((each.task.run, arguments, results, each.returns_many, finished))
        self._steps = steps[::-1]

    def _slot(self, argument: Any) -> int:
        if not isinstance(argument, Value):
            self._initial.append(argument)
            return len(self._initial) - 1
        if argument not in self._slots:
            self._slots[argument] = self._slot(argument.constant)
        return self._slots[argument]

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        slots = self._initial.copy()
        for slot, shard in zip(self._inputs, inputs, strict=True):
            slots[slot] = shard
        launch(self._run, slots)
        return [slots[slot] for slot in self._outputs]

    def _run(self, slots: list[Any]) -> None:
        for run, arguments, results, returns_many, finished in self._steps:
            result = run(*[slots[slot] for slot in arguments])
            if returns_many:
                for slot, value in zip(results, result, strict=True):
                    slots[slot] = value
            elif results:
                slots[results[0]] = result
            result = value = None
            for slot in finished:
                slots[slot] = None
