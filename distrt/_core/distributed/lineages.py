"""Computes lineages so that a replayed optimizer step gets the same ones as an eager step.

A lineage is a hash of the ops that made a global tensor, and ranks compare lineages in every
transfer. Each rank decides for itself whether it runs a step eagerly, records it or replays it, so
a replay must reproduce the eager run's lineages exactly.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from distrt._core.state import state

#: A pure function from lineages and other numbers to lineages.
Formula = Callable[[Sequence[Any]], Sequence[int]]


def derive(formula: Formula, operands: Sequence[Any]) -> Sequence[int]:
    """`formula(operands)`, which is noted on the trace if a step is being recorded."""
    trace = state.lineage_trace
    return formula(operands) if trace is None else trace.add(formula, operands)


def combined(lineages: Sequence[int]) -> int:
    """The lineage of a transfer that carries several tensors."""
    return derive(_hash_all, lineages)[0]


def _hash_all(lineages: Sequence[int]) -> list[int]:
    return [hash(tuple(lineages))]


class _Traced(int):
    """A lineage with an identity of its own, by which a trace recognises it."""


class LineageTrace:
    """The formulas that one run has applied, to be evaluated again on other inputs.

    Every input, constant and result has a slot. Numbers are recognised by their identity, so
    whatever was computed without `derive` has no slot.
    """

    def __init__(self, lineages: Sequence[int], numbers: Sequence[float]) -> None:
        #: The lineages for the run to use in place of those that were given.
        self.inputs: Sequence[int] = list(map(_Traced, lineages))
        self._values: list[Any] = [*self.inputs, *numbers]
        self._slots = {id(value): slot for slot, value in enumerate(self._values)}
        #: Each formula with the slots of its operands and of its results.
        self._steps: list[tuple[Formula, list[int], slice]] = []

    def slot_of(self, value: object) -> int | None:
        return self._slots.get(id(value))

    def add(self, formula: Formula, operands: Sequence[Any]) -> Sequence[int]:
        arguments = list(map(self._slot_or_constant, operands))
        results = list(map(_Traced, formula(operands)))
        start = len(self._values)
        self._values += results
        self._slots.update((id(result), slot) for slot, result in enumerate(results, start))
        self._steps.append((formula, arguments, slice(start, len(self._values))))
        return results

    def _slot_or_constant(self, value: Any) -> int:
        if (slot := self.slot_of(value)) is not None:
            return slot
        self._values.append(value)
        return len(self._values) - 1

    def evaluate(self, lineages: Sequence[int], numbers: Sequence[float]) -> list[Any]:
        """The values of all slots in a run that starts from these inputs."""
        values = [*lineages, *numbers]
        values += self._values[len(values) :]
        for formula, arguments, results in self._steps:
            values[results] = formula([values[slot] for slot in arguments])
        return values
