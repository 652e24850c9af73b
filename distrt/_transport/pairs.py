"""Messages from one rank to another, in order among themselves but not with group transfers.

A small array travels with its header, and the sender goes on at once. A large one follows its
header when the receiver says that it is ready. The limit is the same on every MPI, so a program
that deadlocks does so, and is told so, everywhere.
"""

import pickle
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from distrt._backends import Array, Backend
from distrt._layout.world import world
from distrt._transport import wire
from distrt._transport.control import Need
from distrt._transport.groups import Intent
from distrt._transport.link import HEADER, PAYLOAD, READY, begin_transfer, link
from distrt._transport.staging import fill, host_like
from distrt._transport.waiting import wait

BUFFERED_BYTES = 1 << 16
_HEADER_BYTES = 1 << 12


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    device_type: str
    #: Whether the receiver may rely on the header instead of saying what it expects.
    is_public: bool = True


#: Sends that MPI has not finished. A request keeps its buffer alive.
unfinished: deque[Any] = deque()
#: By peer, a header whose array has not been taken yet, and its bytes if they came along.
announced: dict[int, tuple[Header, bytes | None]] = {}


def send(peer: int, backend: Backend, array: Array, header: Header) -> None:
    """Send `array` to the world rank `peer`. It may be overwritten once this returns."""
    description = f"send of {header.dtype} {header.shape} to rank {peer}"
    array = backend.to_host(array)
    content = wire.as_bytes(array).tobytes() if array.nbytes <= BUFFERED_BYTES else None
    begin_transfer(description)
    _post(peer, HEADER, pickle.dumps((header, content)))
    if content is None:
        _take(peer, READY, bytearray(1), description)
        wire.move(_pair(peer), Intent(description), [(peer, array)], (), PAYLOAD)
    link.refusal = None


def receive_header(peer: int) -> Header:
    """The header of the next array from `peer`, which stays next until `receive` takes it."""
    if peer not in announced:
        description = f"recv from rank {peer}"
        begin_transfer(description)
        message = bytearray(BUFFERED_BYTES + _HEADER_BYTES)
        _take(peer, HEADER, message, description)
        announced[peer] = pickle.loads(message)
        link.refusal = None
    return announced[peer][0]


def receive(peer: int, backend: Backend, out: Array) -> None:
    """Fill `out`, which has the shape and dtype in the header, with the next array from `peer`."""
    header = receive_header(peer)
    description = f"recv of {header.dtype} {header.shape} from rank {peer}"
    if (out.shape, out.dtype.name) != (header.shape, header.dtype):
        raise ValueError(f"{description}: it does not fit {out.dtype.name} {out.shape}.")
    landing = out if backend.on_host else host_like(out)
    landing_bytes = wire.as_bytes(landing)
    begin_transfer(description)
    _, content = announced.pop(peer)
    if content is None:
        _post(peer, READY, b"\0")
        wire.move(_pair(peer), Intent(description), (), [(peer, landing)], PAYLOAD)
    else:
        landing_bytes[...] = np.frombuffer(content, np.uint8)
    link.refusal = None
    if landing is not out:
        fill(backend, out, landing)


def _pair(peer: int) -> tuple[int, ...]:
    return tuple(sorted((world.rank, peer)))


def _post(peer: int, channel: int, message: bytes) -> None:
    unfinished.append(link.comm.Isend(message, peer, channel))
    link.sent[channel][peer] += 1
    while unfinished and unfinished[0].Test():
        unfinished.popleft()


def _take(peer: int, channel: int, message: bytearray, description: str) -> None:
    request = link.comm.Irecv(message, peer, channel)
    link.received[channel][peer] += 1
    need = Need(peer, channel, link.received[channel][peer])
    try:
        wait(request.Test, description, _pair(peer), need)
    except BaseException:
        wire.abandoned.append(request)
        raise
