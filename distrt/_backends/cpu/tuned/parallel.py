"""A thread pool that divides a compiled loop among this rank's threads.

Numba's own thread pools are not used: depending on what is installed, they end the process after a
fork, or when two threads enter them at once.

Waking a thread takes about as long as a small layer does. So an idle thread first spins on a
counter for a moment, without the GIL and yielding the CPU to anything else that can run. The
counters only save time: jobs and their outcomes pass through queues.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from numba import types

from distrt._backends.base import Array
from distrt._backends.cpu.threads import get_num_threads
from distrt._backends.cpu.tuned import compiler

#: The least work that is worth giving to a thread, measured in elements that are only copied.
GRAIN = 1 << 18
#: How many times an idle thread spins before it sleeps: about a millisecond.
_SPINS = 3000
#: How many spins the caller takes to release the GIL after it has posted a job.
_HEAD_START = 30

_yield_cpu = types.ExternalFunction("sched_yield", types.intc())


@compiler.loop
def _publish_and_spin(own: Array, value: int, watched: Array, wanted: int, linger: int) -> None:
    """Set `own[0]` to `value`, and spin until `watched` sums to `wanted` or the spins run out."""
    own[0] = value
    for _ in range(_SPINS):
        if watched.sum() >= wanted:
            break
        _yield_cpu()
    for _ in range(linger):
        _yield_cpu()


class _Job(NamedTuple):
    number: int
    loop: Callable[..., None]
    #: Cleared when the job is done, so that a job which lingers in a queue keeps no array alive.
    arguments: list[Any]
    #: Each is taken by whichever thread gets to it first.
    ranges: deque[tuple[int, int]]
    #: One for each range that a worker took.
    outcomes: SimpleQueue[BaseException | None]


class _ThreadPool:
    """Worker threads that start on demand. The calling thread takes ranges too."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._queues: list[SimpleQueue[_Job]] = []
        #: The number of the latest job, and how many ranges each worker has finished.
        self._posted = np.zeros(1, np.int64)
        self._finished = np.zeros(max(os.cpu_count() or 1, 64), np.int64)
        self._unwatched = np.zeros(1, np.int64)
        self._delegated = 0

    def run(
        self, loop: Callable[..., None], ranges: deque[tuple[int, int]], arguments: Any
    ) -> None:
        count, own = len(ranges), 0
        self._start_workers(count - 1)
        job = _Job(int(self._posted[0]) + 1, loop, list(arguments), ranges, SimpleQueue())
        try:
            for queue in self._queues[: count - 1]:
                queue.put(job)
            self._posted[0] = job.number
            while (bounds := _take(ranges.popleft)) is not None:
                own += 1
                loop(*bounds, *arguments)
        finally:
            while _take(ranges.popleft) is not None:
                own += 1
            self._delegated += count - own
            finished = self._finished[: len(self._queues)]
            _publish_and_spin(self._unwatched, 0, finished, self._delegated, 0)
            errors = [job.outcomes.get() for _ in range(count - own)]
            job.arguments.clear()
        for error in filter(None, errors):
            raise error

    def _start_workers(self, count: int) -> None:
        # While Python exits no thread can start, and the caller does all the work.
        with contextlib.suppress(RuntimeError):
            for index in range(len(self._queues), min(count, len(self._finished))):
                queue: SimpleQueue[_Job] = SimpleQueue()
                counter = self._finished[index : index + 1]
                thread = threading.Thread(
                    None, self._serve, "distrt", (queue, counter), daemon=True
                )
                thread.start()
                self._queues.append(queue)

    def _serve(self, queue: SimpleQueue[_Job], counter: Array) -> None:
        finished = 0
        while True:
            number, done = _work_on(queue.get())
            finished += done
            _publish_and_spin(counter, finished, self._posted, number + 1, _HEAD_START)


def _work_on(job: _Job) -> tuple[int, int]:
    """The job's number, and how many of its ranges this thread took."""
    done = 0
    while (bounds := _take(job.ranges.pop)) is not None:
        done += 1
        try:
            job.loop(*bounds, *job.arguments)
        except BaseException as error:
            job.outcomes.put(error)
        else:
            job.outcomes.put(None)
    return job.number, done


def _take(pop: Callable[[], tuple[int, int]]) -> tuple[int, int] | None:
    try:
        return pop()
    except IndexError:
        return None


_pool = _ThreadPool()
os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


def run(loop: Callable[..., None], count: int, work: int, *arguments: Any) -> None:
    """Call `loop(start, stop, *arguments)` on ranges that together make up `range(count)`.

    `work` is that of the whole loop, in the unit of `GRAIN`. The loop must release the GIL.
    """
    parts = 1 if work < 2 * GRAIN else min(get_num_threads(), work // GRAIN, count)
    lock = _pool.lock
    # The pool serves one caller at a time. A second caller runs the whole loop on its own thread.
    if parts <= 1 or not lock.acquire(blocking=False):
        loop(0, count, *arguments)
        return
    try:
        ranges = deque([(count * i // parts, count * (i + 1) // parts) for i in range(parts)])
        _pool.run(loop, ranges, arguments)
    finally:
        lock.release()
