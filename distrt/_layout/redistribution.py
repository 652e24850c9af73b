"""Plans for changing a global tensor's layout.

A plan is a few steps, the same on every rank. Each rank then works out its own part of a step by
intersecting index boxes, which covers any two layouts.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from distrt._layout.boxes import Box, overlap
from distrt._layout.layout import Layout
from distrt._layout.placement import Placement
from distrt._layout.sbp import B, P, Sbp, split


class Kind(enum.Enum):
    #: Slicing, padding with zeros or changing device: nothing passes between ranks.
    LOCAL = "local"
    ALL_REDUCE = "all_reduce"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"
    #: Any other pattern, such as a move between placements.
    EXCHANGE = "exchange"


@dataclass(frozen=True)
class Step:
    kind: Kind
    source: Layout
    target: Layout
    #: The mesh axes along which data moves, or None between different meshes.
    axes: tuple[int, ...] | None

    def group(self, rank: int) -> tuple[int, ...]:
        """The ranks that take this step together with `rank`, or none if it takes no part."""
        source, target = _placement(self.source), _placement(self.target)
        if self.axes is None:
            ranks = tuple(sorted({*source._ranks, *target._ranks}))
            return ranks if rank in ranks else ()
        coordinate = source._coordinates.get(rank)
        return () if coordinate is None else source._ranks_along(self.axes, coordinate)


@dataclass(frozen=True)
class Route:
    """One rank's part in a step. Both lists may name the rank itself, and are in group order."""

    sends: Sequence[tuple[int, Box]]
    #: Pieces with the same box are addends.
    receives: Sequence[tuple[int, Box]]


def _placement(layout: Layout) -> Placement:
    assert layout.placement is not None
    return layout.placement


def moving_axes(
    source: Sequence[Sbp], target: Sequence[Sbp], mesh_shape: Sequence[int]
) -> tuple[int, ...]:
    """The axes of one mesh along which ranks need each other's data."""

    def outer_cuts(sbp: Sequence[Sbp], axis: int) -> list[int]:
        return [outer for outer in range(axis) if sbp[outer] is sbp[axis] and mesh_shape[outer] > 1]

    def moves(axis: int) -> bool:
        if mesh_shape[axis] == 1 or source[axis] is B or target[axis] is P:
            return False
        # A split that stays still moves if the splits around it change.
        return source[axis] is not target[axis] or outer_cuts(source, axis) != outer_cuts(
            target, axis
        )

    return tuple(filter(moves, range(len(mesh_shape))))


def plan_steps(shape: tuple[int, ...], source: Layout, target: Layout) -> list[Step]:
    """The steps from `source` to `target`. There is always at least one."""
    if _placement(source)._same_mesh(_placement(target)):
        return _steps_within_mesh(shape, source, target)
    steps = []
    if source.is_partial and _copies(target) > 1:
        # Add up once, instead of sending every addend to every copy.
        longest = split(shape.index(max(shape))) if shape else B
        summed = source.with_sbp([longest if entry is P else entry for entry in source.sbp])
        steps = _steps_within_mesh(shape, source, summed)
        source = summed
    return [*steps, Step(Kind.EXCHANGE, source, target, None)]


def _copies(layout: Layout) -> int:
    return math.prod(
        n for entry, n in zip(layout.sbp, layout.mesh_shape, strict=True) if entry is B
    )


def _shard_count(sbp: Sequence[Sbp], mesh_shape: Sequence[int]) -> int:
    return math.prod(n for entry, n in zip(sbp, mesh_shape, strict=True) if entry._dim is not None)


def _steps_within_mesh(shape: tuple[int, ...], source: Layout, target: Layout) -> list[Step]:
    mesh_shape = source.mesh_shape
    summed = tuple(
        axis
        for axis in moving_axes(source.sbp, target.sbp, mesh_shape)
        if source.sbp[axis] is P and target.sbp[axis] is B
    )
    if not summed:
        return [_exchange(source, target)]

    def replaced(layout: Layout, entry: Sbp) -> Layout:
        return layout.with_sbp([entry if a in summed else s for a, s in enumerate(layout.sbp)])

    # The all-reduce runs on whichever side of the other changes has the smaller shards.
    if _shard_count(target.sbp, mesh_shape) > _shard_count(source.sbp, mesh_shape):
        middle = replaced(target, P)
        return [_exchange(source, middle), Step(Kind.ALL_REDUCE, middle, target, summed)]
    middle = replaced(source, B)
    reduction = Step(Kind.ALL_REDUCE, source, middle, summed)
    return [reduction] if middle is target else [reduction, _exchange(middle, target)]


def _exchange(source: Layout, target: Layout) -> Step:
    axes = moving_axes(source.sbp, target.sbp, source.mesh_shape)
    changed = [axis for axis, entry in enumerate(source.sbp) if entry is not target.sbp[axis]]
    if not axes:
        kind = Kind.LOCAL
    elif list(axes) != changed:
        kind = Kind.EXCHANGE
    elif all(target.sbp[axis] is B for axis in axes):
        kind = Kind.ALL_GATHER
    elif all(source.sbp[axis] is P for axis in axes):
        kind = Kind.REDUCE_SCATTER
    else:
        kind = Kind.ALL_TO_ALL if len(axes) == 1 else Kind.EXCHANGE
    return Step(kind, source, target, axes)


def route(shape: tuple[int, ...], step: Step, rank: int) -> Route:
    """What `rank` sends and receives in a step other than an all-reduce."""
    source, target = _placement(step.source), _placement(step.target)

    def supplies(sender: int, receiver: int) -> bool:
        """Whether what the two ranks' boxes share goes from the one to the other."""
        here, there = source._coordinates[sender], target._coordinates[receiver]
        if step.axes is not None:
            # Of copies that become addends, the first keeps the value.
            changes = zip(step.source.sbp, step.target.sbp, there, strict=True)
            return all(index == 0 for old, new, index in changes if old is B and new is P)
        # A receiver that holds a copy uses it. The others take the copies in turn.
        nearest = source._coordinates.get(receiver) or tuple(receiver % n for n in source._shape)
        return step.target.is_first(P, receiver) and all(
            a == b for entry, a, b in zip(step.source.sbp, here, nearest, strict=True) if entry is B
        )

    return route_between(
        step.group(rank),
        rank,
        lambda member: step.source.box(shape, member),
        lambda member: step.target.box(shape, member),
        supplies,
    )


def route_between(
    group: Sequence[int],
    rank: int,
    held: Callable[[int], Box | None],
    wanted: Callable[[int], Box | None],
    supplies: Callable[[int, int], bool],
) -> Route:
    """The route of `rank`, given the box that each member holds and the one that it wants."""

    def piece(sender: int, receiver: int) -> Box | None:
        have, want = held(sender), wanted(receiver)
        if have is None or want is None or not supplies(sender, receiver):
            return None
        return overlap(have, want)

    return Route(
        [(peer, box) for peer in group if (box := piece(rank, peer)) is not None],
        [(peer, box) for peer in group if (box := piece(peer, rank)) is not None],
    )
