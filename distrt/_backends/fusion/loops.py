"""Arranging a group as loops, for arrays whose strides are known.

A kernel goes through rows. For each it runs some loops over columns: first those that reduce the
row, and then those that store. A later loop computes again what it needs of an earlier one, from
inputs that are still in the cache.

Rows are handed out in parts of several rows each, and long rows in tiles of columns. A column sum
leaves one row of partial sums for each part.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from distrt._backends.fusion.formulas import Node
from distrt._backends.fusion.groups import REDUCTIONS, Access, Group, Piece
from distrt._backends.fusion.primitives import Shape
from distrt._layout.dtypes import DType

#: With fewer columns, most of a vector or a warp would be idle.
_SHORT_ROW = 8


class Step(enum.Enum):
    """How far apart an array's elements are from one column to the next."""

    REPEATED = 0
    ADJACENT = 1
    STRIDED = 2


class Pointer(NamedTuple):
    """A place in an array, which moves with the row and the column."""

    array: int
    step: Step


class Loop(NamedTuple):
    """One pass over the columns of a row."""

    #: The nodes that are the same in all columns, and that no earlier loop has computed.
    before: tuple[int, ...]
    body: tuple[int, ...]
    #: The nodes that it completes, each of which reduces a node of the body.
    reductions: tuple[int, ...] = ()
    #: Pairs of a pointer and a node. Those of `sums` are added to the part's partial sums.
    stores: tuple[tuple[int, int], ...] = ()
    sums: tuple[tuple[int, int], ...] = ()


class Nest(NamedTuple):
    """The loops that a back end compiles. They have no sizes, so they serve many shapes."""

    #: The attribute of a load is the number of its pointer.
    nodes: tuple[Node, ...]
    #: The dtypes of the inputs, and then of the outputs.
    dtypes: tuple[DType, ...]
    pointers: tuple[Pointer, ...]
    loops: tuple[Loop, ...]
    #: The number of dimensions that a row's number is divided into.
    ndim: int

    @property
    def reduces_rows(self) -> bool:
        return any(loop.reductions for loop in self.loops)


class Launch(NamedTuple):
    """A loop nest with the sizes and strides of one call."""

    nest: Nest
    #: The sizes of the rows' dimensions.
    sizes: Shape
    #: The columns that each loop covers.
    columns: Sequence[range]
    #: For each pointer, in elements: its offset, its step per column, and one for each of `sizes`.
    #: A pointer to partial sums has its step per part in place of the first of those.
    steps: Sequence[Shape]

    @property
    def rows(self) -> int:
        return math.prod(self.sizes)

    @property
    def width(self) -> int:
        return max(map(len, self.columns))

    def table(self, rows_per_part: int, tiles: int) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
        """The numbers that a kernel is given, in the order of `Geometry` in fused.cuh."""
        bounds = [bound for each in self.columns for bound in (each.start, each.stop)]
        steps = [step for each in self.steps for step in each]
        return np.array([self.rows, rows_per_part, tiles, *self.sizes, *bounds, *steps], np.int64)


def launches(group: Group, strides: Sequence[Shape]) -> list[Launch]:
    """The launches that run a group, usually one. `strides` are each array's, in elements."""
    axes = list(range(len(group.pieces[0].box)))
    if group.reduces:
        return list(_launches(group, strides, axes))
    # Go through the largest output in the order of its memory, if that gives long enough rows.
    largest = max(range(len(group.outputs)), key=lambda n: math.prod(group.outputs[n].shape))
    steps = _address(_store(group, largest), strides, len(axes))
    axes.sort(key=lambda axis: -steps[axis] or -math.inf)
    candidates = []
    for inner in reversed(axes):
        found = list(_launches(group, strides, [*(a for a in axes if a != inner), inner]))
        if max(launch.width for launch in found) >= _SHORT_ROW:
            return found
        candidates.append(found)
    return candidates[0]


def _store(group: Group, number: int) -> Access:
    steps = tuple(map(tuple, group.outputs[number].source[:-1].tolist()))
    return Access(len(group.inputs) + number, steps)


def _address(access: Access, strides: Sequence[Shape], axes: int) -> list[int]:
    """In elements: the step along each axis, and then the offset."""
    pairs = list(zip(access.steps, strides[access.array], strict=True))
    return [sum(steps[axis] * stride for steps, stride in pairs) for axis in range(axes + 1)]


def _launches(group: Group, strides: Sequence[Shape], order: Sequence[int]) -> Iterator[Launch]:
    """One launch per set of pieces with the same rows. The last axis of `order` is the columns."""
    by_rows: dict[tuple[range, ...], list[Piece]] = {}
    for piece in group.pieces:
        by_rows.setdefault(tuple(piece.box[axis] for axis in order[:-1]), []).append(piece)
    return (_launch(group, strides, order, pieces) for pieces in by_rows.values())


def _launch(
    group: Group, strides: Sequence[Shape], order: Sequence[int], pieces: Sequence[Piece]
) -> Launch:
    nodes, (*outer, inner), box = group.nodes, order, pieces[0].box
    needed = _ancestors(nodes, [node for piece in pieces for _, node in piece.stores])
    loads = [node for node in needed if nodes[node].name == "load"]
    stored = sorted({number for piece in pieces for number, _ in piece.stores})
    accesses = [nodes[node].attribute for node in loads] + [_store(group, n) for n in stored]
    addresses = [_address(access, strides, len(box)) for access in accesses]
    offsets = [each[-1] + sum(each[axis] * box[axis].start for axis in outer) for each in addresses]

    dims = _merged([(len(box[axis]), [each[axis] for each in addresses]) for axis in outer])
    column_steps, columns = [each[inner] for each in addresses], [p.box[inner] for p in pieces]
    if not group.reduces and len(group.pieces) == 1:
        *dims, (width, column_steps) = _merged([*dims, (len(box[inner]), column_steps)]) or [
            (1, column_steps)
        ]
        columns = [range(width)]
    dims = dims or [(1, [0] * len(accesses))]
    steps = [
        (offset, column_steps[n], *(row_steps[n] for _, row_steps in dims))
        for n, offset in enumerate(offsets)
    ]

    pointer_of = dict(zip(stored, range(len(loads), len(accesses)), strict=True))
    summed = {pointer_of[n] for n in stored if group.outputs[n].divisor is not None}
    for pointer in summed:
        width = group.outputs[accesses[pointer].array - len(group.inputs)].shape[-1]
        steps[pointer] = (0, 1, width, *[0] * (len(dims) - 1))
    pointers = [
        Pointer(access.array, Step(each[1] if each[1] in (0, 1) else 2))
        for access, each in zip(accesses, steps, strict=True)
    ]
    numbered = _numbered(nodes, loads)
    stores = [[(pointer_of[number], node) for number, node in piece.stores] for piece in pieces]
    loops = _Scheduler(numbered, pointers, needed).loops(stores, summed)
    row = [range(nodes[loop.reductions[0]].attribute) for loop in loops if loop.reductions]
    dtypes = [each.dtype for each in (*group.inputs, *(out.operand for out in group.outputs))]
    nest = Nest(numbered, tuple(dtypes), tuple(pointers), loops, len(dims))
    return Launch(nest, tuple(size for size, _ in dims), row + columns, steps)


def _merged(dims: Sequence[tuple[int, list[int]]]) -> list[tuple[int, list[int]]]:
    """The same sizes and steps with as few dimensions as possible."""
    merged: list[tuple[int, list[int]]] = []
    for size, steps in dims:
        if size > 1:
            follows = merged and merged[-1][1] == [step * size for step in steps]
            merged.append((size * merged.pop()[0] if follows else size, steps))
    return merged


def _numbered(nodes: Sequence[Node], loads: Sequence[int]) -> tuple[Node, ...]:
    """The nodes, with pointer numbers in place of the sizes and offsets in their attributes."""
    pointers = {node: pointer for pointer, node in enumerate(loads)}
    return tuple(
        node._replace(attribute=pointers.get(n)) if node.name in ("load", *REDUCTIONS) else node
        for n, node in enumerate(nodes)
    )


def _ancestors(nodes: Sequence[Node], roots: Sequence[int], stop: Sequence[str] = ()) -> list[int]:
    """`roots` and all that they need, in order. The operands of a `stop` node are left out."""
    found = set(roots)
    for node in range(max(roots), -1, -1):
        if node in found and nodes[node].name not in stop:
            found.update(nodes[node].operands)
    return sorted(found)


class _Scheduler:
    """Decides in which loop, or before which, each node is computed."""

    def __init__(
        self, nodes: Sequence[Node], pointers: Sequence[Pointer], needed: Sequence[int]
    ) -> None:
        self._nodes = nodes
        #: The nodes that differ from column to column.
        self._varying: set[int] = set()
        #: The reductions, by how many others must be complete before each can begin.
        self._passes: dict[int, list[int]] = {}
        #: The nodes that are the same in all columns, and that a loop has computed.
        self._done: set[int] = set()
        depths: dict[int, int] = {}
        for node in needed:
            name, operands, pointer = nodes[node]
            depths[node] = max([depths[each] for each in operands], default=0)
            if name in REDUCTIONS:
                self._passes.setdefault(depths[node], []).append(node)
                depths[node] += 1
            elif not self._varying.isdisjoint(operands) or (
                name == "load" and pointers[pointer].step is not Step.REPEATED
            ):
                self._varying.add(node)

    def loops(
        self, stores: Sequence[Sequence[tuple[int, int]]], summed: set[int]
    ) -> tuple[Loop, ...]:
        loops = []
        for _, reductions in sorted(self._passes.items()):
            loop = self._loop([self._nodes[node].operands[0] for node in reductions])
            loops.append(loop._replace(reductions=tuple(reductions)))
            self._done.update(reductions)
        for pairs in stores:
            plain = tuple(pair for pair in pairs if pair[0] not in summed)
            sums = tuple(pair for pair in pairs if pair[0] in summed)
            loops.append(self._loop([node for _, node in pairs])._replace(stores=plain, sums=sums))
        return tuple(loops)

    def _loop(self, roots: Sequence[int]) -> Loop:
        nodes = [n for n in _ancestors(self._nodes, roots, REDUCTIONS) if n not in self._done]
        before = tuple(node for node in nodes if node not in self._varying)
        self._done.update(before)
        return Loop(before, tuple(node for node in nodes if node in self._varying))
