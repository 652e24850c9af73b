"""Which operands a fused instruction may write its results over."""

from __future__ import annotations

from distrt._core.dispatch.op import ViewOp
from distrt._graph.program import Program, Value


def private_values(program: Program) -> set[Value]:
    """The values whose memory nothing can see once their last reader has run."""
    made = {value for each in program.instructions for value in each.results}
    shared = {*program.outputs}
    for instruction in program.instructions:
        for value in instruction.results:
            if value.root is not None:
                shared |= {value, value.root}
        source = instruction.task.source
        # A reshape that copied in the recording makes a view of a shard in another memory order.
        # What has no results may hand its operand out, as a gradient is.
        if not instruction.results or (source and isinstance(source[0], ViewOp)):
            shared.update(instruction.reads, instruction.results)
    return made - shared
