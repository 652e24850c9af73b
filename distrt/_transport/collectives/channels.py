"""Async channels, on which collectives advance while this rank computes.

A channel is an MPI tag with a queue of collectives. They run in order, so all members must start
them in the same order. Different channels and blocking transfers may interleave differently on
each rank. All messages are counted, so that the watchdog can trace a wait to a rank that will never
end it.

MPI moves data only while it is polled. So the channels advance in `progress()`, in every wait, and
on a progress thread while the program computes. That thread never calls CUDA.
"""

import threading
import time
import traceback
from collections import deque
from typing import Any

from distrt._layout.world import world
from distrt._transport.collectives import wire
from distrt._transport.collectives.rounds import Round, Rounds
from distrt._transport.connection import ASYNC_CHANNEL_TAGS, IN_TRANSFER, begin_transfer, link
from distrt._transport.groups import CollectiveDescriptor, Group
from distrt._transport.interface import PeerArrays
from distrt._transport.watchdog.control import AwaitedMessage
from distrt._transport.watchdog.failure import end_job

#: How long the progress thread sleeps between polls, while any collective is unfinished.
_POLL_SECONDS = 0.0005
#: A poll that takes this much CPU time has probably moved data, so another follows at once, up to
#: a limit. Otherwise TCP would move only one window of data for each sleep.
_BUSY_POLL_SECONDS, _MOST_POLLS = 20e-6, 16


class Queued:
    """A collective on the channel `tag`. If nobody waits for it, it still ends before the next."""

    def __init__(self, group: Group, descriptor: CollectiveDescriptor, tag: int) -> None:
        self.group, self.descriptor, self.tag = group, descriptor, tag
        #: The rest of the collective, or None unless it is in its queue.
        self.rounds: Rounds | None = None
        self.round = Round()
        #: Whether the next step is left to the program's own thread.
        self.needs_caller = False

    def start(self, rounds: Rounds) -> None:
        self.rounds = rounds
        with _channels.lock:
            _channels.queues.setdefault(self.tag, deque()).append(self)
            link.background.setdefault(self.tag, None)
        progress()
        if self.rounds is not None:
            _channels.wake_thread()

    def wait(self) -> None:
        if self.rounds is None:
            return
        begin_transfer(self.descriptor.description)
        # Once its present poll is over, the progress thread keeps out until the release.
        with _channels.lock:
            pass
        while self.rounds is not None:
            first = _channels.queues[self.tag][0]
            first.round.wait(first.descriptor.description, first.group.ranks)
            _advance()
        link.release()

    def post(self, sends: PeerArrays, receives: PeerArrays) -> Round:
        """The `Post` of this channel."""
        comm, byte, tag = link.comm, link.mpi.BYTE, self.tag
        sent, received = link.sent[tag], link.received[tag]
        incoming, outgoing, nbytes = [], [], 0
        for peer, array in receives:
            nbytes += array.nbytes
            for chunk in wire.chunks(array):
                request = comm.Irecv((chunk, byte), peer, tag)
                received[peer] += 1
                incoming.append((AwaitedMessage(peer, tag, received[peer]), request))
        for peer, array in sends:
            nbytes += array.nbytes
            for chunk in wire.chunks(array):
                outgoing.append(comm.Isend((chunk, byte), peer, tag))
                sent[peer] += 1
        return Round(incoming, outgoing, nbytes)

    def advance(self, is_caller: bool) -> bool:
        """Take every step that needs no wait. Returns whether the collective has ended."""
        while self.rounds is not None:
            if self.needs_caller and not is_caller:
                self.round.have_messages_moved()
                return False
            if not self.round.is_over():
                return False
            if (following := next(self.rounds, None)) is None:
                self.rounds, following = None, Round()
            self.round = following
        return True


class _Channels:
    """The state of all async channels, and the progress thread."""

    def __init__(self) -> None:
        #: By MPI tag, the unfinished collectives. Only the first of each has messages in flight.
        self.queues: dict[int, deque[Queued]] = {}
        #: Held by the thread that advances them. It stays locked after a step has failed.
        self.lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._has_work = threading.Event()
        self._is_stopped = False

    def wake_thread(self) -> None:
        if self._thread is None and link.mpi.Query_thread() == link.mpi.THREAD_MULTIPLE:
            self._thread = threading.Thread(target=self._poll, name="distrt-progress", daemon=True)
            self._thread.start()
        self._has_work.set()

    def stop_thread(self) -> None:
        self._is_stopped = True
        self._has_work.set()
        if self._thread is not None:
            self._thread.join()

    def _poll(self) -> None:
        try:
            while not self._is_stopped:
                self._has_work.wait()
                self._has_work.clear()
                while self.queues and not self._is_stopped:
                    time.sleep(_POLL_SECONDS)
                    for _ in range(_MOST_POLLS):
                        start = time.thread_time()
                        _advance(is_caller=False)
                        if time.thread_time() - start < _BUSY_POLL_SECONDS:
                            break
        except Exception:
            report = traceback.format_exc()
            end_job(f"distrt: a background transfer failed on rank {world.rank}:\n{report}")


_channels = _Channels()
stop_thread = _channels.stop_thread


def _advance(is_caller: bool = True) -> None:
    """Advance every channel, unless another thread or an outer call is doing so."""
    if not _channels.lock.acquire(blocking=False):
        return
    try:
        if is_caller or link.refusal is None:
            for tag, queue in list(_channels.queues.items()):
                while queue and queue[0].advance(is_caller):
                    queue.popleft()
                if queue:
                    link.background[tag] = queue[0].round.awaited()
                else:
                    del _channels.queues[tag], link.background[tag]
    except BaseException:
        link.refusal = IN_TRANSFER
        raise
    _channels.lock.release()


link.advance_background = _advance


def progress() -> None:
    """Implements `Transport.progress`."""
    if _channels.queues and link.refusal is None:
        begin_transfer("")
        _advance()
        link.release()


def close() -> None:
    """Receive or cancel all pending messages, as MPI_Finalize requires. All ranks call this."""
    tags = [tag for tag in link.sent if tag in ASYNC_CHANNEL_TAGS]
    counts = link.comm.alltoall(
        [{tag: link.sent[tag][peer] for tag in tags} for peer in range(world.size)]
    )
    requests: list[Any] = []
    for peer, sent in enumerate(counts):
        for tag, count in sent.items():
            for _ in range(count - link.received[tag][peer]):
                status = link.mpi.Status()
                message = link.comm.Mprobe(peer, tag, status)
                requests.append(message.Irecv(bytearray(status.Get_count())))
    for queue in _channels.queues.values():
        for awaited, request in queue[0].round.receives:
            if awaited.number > counts[awaited.peer].get(awaited.channel, 0):
                request.Cancel()
            requests.append(request)
        requests += queue[0].round.requests
    link.mpi.Request.Waitall(requests)
    _channels.queues.clear()
    link.background.clear()
