"""The algorithms of the collectives, as schedules that the transport runs and the planner prices.

A group's members are the leaves of a tree in which each branch has up to `FAN_OUT` children, and
the members on one node form a branch. The data is cut into blocks, and block i belongs to member i.

A reduce-scatter goes up the tree, one phase for each level. In every branch, one member collects a
block's sums from the branch's children and adds them up. That is the block's owner if the branch
contains it, and the other blocks are shared out evenly. An all-gather sends the same messages
backwards, and an all-reduce is one after the other. This is recursive halving and doubling, with a
larger radix and for any number of members.

So each block passes between nodes once for each node but its owner's, which is the least possible.
Each sum is computed by one member, in an order that depends only on the tree.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distrt._layout.boxes import cut

#: The most members that exchange data directly, in one phase.
FAN_OUT = 4
#: In a flat tree, an all-reduce takes one phase if the others together hold at most this much.
ONE_PHASE_BYTES = 1 << 17
#: In any other tree, an array of at most this size is summed as one block.
ONE_BLOCK_BYTES = 1 << 12


class Phase(NamedTuple):
    """One member's messages in one phase. Both ends list their messages in the same order."""

    #: Pairs of a member and the block to send to it.
    sends: Sequence[tuple[int, int]]
    #: Pairs of a member and a block that it sends, which replaces this member's.
    copies: Sequence[tuple[int, int]] = ()
    #: Blocks to add up, each with the members whose addends it takes, in order, this one included.
    sums: Sequence[tuple[int, Sequence[int]]] = ()


class Schedule(NamedTuple):
    """One member's part in a collective."""

    member: int
    #: The number of blocks into which the data is cut.
    blocks: int
    phases: Sequence[Phase]

    def receives(self, phase: Phase) -> list[tuple[int, int]]:
        """Each member that sends a block in `phase`, with that block."""
        addends = [(m, block) for block, members in phase.sums for m in members if m != self.member]
        return [*phase.copies, *addends]


class _Branch(NamedTuple):
    #: The positions of its members among the tree's leaves.
    leaves: range
    children: Sequence[_Branch]

    def collector(self, block: int) -> int:
        """The position of the member that sums this branch's addends of the leaf `block`."""
        while self.children:
            leaf = self.leaves[(block - self.leaves.start) % len(self.leaves)]
            self = next(child for child in self.children if leaf in child.leaves)
        return self.leaves.start


def _joined(branches: Sequence[_Branch]) -> _Branch:
    """A branch above the consecutive `branches`, with as few levels as `FAN_OUT` allows."""
    if len(branches) == 1:
        return branches[0]
    capacity = 1
    while capacity * FAN_OUT < len(branches):
        capacity *= FAN_OUT
    count = -(-len(branches) // capacity)
    shares = [cut(range(len(branches)), count, index) for index in range(count)]
    children = [_joined(branches[share.start : share.stop]) for share in shares]
    return _Branch(range(branches[0].leaves.start, branches[-1].leaves.stop), children)


class Tree:
    """The tree of a group whose member i runs on `nodes[i]`. Get one from `tree_of`."""

    def __init__(self, nodes: tuple[int, ...]) -> None:
        self.nodes, self.size = nodes, len(nodes)
        by_node: dict[int, list[int]] = {}
        for member, node in enumerate(nodes):
            by_node.setdefault(node, []).append(member)
        #: Whether all members are on one node, and few enough to exchange data directly.
        self.is_flat = len(by_node) == 1 and self.size <= FAN_OUT
        #: The member at each leaf.
        self._members: list[int] = []
        branches = []
        for members in by_node.values():
            leaves = range(len(self._members), len(self._members) + len(members))
            branches.append(_joined([_Branch(range(leaf, leaf + 1), ()) for leaf in leaves]))
            self._members += members
        self._root = _joined(branches)

    def upwards(self, member: int, root: int | None) -> Iterator[Phase]:
        """The phases that sum each block on its owner, or with a `root`, block 0 on that member."""
        members = self._members
        own, path = members.index(member), [self._root]
        while children := path[-1].children:
            path.append(next(child for child in children if own in child.leaves))
        # Maps the leaf that owns a block to the block's number.
        held = dict(enumerate(members)) if root is None else {members.index(root): 0}
        for branch in reversed(path[:-1]):
            sends, sums = [], []
            for leaf, block in list(held.items()):
                if (collector := branch.collector(leaf)) == own:
                    sums.append((block, [members[c.collector(leaf)] for c in branch.children]))
                else:
                    sends.append((members[collector], block))
                    del held[leaf]
            if sends or sums:
                yield Phase(sends, sums=sums)


@functools.lru_cache(maxsize=256)
def tree_of(nodes: tuple[int, ...]) -> Tree:
    return Tree(nodes)


@functools.lru_cache(maxsize=1024)
def reduce_scatter(tree: Tree, member: int, root: int | None = None) -> Schedule:
    """Sum block i on member i. With a `root` this is a reduce: there is one block, which is its."""
    return Schedule(member, tree.size if root is None else 1, list(tree.upwards(member, root)))


@functools.lru_cache(maxsize=1024)
def all_gather(tree: Tree, member: int, root: int | None = None) -> Schedule:
    """Copy block i of member i to all. With a `root` this is a broadcast of its one block."""
    up = reduce_scatter(tree, member, root)
    phases = [Phase(up.receives(phase), copies=phase.sends) for phase in reversed(up.phases)]
    return up._replace(phases=phases)


@functools.lru_cache(maxsize=1024)
def all_reduce(tree: Tree, member: int, nbytes: int) -> Schedule:
    """Sum an array of `nbytes` on all members. A small one takes fewer messages."""
    size = tree.size
    if (tree.is_flat or size == 2) and nbytes * (size - 1) <= ONE_PHASE_BYTES:
        sends = [((member + step) % size, 0) for step in range(1, size)]
        return Schedule(member, 1, [Phase(sends, sums=[(0, range(size))])])
    root = 0 if nbytes <= ONE_BLOCK_BYTES else None
    up, down = reduce_scatter(tree, member, root), all_gather(tree, member, root)
    return up._replace(phases=[*up.phases, *down.phases])


def dissemination(size: int, member: int) -> list[tuple[int, int]]:
    """The member to send to and the one to hear from, in each round of a dissemination barrier.

    After these log2(size) rounds, every member has heard from every other, directly or not.
    """
    distances = [2**step for step in range((size - 1).bit_length())]
    return [((member + distance) % size, (member - distance) % size) for distance in distances]
