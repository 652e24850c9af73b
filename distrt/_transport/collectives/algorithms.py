"""Follows the schedules of `_layout/collectives.py` on arrays, on any device.

Each collective is a generator of steps. It yields a send list and a receive list, and goes on once
its caller has moved them. So the same code serves every route, blocking or in the background.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from distrt._backends import Array, Backend, cpu_backend
from distrt._layout import collectives, dtypes
from distrt._transport.collectives import wire
from distrt._transport.groups import Group
from distrt._transport.interface import PeerArrays

Steps = Iterator[tuple[PeerArrays, PeerArrays]]

#: An array is summed in slabs of this size, which bounds the memory for the others' addends.
SLAB_BYTES = 32 << 20
#: Blocks of at most this mean size are copied into one message for each peer.
PACKED_BYTES = 1 << 14


def all_reduce(group: Group, backend: Backend, array: Array, out: Array) -> Steps:
    """Put the sum of the members' arrays in `out`, which may be `array` itself."""
    if array.nbytes > SLAB_BYTES:
        counts = [SLAB_BYTES // array.itemsize] * -(-array.nbytes // SLAB_BYTES)
        slabs = zip(*_cut_both(array, out, counts), strict=True)
        return itertools.chain.from_iterable(all_reduce(group, backend, *pair) for pair in slabs)
    schedule = collectives.all_reduce(group.tree, group.index, array.nbytes)
    if schedule.blocks == 1:
        return _follow(schedule, group, backend, [array], [out])
    size, extra = divmod(array.size, schedule.blocks)
    counts = [size + 1] * extra + [size] * (schedule.blocks - extra)
    return _follow_blocks(schedule, group, backend, *_cut_both(array, out, counts))


def reduce_scatter(group: Group, backend: Backend, parts: Sequence[Array], out: Array) -> Steps:
    """Put the sum of the members' `parts[i]` in `out` on member i."""
    places: list[Array] = [None] * group.size
    places[group.index] = out
    schedule = collectives.reduce_scatter(group.tree, group.index)
    return _follow_blocks(schedule, group, backend, list(parts), places)


def all_gather(group: Group, backend: Backend, blocks: list[Array]) -> Steps:
    """Fill `blocks[i]` with that of member i."""
    schedule = collectives.all_gather(group.tree, group.index)
    return _follow_blocks(schedule, group, backend, blocks, blocks)


def broadcast(group: Group, backend: Backend, array: Array, root: int) -> Steps:
    """Overwrite `array` with that of the world rank `root`."""
    schedule = collectives.all_gather(group.tree, group.index, group.ranks.index(root))
    return _follow(schedule, group, backend, [array], [array])


def all_gather_bytes(group: Group, message: bytes, gathered: list[Array]) -> Steps:
    """Append each member's message to `gathered`, as an array of bytes."""
    sizes = np.full(group.size, len(message), np.int64)
    yield from all_gather(group, cpu_backend, cut(sizes, [1] * group.size))
    gathered += cut(np.empty(sizes.sum(), np.uint8), sizes.tolist())
    gathered[group.index][...] = np.frombuffer(message, np.uint8)
    yield from all_gather(group, cpu_backend, gathered)


def all_max(group: Group, values: Array) -> Steps:
    """Replace a few integers on the host with their maxima. No member ends before all began."""
    for target, source in collectives.dissemination(group.size, group.index):
        theirs = np.empty_like(values)
        yield [(group.ranks[target], values)], [(group.ranks[source], theirs)]
        np.maximum(values, theirs, out=values)


def padded_count(counts: Sequence[int]) -> int:
    """The length to which NCCL's equal blocks are padded, or 0 if that wastes over a fifth."""
    return max(counts) if 4 * max(counts) * len(counts) <= 5 * sum(counts) else 0


def empty_like(backend: Backend, array: Array) -> Array:
    return backend.empty(array.shape, dtypes.from_numpy(array.dtype))


def cut(array: Array, counts: Sequence[int]) -> list[Array]:
    """Consecutive flat views of `array`, with `counts` elements."""
    flat, views, start = wire.flat(array), [], 0
    for count in counts:
        views.append(flat[start : start + count])
        start += count
    return views


def _cut_both(array: Array, out: Array, counts: Sequence[int]) -> tuple[list[Array], list[Array]]:
    """`cut` two arrays. If they are the same object, so are their views."""
    views = cut(array, counts)
    return views, views if out is array else cut(out, counts)


def _follow(
    schedule: collectives.Schedule,
    group: Group,
    backend: Backend,
    blocks: list[Array],
    places: list[Array],
) -> Steps:
    """Run `schedule` on `blocks`. A block's new value goes to its place, or if None a new array.

    The list `blocks` is updated as that happens.
    """
    ranks, index = group.ranks, group.index
    for phase in schedule.phases:
        sends, receives, sums = [], [], []
        for member, block in phase.sends:
            sends.append((ranks[member], blocks[block]))
        for member, block in phase.copies:
            blocks[block] = places[block]
            receives.append((ranks[member], places[block]))
        for block, members in phase.sums:
            own = blocks[block]
            if places[block] is None:
                places[block] = empty_like(backend, own)
            total = blocks[block] = places[block]
            # The first addend to arrive can lie in the total, since the first addition consumes it.
            addends, is_free = [], total is not own
            for member in members:
                if member == index:
                    addends.append(own)
                else:
                    addends.append(total if is_free else empty_like(backend, own))
                    receives.append((ranks[member], addends[-1]))
                    is_free = False
            sums.append((addends, total))
        yield sends, receives
        for addends, total in sums:
            if total is addends[0] or total is addends[1]:
                backend.add_up(addends, total)
            else:
                backend.add_up(addends, addends[0])
                total[...] = addends[0]


def _follow_blocks(
    schedule: collectives.Schedule,
    group: Group,
    backend: Backend,
    blocks: list[Array],
    places: list[Array],
) -> Steps:
    """`_follow` for a block of each member, of which several may go to one peer."""
    steps = _follow(schedule, group, backend, blocks, places)
    if group.tree.is_flat or sum(block.nbytes for block in blocks) > PACKED_BYTES * group.size:
        return steps
    return _packed(backend, steps)


def _packed(backend: Backend, steps: Steps) -> Steps:
    """`steps`, with one message for each peer."""
    for sends, receives in steps:
        outgoing, pieces = _messages(backend, sends)
        for piece, array in pieces:
            piece[...] = array
        incoming, pieces = _messages(backend, receives)
        yield outgoing, incoming
        for piece, array in pieces:
            array[...] = piece


def _messages(backend: Backend, listed: PeerArrays) -> tuple[PeerArrays, list[tuple[Array, Array]]]:
    """A new buffer for each peer, and each piece of those buffers with its array."""
    by_peer: dict[int, list[Array]] = {}
    for peer, array in listed:
        by_peer.setdefault(peer, []).append(wire.flat(array))
    messages = []
    pieces: list[tuple[Array, Array]] = []
    for peer, arrays in by_peer.items():
        counts = [array.size for array in arrays]
        buffer = backend.empty((sum(counts),), dtypes.from_numpy(arrays[0].dtype))
        messages.append((peer, buffer))
        pieces += zip(cut(buffer, counts), arrays, strict=True)
    return messages, pieces
