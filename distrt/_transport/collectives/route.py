"""The interface of a route, which moves the data of a collective, and the route for host memory."""

from collections.abc import Sequence
from typing import Protocol

from distrt._backends import Array, Backend
from distrt._layout.world import world
from distrt._transport.collectives import summation, wire
from distrt._transport.connection import link
from distrt._transport.groups import CollectiveDescriptor, Group
from distrt._transport.interface import PeerArrays


class Route(Protocol):
    """Called on all members after the handshake. `Transport` documents the methods."""

    def exchange(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        backend: Backend,
        sends: PeerArrays,
        receives: PeerArrays,
    ) -> None: ...

    def all_reduce(
        self, group: Group, descriptor: CollectiveDescriptor, backend: Backend, array: Array
    ) -> Array: ...

    def reduce_scatter(
        self, group: Group, descriptor: CollectiveDescriptor, backend: Backend, parts: list[Array]
    ) -> Array: ...

    def all_gather(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        backend: Backend,
        whole: Array,
        bounds: Sequence[int],
        piece: Array,
    ) -> None: ...

    def broadcast(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        backend: Backend,
        array: Array,
        root: int,
    ) -> None: ...


class HostRoute:
    """Point-to-point MPI messages, or MPI's own collectives for large groups."""

    all_reduce = staticmethod(summation.sum_over)
    all_gather = staticmethod(wire.all_gatherv)

    def exchange(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        backend: Backend,
        sends: PeerArrays,
        receives: PeerArrays,
    ) -> None:
        wire.move(group.ranks, descriptor, sends, receives)

    def reduce_scatter(
        self, group: Group, descriptor: CollectiveDescriptor, backend: Backend, parts: list[Array]
    ) -> Array:
        total = summation.empty_like(backend, parts[group.index])
        summation.collect_and_add(group, descriptor, backend, parts, total)
        return total

    def broadcast(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        backend: Backend,
        array: Array,
        root: int,
    ) -> None:
        if group.size > wire.LARGEST_DIRECT_GROUP:
            comm, position = group.communicator(), group.ranks.index(root)
            chunks = wire.chunks(array)
            requests = [comm.Ibcast((chunk, link.mpi.BYTE), position) for chunk in chunks]
            wire.finish(group.ranks, descriptor, requests, array.nbytes, chunks)
        elif world.rank == root:
            wire.move(group.ranks, descriptor, [(peer, array) for _, peer in group.others], ())
        else:
            wire.move(group.ranks, descriptor, (), [(root, array)])


HOST = HostRoute()
