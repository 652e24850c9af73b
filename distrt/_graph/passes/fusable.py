"""The analysis that finds the instructions which a generated kernel can compute."""

from __future__ import annotations

import itertools
import math
from typing import Any

from distrt._backends.fusion import primitives
from distrt._backends.fusion.formulas import DTYPES
from distrt._backends.fusion.groups import Member
from distrt._backends.fusion.primitives import IndexMap, Join, Primitive, View
from distrt._core.dispatch.kernels import number_converter
from distrt._core.launch import launch
from distrt._core.tasks import Effect, Task
from distrt._graph.program import GRADIENT_READY, Instruction, Program, Value
from distrt._layout import dtypes


class Fusable:
    """Describes each fusable instruction as a primitive, with views folded into its indices."""

    def __init__(self, program: Program) -> None:
        #: The instructions that compute or copy. Their reads are of values that are not views.
        self.members: dict[Instruction, Member] = {}
        #: The instruction that makes each view, if a kernel can read the view from its base.
        self.views: dict[Value, Instruction] = {}
        self._bases: dict[Value, tuple[Value, IndexMap]] = {}
        #: A model's layers run the same tasks, which are described once.
        self._primitives: dict[tuple[Task, str], Primitive | None] = {}
        for instruction in program.instructions:
            self._add(instruction)

        #: The program without the instructions that make `views`.
        self.instructions = [each for each in program.instructions if not self._is_view(each)]
        self.outputs = set(map(self.base, program.outputs))
        self.producers = {value: each for each in program.instructions for value in each.results}
        #: The instructions that read each value, itself or through a view, in their order.
        self.readers: dict[Value, list[Instruction]] = {}
        for each in self.instructions:
            for value in self.operands(each):
                self.readers.setdefault(value, []).append(each)
        counts = (
            each not in self.members and not moves_no_data(each) for each in self.instructions
        )
        #: Each instruction's time, which is the number of unfusable kernels up to and including it.
        self.times = dict(zip(self.instructions, itertools.accumulate(counts), strict=True))

    def base(self, value: Value) -> Value:
        """Return the value that `value` is a view of, or else `value`."""
        return self._bases[value][0] if value in self._bases else value

    def operands(self, instruction: Instruction) -> list[Value]:
        """Return the distinct bases of what `instruction` reads."""
        return list(dict.fromkeys(map(self.base, instruction.reads)))

    def _is_view(self, instruction: Instruction) -> bool:
        return bool(instruction.results) and instruction.results[0] in self.views

    def _add(self, instruction: Instruction) -> None:
        if not _has_fusable_values(instruction):
            return
        task, (result,), operands = instruction.task, instruction.results, instruction.reads
        key = task, repr([each for each in instruction.arguments if not isinstance(each, Value)])
        if key not in self._primitives:
            self._primitives[key] = _primitive(instruction)
        primitive = self._primitives[key]
        if isinstance(primitive, View) and result.root is None:  # a reshape that copied
            primitive = primitives.copy(primitive.source)
        if primitive is None:
            return
        reads = []
        for operand, source in zip(operands, primitives.sources_of(primitive), strict=True):
            base, to_base = self._bases.get(operand, (operand, None))
            reads.append((base, source if to_base is None else to_base @ source))
        assert result.backend is not None
        if isinstance(primitive, View):
            self.views[result], self._bases[result] = instruction, reads[0]
        elif (
            result.root is None
            and (isinstance(primitive, Join) or all(map(elements, operands)))
            and result.backend.can_fuse(primitive, size(instruction))
        ):
            spec = task.cast if task.source is None else task.source[1].outputs[0]
            assert spec is not None
            self.members[instruction] = Member(primitive, reads, spec)


def elements(value: Value) -> int:
    return math.prod(value.shape)


def size(instruction: Instruction) -> int:
    """The number of elements of its largest array."""
    return max(map(elements, (*instruction.reads, *instruction.results)))


def moves_no_data(instruction: Instruction) -> bool:
    """Whether the instruction only returns views of its operands, or the operands themselves."""
    return not instruction.writes and all(value.root for value in instruction.results)


def may_run_hooks(instruction: Instruction) -> bool:
    """Whether it is a gradient-ready hook, which changes memory without recorded writes.

    That hook adds to its operand, and runs the user's hooks, which may write to any external value.
    """
    task = instruction.task
    return task.effect is Effect.ALWAYS and task.name == GRADIENT_READY


def _has_fusable_values(instruction: Instruction) -> bool:
    task, results = instruction.task, instruction.results
    if instruction.writes or instruction.returns_many or task.effect is not Effect.NONE:
        return False
    if len(results) != 1 or results[0].dtype not in DTYPES or not elements(results[0]):
        return False
    # A number that changes from run to run has no back end.
    allowed = (*DTYPES, dtypes.uint8) if task.cast else DTYPES
    return all(v.backend is results[0].backend and v.dtype in allowed for v in instruction.reads)


def _primitive(instruction: Instruction) -> Primitive | None:
    task, result = instruction.task, instruction.results[0]
    if task.cast is not None:
        return primitives.copy(primitives.identity(len(result.shape)), result.dtype)
    if task.source is None:
        return None
    op, ctx, number_dtypes = task.source
    numbers: dict[int, Any] = {}
    for position, (number, dtype) in enumerate(
        zip(instruction.arguments, number_dtypes, strict=True)
    ):
        if number is not None and not isinstance(number, Value):
            convert = None if dtype is None else number_converter(op, dtype)
            numbers[position] = number if convert is None else launch(convert, number)
    return op.primitive(ctx, numbers)
