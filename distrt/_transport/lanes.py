"""All-reduces that go on while this rank computes.

A lane is a message tag of its own. Its reductions run one after another, so all members must start
them in one order, whereas lanes and blocking transfers may interleave differently on each rank.

A reduction is a series of rounds, in each of which every member sends one message to every other.
All are counted, so that any wait can be traced to a rank that will never end it. The first round
is the handshake.
"""

import contextlib
import pickle
import struct
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from distrt._backends import Array, Backend, cpu_backend
from distrt._layout import dtypes
from distrt._layout.digest import digest
from distrt._layout.world import world
from distrt._transport import handshake, wire
from distrt._transport.control import Need
from distrt._transport.groups import Group, Intent
from distrt._transport.handshake import HOST_ONLY, DivergenceError
from distrt._transport.link import LANE_TAGS, begin_transfer, link
from distrt._transport.staging import fill, must_stage
from distrt._transport.status import name_ranks
from distrt._transport.waiting import SAME_CALLS, wait

#: An array is reduced in slabs of this size, which bounds the memory for the others' addends.
SLAB_BYTES = 32 << 20
_REPORT_BYTES = 1 << 14
_GREETING = struct.Struct("<6q")


class _Greeting(NamedTuple):
    group: int
    epoch: int
    intent: int
    lineage: int
    nbytes: int
    bits: int


class _Round(NamedTuple):
    receives: list[tuple[Need, Any]]
    sends: list[Any]
    nbytes: int

    def is_over(self) -> bool:
        arrived = all(request.Test() for _, request in self.receives)
        return arrived and all(request.Test() for request in self.sends)


#: By tag, the reductions that have not ended. Only the first of each has messages under way.
_lanes: dict[int, deque["Reduction"]] = {}
#: Host memory for addends, kept because fresh pages cost more than the sum does.
_spare: list[Array] = []


class Reduction:
    """An all-reduce under way. One that nobody finishes ends before the next on its lane."""

    def __init__(
        self, group: Group, intent: Intent, lineage: int, tag: int, epoch: int, array: Array
    ) -> None:
        self._group, self._intent, self._lineage = group, intent, lineage
        self._tag, self._epoch, self._array = tag, epoch, array
        self._rounds: Iterator[_Round] | None = None
        self._round = _Round([], [], 0)
        self._failure: str | None = None

    @property
    def has_succeeded(self) -> bool:
        """Whether the array holds the sum already. This depends on timing."""
        return self._rounds is None and self._failure is None

    def finish(self) -> None:
        """Wait until the array holds the sum. After a DivergenceError it is unchanged."""
        if self._rounds is not None:
            begin_transfer(self._intent.description)
            while self._rounds is not None:
                first = _lanes[self._tag][0]
                first._await_round()
                first._next_round()
            link.refusal = None
        if self._failure is not None:
            raise DivergenceError(self._failure)

    def _await_round(self) -> None:
        description, ranks = self._intent.description, self._group.ranks
        awake = wire.seconds_awake(self._round.nbytes)
        for need, request in self._round.receives:
            wait(request.Test, description, ranks, need, awake)
        # A member posts its receives before its sends, so these need nothing more from it.
        for request in self._round.sends:
            wait(request.Test, description, ranks, None, awake)

    def _next_round(self) -> None:
        assert self._rounds is not None
        if (following := next(self._rounds, None)) is not None:
            self._round = following
            return
        self._rounds = self._array = None
        self._round = _Round([], [], 0)
        _lanes[self._tag].popleft()
        if not _lanes[self._tag]:
            del _lanes[self._tag]

    def _post(self, outgoing: Sequence[Any], incoming: Sequence[Any]) -> _Round:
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
        return _Round(receives, sends, sum(map(len, outgoing)))

    def _tell_all(self, message: bytes, room: int) -> Generator[_Round, None, list[Any]]:
        heard: list[Any] = [bytearray(room) for _ in self._group.ranks]
        heard[self._group.index] = message
        yield self._post([message] * self._group.size, heard)
        return heard

    def _run(self, backend: Backend) -> Iterator[_Round]:
        bits = yield from self._shake_hands()
        if self._failure is not None:
            return
        if must_stage(backend, bits):
            staged = backend.to_host(self._array)
            yield from self._sum(cpu_backend, staged)
            fill(backend, self._array, staged)
        else:
            yield from self._sum(backend, self._array)

    def _shake_hands(self) -> Generator[_Round, None, int]:
        group, intent = self._group, self._intent
        bits = 0 if link.reads_gpu else HOST_ONLY
        own = _Greeting(
            group.digest, self._epoch, intent.digest, self._lineage, self._array.nbytes, bits
        )
        # Members that are at an earlier epoch give up their reductions, until they have caught up.
        while True:
            heard = yield from self._tell_all(_GREETING.pack(*own), _GREETING.size)
            greetings = [_Greeting(*_GREETING.unpack(message)) for message in heard]
            ahead = []
            for rank, greeting in zip(group.ranks, greetings, strict=True):
                if greeting.group != own.group:
                    handshake.end_crossed_groups(group, intent, rank)
                if greeting.epoch > own.epoch:
                    ahead.append(rank)
            if ahead:
                self._failure = _left_behind(intent, ahead)
                return 0
            if all(greeting.epoch == own.epoch for greeting in greetings):
                break
        if any(greeting._replace(bits=bits) != own for greeting in greetings):
            status = handshake.own_status(group, intent)
            status = status._replace(activity=status.activity[:2000], code=status.code[:500])
            report = pickle.dumps((status, self._lineage))
            heard = yield from self._tell_all(report, _REPORT_BYTES)
            self._failure = handshake.explain_mismatch(group, list(map(pickle.loads, heard)))
        return max(greeting.bits for greeting in greetings)

    def _sum(self, backend: Backend, flat: Array) -> Iterator[_Round]:
        """Each member sums one part of a slab, and then they share the parts."""
        size, index = self._group.size, self._group.index
        step = max(SLAB_BYTES // flat.itemsize, 1)
        for start in range(0, flat.size, step):
            slab = flat[start : start + step]
            parts = [slab[slab.size * i // size : slab.size * (i + 1) // size] for i in range(size)]
            part_bytes = list(map(wire.as_bytes, parts))
            with _scratch(backend, size - 1, parts[index]) as addends:
                addends.insert(index, parts[index])
                yield self._post(part_bytes, list(map(wire.as_bytes, addends)))
                backend.bind(_add_into)(backend, addends, index)
            backend.synchronize()
            yield self._post([part_bytes[index]] * size, part_bytes)


def _add_into(backend: Backend, addends: Sequence[Array], index: int) -> None:
    if index < 2:
        backend.add_up(addends, addends[index])
    else:
        backend.add_up(addends, addends[0])
        addends[index][...] = addends[0]


@contextlib.contextmanager
def _scratch(backend: Backend, rows: int, like: Array) -> Iterator[list[Array]]:
    nbytes = rows * like.nbytes
    is_reusable = backend is cpu_backend
    memory = _spare.pop() if is_reusable and _spare else None
    if memory is None or memory.size < nbytes:
        memory = backend.empty((nbytes,), dtypes.uint8)
    elements = memory[:nbytes].view(like.dtype)
    yield [elements[row * like.size : (row + 1) * like.size] for row in range(rows)]
    if is_reusable:
        _spare[:] = [memory]


def _left_behind(intent: Intent, ahead: Sequence[int]) -> str:
    return (
        f"the ranks have diverged: rank {world.rank} is in {intent.description}, but "
        f"{name_ranks(ahead)} went on to a later step. One of them has skipped a backward pass, or "
        f"made an extra training forward pass. {SAME_CALLS}"
    )


def start_all_reduce(
    group: Group,
    intent: Intent,
    lineage: int,
    backend: Backend,
    array: Array,
    lane: str = "",
    epoch: int = 0,
) -> Reduction:
    """Begin to replace `array` with the sum that `all_reduce` gives. This never waits.

    The array must be left alone until the reduction has finished. `epoch` numbers the step that it
    belongs to, so that ranks which broke off a step at different points find each other again.
    """
    tag = LANE_TAGS[digest(lane) % len(LANE_TAGS)]
    reduction = Reduction(group, intent, lineage, tag, epoch, wire.flat(array))
    if group.size > 1:
        if link.refusal is not None or group.index < 0:
            handshake.refuse(group, intent)
        reduction._rounds = reduction._run(backend)
        _lanes.setdefault(tag, deque()).append(reduction)
        poke()
    return reduction


def poke() -> None:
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
        requests += lane[0]._round.sends
    link.mpi.Request.Waitall(requests)
    _lanes.clear()
