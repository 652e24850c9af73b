"""Composing primitives into the description of one kernel.

A group has axes: those of its rows, and one for the columns. Each result is evaluated at an index
that is affine in these axes, by following the primitives back to the group's inputs. Where a `cat`
changes from one operand to the next, the axes' box is cut in two, so no kernel tests an index.

Besides the nodes of formulas, a group has these:

    load                       the element of an input that its attribute, an `Access`, names
    row_sum, row_max, row_min  its operand, reduced over the columns from 0 to its attribute
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from distrt._backends.fusion.formulas import EXACT, Builder, Node
from distrt._backends.fusion.primitives import (
    ColumnSum,
    IndexMap,
    Join,
    Map,
    Primitive,
    Repack,
    RowReduction,
    Shape,
    functions_of,
    index_map,
)
from distrt._layout.boxes import Box
from distrt._layout.dtypes import DType
from distrt._layout.spec import Spec

REDUCTIONS = ("row_sum", "row_max", "row_min")
#: These keep compilation quick, and the strides of all arrays within a CUDA kernel's arguments.
_MOST_NODES, _MOST_ACCESSES, _MOST_PIECES, _MOST_AXES = 320, 40, 8, 7
#: How often an element of a reduction or of a function such as `exp` may be computed.
_MOST_REPEATS = 2


class Operand(Protocol):
    """An array that a group reads or makes. Operands are told apart by identity."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...

    @property
    def order(self) -> Shape | None:
        """A result's dimensions in memory, outermost first. With None it follows the inputs."""


class Member(NamedTuple):
    """One op of a group."""

    primitive: Primitive
    #: Its operands, each with the map from the primitive's index to the operand's.
    reads: Sequence[tuple[Operand, IndexMap]]
    #: The spec of the tensor of which the result is a shard.
    spec: Spec


class Access(NamedTuple):
    """An affine index into one of a group's arrays."""

    #: The inputs are numbered first, and then the outputs.
    array: int
    #: For each dimension of the array, its step along each axis, and then its offset.
    steps: tuple[tuple[int, ...], ...]


class Output(NamedTuple):
    """An array that a group stores."""

    operand: Operand
    #: The shape that the kernel goes through: the operand's, or that of a `ColumnSum` or `Repack`.
    shape: Shape
    source: IndexMap
    #: For a column sum, what it is divided by.
    divisor: int | None
    spec: Spec


class Piece(NamedTuple):
    """A box of the iteration space, with an (output, node) pair for each output stored in it."""

    box: Box
    stores: Sequence[tuple[int, int]]


class Group(NamedTuple):
    """The device-independent description of one fused kernel."""

    nodes: Sequence[Node]
    inputs: Sequence[Operand]
    outputs: Sequence[Output]
    pieces: Sequence[Piece]
    #: Whether it has reductions, which fix the roles of the axes.
    reduces: bool

    def may_overwrite(self, input: int, output: int) -> bool:
        """Whether each element of an input is last read just before the output's is written."""
        source, (target, shape, index, divisor, _) = self.inputs[input], self.outputs[output]
        own = Access(input, _steps(index))
        loads = [node.attribute for node in self.nodes if node.name == "load"]
        return (
            divisor is None
            and source.shape == target.shape == shape
            and source.dtype is target.dtype
            and bool(index[:, -2].any())
            and sum(len(piece.box[-1]) > 1 or piece.box[-1].start > 0 for piece in self.pieces) == 1
            and all(access == own for access in loads if access.array == input)
        )


class NotFusable(Exception):
    """The members cannot run as one kernel, or would be slower that way."""


class _Cut(Exception):
    """The box lies on both sides of a `Join`'s boundary. The arguments are an axis and an index."""


def _steps(index: IndexMap) -> tuple[tuple[int, ...], ...]:
    return tuple(map(tuple, index[:-1].tolist()))


def _long(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def compose(members: Mapping[Operand, Member], results: Sequence[Operand]) -> Group:
    """The group that stores `results`. `members` says how each of its values is made."""
    primitives = [member.primitive for member in members.values()]
    reduced = [each.shape for each in primitives if isinstance(each, RowReduction | ColumnSum)]
    shapes = [_traversed(members[result].primitive, result) for result in results]
    rows = _long(max([*reduced, *shapes], key=math.prod)[:-1])
    lengths = {each.shape[-1] for each in primitives if isinstance(each, RowReduction)}
    if len(rows) >= _MOST_AXES or len(lengths) > 1:
        raise NotFusable

    outputs, by_width = [], dict[int, list[int]]()
    for number, (result, shape) in enumerate(zip(results, shapes, strict=True)):
        width, index = _place(shape, rows)
        primitive = members[result].primitive
        divisor = primitive.divisor if isinstance(primitive, ColumnSum) else None
        if (divisor is not None and width != shape[-1]) or (lengths and width > max(lengths)):
            raise NotFusable
        outputs.append(Output(result, shape, index, divisor, members[result].spec))
        by_width.setdefault(width, []).append(number)

    evaluator = _Evaluator(members, outputs, bool(reduced))
    pieces = [
        piece
        for width, numbers in by_width.items()
        for piece in evaluator.pieces(tuple(map(range, (*rows, width))), numbers)
    ]
    nodes = evaluator.builder.nodes
    accesses = sum(node.name == "load" for node in nodes) + len(outputs)
    if len(nodes) > _MOST_NODES or accesses > _MOST_ACCESSES or evaluator.repeats_work():
        raise NotFusable
    return Group(nodes, list(evaluator.inputs), outputs, pieces, bool(reduced))


def _traversed(primitive: Primitive, result: Operand) -> Shape:
    return primitive.shape if isinstance(primitive, ColumnSum | Repack) else result.shape


def _place(shape: Shape, rows: Shape) -> tuple[int, IndexMap]:
    """How many columns an output has, and the map from the axes to its index."""
    if rows not in (_long(shape[:-1]), _long(shape)):
        raise NotFusable
    axes = iter(range(len(rows) + 1))
    index = index_map(len(rows) + 1, [None if size == 1 else next(axes) for size in shape])
    return 1 if _long(shape) == rows else shape[-1], index


class _Evaluator:
    """Builds a group's nodes by following each output back to the inputs."""

    def __init__(
        self, members: Mapping[Operand, Member], outputs: Sequence[Output], reduces: bool
    ) -> None:
        self.builder = Builder()
        self.inputs: dict[Operand, int] = {}
        self._members, self._outputs, self._reduces = members, outputs, reduces
        self._known: dict[tuple[Operand, bytes, Box], int] = {}
        #: For each member, how many elements each of its nodes is computed for.
        self._work: dict[Operand, dict[int, int]] = {}
        self._cuts = 0

    def pieces(self, box: Box, numbers: Sequence[int]) -> Iterator[Piece]:
        try:
            stores = [(number, self._stored(self._outputs[number], box)) for number in numbers]
        except _Cut as cut:
            axis, position = cut.args
        else:
            yield Piece(box, stores)
            return
        self._cuts += 1
        if self._cuts >= _MOST_PIECES or (self._reduces and axis < len(box) - 1):
            raise NotFusable
        for part in range(box[axis].start, position), range(position, box[axis].stop):
            yield from self.pieces((*box[:axis], part, *box[axis + 1 :]), numbers)

    def repeats_work(self) -> bool:
        def is_costly(primitive: Primitive) -> bool:
            return isinstance(primitive, RowReduction) or not functions_of(primitive) <= EXACT

        return any(
            sum(counts.values()) > _MOST_REPEATS * math.prod(value.shape)
            and is_costly(self._members[value].primitive)
            for value, counts in self._work.items()
        )

    def _stored(self, output: Output, box: Box) -> int:
        primitive, reads, _ = self._members[output.operand]
        if isinstance(primitive, ColumnSum | Repack):
            node = self._node(reads[0][0], reads[0][1] @ output.source, box)
        else:
            node = self._node(output.operand, output.source, box)
        name, operands, dtype = self.builder.nodes[node]
        # Storing rounds too.
        return operands[0] if name == "round" and dtype is output.operand.dtype else node

    def _node(self, value: Operand, index: IndexMap, box: Box) -> int:
        key = value, index.tobytes(), box
        if key not in self._known:
            if value in self._members:
                node = self._compute(value, index, box)
                columns = len(box[-1]) if index[:, -2].any() else 1
                self._work.setdefault(value, {})[node] = math.prod(map(len, box[:-1])) * columns
            else:
                array = self.inputs.setdefault(value, len(self.inputs))
                node = self.builder.add("load", attribute=Access(array, _steps(index)))
            self._known[key] = node
        return self._known[key]

    def _compute(self, value: Operand, index: IndexMap, box: Box) -> int:
        primitive, reads, _ = self._members[value]
        if isinstance(primitive, Map):
            inputs = [self._node(operand, source @ index, box) for operand, source in reads]
            return self.builder.inline(primitive.formula, inputs)
        if isinstance(primitive, Join):
            for part, (operand, source) in zip(primitive.boxes, reads, strict=True):
                if _lies_in(part, index, box):
                    return self._node(operand, source @ index, box)
            return self.builder.constant(primitive.fill)
        if not isinstance(primitive, RowReduction) or index[:, -2].any():
            raise NotFusable
        (kind, shape, divisor), (operand, source) = primitive, reads[0]
        whole_row = index_map(len(box), [*[None] * (len(shape) - 1), len(box) - 1])
        whole_row[: len(shape) - 1] = index[: len(shape) - 1]
        try:
            element = self._node(operand, source @ whole_row, (*box[:-1], range(shape[-1])))
        except _Cut:
            # The order of the additions would depend on the cut.
            raise NotFusable from None
        node = self.builder.add(f"row_{kind}", element, attribute=shape[-1])
        return (
            node
            if divisor == 1
            else self.builder.add("divide", node, self.builder.constant(divisor))
        )


def _lies_in(part: Box, index: IndexMap, box: Box) -> bool:
    """Whether `index` is in `part` all over `box`, or nowhere. Otherwise the box has to be cut."""
    straddled = None
    for bounds, (*steps, offset) in zip(part, _steps(index), strict=True):
        # No step is negative, so the box's corners give the extremes.
        low = offset + sum(step * axis[0] for step, axis in zip(steps, box, strict=True))
        high = offset + sum(step * axis[-1] for step, axis in zip(steps, box, strict=True))
        if not bounds or high < bounds.start or low >= bounds.stop:
            return False
        if low < bounds.start or high >= bounds.stop:
            straddled = steps, (bounds.start if low < bounds.start else bounds.stop) - low
    if straddled is None:
        return True
    steps, distance = straddled
    axes = [axis for axis, step in enumerate(steps) if step and len(box[axis]) > 1]
    if len(axes) > 1:
        raise NotFusable
    raise _Cut(axes[0], box[axes[0]].start - (-distance // steps[axes[0]]))
