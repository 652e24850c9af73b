"""Transfers in a pretended world. They return at once, as if every rank held what this one does.

Each has the signature of the real one, and takes the memory that the real one would.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from distrt._backends import Array, Backend
from distrt._backends.meta.listening import note_guess
from distrt._backends.meta.memory import Block
from distrt._backends.meta.values import forget, truth_of
from distrt._layout import dtypes
from distrt._transport.collectives.async_reduce import SLAB_BYTES
from distrt._transport.collectives.point_to_point import Header
from distrt._transport.collectives.summation import empty_like
from distrt._transport.collectives.wire import CHUNK_BYTES, Parcels
from distrt._transport.groups import CollectiveDescriptor, Group

__all__ = [
    "agree",
    "all_gather",
    "all_reduce",
    "broadcast",
    "exchange",
    "gather_objects",
    "receive",
    "reduce_scatter",
    "route_name",
    "send",
    "start_all_reduce",
]

#: Real arrays, such as counts, get real sums up to this many elements in all.
MOST_ADDENDS = 1 << 20

#: The host memory for addends that the lanes keep.
_spare: list[Block] = []
_last_sent: list[Header] = []


def agree(
    group: Group, descriptor: CollectiveDescriptor, lineage: int = 0, flag: bool = False
) -> bool:
    return bool(flag)


def gather_objects(group: Group, descriptor: CollectiveDescriptor, value: Any) -> list[Any]:
    return [value] * group.size


def exchange(
    group: Group,
    descriptor: CollectiveDescriptor,
    lineage: int,
    backend: Backend,
    sends: Parcels,
    receives: Parcels,
) -> None:
    truth = bool(sends) and truth_of(sends[0][1])
    for _, array in receives:
        forget(array, truth)


def _sum(backend: Backend, like: Array, addend_bytes: int) -> Array:
    total = empty_like(backend, like)
    forget(total, truth_of(like))
    if addend_bytes > 0:
        Block(addend_bytes, backend.device.type)
    return total


def all_reduce(
    group: Group, descriptor: CollectiveDescriptor, lineage: int, backend: Backend, array: Array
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
    group: Group,
    descriptor: CollectiveDescriptor,
    lineage: int,
    backend: Backend,
    parts: list[Array],
) -> Array:
    own = parts[group.index]
    return _sum(backend, own, own.nbytes * (group.size - 2))


def all_gather(
    group: Group,
    descriptor: CollectiveDescriptor,
    lineage: int,
    backend: Backend,
    piece: Array,
    out: Array,
    counts: Sequence[int],
) -> None:
    forget(out, truth_of(piece))


def broadcast(
    group: Group,
    descriptor: CollectiveDescriptor,
    lineage: int,
    backend: Backend,
    array: Array,
    root: int,
) -> None:
    """A real array keeps its values, which are taken to be the root's too."""


class Finished:
    """In place of a `Reduction`."""

    has_succeeded = True

    def finish(self) -> None:
        pass


def start_all_reduce(
    group: Group,
    descriptor: CollectiveDescriptor,
    lineage: int,
    backend: Backend,
    array: Array,
    lane: str = "",
    epoch: int = 0,
) -> Finished:
    needed = min(array.nbytes, SLAB_BYTES) * (group.size - 1) // group.size
    if backend.on_host and needed > sum(block.allocation.nbytes for block in _spare):
        _spare.clear()
        _spare.append(Block(needed, "cpu"))
    return Finished()


def send(peer: int, backend: Backend, array: Array, header: Header) -> None:
    _last_sent[:] = [header]


def guessed_header(
    peer: int, shape: tuple[int, ...] | None, dtype: str | None, device_type: str | None
) -> Header:
    """What the receiver expects. Where it does not say, what it has sent last."""
    like = _last_sent[0] if _last_sent else Header((1,), "float32", "cpu")
    header = Header(
        like.shape if shape is None else shape, dtype or like.dtype, device_type or like.device_type
    )
    if None in (shape, dtype, device_type):
        note_guess(
            f"comm.recv cannot see what rank {peer} sends, and takes it to be {header.dtype} "
            f"{header.shape} on {header.device_type}. Pass shape, dtype and device."
        )
    return header


def receive(peer: int, backend: Backend, out: Array) -> None:
    forget(out)


def route_name(group: Group, backend: Backend) -> str:
    return "nccl"
