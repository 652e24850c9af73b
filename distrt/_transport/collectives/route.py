"""A route moves the data of collectives. This one is for host memory; gpu_routes.py extends it."""

from distrt._backends import Array, Backend, cpu_backend
from distrt._transport.collectives import algorithms, wire
from distrt._transport.collectives.algorithms import Steps
from distrt._transport.collectives.rounds import Post, Rounds
from distrt._transport.groups import CollectiveDescriptor, Group


class Route:
    """Used by all members after the handshake.

    The method for a collective gives its steps, which either `run` or `rounds` then takes.
    """

    def all_reduce(self, group: Group, backend: Backend, array: Array, out: Array) -> Steps:
        return algorithms.all_reduce(group, backend, array, out)

    def reduce_scatter(
        self, group: Group, backend: Backend, parts: list[Array], out: Array
    ) -> Steps:
        return algorithms.reduce_scatter(group, backend, parts, out)

    def all_gather(self, group: Group, backend: Backend, blocks: list[Array], out: Array) -> Steps:
        """`blocks` are the members' parts of `out`, of which this member's is filled already."""
        return algorithms.all_gather(group, backend, blocks)

    def broadcast(self, group: Group, backend: Backend, array: Array, root: int) -> Steps:
        return algorithms.broadcast(group, backend, array, root)

    def run(
        self, group: Group, descriptor: CollectiveDescriptor, backend: Backend, steps: Steps
    ) -> None:
        """Take `steps` as a blocking transfer."""
        for sends, receives in steps:
            wire.move(group.ranks, descriptor, sends, receives)

    def rounds(self, backend: Backend, post: Post, steps: Steps) -> Rounds:
        """Take `steps` by starting their messages with `post`, and yield what to wait for."""
        for sends, receives in steps:
            yield post(sends, receives)


HOST = Route()


def all_gather_bytes(group: Group, descriptor: CollectiveDescriptor, message: bytes) -> list[Array]:
    """Every member's message, in group order, as part of a blocking transfer."""
    gathered: list[Array] = []
    HOST.run(group, descriptor, cpu_backend, algorithms.all_gather_bytes(group, message, gathered))
    return gathered
