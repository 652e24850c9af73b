"""The pass that recomputes cheap values where they are needed, instead of storing them.

Backward reads many elementwise results of forward, such as a normalised input or an activation. If
such a value's inputs are stored anyway, its instructions are repeated just before the reader.
Fusion runs next, and merges the repeated instructions into that reader's kernel.
"""

from __future__ import annotations

import copy
import dataclasses

from distrt._backends.fusion.primitives import Map
from distrt._graph.passes.fusable import Fusable, elements, may_run_hooks, size
from distrt._graph.program import Instruction, Program, Value

#: A reader is late if more kernels than this, other than fused ones, run since the value was made.
_NEAR = 2
#: The longest chain of ops that is repeated.
_MOST_STEPS = 4


def recompute_cheap_values(program: Program) -> None:
    fusable = Fusable(program)
    planner = _Planner(fusable)
    instructions: list[Instruction] = []
    copies: dict[tuple[Value, int], Value] = {}

    def again(value: object, repeated: set[Value], time: int) -> object:
        """Return the argument that a reader at `time` gets instead of `value`."""
        if not isinstance(value, Value) or fusable.base(value) not in repeated:
            return value
        if (value, time) not in copies:
            producer = fusable.producers[value]
            arguments = [again(each, repeated, time) for each in producer.arguments]
            result = copies[value, time] = copy.copy(value)
            if value.root is not None:
                result.root = next(each for each in arguments if isinstance(each, Value)).owner
            instructions.append(
                dataclasses.replace(producer, arguments=arguments, results=[result])
            )
        return copies[value, time]

    for each in program.instructions:
        if each in fusable.members:
            time, arguments = fusable.times[each], list(each.arguments)
            for position, value in enumerate(arguments):
                if isinstance(value, Value) and planner.is_late(fusable.base(value), time):
                    repeated = planner.chains.get(fusable.base(value), set())
                    arguments[position] = again(value, repeated, time)
            each.arguments = arguments
        instructions.append(each)
    program.instructions = instructions


def _nbytes(value: Value) -> int:
    return elements(value) * value.dtype.itemsize


class _Planner:
    """Chooses the values to recompute. Time is counted in kernels that cannot be fused."""

    def __init__(self, fusable: Fusable) -> None:
        self._fusable, instructions = fusable, fusable.instructions
        self._written = {owner for each in instructions for owner in each.writes}
        self._writes_external = any(owner.is_external for owner in self._written)
        hooks = list(filter(may_run_hooks, instructions))
        self._written.update(value.owner for each in hooks for value in each.reads)
        self._hook_times = [self._fusable.times[each] for each in hooks]
        #: For each value that is not stored for its late readers, the values to compute again.
        self.chains: dict[Value, set[Value]] = {}
        for each in fusable.members:
            if each.results[0] not in fusable.outputs:
                self._plan(each.results[0])

    def is_late(self, value: Value, time: int) -> bool:
        return (
            value in self._fusable.producers
            and time > self._fusable.times[self._fusable.producers[value]] + _NEAR
        )

    def _plan(self, value: Value) -> None:
        readers = self._fusable.readers.get(value, ())
        late = [each for each in readers if self.is_late(value, self._fusable.times[each])]
        members, backend = self._fusable.members, value.backend
        if not late or not all(each in members for each in late):
            return
        assert backend is not None
        together = [members[each].primitive for each in (self._fusable.producers[value], late[0])]
        found = self._chain(value, self._fusable.times[late[-1]], _MOST_STEPS)
        is_smaller = found is not None and 2 * found[0] <= _nbytes(value)
        if (
            found
            and is_smaller
            and backend.is_worth_fusing(together, size(self._fusable.producers[value]))
        ):
            self.chains[value] = found[1]

    def _chain(self, value: Value, time: int, steps: int) -> tuple[int, set[Value]] | None:
        """Return the extra bytes that recomputing `value` at `time` keeps, and its chain."""
        producer = self._fusable.producers.get(value)
        member = self._fusable.members.get(producer) if producer else None
        if not steps or member is None or not isinstance(member.primitive, Map):
            return None
        assert producer is not None
        operands = self._fusable.operands(producer)
        if any(map(self._may_change, (value, *operands))):
            return None
        follows_hook = any(
            self._fusable.times[producer] <= each <= time for each in self._hook_times
        )
        if follows_hook and any(operand.owner.is_external for operand in operands):
            return None
        total, repeated = 0, {value}
        for operand in operands:
            if self._is_stored(operand, time):
                continue
            found = self._chain(operand, time, steps - 1)
            if found is not None and found[0] < _nbytes(operand):
                total, repeated = total + found[0], repeated | found[1]
            else:
                total += _nbytes(operand)
        return total, repeated

    def _may_change(self, value: Value) -> bool:
        return value.owner in self._written or (value.owner.is_external and self._writes_external)

    def _is_stored(self, value: Value, time: int) -> bool:
        if value.owner.is_external:
            return True
        return (
            value not in self.chains
            and self._fusable.times[self._fusable.readers[value][-1]] >= time
        )
