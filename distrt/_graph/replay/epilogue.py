"""Adapts the epilogue, which is what `build` does after backward, to gradient accumulation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from distrt._core.tasks import Task
from distrt._graph.program import Instruction, Value


def for_earlier_batches(
    epilogue: Sequence[Instruction], of_batch: Sequence[Value], grads: Sequence[Value]
) -> list[Instruction]:
    """Return the epilogue for every micro-batch but the last.

    A write to a parameter or a buffer must happen once per call, so it is disabled here. The
    exception is a write that depends on the micro-batch and not on `.grad`, which is repeated.
    """
    from_batch, from_grads = {value.owner for value in of_batch}, set(grads)
    repeated = []
    for each in epilogue:
        sources = {value.owner for value in each.reads}
        changed = [*(value.owner for value in each.results), *each.writes]
        uses_batch, uses_grads = bool(sources & from_batch), bool(sources & from_grads)
        from_batch.update(changed if uses_batch else ())
        from_grads.update(changed if uses_grads else ())
        if any(owner.is_external for owner in each.writes) and (uses_grads or not uses_batch):
            repeated.append(_without_effect(each))
        else:
            repeated.append(each)
    return repeated


def _without_effect(write: Instruction) -> Instruction:
    """Return an instruction that writes to copies instead. Without results, it is dead code."""
    positions = [
        index
        for index, argument in enumerate(write.arguments)
        if isinstance(argument, Value) and argument.owner in write.writes
    ]

    def run(*arguments: Any) -> Any:
        copies = [a.copy() if i in positions else a for i, a in enumerate(arguments)]
        return write.task.run(*copies)

    return Instruction(
        Task(write.task.name, run), write.arguments, write.results, write.returns_many
    )
