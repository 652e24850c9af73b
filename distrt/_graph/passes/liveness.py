"""The liveness analysis that lets a fused instruction reuse an operand's buffer."""

from __future__ import annotations

from distrt._core.dispatch.op import ViewOp
from distrt._graph.program import Program, Value


def private_values(program: Program) -> set[Value]:
    """Return the values whose memory is dead once their last reader has run."""
    made = {value for each in program.instructions for value in each.results}
    shared = {*program.outputs}
    for instruction in program.instructions:
        for value in instruction.results:
            if value.root is not None:
                shared |= {value, value.root}
        source = instruction.task.source
        # A reshape that copied in the recording may be a view when a shard has another memory
        # order. A task without results may keep its operand, as the gradient-ready hook does.
        if not instruction.results or (source and isinstance(source[0], ViewOp)):
            shared.update(instruction.reads, instruction.results)
    return made - shared
