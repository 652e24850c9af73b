"""Dead-code elimination: the pass that drops instructions whose results and writes are unused."""

from __future__ import annotations

from distrt._core.tasks import Effect
from distrt._graph.program import Program, Value


def eliminate_dead_code(program: Program) -> None:
    """Transfers always stay, since one rank cannot know whether the others use the result."""
    needed: set[Value] = set(program.outputs)
    observed = {value.owner for value in (*program.outputs, *program.kept)}
    alive = []
    for instruction in reversed(program.instructions):
        if (
            instruction.task.effect is Effect.ALWAYS
            or any(value in needed for value in instruction.results)
            or any(owner.is_external or owner in observed for owner in instruction.writes)
        ):
            alive.append(instruction)
            needed.update(instruction.reads)
            observed.update(value.owner for value in instruction.reads)
    program.instructions = alive[::-1]
