"""The MPI calls that move array data, once the handshake is done."""

import itertools
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from distrt._backends import Array, Backend, cpu_backend
from distrt._transport.connection import DATA, link
from distrt._transport.groups import CollectiveDescriptor, Group
from distrt._transport.interface import PeerArrays
from distrt._transport.watchdog.waiting import wait

#: The largest message. MPI counts in 32 bits.
CHUNK_BYTES = 1 << 30
#: Larger groups use MPI's collectives, which need fewer messages than one for every pair.
LARGEST_DIRECT_GROUP = 8
#: A wait spins for as long as its data would take over a link this slow, in bytes per second.
_SLOWEST_LINK = 10e6


def flat(array: Array) -> Array:
    """A one-dimensional view of `array`. Never a copy, since data may be received into it."""
    if not array.flags.c_contiguous:
        raise ValueError("the transport was given an array that is not C-contiguous.")
    return array.ravel()


def as_bytes(array: Array) -> Array:
    return flat(array).view(np.uint8)


def chunks(array: Array) -> list[Array]:
    data = as_bytes(array)
    return [data[start : start + CHUNK_BYTES] for start in range(0, data.size, CHUNK_BYTES)]


def move(
    ranks: tuple[int, ...],
    descriptor: CollectiveDescriptor,
    sends: PeerArrays,
    receives: PeerArrays,
    tag: int = DATA,
) -> None:
    """Post all sends and receives, and wait for them. An empty array makes no message."""
    comm, byte = link.comm, link.mpi.BYTE
    requests = []
    total = 0
    for post, arrays in ((comm.Irecv, receives), (comm.Isend, sends)):
        for peer, array in arrays:
            size = array.nbytes
            total += size
            # Only NumPy's own dtypes can be exported as buffers.
            if 0 < size <= CHUNK_BYTES and array.dtype.isbuiltin == 1 and array.flags.c_contiguous:
                requests.append(post((array, byte), peer, tag))
            else:
                for chunk in chunks(array):
                    requests.append(post((chunk, byte), peer, tag))
    finish(ranks, descriptor, requests, total)


def finish(
    ranks: tuple[int, ...],
    descriptor: CollectiveDescriptor,
    requests: list[Any],
    size: int,
    buffers: object = None,
) -> None:
    """Wait for `requests`, which move `size` bytes.

    An MPI collective does not keep its buffers alive, so its caller must pass `buffers`.
    """
    try:
        for request in requests:
            if not (request.Test() or request.Test()):
                wait(request.Test, descriptor.description, ranks, None, spin_seconds(size))
    except BaseException:
        link.abandoned.append((requests, buffers))
        raise


def spin_seconds(nbytes: int) -> float:
    return 0.05 + nbytes / _SLOWEST_LINK


def boundaries(counts: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(counts)]


def byte_spec(array: Array, bounds: Sequence[int]) -> list[Any]:
    """mpi4py's buffer specification of the flat `array`, divided at the elements in `bounds`."""
    starts = [bound * array.itemsize for bound in bounds]
    sizes = [stop - start for start, stop in itertools.pairwise(starts)]
    return [as_bytes(array), sizes, starts[:-1], link.mpi.BYTE]


def all_gatherv(
    group: Group,
    descriptor: CollectiveDescriptor,
    backend: Backend,
    whole: Array,
    bounds: Sequence[int],
    piece: Array | None = None,
) -> None:
    """Fill the flat array `whole`. Member i contributes `whole[bounds[i] : bounds[i + 1]]`.

    This member's part is `piece`. If that is None, the part is already in place.
    """
    own = slice(bounds[group.index], bounds[group.index + 1])
    if piece is None:
        piece = whole[own]
    else:
        whole[own] = piece.ravel()
    if group.size > LARGEST_DIRECT_GROUP and whole.nbytes <= CHUNK_BYTES:
        spec = byte_spec(whole, bounds)
        request = group.communicator().Iallgatherv(link.mpi.IN_PLACE, spec)
        finish(group.ranks, descriptor, [request], whole.nbytes, spec)
        return
    sends, receives = [], []
    for index, peer in group.others:
        sends.append((peer, piece))
        receives.append((peer, whole[bounds[index] : bounds[index + 1]]))
    move(group.ranks, descriptor, sends, receives)


def all_gather_objects(group: Group, descriptor: CollectiveDescriptor, pickled: bytes) -> list[Any]:
    """Return every member's unpickled object, in group order, and release the connection."""
    sizes = np.empty(group.size, np.int64)
    size = np.array(len(pickled), np.int64)
    all_gatherv(group, descriptor, cpu_backend, sizes, range(group.size + 1), size)
    bounds = boundaries(sizes.tolist())
    whole = np.empty(bounds[-1], np.uint8)
    all_gatherv(group, descriptor, cpu_backend, whole, bounds, np.frombuffer(pickled, np.uint8))
    link.release()
    return [pickle.loads(whole[start:stop].data) for start, stop in itertools.pairwise(bounds)]
