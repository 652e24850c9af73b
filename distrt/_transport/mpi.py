"""The real transport. MPI carries the handshakes and host arrays; GPU arrays may use NCCL.

Every blocking collective has the same three steps: handshake, move the data along a route, and
release the connection. interface.py documents the methods, and collectives/ has the algorithms.
"""

import pickle
from collections.abc import Sequence
from typing import Any

from distrt._backends import Array, Backend
from distrt._transport.collectives import async_reduce, point_to_point, routing, wire
from distrt._transport.collectives.route import HOST, Route
from distrt._transport.connection import link
from distrt._transport.groups import CollectiveDescriptor, Group
from distrt._transport.interface import ExpectedHeader, Header, PeerArrays, Transport
from distrt._transport.watchdog.handshake import FLAG, shake_hands


def _begin(group: Group, descriptor: CollectiveDescriptor, lineage: int, backend: Backend) -> Route:
    """Take the connection, do the handshake, and return the route for this back end's arrays."""
    if not backend.on_host:
        return routing.begin_gpu_transfer(group, descriptor, lineage, backend)
    shake_hands(group, descriptor, lineage)
    return HOST


class MpiTransport(Transport):
    def agree(
        self, group: Group, descriptor: CollectiveDescriptor, lineage: int = 0, flag: bool = False
    ) -> bool:
        if group.size == 1:
            return bool(flag)
        bits = shake_hands(group, descriptor, lineage, FLAG if flag else 0)
        link.release()
        return bool(bits & FLAG)

    def exchange(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        backend: Backend,
        sends: PeerArrays,
        receives: PeerArrays,
    ) -> None:
        if group.size == 1:
            return
        _begin(group, descriptor, lineage, backend).exchange(
            group, descriptor, backend, sends, receives
        )
        link.release()

    def all_reduce(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        backend: Backend,
        array: Array,
    ) -> Array:
        if group.size == 1:
            return backend.bind(array.copy)()
        total = _begin(group, descriptor, lineage, backend).all_reduce(
            group, descriptor, backend, array
        )
        link.release()
        return total

    def reduce_scatter(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        backend: Backend,
        parts: list[Array],
    ) -> Array:
        if group.size == 1:
            return backend.bind(parts[0].copy)()
        total = _begin(group, descriptor, lineage, backend).reduce_scatter(
            group, descriptor, backend, parts
        )
        link.release()
        return total

    def all_gather(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        backend: Backend,
        piece: Array,
        out: Array,
        counts: Sequence[int],
    ) -> None:
        whole = wire.flat(out)
        if group.size == 1:
            backend.bind(whole.__setitem__)(..., piece.ravel())
            return
        bounds = wire.boundaries(counts)
        _begin(group, descriptor, lineage, backend).all_gather(
            group, descriptor, backend, whole, bounds, piece
        )
        link.release()

    def broadcast(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        backend: Backend,
        array: Array,
        root: int,
    ) -> None:
        if group.size == 1:
            return
        _begin(group, descriptor, lineage, backend).broadcast(
            group, descriptor, backend, array, root
        )
        link.release()

    def gather_objects(
        self, group: Group, descriptor: CollectiveDescriptor, value: Any
    ) -> list[Any]:
        if group.size == 1:
            return [value]
        pickled = pickle.dumps(value)
        shake_hands(group, descriptor, 0)
        return wire.all_gather_objects(group, descriptor, pickled)

    route_name = staticmethod(routing.route_name)
    start_all_reduce = staticmethod(async_reduce.start_all_reduce)
    start_reduce_scatter = staticmethod(async_reduce.start_reduce_scatter)
    start_all_gather = staticmethod(async_reduce.start_all_gather)
    progress = staticmethod(async_reduce.progress)
    send = staticmethod(point_to_point.send)
    receive = staticmethod(point_to_point.receive)

    def receive_header(self, peer: int, expected: ExpectedHeader = (None, None, None)) -> Header:
        return point_to_point.receive_header(peer)
