"""Replaces a matched linear layer, its loss and their gradients by the chunked primitives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.kernels import build_kernel
from distrt._core.dispatch.op import Op, Result, ViewOp
from distrt._core.dispatch.preparation import cast_task
from distrt._core.tasks import Task
from distrt._graph.passes.linear_cross_entropy.matcher import INPUT, WEIGHT, Match, Operand
from distrt._graph.passes.linear_cross_entropy.rows import ctx_of, op_of, shard_shape
from distrt._graph.program import Instruction, Program, Value
from distrt._layout import dtypes, strides
from distrt._layout.dtypes import DType
from distrt._layout.layout import local_layout
from distrt._layout.sbp import B, split
from distrt._layout.spec import Spec, make_spec
from distrt._ops.elementwise.arithmetic import Mul
from distrt._ops.embedding import Embedding, EmbeddingBackward
from distrt._ops.losses.chunks import (
    Chunked,
    LinearCrossEntropy,
    LinearCrossEntropyBackward,
    LinearCrossEntropyBlocks,
    LinearCrossEntropyWithGradients,
)
from distrt._ops.losses.logits import CrossEntropyBlocks
from distrt._ops.shaping.axes import Permute
from distrt._ops.shaping.views import Reshape


class SharedGradient(Op):
    """The gradient that all samples' losses have. It is zero if every sample is ignored.

    The gradient of a mean is then infinite, and must not turn the gradients' zeros into NaN.
    """

    ignore_index: int

    def infer(self, grad: Spec, labels: Spec) -> Result:
        return Result((), grad.dtype)

    def kernel(self, ctx: KernelContext, grad: Array, labels: Array) -> Array:
        is_counted = labels.astype("int64", copy=False) != self.ignore_index
        return ctx.xp.where(is_counted.any(), grad[(0,) * grad.ndim], 0)


def rewrite(program: Program, match: Match) -> None:
    rewriter = _Rewriter(match)
    replacements: dict[Instruction, list[Instruction]] = {each: [] for each in match.members}
    replacements[match.loss] = rewriter.forward()
    if match.backward is not None:
        replacements[match.backward] = rewriter.backward(match.backward)
    program.instructions = [
        new for each in program.instructions for new in replacements.get(each, [each])
    ]


class _Rewriter:
    """Writes instructions on this rank's shards, which it describes with local specs."""

    def __init__(self, match: Match) -> None:
        self._match, self._layer, self._backend = match, match.layer, match.layer.backend
        self._layout = local_layout(self._backend.device)
        self._written: list[Instruction] = []
        self._needs = tuple(position in match.gradients for position in range(3))
        self._table_shape = (
            math.prod(shard_shape(self._layer.input.spec)[:-1]),
            self._layer.features,
        )
        #: The rows of the input that the loss uses, unless it uses all of them in their order.
        self._rows: Operand | None = None
        #: The input, weight and bias as the chunked primitives take them.
        self._operands: list[Operand | None] = []
        #: The gradients of the sum of the losses, if forward computes them.
        self._early_gradients: Sequence[Operand] = ()

    def forward(self) -> list[Instruction]:
        loss, bias = self._match.loss, self._layer.bias
        op = op_of(loss)
        bias = bias and self._cast(self._local(*bias), self._layer.dtype)
        self._operands = [self._input(), self._weight(), bias]
        operands = [*self._operands, *self._recorded(loss)[1:]]
        recorded = list(map(self._local, loss.results, ctx_of(loss).outputs))
        options = self._options(loss)
        if self._match.computes_gradients_early:
            early = LinearCrossEntropyWithGradients(**options, needs=self._needs)
            _, losses, *self._early_gradients = self._chunked(early, operands)
            self._rename(losses, loss.results[0])
        elif isinstance(op, CrossEntropyBlocks):
            self._chunked(LinearCrossEntropyBlocks(**options, parts=op.parts), operands, recorded)
        else:
            self._chunked(LinearCrossEntropy(**options), operands, recorded)
        return self._take_written()

    def backward(self, instruction: Instruction) -> list[Instruction]:
        grad, _, labels, class_weights, *rest = self._recorded(instruction)
        options = self._options(instruction)
        gradients: Sequence[Operand]
        if self._match.computes_gradients_early:
            scale = self._apply(SharedGradient(ignore_index=options["ignore_index"]), grad, labels)
            gradients = [self._apply(Mul(), each, scale) for each in self._early_gradients]
        else:
            op = LinearCrossEntropyBackward(**options, needs=self._needs)
            gradients = self._chunked(op, [*self._operands, labels, class_weights, grad, *rest])

        for (position, old), new in zip(
            sorted(self._match.gradients.items()), gradients, strict=True
        ):
            ctx = ctx_of(old)
            if position == INPUT and self._rows is not None:
                table = make_spec(self._table_shape, new.spec.dtype, self._layout)
                new = self._apply(EmbeddingBackward(like=table, padding_idx=None), new, self._rows)
                new = self._apply(Reshape(shape=ctx.shape), new)
            if position == WEIGHT and not self._layer.has_classes_first:
                new = self._apply(Permute(dims=(1, 0)), new)
            self._rename(self._cast(new, ctx.outputs[0].dtype), old.results[0])
        return self._take_written()

    def _input(self) -> Operand:
        x, rows = self._local(*self._layer.input), self._match.rows
        if np.array_equal(rows.ravel(), np.arange(self._table_shape[0])):
            return x
        held = Value.holding(self._backend.from_host(np.array(rows, np.int64, order="C")))
        self._rows = Operand(held, make_spec(rows.shape, dtypes.int64, self._layout))
        table = self._apply(Reshape(shape=self._table_shape), x)
        return self._apply(Embedding(padding_idx=None), table, self._rows)

    def _weight(self) -> Operand:
        weight = self._local(*self._layer.weight)
        return (
            weight if self._layer.has_classes_first else self._apply(Permute(dims=(1, 0)), weight)
        )

    def _options(self, instruction: Instruction) -> dict[str, Any]:
        recorded = vars(op_of(instruction))
        options = {name: recorded[name] for name in ("ignore_index", "smoothing")}
        return options | {"dtype": self._layer.dtype, "chunk_rows": None}

    def _recorded(self, instruction: Instruction) -> list[Any]:
        pairs = zip(instruction.arguments, ctx_of(instruction).operands, strict=True)
        return [spec and self._local(value, spec) for value, spec in pairs]

    def _local(self, value: Value, spec: Spec) -> Operand:
        shape = shard_shape(spec)
        if shape == spec.shape:
            return Operand(value, spec.with_layout(self._layout))
        steps = strides.following(shape, [spec.strides])
        return Operand(value, make_spec(shape, spec.dtype, self._layout, steps))

    def _chunked(
        self, op: Chunked, operands: Sequence[Operand | None], results: Sequence[Operand] = ()
    ) -> Sequence[Operand]:
        """Writes a chunked primitive. Its weight's spec says which classes this rank holds."""
        results = results or self._results(op, operands)
        weight, recorded = operands[1], self._layer.weight.spec
        assert weight is not None
        dim = 0 if self._layer.has_classes_first else 1
        layout = recorded.layout.with_sbp(
            [split(0) if entry._dim == dim else B for entry in recorded.layout.sbp]
        )
        order = slice(None, None, 1 if dim == 0 else -1)
        spec = make_spec(recorded.shape[order], recorded.dtype, layout, recorded.strides[order])
        self._write(op, [operands[0], Operand(weight.value, spec), *operands[2:]], results)
        return results

    def _apply(self, op: Op, *operands: Operand) -> Operand:
        (result,) = self._results(op, operands)
        if isinstance(op, ViewOp):
            result.value.root = operands[0].value.owner
        self._write(op, operands, [result])
        return result

    def _cast(self, operand: Operand, dtype: DType) -> Operand:
        if operand.spec.dtype is dtype:
            return operand
        result = self._new(operand.spec.dense().with_dtype(dtype))
        task = cast_task(operand.spec, self._layout, dtype)
        self._written.append(Instruction(task, [operand.value], [result.value]))
        return result

    def _results(self, op: Op, operands: Sequence[Operand | None]) -> list[Operand]:
        inferred = op.infer(*(each and each.spec for each in operands))
        results = [inferred] if isinstance(inferred, Result) else inferred
        return [self._new(make_spec(r.shape, r.dtype, self._layout, r.strides)) for r in results]

    def _new(self, spec: Spec) -> Operand:
        return Operand(Value(self._backend.empty(spec.shape, spec.dtype)), spec)

    def _write(
        self, op: Op, operands: Sequence[Operand | None], results: Sequence[Operand]
    ) -> None:
        specs, no_numbers = [each and each.spec for each in operands], [None] * len(operands)
        ctx = KernelContext(self._backend, specs, [each.spec for each in results])
        task = Task(op.name, build_kernel(op, ctx, no_numbers), source=(op, ctx, no_numbers))
        arguments = [each and each.value for each in operands]
        values = [each.value for each in results]
        self._written.append(Instruction(task, arguments, values, len(values) > 1))

    def _rename(self, new: Operand, recorded: Value) -> None:
        """Make the new instructions produce `recorded`, which the rest of the program reads."""
        for each in self._written:
            each.results = [recorded if value is new.value else value for value in each.results]

    def _take_written(self) -> list[Instruction]:
        written, self._written = self._written, []
        return written
