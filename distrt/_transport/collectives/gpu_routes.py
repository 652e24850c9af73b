"""The routes for GPU arrays on MPI: a CUDA-aware MPI, and two kinds of staging through the host.

A route implements `_move`, a batch of sends and receives. A move is ordered on the current stream
like a kernel: it runs after earlier work, and later work sees what it received. Sums are computed
on the GPU.
"""

import abc
import functools
from typing import ClassVar, NamedTuple

import numpy as np

from distrt._backends import Array, Backend
from distrt._backends.cuda.pinned import Buffers
from distrt._transport.collectives import wire
from distrt._transport.collectives.algorithms import Steps
from distrt._transport.collectives.rounds import Post, Round, Rounds, post_now, run_now
from distrt._transport.collectives.route import Route
from distrt._transport.collectives.streams import mark
from distrt._transport.groups import CollectiveDescriptor, Group
from distrt._transport.interface import PeerArrays

#: The size of a pinned buffer. It must be the same on all ranks.
PINNED_BYTES = 4 << 20
#: How many rounds of uploads may wait for a busy GPU before the host waits too.
_MOST_UPLOADS = 4


class GpuRoute(Route, abc.ABC):
    """A `Route` that takes each step with `_move`."""

    name: ClassVar[str]

    @abc.abstractmethod
    def _move(
        self, backend: Backend, post: Post, sends: PeerArrays, receives: PeerArrays
    ) -> Rounds:
        """Send and receive flat arrays. There is at least one, and none is empty."""

    def run(
        self, group: Group, descriptor: CollectiveDescriptor, backend: Backend, steps: Steps
    ) -> None:
        rounds = self.rounds(backend, post_now, steps)
        backend.bind(run_now)(rounds, descriptor.description, group.ranks)

    def rounds(self, backend: Backend, post: Post, steps: Steps) -> Rounds:
        for step in steps:
            sends, receives = (
                [(peer, wire.flat(array)) for peer, array in arrays if array.size]
                for arrays in step
            )
            if sends or receives:
                yield from self._move(backend, post, sends, receives)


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
