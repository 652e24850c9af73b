"""All-reduces that go on while this rank computes.

A lane is a message tag of its own. Its reductions run one after another, so all members must start
them in one order, whereas lanes and blocking transfers may interleave differently on each rank.

A reduction is a series of rounds, in each of which every member sends one message to every other.
All are counted, so that any wait can be traced to a rank that will never end it. The first round
is the handshake.

On a GPU the work goes on a side stream. NCCL needs all calls in one order on all ranks, which
the moment at which a rank sees a handshake end does not give, so there the members meet first.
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
from distrt._transport.collectives.routing import Offer
from distrt._transport.collectives.streams import Errand
from distrt._transport.connection import LANE_TAGS, begin_transfer, link
from distrt._transport.groups import CollectiveDescriptor, Group
from distrt._transport.interface import PeerArrays
from distrt._transport.watchdog import handshake
from distrt._transport.watchdog.control import Need
from distrt._transport.watchdog.handshake import DivergenceError
from distrt._transport.watchdog.waiting import SAME_CALLS

#: An array is reduced in slabs of this size, which bounds the memory for the others' addends.
SLAB_BYTES = 32 << 20
_REPORT_BYTES = 1 << 14
#: How long a rank stays for a meeting when it could be computing.
PATIENCE_SECONDS = 0.002
_GREETING = struct.Struct("<7q")
_NO_ROUND = Round()
_NO_OFFER = Offer(0, 0)
_NOTHING = np.empty(0, np.uint8)


class _Greeting(NamedTuple):
    group: int
    epoch: int
    descriptor: int
    lineage: int
    nbytes: int
    #: The two parts of the member's offer. They alone may differ.
    gpu: int
    bits: int


#: By tag, the reductions that have not ended. Only the first of each has messages under way.
_lanes: dict[int, deque["AsyncAllReduce"]] = {}
#: Host memory for addends, kept because fresh pages cost more than the sum does.
_spare: list[Array] = []


class AsyncAllReduce:
    """An all-reduce under way. One that nobody finishes ends before the next on its lane."""

    def __init__(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        tag: int,
        epoch: int,
        array: Array,
    ) -> None:
        self._group, self._descriptor, self._lineage = group, descriptor, lineage
        self._tag, self._epoch, self._array = tag, epoch, array
        self._rounds: Rounds | None = None
        self._round = _NO_ROUND
        self._errand: Errand | None = None
        self._is_awaited = False
        self._failure: str | None = None

    @property
    def has_succeeded(self) -> bool:
        """Whether the array holds the sum already. This depends on timing."""
        has_ended = self._rounds is None and self._failure is None
        return has_ended and (self._errand is None or self._errand.is_done)

    def finish(self) -> None:
        """Wait until the array holds the sum, or on a GPU until it will for the current stream.

        After a DivergenceError it is unchanged.
        """
        if self._rounds is not None:
            begin_transfer(self._descriptor.description)
            while self._rounds is not None:
                first = _lanes[self._tag][0]
                first._is_awaited = True
                first._await_round()
                first._next_round()
            link.refusal = None
        if self._failure is not None:
            raise DivergenceError(self._failure)
        if self._errand is not None:
            self._errand.join()

    def _await_round(self) -> None:
        self._round.wait(self._descriptor.description, self._group.ranks)

    def _next_round(self) -> None:
        assert self._rounds is not None
        if (following := next(self._rounds, None)) is not None:
            self._round = following
            return
        self._rounds = self._array = None
        self._round = _NO_ROUND
        _lanes[self._tag].popleft()
        if not _lanes[self._tag]:
            del _lanes[self._tag]

    def _post(self, outgoing: Sequence[Any], incoming: Sequence[Any]) -> Round:
        """Swap bytes with the other members. Both sequences are in group order."""
        comm, byte, tag = link.comm, link.mpi.BYTE, self._tag
        sent, received = link.sent[tag], link.received[tag]
        receives, sends = [], []
        for index, peer in self._group.others:
            request = comm.Irecv((incoming[index], byte), peer, tag)
            received[peer] += 1
            receives.append((Need(peer, tag, received[peer]), request))
        for index, peer in self._group.others:
            sends.append(comm.Isend((outgoing[index], byte), peer, tag))
            sent[peer] += 1
        # A member posts its receives before its sends, so these need nothing more from it.
        return Round(receives, sends, sum(map(len, outgoing)))

    def _post_arrays(self, sends: PeerArrays, receives: PeerArrays) -> Round:
        """A sum takes the same number of rounds on all members, so the gaps can be filled."""
        outgoing, incoming = (
            [wire.as_bytes(by_peer.get(rank, _NOTHING)) for rank in self._group.ranks]
            for by_peer in (dict(sends), dict(receives))
        )
        return self._post(outgoing, incoming)

    def _tell_all(self, message: bytes, room: int) -> Generator[Round, None, list[Any]]:
        heard: list[Any] = [bytearray(room) for _ in self._group.ranks]
        heard[self._group.index] = message
        yield self._post([message] * self._group.size, heard)
        return heard

    def _run(self, backend: Backend) -> Rounds:
        own = _NO_OFFER if backend.on_host else routing.offer(backend)
        greetings = yield from self._shake_hands(own)
        if self._failure is not None:
            return
        if self._errand is None:
            yield from self._sum(backend, self._array)
            return
        group, flat = self._group, self._array
        offers = tuple([Offer(greeting.gpu, greeting.bits) for greeting in greetings])
        if routing.suits_nccl(offers):
            yield from self._meet()
        route = routing.choose(group, self._descriptor, backend, offers)
        yield from self._errand.run(route.sum(group, backend, self._post_arrays, flat, flat))

    def _meet(self) -> Rounds:
        """End on all members at once, without a yield between their meeting and the end.

        A member calls the others, stays a short while, and then says whether it has heard them all.
        One that has can wait for their answers: each has called, and so is about to give one.
        """
        size = self._group.size
        while True:
            calls = self._round = self._post([b""] * size, [bytearray()] * size)
            has_heard = self._stay()
            answers = [bytearray([has_heard]) for _ in range(size)]
            posted = self._post([bytes([has_heard])] * size, answers)
            self._round = Round(
                [*calls.receives, *posted.receives], [*calls.requests, *posted.requests]
            )
            if has_heard:
                self._await_round()
                if all(answer[0] for answer in answers):
                    return
            yield self._round

    def _stay(self) -> bool:
        if self._is_awaited:
            self._await_round()
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self._round.is_over():
            if time.monotonic() > deadline:
                return False
            os.sched_yield()
        return True

    def _shake_hands(self, offer: Offer) -> Generator[Round, None, list[_Greeting]]:
        group, descriptor = self._group, self._descriptor
        own = _Greeting(
            group.digest, self._epoch, descriptor.digest, self._lineage, self._array.nbytes, *offer
        )
        # Members that are at an earlier epoch give up their reductions, until they have caught up.
        while True:
            heard = yield from self._tell_all(_GREETING.pack(*own), _GREETING.size)
            greetings = [_Greeting(*_GREETING.unpack(message)) for message in heard]
            ahead = []
            for rank, greeting in zip(group.ranks, greetings, strict=True):
                if greeting.group != own.group:
                    handshake.end_crossed_groups(group, descriptor, rank)
                if greeting.epoch > own.epoch:
                    ahead.append(rank)
            if ahead:
                self._failure = _left_behind(descriptor, ahead)
                return greetings
            if all(greeting.epoch == own.epoch for greeting in greetings):
                break
        if any(greeting[:-2] != own[:-2] for greeting in greetings):
            status = handshake.own_status(group, descriptor)
            status = status._replace(activity=status.activity[:2000], code=status.code[:500])
            report = pickle.dumps((status, self._lineage))
            heard = yield from self._tell_all(report, _REPORT_BYTES)
            self._failure = handshake.explain_mismatch(group, list(map(pickle.loads, heard)))
        return greetings

    def _sum(self, backend: Backend, flat: Array) -> Rounds:
        """Each member sums one part of a slab, and then they share the parts."""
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
    memory = _spare.pop() if _spare else None
    if memory is None or memory.size < nbytes:
        memory = np.empty(nbytes, np.uint8)
    elements = memory[:nbytes].view(like.dtype)
    yield [elements[row * like.size : (row + 1) * like.size] for row in range(rows)]
    _spare[:] = [memory]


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
    """Begin to replace `array` with the sum that `all_reduce` gives. This waits for nobody.

    The array must be left alone until the reduction has finished. `epoch` numbers the step that it
    belongs to, so that ranks which broke off a step at different points find each other again.
    """
    tag = LANE_TAGS[digest(channel) % len(LANE_TAGS)]
    reduction = AsyncAllReduce(group, descriptor, lineage, tag, epoch, wire.flat(array))
    if group.size > 1:
        if link.refusal is not None or group.index < 0:
            handshake.refuse(group, descriptor)
        if not backend.on_host:
            reduction._errand = Errand(backend, array)
        reduction._rounds = reduction._run(backend)
        _lanes.setdefault(tag, deque()).append(reduction)
        progress()
    return reduction


def progress() -> None:
    """Move every reduction on as far as it can go without waiting."""
    if not _lanes or link.refusal is not None:
        return
    begin_transfer("")
    for lane in list(_lanes.values()):
        while lane and lane[0]._round.is_over():
            lane[0]._next_round()
    link.refusal = None


def close() -> None:
    """Settle the messages of unfinished reductions, as MPI requires. All ranks call this."""
    tags = [tag for tag in link.sent if tag in LANE_TAGS]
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
    for lane in _lanes.values():
        for need, request in lane[0]._round.receives:
            if need.number > counts[need.peer].get(need.channel, 0):
                request.Cancel()
            requests.append(request)
        requests += lane[0]._round.requests
    link.mpi.Request.Waitall(requests)
    _lanes.clear()
