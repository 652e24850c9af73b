"""The route for GPU arrays through NCCL's own collectives.

What NCCL has no collective for, such as very uneven blocks or a sum of int16, follows distrt's
schedules with NCCL's sends and receives.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from distrt._backends import Array, Backend
from distrt._backends.cuda.nccl import Communicator
from distrt._layout import dtypes
from distrt._layout.world import world
from distrt._transport.collectives import wire
from distrt._transport.collectives.algorithms import Steps, padded_count
from distrt._transport.collectives.gpu_routes import GpuRoute
from distrt._transport.collectives.rounds import Post, Rounds
from distrt._transport.groups import Group
from distrt._transport.interface import PeerArrays
from distrt._transport.watchdog.control import control
from distrt._transport.watchdog.waiting import watched


class NcclRoute(GpuRoute):
    """NCCL calls only queue work on the stream, so this route yields no rounds."""

    name = "nccl"

    def __init__(self, group: Group, communicator: Communicator) -> None:
        self._positions = {rank: position for position, rank in enumerate(group.ranks)}
        self._ranks = group.ranks
        self._nccl = communicator

    def all_reduce(self, group: Group, backend: Backend, array: Array, out: Array) -> Steps:
        if array.size and self._nccl.can_sum(array):
            self._call(self._nccl.all_reduce, wire.flat(array), wire.flat(out))
        else:
            yield from super().all_reduce(group, backend, array, out)

    def reduce_scatter(
        self, group: Group, backend: Backend, parts: list[Array], out: Array
    ) -> Steps:
        count = padded_count([part.size for part in parts])
        if not (count and self._nccl.can_sum(out)):
            yield from super().reduce_scatter(group, backend, parts, out)
        elif _are_rows(parts, count):
            self._call(self._nccl.reduce_scatter, wire.flat(parts[0]), wire.flat(out))
        else:
            rows, places = _padded(backend, parts, count)
            backend.copy_each(places, list(map(wire.flat, parts)))
            self._call(self._nccl.reduce_scatter, rows[0], rows[group.index])
            wire.flat(out)[...] = places[group.index]

    def all_gather(self, group: Group, backend: Backend, blocks: list[Array], out: Array) -> Steps:
        count = padded_count([block.size for block in blocks])
        if not count:
            yield from super().all_gather(group, backend, blocks, out)
        elif count * group.size == out.size:
            self._call(self._nccl.all_gather, blocks[group.index], wire.flat(out))
        else:
            rows, places = _padded(backend, blocks, count)
            places[group.index][...] = blocks[group.index]
            self._call(self._nccl.all_gather, rows[group.index], rows)
            backend.copy_each(blocks, places)

    def broadcast(self, group: Group, backend: Backend, array: Array, root: int) -> Steps:
        if array.size:
            self._call(self._nccl.broadcast, wire.flat(array), self._positions[root])
        yield from ()

    def _move(
        self, backend: Backend, post: Post, sends: PeerArrays, receives: PeerArrays
    ) -> Rounds:
        self._call(
            self._nccl.exchange,
            [(self._positions[peer], array) for peer, array in sends],
            [(self._positions[peer], array) for peer, array in receives],
        )
        yield from ()

    def _call(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call NCCL, which connects two ranks when a call first needs that.

        Connecting blocks the host, and if it fails on one rank the others are left waiting.
        """
        try:
            with watched("a call of NCCL", self._ranks):
                function(*arguments)
        except RuntimeError as error:
            control.tell_of_failure(
                self._ranks,
                f"NCCL failed on rank {world.rank}: {error}",
                "NCCL_DEBUG=INFO says more. With DISTRT_CUDA_OFF=nccl, GPU arrays go through MPI.",
            )
            raise


def _are_rows(parts: Sequence[Array], count: int) -> bool:
    """Whether the parts have `count` elements each, and follow each other in one allocation."""
    return all(part.size == count for part in parts) and all(
        second.data.mem is first.data.mem and second.data.ptr == first.data.ptr + first.nbytes
        for first, second in itertools.pairwise(parts)
    )


def _padded(backend: Backend, blocks: Sequence[Array], count: int) -> tuple[Array, list[Array]]:
    """A new array with a row of `count` elements for each block, and each block's place in it."""
    rows = backend.empty((len(blocks), count), dtypes.from_numpy(blocks[0].dtype))
    return rows, [rows[index, : block.size] for index, block in enumerate(blocks)]
