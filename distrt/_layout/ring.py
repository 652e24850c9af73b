"""The schedule of a ring, in which ranks meet every column of a matrix with their own rows.

In attention the rows are the queries and the columns are the keys. Each of the ring's n members
keeps its rows. In each of n turns it takes the columns of another member, so it never holds more
than its share of either.

If only the part below a diagonal counts, as in causal attention, late rows have more work than
early ones. Rows and columns are then cut into 2n pieces, and member m gets the pieces m and
2n - 1 - m. In this zigzag order all members have the same work in every turn:

>>> schedule = RingSchedule(rows=8, columns=8, parts=(2,), diagonal=0)
>>> schedule.rows
[(range(0, 2), range(6, 8)), (range(2, 4), range(4, 6))]
>>> [[len(schedule.blocks(member, turn)) for member in range(2)] for turn in range(2)]
[[3, 3], [2, 2]]

`_core/distributed/ring.py` runs the schedule.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from distrt._layout.boxes import nested_pieces

#: The two factors of a sharding rule that a ring divides.
ROWS, COLUMNS = "rows", "columns"

#: Which of a member's pieces of rows, and which of its pieces of columns. None stands for a factor
#: that a tensor lacks, as the keys lack the rows.
Slot = tuple[int | None, int | None]


class Block(NamedTuple):
    """A part of the matrix."""

    rows: range
    columns: range


class RingSchedule:
    """Which blocks each member of a ring computes in each turn.

    `parts` are the sizes of the mesh axes that form the ring. Row i needs the columns from 0 to
    `i + diagonal`, or all of them if that is None.
    """

    def __init__(
        self, rows: int, columns: int, parts: Sequence[int], diagonal: int | None = None
    ) -> None:
        self.size = math.prod(parts)
        self._whole, self._diagonal = Block(range(rows), range(columns)), diagonal
        zigzags = diagonal is not None and self.size > 1
        #: Each member's pieces.
        self.rows, self.columns = (_pieces(n, parts, zigzags) for n in (rows, columns))

    def slots(self, has_rows: bool = True, has_columns: bool = True) -> list[Slot]:
        """The slots of a tensor that has these factors."""
        pieces = range(len(self.rows[0]))
        rows, columns = (pieces if has else [None] for has in (has_rows, has_columns))
        return list(itertools.product(rows, columns))

    def block(self, member: int, turn: int, slot: Slot) -> Block | None:
        """What `member` has in `slot` during `turn`, or None if it has no use for that."""
        (row, column), own = slot, self.rows[member]
        rows = own if row is None else [own[row]]
        visiting = self.columns[(member - turn) % self.size]
        columns = self._whole.columns if column is None else visiting[column]
        last = max((piece[-1] for piece in rows if piece), default=None)
        if last is None or not columns:
            return None
        if self._diagonal is not None and columns.start > last + self._diagonal:
            return None
        return Block(self._whole.rows if row is None else own[row], columns)

    def blocks(self, member: int, turn: int) -> dict[Slot, Block]:
        """The blocks that `member` computes in `turn`."""
        return {slot: block for slot in self.slots() if (block := self.block(member, turn, slot))}


def _pieces(length: int, parts: Sequence[int], zigzags: bool) -> list[tuple[range, ...]]:
    if not zigzags:
        return [(shard,) for shard in nested_pieces(length, parts)]
    halves = nested_pieces(length, (*parts, 2))
    return [(halves[member], halves[-1 - member]) for member in range(len(halves) // 2)]
