"""Puts NCCL calls in one order on all ranks, however their channels and groups interleave.

An NCCL kernel waits for its peers, so two ranks that queue two collectives in different orders
hang. The order is agreed by Skeen's algorithm for atomic multicast. Each member proposes a time
from its Lamport clock, the collective gets the latest proposal, and a rank serves its collectives
by their times. Nothing blocks meanwhile, and it does not matter when the members arrive.
"""

import threading

import numpy as np

from distrt._backends import cpu_backend
from distrt._transport.collectives import algorithms
from distrt._transport.collectives.rounds import Post, Round, Rounds
from distrt._transport.collectives.route import HOST
from distrt._transport.groups import Group


class _Queue:
    """The collectives that wait for their turn on this rank. The progress thread uses it too."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.clock = 0
        #: The time of each, proposed or agreed, by its group's digest and its MPI tag.
        self.times: dict[tuple[int, int], int] = {}


_queue = _Queue()


def take_turn(group: Group, tag: int, post: Post) -> Rounds:
    """End when it is this collective's turn on all members, which lasts until `end_turn`.

    The handshake must be over. Otherwise an absent member would hold up the other collectives.
    """
    key = group.digest, tag
    with _queue.lock:
        _queue.clock += 1
        _queue.times[key] = _queue.clock
    agreed = np.array([_queue.times[key]], np.int64)
    yield from HOST.rounds(cpu_backend, post, algorithms.all_max(group, agreed))
    with _queue.lock:
        time = _queue.times[key] = int(agreed[0])
        _queue.clock = max(_queue.clock, time)

    def is_first() -> bool:
        with _queue.lock:
            return all((other, its) >= (time, key) for its, other in _queue.times.items())

    yield Round(condition=is_first)
    # A barrier, because a call of NCCL may block the host until the peers make theirs.
    yield from HOST.rounds(cpu_backend, post, algorithms.all_max(group, agreed))


def end_turn(group: Group, tag: int) -> None:
    """Let the next collective go on. This one's NCCL calls must follow before the rank waits."""
    with _queue.lock:
        del _queue.times[group.digest, tag]
