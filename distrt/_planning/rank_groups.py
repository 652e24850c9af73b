"""Groups the ranks that behave alike, so that the planner runs only one rank of each group.

Every rank knows the specs of all global tensors, so one run is enough to find the groups.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from distrt._layout.placement import Placement
from distrt._layout.spec import Spec

#: The most runs for ranks that are in different placements.
MOST_RUNS = 32
#: Ranks in the same placements get separate groups only up to this many groups in all.
_MOST_RUNS_FOR_SHARDS = 4

Numbers = np.ndarray[Any, np.dtype[np.int64]]


class Grouping(NamedTuple):
    #: The first rank of each group is planned, and represents the others.
    groups: list[list[int]]
    #: The first rank of each set of ranks that are in the same placements.
    leaders: list[int]
    #: Maps the first rank of a further group to a leader whose shards are all at least as large.
    #: Its figures are derived from that leader's run.
    followers: dict[int, int]
    #: Ranks that are not planned, because there are too many different sets of placements.
    left_out: list[int]
    #: Whether some group contains ranks whose shards or links differ.
    is_coarse: bool


def group_ranks(
    placements: Iterable[Placement], specs: Iterable[Spec], world_size: int, gpus_per_node: int
) -> Grouping:
    """Group the ranks by their placements, their shard sizes of `specs` and the links they use."""
    splits: dict[Placement, set[tuple[int, tuple[int, ...]]]] = {each: set() for each in placements}
    for spec in specs:
        if (placement := spec.layout.placement) is not None:
            splits[placement].update(_splits_of(spec))

    memberships, lengths, links = [np.zeros(world_size, np.int64)], [], []
    for placement, its_splits in splits.items():
        ranks = placement.ranks
        memberships.append(_by_rank(1, ranks, world_size))
        lengths += [
            _by_rank(_lengths(*split, ranks.shape), ranks, world_size) for split in its_splits
        ]
        nodes = ranks // gpus_per_node
        for axis in range(ranks.ndim):
            crosses = np.ptp(nodes, axis, keepdims=True) > 0
            links.append(_by_rank(crosses, ranks, world_size))

    kinds = _equal_ranks(memberships)
    if len(kinds) > MOST_RUNS:
        # The first and the last stage of a pipeline are the ones that stand out.
        left_out = sorted(rank for kind in kinds[MOST_RUNS - 1 : -1] for rank in kind)
        del kinds[MOST_RUNS - 1 : -1]
        return Grouping(kinds, [kind[0] for kind in kinds], {}, left_out, False)

    exact = _equal_ranks([*memberships, *lengths, *links])
    leaders = [kind[0] for kind in kinds]
    others = [group for group in exact if group[0] not in leaders]
    # The first ranks hold the largest shards, so they give an upper bound for the rest.
    apart = sorted(others, key=len, reverse=True)[: max(_MOST_RUNS_FOR_SHARDS - len(kinds), 0)]
    taken = {rank for group in apart for rank in group}
    rest = [[rank for rank in kind if rank not in taken] for kind in kinds]
    followers = {
        rank: kind[0]
        for rank, *_ in apart
        for kind in kinds
        if rank in kind and all(column[rank] <= column[kind[0]] for column in lengths)
    }
    return Grouping(sorted([*rest, *apart]), leaders, followers, [], len(apart) < len(others))


def _splits_of(spec: Spec) -> Iterable[tuple[int, tuple[int, ...]]]:
    """The length of each dimension that is split, with the mesh axes that split it."""
    dims = [entry._dim for entry in spec.layout.sbp]
    for dim in set(dims):
        if dim is not None:
            yield spec.shape[dim], tuple(axis for axis, each in enumerate(dims) if each == dim)


def _lengths(length: int, axes: Sequence[int], mesh_shape: tuple[int, ...]) -> Numbers:
    """The shard length at each position of a mesh. A vectorised `boxes.cut`."""
    lengths, indices = np.array(length), np.indices(mesh_shape, sparse=True)
    for axis in axes:
        lengths = lengths // mesh_shape[axis] + (indices[axis] < lengths % mesh_shape[axis])
    return lengths


def _by_rank(values: Any, ranks: Numbers, world_size: int) -> Numbers:
    """Turn values by mesh position into values by rank, with 0 for ranks outside the mesh."""
    column = np.zeros(world_size, np.int64)
    column[ranks] = values
    return column


def _equal_ranks(columns: Sequence[Numbers]) -> list[list[int]]:
    """The sets of ranks that agree in every column, in the order of their first ranks."""
    groups: dict[bytes, list[int]] = {}
    for rank, row in enumerate(np.stack(columns, axis=1)):
        groups.setdefault(row.tobytes(), []).append(rank)
    return list(groups.values())
