"""Plans routing: the redistribution in which a tensor's values say where each row goes.

Some ops pair each of many *rows* with one entry of a *table*. `x[index]` pairs each row of its
result with a row of `x`, and `grouped_mm` pairs each token with an expert's matrix. If the table is
split by entry, the op can run without moving it: each row is *dispatched* to the rank that holds
its entry, and each resulting row is sent back, which is called *combining*.

The *keys*, which name each row's entry, are small and are gathered first. So every rank works out
the same counts, and no spec depends on them. `_core/distributed/routing.py` moves the rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distrt._layout.rule import BoundRule, Signature
from distrt._layout.sbp import B, P, Sbp, split
from distrt._layout.solver import Solution
from distrt._layout.spec import Spec

Integers = NDArray[np.int64]
_ROWS = split(0)


@dataclass(frozen=True)
class Routing:
    """An op's request to be run by routing. Rows and entries both lie along dimension 0.

    The op's last operand is the vector of keys.
    """

    #: The table's sbp. Rows travel along the mesh axes on which it is split(0).
    sbp: tuple[Sbp, ...]
    #: The table's position among the operands, or None if it is only the output.
    table: int | None
    #: The positions of the operands whose rows are dispatched.
    dispatched: tuple[int, ...]
    #: Whether the output has a row for each key's row, and is combined. Otherwise it is a table.
    combines: bool
    #: Whether the keys are the ends of consecutive groups of rows, and not an index for each row.
    has_offsets: bool = False

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, entry in enumerate(self.sbp) if entry is _ROWS)

    def solve(self, rule: BoundRule, operands: Sequence[Spec]) -> Solution | None:
        """The sbps in which the op runs, or None if the table is not split or would have to move.

        A mesh axis that does not route takes the signature of `rule` that moves the fewest bytes.
        """
        if not self.axes:
            return None
        *tensors, _ = operands
        chosen = []
        for axis, entry in enumerate(self.sbp):
            fitting = [each for each in rule.signatures() if self._keeps_table(each, entry)]
            if entry is _ROWS:
                fitting = [Signature((_ROWS,) * len(operands), (_ROWS,))]
            if not fitting:
                return None
            costs = [_moved_bytes(tensors, axis, each) for each in fitting]
            chosen.append(fitting[costs.index(min(costs))])
        sbps = [tuple(each.operands[i] for each in chosen) for i in range(len(tensors))]
        output = tuple(each.outputs[0] for each in chosen)
        return Solution((*sbps, (B,) * len(chosen)), (output,), chosen)

    def _keeps_table(self, signature: Signature, entry: Sbp) -> bool:
        """Whether `signature` leaves the table in `entry`, and needs no other partial sum."""
        if any(sbp is P for i, sbp in enumerate(signature.operands) if i != self.table):
            return False
        if self.table is None:
            return signature.outputs[0]._dim == entry._dim
        return signature.operands[self.table] is entry


def _moved_bytes(operands: Sequence[Spec], axis: int, signature: Signature) -> int:
    pairs = zip(operands, signature.operands, strict=False)
    return sum(spec.nbytes for spec, sbp in pairs if spec.layout.sbp[axis] not in (B, sbp))


class Routes(NamedTuple):
    """Where one rank's rows go in one call. The slices are in the order of the group's members."""

    #: This rank's rows, sorted by the member that holds their entry. None if they are sorted.
    order: Integers | None
    #: Each member's part of the sorted rows. Those that have no entry come last, and stay.
    sent: list[slice]
    #: Each member's part of the rows that arrive, which keep their global order.
    received: list[slice]
    #: The op's keys for the rows that arrive and for this rank's part of the table.
    keys: Integers


def plan_routes(
    keys: Integers, has_offsets: bool, rows: Sequence[range], entries: Sequence[range], own: int
) -> Routes:
    """The routes of member `own` of a group, whose members hold `rows` and the table's `entries`.

    Here two members hold two rows and two entries each. The second one sends its last row away,
    keeps its first, and gets one from the other:

    >>> halves = [range(0, 2), range(2, 4)]
    >>> routes = plan_routes(np.array([3, 0, 2, 1]), False, halves, halves, own=1)
    >>> routes.order.tolist(), routes.keys.tolist()
    ([1, 0], [1, 0])
    """

    def entries_of(held: range) -> Integers:
        if has_offsets:
            return np.searchsorted(keys, np.arange(held.start, held.stop), side="right")
        return keys[held.start : held.stop] % entries[-1].stop

    owners = np.searchsorted([each.stop for each in entries], entries_of(rows[own]), side="right")
    order = None if (owners[:-1] <= owners[1:]).all() else np.argsort(owners, kind="stable")
    sent = np.bincount(owners, minlength=len(rows))[: len(rows)].tolist()

    first, count = entries[own].start, len(entries[own])
    wanted = (entries_of(held) - first for held in rows)
    arriving = [each[(each >= 0) & (each < count)] for each in wanted]
    local = np.concatenate(arriving)
    if has_offsets:
        local = np.bincount(local, minlength=count).cumsum()
    return Routes(order, _slices(sent), _slices([len(each) for each in arriving]), local)


def even_keys(has_offsets: bool, rows: int, entries: Sequence[range]) -> Integers:
    """Keys that give each member an equal share of the rows, for a plan, which has no values."""
    if has_offsets:
        return np.arange(1, entries[-1].stop + 1) * rows // max(entries[-1].stop, 1)
    return np.resize([each.start for each in entries if each], rows)


def _slices(counts: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]
