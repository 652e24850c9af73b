"""Transfers among the members of a group. Each begins with a handshake.

Arrays are C-contiguous and belong to `backend`. Peers and roots are world ranks. On a GPU a
transfer is ordered on the current stream as a kernel is, and may not have ended when it returns.
"""

import pickle
from collections.abc import Sequence
from typing import Any

from distrt._backends import Array, Backend
from distrt._transport.collectives import routing, wire
from distrt._transport.collectives.route import HOST, Route
from distrt._transport.collectives.wire import Parcels
from distrt._transport.connection import link
from distrt._transport.groups import CollectiveDescriptor, Group
from distrt._transport.watchdog.handshake import shake_hands


def _begin(group: Group, descriptor: CollectiveDescriptor, lineage: int, backend: Backend) -> Route:
    if not backend.on_host:
        return routing.meet(group, descriptor, lineage, backend)
    shake_hands(group, descriptor, lineage)
    return HOST


def exchange(
    group: Group,
    descriptor: CollectiveDescriptor,
    lineage: int,
    backend: Backend,
    sends: Parcels,
    receives: Parcels,
) -> None:
    """Send each (peer, array) of `sends` and fill each of `receives`: at most one per peer."""
    if group.size == 1:
        return
    _begin(group, descriptor, lineage, backend).exchange(
        group, descriptor, backend, sends, receives
    )
    link.refusal = None


def all_reduce(
    group: Group, descriptor: CollectiveDescriptor, lineage: int, backend: Backend, array: Array
) -> Array:
    """A new array with the sum of the members' arrays, with the same bits on all of them.

    Half precision is summed in float32 and rounded once. The sum of bools is their "or".
    """
    if group.size == 1:
        return backend.bind(array.copy)()
    total = _begin(group, descriptor, lineage, backend).all_reduce(
        group, descriptor, backend, array
    )
    link.refusal = None
    return total


def reduce_scatter(
    group: Group,
    descriptor: CollectiveDescriptor,
    lineage: int,
    backend: Backend,
    parts: list[Array],
) -> Array:
    """On member i, a new array with the sum of the members' `parts[i]`, as in `all_reduce`."""
    if group.size == 1:
        return backend.bind(parts[0].copy)()
    total = _begin(group, descriptor, lineage, backend).reduce_scatter(
        group, descriptor, backend, parts
    )
    link.refusal = None
    return total


def all_gather(
    group: Group,
    descriptor: CollectiveDescriptor,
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
    _begin(group, descriptor, lineage, backend).all_gather(
        group, descriptor, backend, whole, bounds, piece
    )
    link.refusal = None


def broadcast(
    group: Group,
    descriptor: CollectiveDescriptor,
    lineage: int,
    backend: Backend,
    array: Array,
    root: int,
) -> None:
    """Overwrite every member's `array` with that of `root`."""
    if group.size == 1:
        return
    _begin(group, descriptor, lineage, backend).broadcast(group, descriptor, backend, array, root)
    link.refusal = None


def gather_objects(group: Group, descriptor: CollectiveDescriptor, value: Any) -> list[Any]:
    """The members' small picklable values, in group order."""
    if group.size == 1:
        return [value]
    pickled = pickle.dumps(value)
    shake_hands(group, descriptor, 0)
    return wire.share_objects(group, descriptor, pickled)
