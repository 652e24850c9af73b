"""Send and receive. Messages between two ranks keep their order, independently of collectives.

A small array travels with its header, and the sender returns at once (MPI's eager protocol). A
large one is sent when the receiver says that it is ready (the rendezvous protocol). The size limit
is distrt's own, so a program that deadlocks does so, with a report, on every MPI.

For a large GPU array, the header and the reply carry the two ranks' capabilities, which decide the
route.
"""

import pickle
from collections import deque
from typing import Any

import numpy as np

from distrt._backends import Array, Backend
from distrt._layout.world import world
from distrt._transport.collectives import routing, wire
from distrt._transport.collectives.routing import Capabilities
from distrt._transport.connection import HEADER, PAYLOAD, READY, begin_transfer, link
from distrt._transport.groups import CollectiveDescriptor, group
from distrt._transport.interface import Header, PeerArrays
from distrt._transport.watchdog.control import AwaitedMessage
from distrt._transport.watchdog.waiting import wait

BUFFERED_BYTES = 1 << 16
_HEADER_BYTES = 1 << 12
_READY_BYTES = 1 << 8


class _Mailbox:
    """Point-to-point messages that are in flight."""

    def __init__(self) -> None:
        #: Sends that MPI has not finished. A request keeps its buffer alive.
        self.unfinished: deque[Any] = deque()
        #: By peer, a received header whose array has not been received yet. With it are the bytes
        #: of a small array, the sender's capabilities for a large GPU array, or else None.
        self.announced: dict[int, tuple[Header, bytes | Capabilities | None]] = {}


mailbox = _Mailbox()


def send(peer: int, backend: Backend, array: Array, header: Header) -> None:
    """Send `array` to the world rank `peer`. It may be overwritten once this returns."""
    description = f"send of {header.dtype} {header.shape} to rank {peer}"
    content: bytes | Capabilities | None = None
    if array.nbytes <= BUFFERED_BYTES:
        content = wire.as_bytes(backend.to_host(array)).tobytes()
    elif not backend.on_host:
        content = routing.capabilities_of(backend)
    begin_transfer(description)
    _post(peer, HEADER, pickle.dumps((header, content)))
    if not isinstance(content, bytes):
        answer = bytearray(_READY_BYTES)
        _take(peer, READY, answer, description)
        _move(peer, description, backend, pickle.loads(answer), [(peer, array)], ())
    link.release()


def receive_header(peer: int) -> Header:
    """The header of the next array from `peer`, which stays next until `receive` takes it."""
    if peer not in mailbox.announced:
        description = f"recv from rank {peer}"
        begin_transfer(description)
        message = bytearray(BUFFERED_BYTES + _HEADER_BYTES)
        _take(peer, HEADER, message, description)
        mailbox.announced[peer] = pickle.loads(message)
        link.release()
    return mailbox.announced[peer][0]


def receive(peer: int, backend: Backend, out: Array) -> None:
    """Fill `out`, which has the shape and dtype in the header, with the next array from `peer`."""
    header = receive_header(peer)
    description = f"recv of {header.dtype} {header.shape} from rank {peer}"
    if (out.shape, out.dtype.name) != (header.shape, header.dtype):
        raise ValueError(f"{description}: it does not fit {out.dtype.name} {out.shape}.")
    content = mailbox.announced[peer][1]
    if isinstance(content, bytes):
        target = out if backend.on_host else np.empty(out.shape, out.dtype)
        wire.as_bytes(target)[...] = np.frombuffer(content, np.uint8)
        if target is not out:
            backend.bind(out.__setitem__)(..., backend.from_host(target))
        del mailbox.announced[peer]
        return
    if backend.on_host != (content is None):
        raise ValueError(f"{description}: it is on {header.device_type}, not {backend.device}.")
    own, flat = None if backend.on_host else routing.capabilities_of(backend), wire.flat(out)
    begin_transfer(description)
    del mailbox.announced[peer]
    _post(peer, READY, pickle.dumps(own))
    _move(peer, description, backend, content, (), [(peer, flat)])
    link.release()


def _move(
    peer: int,
    description: str,
    backend: Backend,
    theirs: Capabilities | None,
    sends: PeerArrays,
    receives: PeerArrays,
) -> None:
    """Move a large array. Both ranks have reached this call."""
    descriptor = CollectiveDescriptor(description)
    if theirs is None:
        wire.move(_pair(peer), descriptor, sends, receives, PAYLOAD)
        return
    pair, own = group(_pair(peer)), routing.capabilities_of(backend)
    capabilities = (own, theirs) if world.rank < peer else (theirs, own)
    route = routing.choose_in_turn(pair, descriptor, backend, capabilities)
    route.run(pair, descriptor, backend, iter([(sends, receives)]))


def _pair(peer: int) -> tuple[int, ...]:
    return tuple(sorted((world.rank, peer)))


def _post(peer: int, channel: int, message: bytes) -> None:
    """Start sending `message`, and drop the earlier sends that have finished."""
    mailbox.unfinished.append(link.comm.Isend(message, peer, channel))
    link.sent[channel][peer] += 1
    while mailbox.unfinished and mailbox.unfinished[0].Test():
        mailbox.unfinished.popleft()


def _take(peer: int, channel: int, message: bytearray, description: str) -> None:
    """Wait for the next message from `peer`, which may be anywhere in its program."""
    request = link.comm.Irecv(message, peer, channel)
    link.received[channel][peer] += 1
    awaited = AwaitedMessage(peer, channel, link.received[channel][peer])
    try:
        wait(request.Test, description, _pair(peer), awaited)
    except BaseException:
        link.abandoned.append(request)
        raise
