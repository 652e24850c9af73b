"""Transfers among the members of a group. Each begins with a handshake.

Arrays are C-contiguous and belong to `backend`. Peers and roots are world ranks.
"""

import pickle
from collections.abc import Sequence
from typing import Any

from distrt._backends import Array, Backend, cpu_backend
from distrt._layout import dtypes
from distrt._layout.world import world
from distrt._transport import wire
from distrt._transport.groups import Group, Intent
from distrt._transport.handshake import shake_hands
from distrt._transport.link import link
from distrt._transport.staging import fill, host_copies, host_like, must_stage
from distrt._transport.summation import collect_and_add, sum_over
from distrt._transport.wire import Parcels


def exchange(
    group: Group, intent: Intent, lineage: int, backend: Backend, sends: Parcels, receives: Parcels
) -> None:
    """Send each (peer, array) of `sends` and fill each of `receives`: at most one per peer."""
    if group.size == 1:
        return
    if must_stage(backend, shake_hands(group, intent, lineage)):
        landings = [(peer, host_like(array)) for peer, array in receives]
        wire.move(group.ranks, intent, host_copies(backend, sends), landings)
        for (_, array), (_, landing) in zip(receives, landings, strict=True):
            fill(backend, array, landing)
    else:
        wire.move(group.ranks, intent, sends, receives)
    link.refusal = None


def all_reduce(group: Group, intent: Intent, lineage: int, backend: Backend, array: Array) -> Array:
    """A new array with the sum of the members' arrays, with the same bits on all of them.

    Half precision is summed in float32 and rounded once. The sum of bools is their "or".
    """
    if group.size == 1:
        return backend.bind(array.copy)()
    if must_stage(backend, shake_hands(group, intent, lineage)):
        total = backend.from_host(sum_over(group, intent, cpu_backend, backend.to_host(array)))
    else:
        total = sum_over(group, intent, backend, array)
    link.refusal = None
    return total


def reduce_scatter(
    group: Group, intent: Intent, lineage: int, backend: Backend, parts: list[Array]
) -> Array:
    """On member i, a new array with the sum of the members' `parts[i]`, as in `all_reduce`."""
    own = parts[group.index]
    if group.size == 1:
        return backend.bind(own.copy)()
    if must_stage(backend, shake_hands(group, intent, lineage)):
        landing = host_like(own)
        collect_and_add(group, intent, cpu_backend, list(map(backend.to_host, parts)), landing)
        total = backend.from_host(landing)
    else:
        total = backend.empty(own.shape, dtypes.from_numpy(own.dtype))
        collect_and_add(group, intent, backend, parts, total)
    link.refusal = None
    return total


def all_gather(
    group: Group,
    intent: Intent,
    lineage: int,
    backend: Backend,
    piece: Array,
    out: Array,
    counts: Sequence[int],
) -> None:
    """Fill `out`, in flat order, with the members' pieces, which have `counts` elements."""
    whole = wire.flat(out)
    if group.size == 1:
        backend.bind(whole.__setitem__)(..., piece.ravel())
        return
    bounds = wire.boundaries(counts)
    if must_stage(backend, shake_hands(group, intent, lineage)):
        landing = host_like(whole)
        wire.share(group, intent, cpu_backend, landing, bounds, backend.to_host(piece))
        fill(backend, whole, landing)
    else:
        wire.share(group, intent, backend, whole, bounds, piece)
    link.refusal = None


def broadcast(
    group: Group, intent: Intent, lineage: int, backend: Backend, array: Array, root: int
) -> None:
    """Overwrite every member's `array` with that of `root`."""
    if group.size == 1:
        return
    if not must_stage(backend, shake_hands(group, intent, lineage)):
        _spread(group, intent, array, root)
    elif world.rank == root:
        _spread(group, intent, backend.to_host(array), root)
    else:
        landing = host_like(array)
        _spread(group, intent, landing, root)
        fill(backend, array, landing)
    link.refusal = None


def gather_objects(group: Group, intent: Intent, value: Any) -> list[Any]:
    """The members' small picklable values, in group order."""
    if group.size == 1:
        return [value]
    pickled = pickle.dumps(value)
    shake_hands(group, intent, 0)
    return wire.share_objects(group, intent, pickled)


def _spread(group: Group, intent: Intent, array: Array, root: int) -> None:
    if group.size > wire.LARGEST_DIRECT_GROUP:
        comm, position = group.communicator(), group.ranks.index(root)
        chunks = wire.chunks(array)
        requests = [comm.Ibcast((chunk, link.mpi.BYTE), position) for chunk in chunks]
        wire.finish(group.ranks, intent, requests, array.nbytes, chunks)
    elif world.rank == root:
        wire.move(group.ranks, intent, [(peer, array) for _, peer in group.others], ())
    else:
        wire.move(group.ranks, intent, (), [(root, array)])
