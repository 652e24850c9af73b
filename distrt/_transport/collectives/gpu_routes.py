"""The routes for GPU arrays: NCCL, CUDA-aware MPI, and two kinds of staging through the host.

A route implements `_move`, a batch of sends and receives, and `GpuRoute` builds the collectives
from that. A move is ordered on the current stream like a kernel: it runs after earlier work, and
later work sees what it received. Sums are computed on the GPU.
"""

import abc
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from distrt._backends import Array, Backend
from distrt._backends.cuda.nccl import Communicator
from distrt._backends.cuda.pinned import Buffers
from distrt._layout.world import world
from distrt._transport.collectives import summation, wire
from distrt._transport.collectives.rounds import Post, Round, Rounds, post_now, run_now
from distrt._transport.collectives.streams import mark
from distrt._transport.groups import CollectiveDescriptor, Group
from distrt._transport.interface import PeerArrays
from distrt._transport.watchdog.control import control
from distrt._transport.watchdog.waiting import watched

#: An array is summed in slabs of this size, which bounds the memory for the others' addends.
SLAB_BYTES = 64 << 20
#: The size of a pinned buffer. It must be the same on all ranks.
PINNED_BYTES = 4 << 20
#: How many rounds of uploads may wait for a busy GPU before the host waits too.
_MOST_UPLOADS = 4


class GpuRoute(abc.ABC):
    """A `Route` whose collectives are made of `_move`."""

    name: ClassVar[str]

    @abc.abstractmethod
    def _move(
        self, backend: Backend, post: Post, sends: PeerArrays, receives: PeerArrays
    ) -> Rounds:
        """Send and receive flat arrays. There is at least one, and none is empty."""

    def move(self, backend: Backend, post: Post, sends: PeerArrays, receives: PeerArrays) -> Rounds:
        sends, receives = (
            [(peer, wire.flat(array)) for peer, array in arrays if array.size]
            for arrays in (sends, receives)
        )
        if sends or receives:
            yield from self._move(backend, post, sends, receives)

    def sum(self, group: Group, backend: Backend, post: Post, flat: Array, out: Array) -> Rounds:
        """Put the sum of the members' `flat` in `out`, which may be `flat` itself."""
        step = max(SLAB_BYTES // flat.itemsize, 1)
        for start in range(0, flat.size, step):
            slab = flat[start : start + step]
            total = slab if out is flat else out[start : start + step]
            # For two members, sending whole slabs moves the same bytes in one step instead of two.
            if group.size == 2 or slab.nbytes * (group.size - 1) <= summation.ONE_PHASE_BYTES:
                yield from self._collect_and_add(group, backend, post, [slab] * group.size, total)
                continue
            parts = summation.split(slab, group.size)
            totals = parts if out is flat else summation.split(total, group.size)
            yield from self._collect_and_add(group, backend, post, parts, totals[group.index])
            yield from self._all_gatherv(group, backend, post, totals[group.index], totals)

    def exchange(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        backend: Backend,
        sends: PeerArrays,
        receives: PeerArrays,
    ) -> None:
        _run(group, descriptor, backend, self.move(backend, post_now, sends, receives))

    def all_reduce(
        self, group: Group, descriptor: CollectiveDescriptor, backend: Backend, array: Array
    ) -> Array:
        out = summation.empty_like(backend, array)
        rounds = self.sum(group, backend, post_now, wire.flat(array), wire.flat(out))
        _run(group, descriptor, backend, rounds)
        return out

    def reduce_scatter(
        self, group: Group, descriptor: CollectiveDescriptor, backend: Backend, parts: list[Array]
    ) -> Array:
        out = summation.empty_like(backend, parts[group.index])
        _run(
            group, descriptor, backend, self._collect_and_add(group, backend, post_now, parts, out)
        )
        return out

    def all_gather(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        backend: Backend,
        whole: Array,
        bounds: Sequence[int],
        piece: Array,
    ) -> None:
        places = [whole[start:stop] for start, stop in itertools.pairwise(bounds)]
        backend.bind(places[group.index].__setitem__)(..., wire.flat(piece))
        _run(group, descriptor, backend, self._all_gatherv(group, backend, post_now, piece, places))

    def broadcast(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        backend: Backend,
        array: Array,
        root: int,
    ) -> None:
        if world.rank == root:
            self.exchange(
                group, descriptor, backend, [(peer, array) for _, peer in group.others], ()
            )
        else:
            self.exchange(group, descriptor, backend, (), [(root, array)])

    def _collect_and_add(
        self, group: Group, backend: Backend, post: Post, parts: list[Array], out: Array
    ) -> Rounds:
        """Reduce-scatter: send `parts[i]` to member i. `out` may be this member's own part."""
        addends = [summation.empty_like(backend, out) for _ in group.others]
        addends.insert(group.index, parts[group.index])
        sends = [(peer, parts[index]) for index, peer in group.others]
        receives = [(peer, addends[index]) for index, peer in group.others]
        yield from self.move(backend, post, sends, receives)
        if out is addends[group.index]:
            summation.add_into(backend, addends, group.index)
        else:
            backend.add_up(addends, out)

    def _all_gatherv(
        self, group: Group, backend: Backend, post: Post, piece: Array, places: list[Array]
    ) -> Rounds:
        """Send `piece` to the others, and receive that of member i in `places[i]`."""
        sends = [(peer, piece) for _, peer in group.others]
        return self.move(backend, post, sends, [(peer, places[i]) for i, peer in group.others])


def _run(group: Group, descriptor: CollectiveDescriptor, backend: Backend, rounds: Rounds) -> None:
    backend.bind(run_now)(rounds, descriptor.description, group.ranks)


class NcclRoute(GpuRoute):
    """NCCL calls only queue work on the stream, so this route yields no rounds."""

    name = "nccl"

    def __init__(self, group: Group, communicator: Communicator) -> None:
        self._positions = {rank: position for position, rank in enumerate(group.ranks)}
        self._ranks = group.ranks
        self._nccl = communicator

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

    def _move(
        self, backend: Backend, post: Post, sends: PeerArrays, receives: PeerArrays
    ) -> Rounds:
        self._call(
            self._nccl.exchange,
            [(self._positions[peer], array) for peer, array in sends],
            [(self._positions[peer], array) for peer, array in receives],
        )
        yield from ()

    def sum(self, group: Group, backend: Backend, post: Post, flat: Array, out: Array) -> Rounds:
        if flat.size and self._nccl.can_sum(flat):
            self._call(self._nccl.all_reduce, flat, out)
        else:
            yield from super().sum(group, backend, post, flat, out)

    def all_gather(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        backend: Backend,
        whole: Array,
        bounds: Sequence[int],
        piece: Array,
    ) -> None:
        counts = {stop - start for start, stop in itertools.pairwise(bounds)}
        if whole.size and len(counts) == 1:
            self._call(backend.bind(self._nccl.all_gather), wire.flat(piece), whole)
        else:
            super().all_gather(group, descriptor, backend, whole, bounds, piece)

    def broadcast(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        backend: Backend,
        array: Array,
        root: int,
    ) -> None:
        if array.size:
            self._call(backend.bind(self._nccl.broadcast), wire.flat(array), self._positions[root])


class DirectRoute(GpuRoute):
    """Passes device pointers to a CUDA-aware MPI."""

    name = "cuda_aware_mpi"

    def _move(
        self, backend: Backend, post: Post, sends: PeerArrays, receives: PeerArrays
    ) -> Rounds:
        # MPI knows nothing of the kernels that are still writing, or reading, these arrays.
        yield Round(event=mark(backend))
        yield post(sends, receives)


class _Downloads(NamedTuple):
    sends: PeerArrays
    buffers: list[Array]
    #: An event that is recorded after the copies, or None if there are none.
    event: object


class PinnedRoute(GpuRoute):
    """Stages arrays through pinned host buffers, in chunks.

    While MPI moves one chunk, the GPU downloads the next and uploads the previous one.
    """

    name = "pinned"

    def _move(
        self, backend: Backend, post: Post, sends: PeerArrays, receives: PeerArrays
    ) -> Rounds:
        pool = _buffers(backend, PINNED_BYTES)
        longest = max(array.nbytes for _, array in (*sends, *receives))
        following = self._download(backend, pool, sends, 0)
        for offset in range(0, longest, pool.nbytes):
            outgoing = following
            following = self._download(backend, pool, sends, offset + pool.nbytes)
            if outgoing.event is not None:
                yield Round(event=outgoing.event)
            if (backlog := pool.backlog(_MOST_UPLOADS)) is not None:
                yield Round(event=backlog)
            unfilled = [(peer, array) for peer, array in receives if array.nbytes > offset]
            buffers = [pool.take() for _ in unfilled]
            targets = [
                (peer, buffer[: array.nbytes - offset])
                for (peer, array), buffer in zip(unfilled, buffers, strict=True)
            ]
            yield post(outgoing.sends, targets)
            pool.give_back(outgoing.buffers)
            for (_, array), (_, target) in zip(unfilled, targets, strict=True):
                pool.upload(array, offset, target)
            if buffers:
                pool.give_back(buffers, after=mark(backend))

    @staticmethod
    def _download(backend: Backend, pool: Buffers, sends: PeerArrays, offset: int) -> _Downloads:
        """Start to download the chunks at `offset`. An array for many peers is copied once."""
        chunks: dict[tuple[int, int], Array] = {}
        arrays, buffers = [], []
        for peer, array in sends:
            if array.nbytes > offset:
                if (key := (array.data.ptr, array.nbytes)) not in chunks:
                    buffers.append(pool.take())
                    chunks[key] = buffers[-1][: array.nbytes - offset]
                    pool.download(array, offset, chunks[key])
                arrays.append((peer, chunks[key]))
        return _Downloads(arrays, buffers, mark(backend) if buffers else None)


_buffers = functools.cache(Buffers)


class PlainRoute(GpuRoute):
    """Stages whole arrays through pageable memory. Used when all other routes are off."""

    name = "plain"

    def _move(
        self, backend: Backend, post: Post, sends: PeerArrays, receives: PeerArrays
    ) -> Rounds:
        yield Round(event=mark(backend))
        targets = [(peer, np.empty(array.shape, array.dtype)) for peer, array in receives]
        yield post([(peer, backend.to_host(array)) for peer, array in sends], targets)
        for (_, array), (_, target) in zip(receives, targets, strict=True):
            array[...] = backend.from_host(target)
