"""The real transport. MPI carries the handshakes and host arrays; GPU arrays may use NCCL.

Every blocking collective has the same three steps: handshake, move the data along a route, and
release the connection. interface.py documents the methods, and collectives/ has the algorithms.
"""

import pickle
from collections.abc import Sequence
from typing import Any

from distrt._backends import Array, Backend
from distrt._transport.collectives import algorithms, channels, point_to_point, routing
from distrt._transport.collectives.async_work import AsyncWork
from distrt._transport.collectives.route import HOST, Route, all_gather_bytes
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


def _place_piece(
    group: Group, backend: Backend, piece: Array, out: Array, counts: Sequence[int]
) -> list[Array]:
    """Cut an all-gather's `out` into the members' blocks, and copy `piece` to this member's."""
    blocks = algorithms.cut(out, counts)
    backend.bind(blocks[group.index].__setitem__)(..., piece.ravel())
    return blocks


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
        route = _begin(group, descriptor, lineage, backend)
        route.run(group, descriptor, backend, iter([(sends, receives)]))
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
        route = _begin(group, descriptor, lineage, backend)
        total = algorithms.empty_like(backend, array)
        route.run(group, descriptor, backend, route.all_reduce(group, backend, array, total))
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
        route = _begin(group, descriptor, lineage, backend)
        total = algorithms.empty_like(backend, parts[group.index])
        route.run(group, descriptor, backend, route.reduce_scatter(group, backend, parts, total))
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
        blocks = _place_piece(group, backend, piece, out, counts)
        if group.size == 1:
            return
        route = _begin(group, descriptor, lineage, backend)
        route.run(group, descriptor, backend, route.all_gather(group, backend, blocks, out))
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
        route = _begin(group, descriptor, lineage, backend)
        route.run(group, descriptor, backend, route.broadcast(group, backend, array, root))
        link.release()

    def gather_objects(
        self, group: Group, descriptor: CollectiveDescriptor, value: Any
    ) -> list[Any]:
        if group.size == 1:
            return [value]
        pickled = pickle.dumps(value)
        shake_hands(group, descriptor, 0)
        gathered = all_gather_bytes(group, descriptor, pickled)
        link.release()
        return list(map(pickle.loads, gathered))

    def start_all_reduce(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        backend: Backend,
        array: Array,
        channel: str = "",
        epoch: int = 0,
    ) -> AsyncWork:
        def steps(route: Route) -> algorithms.Steps:
            return route.all_reduce(group, backend, array, array)

        return AsyncWork(group, descriptor, lineage, backend, channel, epoch, array.nbytes, steps)

    def start_reduce_scatter(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        backend: Backend,
        parts: list[Array],
        out: Array,
        channel: str = "",
        epoch: int = 0,
    ) -> AsyncWork:
        def steps(route: Route) -> algorithms.Steps:
            return route.reduce_scatter(group, backend, parts, out)

        if group.size == 1:
            backend.bind(out.__setitem__)(..., parts[0])
        nbytes = sum(part.nbytes for part in parts)
        return AsyncWork(group, descriptor, lineage, backend, channel, epoch, nbytes, steps)

    def start_all_gather(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        backend: Backend,
        piece: Array,
        out: Array,
        counts: Sequence[int],
        channel: str = "",
        epoch: int = 0,
    ) -> AsyncWork:
        def steps(route: Route) -> algorithms.Steps:
            return route.all_gather(group, backend, blocks, out)

        blocks = _place_piece(group, backend, piece, out, counts)
        return AsyncWork(group, descriptor, lineage, backend, channel, epoch, out.nbytes, steps)

    route_name = staticmethod(routing.route_name)
    progress = staticmethod(channels.progress)
    send = staticmethod(point_to_point.send)
    receive = staticmethod(point_to_point.receive)

    def receive_header(self, peer: int, expected: ExpectedHeader = (None, None, None)) -> Header:
        return point_to_point.receive_header(peer)
