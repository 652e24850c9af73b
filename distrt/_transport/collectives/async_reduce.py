"""Asynchronous all-reduces, which run while this rank computes.

An async channel is an MPI tag with a queue of reductions. They run in order, so all members must
start them in the same order. Different channels and blocking transfers may interleave differently
on each rank.

A reduction is a series of rounds, in each of which every member sends one message to every other.
The first round is the handshake. All messages are counted, so that the watchdog can trace a wait to
a rank that will never end it.

On a GPU the work goes on a side stream. NCCL needs its calls in the same order on all ranks, but
ranks see a handshake end at different moments. So with NCCL the members rendezvous first.
"""

import contextlib
import os
import pickle
import struct
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from distrt._backends import Array, Backend
from distrt._layout.digest import digest
from distrt._layout.formatting import name_ranks
from distrt._layout.world import world
from distrt._transport.collectives import routing, summation, wire
from distrt._transport.collectives.rounds import Round, Rounds
from distrt._transport.collectives.routing import Capabilities
from distrt._transport.collectives.streams import SideStreamWork
from distrt._transport.connection import ASYNC_CHANNEL_TAGS, begin_transfer, link
from distrt._transport.groups import CollectiveDescriptor, Group
from distrt._transport.interface import PeerArrays
from distrt._transport.watchdog import handshake
from distrt._transport.watchdog.control import AwaitedMessage
from distrt._transport.watchdog.handshake import DivergenceError
from distrt._transport.watchdog.waiting import SAME_CALLS, hash_seed_advice

#: An array is reduced in slabs of this size, which bounds the memory for the others' addends.
SLAB_BYTES = 32 << 20
_REPORT_BYTES = 1 << 14
#: Longest wait for the peers at a rendezvous before this rank goes back to computing.
RENDEZVOUS_SECONDS = 0.002
_HANDSHAKE_FORMAT = struct.Struct("<7q")
_NO_ROUND = Round()
_NO_CAPABILITIES = Capabilities(0, 0)
_NOTHING = np.empty(0, np.uint8)


class _HandshakeMessage(NamedTuple):
    group: int
    epoch: int
    descriptor: int
    lineage: int
    nbytes: int
    #: The member's `Capabilities`. Only these two fields may differ between members.
    gpu: int
    bits: int


class _Channels:
    """The state of all async channels."""

    def __init__(self) -> None:
        #: By MPI tag, the unfinished reductions. Only the first of each has messages in flight.
        self.queues: dict[int, deque[AsyncAllReduce]] = {}
        #: Host memory for addends. It is kept because fresh pages cost more than the sum does.
        self.scratch: list[Array] = []


_channels = _Channels()


class AsyncAllReduce:
    """A `Work` in flight. If nobody finishes it, it still ends before its successor."""

    def __init__(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        tag: int,
        epoch: int,
        array: Any,
        nbytes: int,
    ) -> None:
        self._nbytes = nbytes
        self._group, self._descriptor, self._lineage = group, descriptor, lineage
        self._tag, self._epoch, self._array = tag, epoch, array
        self._rounds: Rounds | None = None
        self._round = _NO_ROUND
        self._side_work: SideStreamWork | None = None
        self._is_awaited = False
        self._failure: str | None = None

    @property
    def has_succeeded(self) -> bool:
        has_ended = self._rounds is None and self._failure is None
        return has_ended and (self._side_work is None or self._side_work.is_done)

    def finish(self) -> None:
        if self._rounds is not None:
            begin_transfer(self._descriptor.description)
            while self._rounds is not None:
                first = _channels.queues[self._tag][0]
                first._is_awaited = True
                first._await_round()
                first._next_round()
            link.release()
        if self._failure is not None:
            raise DivergenceError(self._failure + hash_seed_advice())
        if self._side_work is not None:
            self._side_work.join()

    def _await_round(self) -> None:
        self._round.wait(self._descriptor.description, self._group.ranks)

    def _next_round(self) -> None:
        assert self._rounds is not None
        if (following := next(self._rounds, None)) is not None:
            self._round = following
            return
        self._rounds = self._array = None
        self._round = _NO_ROUND
        _channels.queues[self._tag].popleft()
        if not _channels.queues[self._tag]:
            del _channels.queues[self._tag]

    def _post(self, outgoing: Sequence[Any], incoming: Sequence[Any]) -> Round:
        """Start an all-to-all of bytes. Both sequences are in group order."""
        comm, byte, tag = link.comm, link.mpi.BYTE, self._tag
        sent, received = link.sent[tag], link.received[tag]
        receives, sends = [], []
        for index, peer in self._group.others:
            request = comm.Irecv((incoming[index], byte), peer, tag)
            received[peer] += 1
            receives.append((AwaitedMessage(peer, tag, received[peer]), request))
        for index, peer in self._group.others:
            sends.append(comm.Isend((outgoing[index], byte), peer, tag))
            sent[peer] += 1
        # A member posts its receives before its sends. So once its message has arrived, the send to
        # it needs nothing more from it.
        return Round(receives, sends, sum(map(len, outgoing)))

    def _post_arrays(self, sends: PeerArrays, receives: PeerArrays) -> Round:
        """The `Post` of this channel. Absent peers get empty messages, so that the counts agree."""
        outgoing, incoming = (
            [wire.as_bytes(by_peer.get(rank, _NOTHING)) for rank in self._group.ranks]
            for by_peer in (dict(sends), dict(receives))
        )
        return self._post(outgoing, incoming)

    def _all_gather_bytes(self, message: bytes, room: int) -> Generator[Round, None, list[Any]]:
        gathered: list[Any] = [bytearray(room) for _ in self._group.ranks]
        gathered[self._group.index] = message
        yield self._post([message] * self._group.size, gathered)
        return gathered

    def _run(self, backend: Backend, body: Any) -> Rounds:
        """The whole reduction, as a generator of the rounds to wait for."""
        own = _NO_CAPABILITIES if backend.on_host else routing.capabilities_of(backend)
        messages = yield from self._shake_hands(own)
        if self._failure is not None:
            return
        if self._side_work is None:
            yield from body(self, None)
            return
        group = self._group
        capabilities = tuple([Capabilities(each.gpu, each.bits) for each in messages])
        if routing.suits_nccl(capabilities):
            yield from self._rendezvous()
        route = routing.choose(group, self._descriptor, backend, capabilities)
        yield from self._side_work.run(body(self, route))

    def _rendezvous(self) -> Rounds:
        """A barrier that all members leave together, without yielding after it has succeeded.

        Each member announces its arrival, waits briefly, and then says whether it saw everyone
        arrive. A member that did can safely block for the answers, since every other member is
        about to send one. Unless all answers are yes, the members yield and try again.
        """
        size = self._group.size
        while True:
            arrivals = self._round = self._post([b""] * size, [bytearray()] * size)
            all_arrived = self._wait_briefly()
            answers = [bytearray([all_arrived]) for _ in range(size)]
            posted = self._post([bytes([all_arrived])] * size, answers)
            self._round = Round(
                [*arrivals.receives, *posted.receives], [*arrivals.requests, *posted.requests]
            )
            if all_arrived:
                self._await_round()
                if all(answer[0] for answer in answers):
                    return
            yield self._round

    def _wait_briefly(self) -> bool:
        """Return whether the round ended in time. `finish` makes this wait without a limit."""
        if self._is_awaited:
            self._await_round()
        deadline = time.monotonic() + RENDEZVOUS_SECONDS
        while not self._round.is_over():
            if time.monotonic() > deadline:
                return False
            os.sched_yield()
        return True

    def _shake_hands(
        self, capabilities: Capabilities
    ) -> Generator[Round, None, list[_HandshakeMessage]]:
        """Exchange handshake messages and return them. A mismatch sets `_failure`."""
        group, descriptor = self._group, self._descriptor
        own = _HandshakeMessage(
            group.digest,
            self._epoch,
            descriptor.digest,
            self._lineage,
            self._nbytes,
            *capabilities,
        )
        # A member at an earlier epoch fails its reduction. The others repeat the handshake until
        # that member has caught up.
        while True:
            gathered = yield from self._all_gather_bytes(
                _HANDSHAKE_FORMAT.pack(*own), _HANDSHAKE_FORMAT.size
            )
            messages = [
                _HandshakeMessage(*_HANDSHAKE_FORMAT.unpack(message)) for message in gathered
            ]
            ahead = []
            for rank, each in zip(group.ranks, messages, strict=True):
                if each.group != own.group:
                    handshake.end_crossed_groups(group, descriptor, rank)
                if each.epoch > own.epoch:
                    ahead.append(rank)
            if ahead:
                self._failure = _left_behind(descriptor, ahead)
                return messages
            if all(each.epoch == own.epoch for each in messages):
                break
        if any(each[:-2] != own[:-2] for each in messages):
            status = handshake.own_status(group, descriptor)
            status = status._replace(activity=status.activity[:2000], code=status.code[:500])
            report = pickle.dumps((status, self._lineage))
            gathered = yield from self._all_gather_bytes(report, _REPORT_BYTES)
            self._failure = handshake.explain_mismatch(group, list(map(pickle.loads, gathered)))
        return messages

    def _sum(self, backend: Backend, flat: Array) -> Rounds:
        """Reduce-scatter and then all-gather each slab, in host memory."""
        size, index = self._group.size, self._group.index
        step = max(SLAB_BYTES // flat.itemsize, 1)
        for start in range(0, flat.size, step):
            parts = summation.split(flat[start : start + step], size)
            part_bytes = list(map(wire.as_bytes, parts))
            with _scratch(size - 1, parts[index]) as addends:
                addends.insert(index, parts[index])
                yield self._post(part_bytes, list(map(wire.as_bytes, addends)))
                summation.add_into(backend, addends, index)
            yield self._post([part_bytes[index]] * size, part_bytes)


@contextlib.contextmanager
def _scratch(rows: int, like: Array) -> Iterator[list[Array]]:
    nbytes = rows * like.nbytes
    memory = _channels.scratch.pop() if _channels.scratch else None
    if memory is None or memory.size < nbytes:
        memory = np.empty(nbytes, np.uint8)
    elements = memory[:nbytes].view(like.dtype)
    yield [elements[row * like.size : (row + 1) * like.size] for row in range(rows)]
    _channels.scratch[:] = [memory]


def _left_behind(descriptor: CollectiveDescriptor, ahead: Sequence[int]) -> str:
    return (
        f"the ranks have diverged: rank {world.rank} is in {descriptor.description}, but "
        f"{name_ranks(ahead)} went on to a later step. One of them has skipped a backward pass, or "
        f"made an extra training forward pass. {SAME_CALLS}"
    )


def start_all_reduce(
    group: Group,
    descriptor: CollectiveDescriptor,
    lineage: int,
    backend: Backend,
    array: Array,
    channel: str = "",
    epoch: int = 0,
) -> AsyncAllReduce:
    """Implements `Transport.start_all_reduce`."""
    flat = wire.flat(array)

    def body(work: AsyncAllReduce, route: Any) -> Rounds:
        if route is None:
            return work._sum(backend, flat)
        return route.sum(group, backend, work._post_arrays, flat, flat)

    return _start(group, descriptor, lineage, backend, channel, epoch, flat, flat.nbytes, body)


def start_reduce_scatter(
    group: Group,
    descriptor: CollectiveDescriptor,
    lineage: int,
    backend: Backend,
    parts: list[Array],
    out: Array,
    channel: str = "",
    epoch: int = 0,
) -> AsyncAllReduce:
    """Implements `Transport.start_reduce_scatter`."""
    if group.size == 1:
        backend.bind(out.__setitem__)(..., parts[0])

    def body(work: AsyncAllReduce, route: Any) -> Rounds:
        if route is not None:
            yield from route._collect_and_add(group, backend, work._post_arrays, parts, out)
            return
        addends = [out, *[summation.empty_like(backend, out) for _ in range(group.size - 2)]]
        addends.insert(group.index, parts[group.index])
        yield work._post(list(map(wire.as_bytes, parts)), list(map(wire.as_bytes, addends)))
        backend.add_up(addends, out)

    nbytes = sum(part.nbytes for part in parts)
    return _start(group, descriptor, lineage, backend, channel, epoch, (parts, out), nbytes, body)


def start_all_gather(
    group: Group,
    descriptor: CollectiveDescriptor,
    lineage: int,
    backend: Backend,
    piece: Array,
    out: Array,
    counts: Sequence[int],
    channel: str = "",
    epoch: int = 0,
) -> AsyncAllReduce:
    """Implements `Transport.start_all_gather`."""
    bounds = wire.boundaries(counts)
    places = [wire.flat(out)[bounds[i] : bounds[i + 1]] for i in range(group.size)]
    own = places[group.index]
    backend.bind(own.__setitem__)(..., wire.flat(piece))

    def body(work: AsyncAllReduce, route: Any) -> Rounds:
        if route is not None:
            yield from route._all_gatherv(group, backend, work._post_arrays, own, places)
        else:
            yield work._post([wire.as_bytes(own)] * group.size, list(map(wire.as_bytes, places)))

    return _start(group, descriptor, lineage, backend, channel, epoch, out, out.nbytes, body)


def _start(
    group: Group,
    descriptor: CollectiveDescriptor,
    lineage: int,
    backend: Backend,
    channel: str,
    epoch: int,
    arrays: Any,
    nbytes: int,
    body: Any,
) -> AsyncAllReduce:
    tag = ASYNC_CHANNEL_TAGS[digest(channel) % len(ASYNC_CHANNEL_TAGS)]
    reduction = AsyncAllReduce(group, descriptor, lineage, tag, epoch, arrays, nbytes)
    if group.size > 1:
        if link.refusal is not None or group.index < 0:
            handshake.refuse(group, descriptor)
        if not backend.on_host:
            reduction._side_work = SideStreamWork(backend, arrays)
        reduction._rounds = reduction._run(backend, body)
        _channels.queues.setdefault(tag, deque()).append(reduction)
        progress()
    return reduction


def progress() -> None:
    """Implements `Transport.progress`."""
    if not _channels.queues or link.refusal is not None:
        return
    begin_transfer("")
    for queue in list(_channels.queues.values()):
        while queue and queue[0]._round.is_over():
            queue[0]._next_round()
    link.release()


def close() -> None:
    """Receive or cancel all pending messages, as MPI_Finalize requires. All ranks call this."""
    tags = [tag for tag in link.sent if tag in ASYNC_CHANNEL_TAGS]
    counts = link.comm.alltoall(
        [{tag: link.sent[tag][peer] for tag in tags} for peer in range(world.size)]
    )
    requests = []
    for peer, sent in enumerate(counts):
        for tag, count in sent.items():
            for _ in range(count - link.received[tag][peer]):
                status = link.mpi.Status()
                message = link.comm.Mprobe(peer, tag, status)
                requests.append(message.Irecv(np.empty(status.Get_count(), np.uint8)))
    for queue in _channels.queues.values():
        for awaited, request in queue[0]._round.receives:
            if awaited.number > counts[awaited.peer].get(awaited.channel, 0):
                request.Cancel()
            requests.append(request)
        requests += queue[0]._round.requests
    link.mpi.Request.Waitall(requests)
    _channels.queues.clear()
