"""Process groups, and the descriptors that identify a collective across ranks."""

import functools
from typing import Any

from distrt._layout.collectives import tree_of
from distrt._layout.digest import digest
from distrt._layout.world import world
from distrt._transport.connection import link


class CollectiveDescriptor:
    """Identifies one collective call, such as "comm.all_reduce of cpu float32 (2, 3)".

    The members compare its digest in the handshake, so the description must be the same on all of
    them. Reports of divergence and deadlock quote it.
    """

    __slots__ = ("description", "digest")

    def __init__(self, description: str) -> None:
        self.description = description
        self.digest = digest(description)

    def __repr__(self) -> str:
        return f"CollectiveDescriptor({self.description!r})"


class Group:
    """An ordered set of ranks, like an MPI group. Get one from `group`, which interns them."""

    __slots__ = ("digest", "index", "ranks", "rounds", "size", "tree")

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.ranks = ranks
        self.size = len(ranks)
        #: This rank's position, or -1 if it is not a member.
        self.index = ranks.index(world.rank) if world.rank in ranks else -1
        self.digest = digest(",".join(map(str, ranks)))
        #: Decides the messages of the group's collectives.
        self.tree = tree_of(tuple([link.nodes.get(rank, 0) for rank in ranks]))
        #: The rounds of the handshake, which creates them on first use.
        self.rounds: list[Any] = []

    def __repr__(self) -> str:
        return f"Group({list(self.ranks)})"


@functools.cache
def group(ranks: tuple[int, ...]) -> Group:
    """The group of `ranks`, in that order. Nothing is communicated."""
    return Group(ranks)


def world_group() -> Group:
    return group(tuple(range(world.size)))
