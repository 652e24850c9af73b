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
from distrt._backends.meta.values import block_of, bool_guess_of, mark_unknown
from distrt._layout import collectives, dtypes
from distrt._transport.collectives.algorithms import SLAB_BYTES, empty_like, padded_count
from distrt._transport.groups import CollectiveDescriptor, Group
from distrt._transport.interface import ExpectedHeader, Header, PeerArrays, Transport

#: Arrays with real values, such as counts, are really summed if all ranks together have at most
#: this many elements.
MOST_ADDENDS = 1 << 20


class FakeTransport(Transport):
    def __init__(self) -> None:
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
        total = empty_like(backend, array)
        mark_unknown(total, bool_guess_of(array))
        _receive_addends(group, backend, array, is_in_place=False)
        return total

    def reduce_scatter(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        backend: Backend,
        parts: list[Array],
    ) -> Array:
        total = empty_like(backend, parts[group.index])
        _reduce_scatter(group, backend, parts, total)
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
        mark_unknown(out, bool_guess_of(piece))
        if not backend.on_host and (padded := padded_count(counts) * group.size) > out.size:
            _use_briefly(backend, padded * out.itemsize)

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
        _receive_addends(group, backend, array, is_in_place=True)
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
        _reduce_scatter(group, backend, parts, out)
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


def _receive_addends(group: Group, backend: Backend, array: Array, is_in_place: bool) -> None:
    """Allocate what an all-reduce needs for the others' addends. NCCL needs nothing."""
    if backend.on_host and group.size > 1:
        nbytes = min(array.nbytes, SLAB_BYTES)
        schedule = collectives.all_reduce(group.tree, group.index, nbytes)
        sums = schedule.phases[0].sums
        # Unless the sum is in place, one addend of each block arrives in the result.
        blocks = sum(len(members) - 2 + is_in_place for _, members in sums)
        _use_briefly(backend, nbytes * blocks // schedule.blocks)


def _reduce_scatter(group: Group, backend: Backend, parts: list[Array], out: Array) -> None:
    mark_unknown(out, bool_guess_of(parts[group.index]))
    if group.size == 1:
        return
    counts = [part.size for part in parts]
    if backend.on_host or not (count := padded_count(counts)):
        sums = collectives.reduce_scatter(group.tree, group.index).phases[0].sums
        count = sum(counts[block] * (len(members) - 1) for block, members in sums) - out.size
        _use_briefly(backend, count * out.itemsize)
    elif count > min(counts) or block_of(parts[0]) is not block_of(parts[-1]):
        # NCCL takes a copy, with equal parts next to each other.
        _use_briefly(backend, count * group.size * out.itemsize)


def _use_briefly(backend: Backend, nbytes: int) -> None:
    if nbytes > 0:
        Block(nbytes, backend.device.type)
