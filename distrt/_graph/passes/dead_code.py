"""The pass that drops work whose results nothing uses."""

from __future__ import annotations

from distrt._core.tasks import Effect
from distrt._graph.program import Program, Value


def eliminate_dead_code(program: Program) -> None:
    """Transfers stay even if unused: only all of their ranks together could know that."""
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
