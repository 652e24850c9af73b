"""The transport of a fake world, which has no other ranks. `distrt plan` uses it.

A transfer returns at once, as if every rank held what this one does. It reports the memory that
the real transfer would allocate.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from distrt._backends import Array, Backend
from distrt._backends.meta.events import note_guess
from distrt._backends.meta.memory import Block
from distrt._backends.meta.values import bool_guess_of, mark_unknown
from distrt._layout import dtypes
from distrt._transport.collectives.async_reduce import SLAB_BYTES
from distrt._transport.collectives.summation import empty_like
from distrt._transport.collectives.wire import CHUNK_BYTES
from distrt._transport.groups import CollectiveDescriptor, Group
from distrt._transport.interface import ExpectedHeader, Header, PeerArrays, Transport

#: Arrays with real values, such as counts, are really summed if all ranks together have at most
#: this many elements.
MOST_ADDENDS = 1 << 20


class FakeTransport(Transport):
    def __init__(self) -> None:
        #: The scratch buffer that asynchronous all-reduces keep in host memory, once there is one.
        self._spare: list[Block] = []
        self._last_sent = Header((1,), "float32", "cpu")

    def agree(
        self, group: Group, descriptor: CollectiveDescriptor, lineage: int = 0, flag: bool = False
    ) -> bool:
        return bool(flag)

    def gather_objects(
        self, group: Group, descriptor: CollectiveDescriptor, value: Any
    ) -> list[Any]:
        return [value] * group.size

    def exchange(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        backend: Backend,
        sends: PeerArrays,
        receives: PeerArrays,
    ) -> None:
        bool_guess = bool(sends) and bool_guess_of(sends[0][1])
        for _, array in receives:
            mark_unknown(array, bool_guess)

    def all_reduce(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        backend: Backend,
        array: Array,
    ) -> Array:
        if group.size == 1:
            return backend.cast(array, dtypes.from_numpy(array.dtype))
        if backend.has_values(array) and array.size * group.size <= MOST_ADDENDS:
            total = np.broadcast_to(array, (group.size, *array.shape)).sum(0, array.dtype)
            return backend.from_host(np.asarray(total))
        # NCCL adds these itself.
        needs_addends = backend.on_host or array.dtype.name not in ("float32", "float64")
        part = min(array.nbytes, CHUNK_BYTES) // group.size
        return _sum(backend, array, part * (group.size - 2) * needs_addends)

    def reduce_scatter(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        backend: Backend,
        parts: list[Array],
    ) -> Array:
        own = parts[group.index]
        return _sum(backend, own, own.nbytes * (group.size - 2))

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
        mark_unknown(out, bool_guess_of(piece))

    def broadcast(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        backend: Backend,
        array: Array,
        root: int,
    ) -> None:
        """An array with real values keeps them, as if they were the root's too."""

    def start_all_reduce(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        backend: Backend,
        array: Array,
        channel: str = "",
        epoch: int = 0,
    ) -> _FinishedWork:
        needed = min(array.nbytes, SLAB_BYTES) * (group.size - 1) // group.size
        if backend.on_host and needed > sum(block.allocation.nbytes for block in self._spare):
            self._spare.clear()
            self._spare.append(Block(needed, "cpu"))
        return _FinishedWork()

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
    ) -> _FinishedWork:
        mark_unknown(out, bool_guess_of(parts[group.index]))
        if group.size > 2:
            Block(out.nbytes * (group.size - 2), backend.device.type)
        return _FinishedWork()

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
    ) -> _FinishedWork:
        self.all_gather(group, descriptor, lineage, backend, piece, out, counts)
        return _FinishedWork()

    def progress(self) -> None:
        pass

    def send(self, peer: int, backend: Backend, array: Array, header: Header) -> None:
        self._last_sent = header

    def receive_header(self, peer: int, expected: ExpectedHeader = (None, None, None)) -> Header:
        """Guess: take what the receiver expects, and the rest from this rank's last send."""
        shape, dtype, device_type = expected
        like = self._last_sent
        header = Header(
            like.shape if shape is None else shape,
            dtype or like.dtype,
            device_type or like.device_type,
        )
        if None in expected:
            note_guess(
                f"comm.recv cannot see what rank {peer} sends, and takes it to be {header.dtype} "
                f"{header.shape} on {header.device_type}. Pass shape, dtype and device."
            )
        return header

    def receive(self, peer: int, backend: Backend, out: Array) -> None:
        mark_unknown(out)

    def route_name(self, group: Group, backend: Backend) -> str:
        return "nccl"


class _FinishedWork:
    has_succeeded = True

    def finish(self) -> None:
        pass


def _sum(backend: Backend, like: Array, addend_bytes: int) -> Array:
    """Allocate a sum without values, and briefly the buffer for the other ranks' addends."""
    total = empty_like(backend, like)
    mark_unknown(total, bool_guess_of(like))
    if addend_bytes > 0:
        Block(addend_bytes, backend.device.type)
    return total
