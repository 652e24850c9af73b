"""Builds `show`'s figure of one tensor: a grid of its pieces, with the ranks that hold each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distrt._core.distributed import zero
from distrt._layout import sbp as sbps
from distrt._layout.boxes import nested_pieces
from distrt._layout.formatting import GAP, elided, format_bytes, rank_list, sum_up_ranks
from distrt._layout.layout import Layout
from distrt._layout.placement import Placement
from distrt._layout.sbp import B, P
from distrt._layout.spec import Spec
from distrt._layout.world import world
from distrt.debug._show_drawing import Cell, Figure, Grid, Row, width_for

Integers = np.ndarray[Any, np.dtype[np.int64]]

#: The greatest width of a figure, in characters.
PAGE_WIDTH = 100
#: The most rows or columns of pieces that a figure shows.
MOST_SHOWN = 8
_MOST_SHAPES = 4
_LONGEST_SUM = 32


def name_placement(placement: Placement) -> str:
    mesh = placement.ranks
    if mesh.size <= MOST_SHOWN:
        return f"{placement.type} {mesh.tolist()}"
    shape = f" as a {'x'.join(map(str, mesh.shape))} mesh" if mesh.ndim > 1 else ""
    return f"{placement.type} {sum_up_ranks(mesh.ravel().tolist())}{shape}"


def name_layout(layout: Layout) -> str:
    if layout.placement is None:
        return str(layout)
    return f"{sbps.describe(layout.sbp)} on {name_placement(layout.placement)}"


def some_of(count: int, room: int) -> list[int | None]:
    """Choose at most `room` of `count` positions to show. None marks the gap for the others."""
    if count <= room:
        return list(range(count))
    return [*range(room - 2), None, count - 1]


class Pieces:
    """A tensor cut along `dims`, which include all that are split. The first varies slowest."""

    def __init__(self, spec: Spec, dims: Sequence[int]) -> None:
        layout = spec.layout
        self._is_empty = spec.numel == 0
        #: The index ranges in each of `dims`.
        self.cuts = [nested_pieces(spec.shape[dim], layout.parts(dim)) for dim in dims]
        self.count = math.prod(map(len, self.cuts))
        kinds = [*map(sbps.split, dims), P, B]
        axes = sorted(range(len(layout.sbp)), key=lambda axis: kinds.index(layout.sbp[axis]))
        #: The ranks, indexed by piece, by addend of a partial sum, and by replica.
        self.ranks = mesh_of(spec).transpose(axes).reshape(self.count, _addends(spec), -1)

    def ranges(self, piece: int) -> list[range]:
        position = np.unravel_index(piece, [len(cuts) for cuts in self.cuts])
        return [cuts[index] for cuts, index in zip(self.cuts, position, strict=True)]

    def holders(self, piece: int) -> str:
        """Name the ranks that hold a piece. Commas separate replicas, and plus signs addends."""
        addends = self.ranks[piece].tolist()
        if len(addends) == 1:
            return sum_up_ranks(addends[0])
        if len(addends[0]) == 1:
            return f"ranks {' + '.join(elided([str(rank) for (rank,) in addends]))}"
        terms = [f"({rank_list(copies)})" for copies in addends]
        text = " + ".join(elided(terms))
        if len(text) > _LONGEST_SUM:
            text = f"{terms[0]} + {len(terms) - 1} more"
        return f"ranks {text}"

    def colour(self, piece: int) -> int | None:
        """The colour of the piece's lowest rank, or None if the piece is empty."""
        if self._is_empty or not all(self.ranges(piece)):
            return None
        # The sum of its digits in base 8, so that ranks 8 or 64 apart differ too.
        return sum(map(int, f"{self.ranks[piece].min():o}"))


def mesh_of(spec: Spec) -> Integers:
    placement = spec.layout.placement
    return np.array(world.rank, np.int64) if placement is None else placement.ranks


def _addends(spec: Spec) -> int:
    axes = zip(spec.layout.sbp, spec.layout.mesh_shape, strict=True)
    return math.prod(size for entry, size in axes if entry is P)


def split_dims(spec: Spec) -> list[int]:
    return sorted({entry._dim for entry in spec.layout.sbp if entry._dim is not None})


def span(ranges: Sequence[range]) -> str:
    return ", ".join(f"{indices.start}:{indices.stop}" for indices in ranges)


def shard_shapes(spec: Spec) -> list[tuple[tuple[int, ...], Integers]]:
    """Each shape that a shard has, and the ranks that hold one. The largest comes first."""
    dims = split_dims(spec)
    pieces = Pieces(spec, dims)
    alike: dict[tuple[int, ...], list[int]] = {}
    lengths = [[len(indices) for indices in cuts] for cuts in pieces.cuts]
    for piece, sizes in enumerate(itertools.product(*lengths)):
        alike.setdefault(sizes, []).append(piece)
    found = []
    for sizes, members in alike.items():
        shape = dict(enumerate(spec.shape)) | dict(zip(dims, sizes, strict=True))
        found.append((tuple(shape.values()), pieces.ranks[members].ravel()))
    return sorted(found, key=lambda item: -math.prod(item[0]))


def outsiders(members: set[int]) -> list[str]:
    rest = [rank for rank in range(world.size) if rank not in members]
    return [f"Nothing is on {_counted(rest)}."] if rest else []


def _counted(ranks: Sequence[int]) -> str:
    text = sum_up_ranks(ranks)
    return f"{len(ranks):,} {text.replace('ranks ', 'ranks (')})" if GAP in text else text


def tensor_figure(spec: Spec) -> Figure:
    layout = spec.layout
    what = f"{spec.dtype._name} {spec.shape}"
    if layout.placement is None:
        return [f"{what}, local on {layout.device}, {format_bytes(spec.nbytes)}", _grid(spec)]
    return [f"{what}, {name_layout(layout)}", _grid(spec), *_notes(spec)]


def _grid(spec: Spec) -> Grid:
    """The grid of pieces. The last dimension that is drawn runs across, and the others down."""
    dims = split_dims(spec)
    whole = [dim for dim in range(spec.ndim) if dim not in dims]
    dims = sorted(dims + whole[: max(2 - len(dims), 0)])
    pieces = Pieces(spec, dims)
    if not dims:
        text = pieces.holders(0)
        return Grid(None, [Row("", [Cell(text, width_for([text]), pieces.colour(0))])])

    across = len(pieces.cuts[-1])
    down = pieces.count // across
    rows = some_of(down, MOST_SHOWN if down <= MOST_SHOWN else 5)
    labels = [GAP if row is None else span(pieces.ranges(row * across)[:-1]) for row in rows]
    corner = f"dim {', '.join(map(str, dims[:-1]))} \\ {dims[-1]}" if dims[1:] else "dim 0"
    margin = max(map(len, [corner, *labels]))
    for room in range(MOST_SHOWN if across <= MOST_SHOWN else 5, 2, -1):
        columns = some_of(across, room)
        headings = [GAP if c is None else span([pieces.cuts[-1][c]]) for c in columns]
        table = [[_entry(pieces, across, row, column) for column in columns] for row in rows]
        widths = [
            width_for([heading, *(line[index][0] for line in table)])
            for index, heading in enumerate(headings)
        ]
        if margin + 2 + sum(widths) <= PAGE_WIDTH:
            break

    def row_of(label: str, entries: Sequence[tuple[str, int | None]]) -> Row:
        cells = [Cell(text, w, colour) for (text, colour), w in zip(entries, widths, strict=True)]
        return Row(f"{label:>{margin}} ", cells)

    heading = row_of(corner, [(text, None) for text in headings])
    return Grid(heading, list(map(row_of, labels, table)))


def _entry(
    pieces: Pieces, across: int, row: int | None, column: int | None
) -> tuple[str, int | None]:
    if row is None or column is None:
        return GAP, None
    piece = row * across + column
    colour = pieces.colour(piece)
    return pieces.holders(piece) + (": empty" if colour is None else ""), colour


def _notes(spec: Spec) -> list[str]:
    shapes = shard_shapes(spec)
    notes = []
    for shape, ranks in shapes[:_MOST_SHAPES]:
        size = format_bytes(math.prod(shape) * spec.dtype.itemsize)
        notes.append(f"Shape {shape}, {size}, on {_counted(ranks.tolist())}.")
    if smaller := sum(len(ranks) for _, ranks in shapes[_MOST_SHAPES:]):
        notes.append(f"Other shapes, none larger, on {smaller:,} of the ranks.")
    if _addends(spec) > 1:
        notes.append("The value is the sum of the addends that + joins.")
    if note := zero.describe(spec):
        notes.append(note)
    return notes + outsiders(set(mesh_of(spec).ravel().tolist()))
