"""Plans the transfers that take a global tensor from one layout to another.

`plan_steps` gives a short list of steps, which is the same on every rank. On one mesh axis:

                to S1            to B         to P
    from S0     all-to-all       all-gather   local
    from B      local            local        local
    from P      reduce-scatter   all-reduce   local

An all-reduce, an all-gather and a reduce-scatter each have a collective of their own. Every other
step is an exchange: `plan_exchange` intersects the index box that each rank has with the box that
each rank needs, which gives a rank's sends and receives for any two layouts.
`_core/distributed/redistribute.py` runs the steps.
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
    """The collective that a step amounts to."""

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
    """One collective, or a local change, from the layout `source` to `target`."""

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
class ExchangePlan:
    """One rank's sends and receives in a step, as (peer, box) pairs in the group's order.

    Both lists may include the rank itself.
    """

    sends: Sequence[tuple[int, Box]]
    #: Pieces that have the same box are added up.
    receives: Sequence[tuple[int, Box]]


def _placement(layout: Layout) -> Placement:
    assert layout.placement is not None
    return layout.placement


def moving_axes(
    source: Sequence[Sbp], target: Sequence[Sbp], mesh_shape: Sequence[int]
) -> tuple[int, ...]:
    """The mesh axes along which ranks must communicate to go from `source` to `target`."""

    def outer_cuts(sbp: Sequence[Sbp], axis: int) -> list[int]:
        return [outer for outer in range(axis) if sbp[outer] is sbp[axis] and mesh_shape[outer] > 1]

    def moves(axis: int) -> bool:
        if mesh_shape[axis] == 1 or source[axis] is B or target[axis] is P:
            return False
        # Splits of one dimension nest, so an unchanged split moves if an outer one changes.
        return source[axis] is not target[axis] or outer_cuts(source, axis) != outer_cuts(
            target, axis
        )

    return tuple(filter(moves, range(len(mesh_shape))))


def plan_steps(shape: tuple[int, ...], source: Layout, target: Layout) -> list[Step]:
    """The steps that take a tensor from `source` to `target`. There is always at least one."""
    if _placement(source)._same_mesh(_placement(target)):
        return _steps_within_mesh(shape, source, target)
    steps = []
    if source.is_partial and _copies(target) > 1:
        # Reduce on the source ranks first, or every addend would be sent to every replica.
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

    # Run the all-reduce before or after the exchange, wherever the shards are smaller.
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


def plan_exchange(shape: tuple[int, ...], step: Step, rank: int) -> ExchangePlan:
    """What `rank` sends and receives in a step other than an all-reduce."""
    source, target = _placement(step.source), _placement(step.target)

    def supplies(sender: int, receiver: int) -> bool:
        """Whether `sender` is to send the overlap of its box and the receiver's."""
        here, there = source._coordinates[sender], target._coordinates[receiver]
        if step.axes is not None:
            # From B to P, the first replica keeps the value and the others hold zeros.
            changes = zip(step.source.sbp, step.target.sbp, there, strict=True)
            return all(index == 0 for old, new, index in changes if old is B and new is P)
        # A receiver that holds a replica uses its own. Others pick one round-robin.
        nearest = source._coordinates.get(receiver) or tuple(receiver % n for n in source._shape)
        return step.target.is_first(P, receiver) and all(
            a == b for entry, a, b in zip(step.source.sbp, here, nearest, strict=True) if entry is B
        )

    return exchange_between(
        step.group(rank),
        rank,
        lambda member: step.source.box(shape, member),
        lambda member: step.target.box(shape, member),
        supplies,
    )


def exchange_between(
    group: Sequence[int],
    rank: int,
    held: Callable[[int], Box | None],
    wanted: Callable[[int], Box | None],
    supplies: Callable[[int, int], bool],
) -> ExchangePlan:
    """The sends and receives of `rank`, given the box that each rank holds and the one it wants.

    `supplies(sender, receiver)` decides among senders that hold the same box.
    """

    def piece(sender: int, receiver: int) -> Box | None:
        have, want = held(sender), wanted(receiver)
        if have is None or want is None or not supplies(sender, receiver):
            return None
        return overlap(have, want)

    return ExchangePlan(
        [(peer, box) for peer in group if (box := piece(rank, peer)) is not None],
        [(peer, box) for peer in group if (box := piece(peer, rank)) is not None],
    )
