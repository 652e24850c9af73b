"""The MPI calls that move array data, once the handshake is done."""

import numpy as np

from distrt._backends import Array
from distrt._transport.connection import DATA, link
from distrt._transport.groups import CollectiveDescriptor
from distrt._transport.interface import PeerArrays
from distrt._transport.watchdog.waiting import wait

#: The largest message. MPI counts in 32 bits.
CHUNK_BYTES = 1 << 30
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
    try:
        for request in requests:
            if not (request.Test() or request.Test()):
                wait(request.Test, descriptor.description, ranks, None, spin_seconds(total))
    except BaseException:
        link.abandoned.append(requests)
        raise


def spin_seconds(nbytes: int) -> float:
    return 0.05 + nbytes / _SLOWEST_LINK
