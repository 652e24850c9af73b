"""Finds the linear layer behind a cross-entropy, and the instructions for its gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distrt._backends import Backend
from distrt._core.dispatch.op import ViewOp
from distrt._graph.passes.linear_cross_entropy.rows import (
    ZEROS,
    Rows,
    ctx_of,
    follow,
    only_rearranges,
    op_of,
    shard_shape,
)
from distrt._graph.program import YIELD, Instruction, Program, Value
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.spec import Spec
from distrt._ops.elementwise.arithmetic import Add
from distrt._ops.losses.chunks import can_compute_gradients_early
from distrt._ops.losses.logits import CrossEntropy, CrossEntropyBackward
from distrt._ops.products.contraction import Product, Terms
from distrt._ops.reductions.sums import Sum, SumBackward
from distrt._ops.shaping.slices import Slice

#: The positions of a layer's operands, and of their gradients.
INPUT, WEIGHT, BIAS = range(3)


class Operand(NamedTuple):
    value: Value
    spec: Spec


@dataclass
class Layer:
    """A product of an input (..., features) with a matrix, and the bias that is added to it."""

    backend: Backend
    terms: Terms
    input: Operand
    weight: Operand
    bias: Operand | None
    #: The numbers of classes and features that this rank holds.
    classes: int
    features: int

    @property
    def dtype(self) -> DType:
        return self.input.spec.dtype

    @property
    def has_classes_first(self) -> bool:
        return self.terms.b[0] == self.terms.out[-1]


@dataclass
class Match:
    layer: Layer
    loss: Instruction
    #: The row of the layer's input behind each sample, in the shape of the labels.
    rows: NDArray[np.int64]
    #: The instructions that make or read the logits or their gradient.
    members: list[Instruction]
    #: The loss's own step of backward, if the program has one.
    backward: Instruction | None = None
    #: The instructions that make the layer's gradients, by the operand's position.
    gradients: dict[int, Instruction] = field(default_factory=dict)
    #: Whether the gradients can be computed with the loss, and only scaled in backward.
    computes_gradients_early: bool = False


def find_match(program: Program, loss: Instruction, min_logits: int) -> Match | None:
    """Return the match if only `loss` uses a layer's logits and there are `min_logits` or more."""
    if math.prod(shard_shape(ctx_of(loss).operands[0])) < max(min_logits, 1):
        return None
    return _Matcher(program).match(loss)


class _Matcher:
    def __init__(self, program: Program) -> None:
        self._instructions, self._outputs = program.instructions, set(program.outputs)
        self._readers = program.readers()
        self._producers = {value: each for each in program.instructions for value in each.results}
        #: The values that must stay unchanged from the layer to the last of its gradients.
        self._relied_on: set[Value] = set()

    def match(self, loss: Instruction) -> Match | None:
        match = self._match_forward(loss)
        if match is None or not self._match_backward(match):
            return None
        members = set(match.members)
        # The other members make the loss, the layer's gradients, and nothing else that is needed.
        for each in members - {loss, *match.gradients.values()}:
            (value,) = each.results
            if value in self._outputs or not members.issuperset(self._readers.get(value, ())):
                return None
        return None if self._is_disturbed(members) else match

    def _match_forward(self, loss: Instruction) -> Match | None:
        steps: list[Instruction] = []
        producer = self._producers.get(loss.arguments[0])
        while producer is not None and (logits := _logits_operand(producer)) is not None:
            steps.insert(0, producer)
            producer = self._producers.get(producer.arguments[logits])
        if producer is None or (layer := _layer_of(producer)) is None:
            return None

        rows: Rows | None = _all_rows(layer)
        for step in steps:
            assert rows is not None
            if not isinstance(op_of(step), Add):
                rows = follow(step, rows, layer.dtype)
            elif not _take_bias(layer, step, rows):
                return None
            if rows is None:
                return None
        op: Any = op_of(loss)
        logits_spec = ctx_of(loss).operands[0]
        assert rows is not None and logits_spec is not None
        if rows.dim != op.dim or logits_spec.layout.parts(op.dim) != getattr(op, "parts", ()):
            return None
        return Match(layer, loss, rows.numbers.squeeze(rows.dim), [producer, *steps, loss])

    def _match_backward(self, match: Match) -> bool:
        loss, logits = match.loss, match.loss.arguments[0]
        others = [each for each in self._readers[logits] if each is not loss]
        if not others:
            return True
        backward, op = others[0], op_of(others[0])
        if not isinstance(op, CrossEntropyBackward) or backward.arguments[1] is not logits:
            return False
        if op.dim != vars(op_of(loss))["dim"]:
            return False
        match.backward = backward
        match.members.append(backward)
        match.computes_gradients_early = (
            isinstance(op_of(loss), CrossEntropy)
            and can_compute_gradients_early(match.layer.dtype)
            and list(backward.arguments[1:]) == [*loss.arguments, *loss.results[1:]]
            and all(self._readers[value] == [backward] for value in loss.results[1:])
            and self._outputs.isdisjoint(loss.results[1:])
            and self._is_uniform(backward)
        )
        rows = Rows(np.expand_dims(match.rows, op.dim), op.dim)
        return self._match_readers(match, backward.results[0], rows) and bool(match.gradients)

    def _match_readers(self, match: Match, gradient: Value, rows: Rows) -> bool:
        """Whether the logits' `gradient` is used only to compute the layer's gradients."""
        for reader in self._readers.get(gradient, ()):
            if reader.writes or reader.arguments[0] is not gradient:
                return False
            match.members.append(reader)
            position = self._gradient_position(match, reader, rows)
            if position is not None:
                if match.gradients.setdefault(position, reader) is not reader:
                    return False
                continue
            moved = follow(reader, rows, match.layer.dtype)
            if moved is None or isinstance(op_of(reader), Slice):
                return False
            if not self._match_readers(match, reader.results[0], moved):
                return False
        return True

    def _gradient_position(self, match: Match, reader: Instruction, rows: Rows) -> int | None:
        """The operand of the layer whose gradient `reader` makes, if it makes one."""
        op, layer = op_of(reader), match.layer
        if isinstance(op, Sum):
            kept = op.kept(rows.numbers.ndim)
            return BIAS if kept == [rows.dim] and op.count == 1 else None
        if not isinstance(op, Product) or reader.arguments[2] is not None:
            return None
        numbers, dim = _all_rows(layer)
        in_place = np.where(np.isin(numbers, match.rows), numbers, ZEROS)
        if rows.dim != dim or not np.array_equal(rows.numbers, in_place):
            return None
        (a, b, out), other = layer.terms, reader.arguments[1]
        terms = _terms_of(reader)
        if terms == (out, b, a) and self._are_equal(other, layer.weight.value):
            return INPUT
        if terms == (out, a, b) and self._are_equal(other, layer.input.value):
            return WEIGHT
        return None

    def _are_equal(self, first: Value, second: Value) -> bool:
        """Whether they are one value, or are made alike, as when ZeRO gathers a weight again."""
        self._relied_on |= {first, second}
        if first is second:
            return True
        one, other = self._producers.get(first), self._producers.get(second)
        if one is None or other is None or one.task.name != other.task.name:
            return False
        if isinstance(op_of(one), ViewOp):
            are_alike = one.task is other.task and one.arguments[1:] == other.arguments[1:]
        else:
            # On a mesh axis of one rank, a gather only takes the shard as it is.
            converts = one.task.move or one.task.cast or one.task.is_local_move
            are_alike = bool(converts) and first.kind == second.kind
        return are_alike and all(map(self._are_equal, one.reads, other.reads))

    def _is_uniform(self, backward: Instruction) -> bool:
        """Whether all samples' losses get the same gradient, as from a mean or a sum."""
        spec = ctx_of(backward).operands[0]
        assert spec is not None
        if not any(step for size, step in zip(spec.shape, spec.strides, strict=True) if size > 1):
            return True
        producer = self._producers.get(backward.arguments[0])
        while producer is not None and only_rearranges(producer):
            producer = self._producers.get(producer.arguments[0])
        if producer is None or not isinstance(op_of(producer), SumBackward):
            return False
        is_written = any(producer.results[0] in each.writes for each in self._instructions)
        return not is_written and math.prod(shard_shape(ctx_of(producer).operands[0])) == 1

    def _is_disturbed(self, members: set[Instruction]) -> bool:
        """Whether an operand may change between the members, which will read it at other times."""
        places = [place for place, each in enumerate(self._instructions) if each in members]
        read = {v.owner for v in self._relied_on.union(*(each.reads for each in members))}
        return any(
            each.task is YIELD or any(_overlap(w, value) for w in each.writes for value in read)
            for each in self._instructions[places[0] : places[-1]]
        )


def _overlap(first: Value, second: Value) -> bool:
    if first is second:
        return True
    backend = first.backend
    if first.constant is None or second.constant is None or backend is not second.backend:
        return False
    return backend is not None and backend.xp.may_share_memory(first.constant, second.constant)


def _terms_of(product: Instruction) -> Terms:
    op, (a, b, _) = op_of(product), ctx_of(product).operands
    assert isinstance(op, Product) and a is not None and b is not None
    return op.terms(a, b)


def _operands(instruction: Instruction) -> Sequence[Any]:
    pairs = zip(instruction.arguments, ctx_of(instruction).operands, strict=True)
    return [Operand(value, spec) if spec and not spec.is_number else None for value, spec in pairs]


def _logits_operand(instruction: Instruction) -> int | None:
    """Return which operand has the logits, if `instruction` may lie between layer and loss."""
    op = op_of(instruction)
    if isinstance(op, Add) and all(operands := _operands(instruction)):
        return int(operands[0].spec.ndim < operands[1].spec.ndim)
    return 0 if only_rearranges(instruction) or isinstance(op, Slice) else None


def _layer_of(product: Instruction) -> Layer | None:
    if not isinstance(op_of(product), Product) or product.writes:
        return None
    a, b, out = terms = _terms_of(product)
    if not (a and out and a[:-1] == out[:-1] and a[-1] != out[-1]):
        return None
    ctx, (x, weight, bias) = ctx_of(product), _operands(product)
    classes, features = ctx.shape[-1], shard_shape(x.spec)[-1]
    is_matrix = sorted(b) == sorted(a[-1] + out[-1])
    if not is_matrix or not x.spec.dtype.is_floating_point or ctx.outputs[0].layout.is_partial:
        return None
    if min(classes, features) < 2 or (bias and shard_shape(bias.spec) != (classes,)):
        return None
    return Layer(ctx.backend, terms, x, weight, bias, classes, features)


def _all_rows(layer: Layer) -> Rows:
    shape = shard_shape(layer.input.spec)[:-1]
    return Rows(np.arange(math.prod(shape)).reshape(*shape, 1), len(shape))


def _take_bias(layer: Layer, add: Instruction, rows: Rows) -> bool:
    """Make the other operand of `add` the layer's bias, if it can be one."""
    logits = _logits_operand(add)
    assert logits is not None
    bias = _operands(add)[1 - logits]
    is_bias = rows.dim == rows.numbers.ndim - 1 and shard_shape(bias.spec) == (layer.classes,)
    is_precise = bias.spec.dtype in (layer.dtype, dtypes.widened(layer.dtype))
    if add.writes or layer.bias is not None or not (is_bias and is_precise):
        return False
    layer.bias = bias
    return True
