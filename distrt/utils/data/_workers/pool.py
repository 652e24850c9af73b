"""The worker pool, which sends jobs to the workers and returns their batches in order."""

from __future__ import annotations

import math
import multiprocessing.util
import os
import pickle
import select
import time
from collections import deque
from typing import Any

from distrt.utils.data._protocol import Fetch
from distrt.utils.data._workers.channel import Job, Skip
from distrt.utils.data._workers.errors import Failure, worker_name
from distrt.utils.data._workers.shared_batch import ReceivedBatch
from distrt.utils.data._workers.worker import Worker, resolve_context, stop

#: How long a worker gets to finish its batch when it is no longer needed. A dataset may be in the
#: middle of writing a file.
_STOPPING_SECONDS = 1.0
#: How often a long wait looks for a dead worker whose socket is still open.
_CHECK_SECONDS = 0.5


class WorkerPool:
    """The `Pool` of a loader. The workers also end when it is dropped, and when Python exits."""

    def __init__(
        self,
        fetcher: Fetch,
        num_workers: int,
        *,
        prefetch_factor: int = 2,
        timeout: float = 0,
        pin_memory: bool = False,
        context: Any = None,
    ) -> None:
        self._timeout = timeout or math.inf
        self._pins = pin_memory
        self._pid = os.getpid()
        self._next_job_id = 0
        #: The id and the worker of each job that has not been collected, oldest first.
        self._awaited: deque[tuple[int, int]] = deque()
        self._arrived: dict[int, ReceivedBatch | Failure] = {}
        self._workers: list[Worker] = []
        # At exit this runs before `multiprocessing` sends SIGTERM, which a worker may outlive.
        self._stop = multiprocessing.util.Finalize(
            self, stop, (self._workers, _STOPPING_SECONDS), exitpriority=10
        )
        context = resolve_context(context)
        try:
            for index in range(num_workers):
                self._workers.append(Worker(index))
                self._workers[index].start(context, fetcher, num_workers, prefetch_factor)
        except BaseException:
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        """False after `close`, a worker's death or a timeout, and in a forked process."""
        return os.getpid() == self._pid and self._stop.still_active()

    def submit(self, worker: int, job: Any) -> None:
        self._check_open()
        self._workers[worker].channel.post(Job(self._next_job_id, pickle.dumps(job, protocol=5)))
        self._awaited.append((self._next_job_id, worker))
        self._next_job_id += 1
        self._workers[worker].flush()

    def next(self) -> Any:
        self._check_open()
        self._wait_for(*self._awaited[0])
        outcome = self._arrived.pop(self._awaited.popleft()[0])
        if isinstance(outcome, Failure):
            raise outcome.exception()
        if self._pins:
            outcome.start_pinning()
            # The following batch is copied while the program works on this one.
            following = self._arrived.get(self._awaited[0][0]) if self._awaited else None
            if isinstance(following, ReceivedBatch):
                following.start_pinning()
        return outcome.open()

    def reset(self) -> None:
        self._awaited.clear()
        self._arrived.clear()
        if self.is_open:
            for worker in self._workers:
                worker.channel.post(Skip(then_exit=False))
                worker.flush()

    def close(self) -> None:
        self._awaited.clear()
        self._arrived.clear()
        self._stop()

    def _check_open(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "DataLoader: these workers belong to the process that this one was forked from. "
                "Make a new loader here."
            )
        if not self.is_open:
            raise RuntimeError("DataLoader: the workers have ended. Start a new iteration.")

    def _wait_for(self, job_id: int, worker: int) -> None:
        deadline = time.monotonic() + self._timeout
        self._exchange(0)
        while job_id not in self._arrived:
            left = deadline - time.monotonic()
            if left <= 0:
                self._workers[worker].kill()
                self.close()
                raise RuntimeError(
                    f"DataLoader timed out after {self._timeout:g} seconds: {worker_name(worker)} "
                    "has not finished its batch. Raise `timeout`, or set it to 0 for no limit."
                )
            self._exchange(min(left, _CHECK_SECONDS))

    def _exchange(self, seconds: float) -> None:
        """Talk to all the workers, so that none waits, and the death of any is noticed."""
        poll = select.poll()
        for worker in self._workers:
            worker.flush()
            writing = select.POLLOUT if worker.channel.has_unsent else 0
            poll.register(worker.channel.socket, select.POLLIN | writing)
        events = dict(poll.poll(seconds * 1000))
        try:
            for worker in self._workers:
                if worker.channel.socket.fileno() in events:
                    self._keep(worker.receive())
                elif seconds and not events:
                    worker.check_alive()
        except BaseException:
            # Even an interrupt may have cost a part of a message.
            self.close()
            raise

    def _keep(self, outcomes: dict[int, ReceivedBatch | Failure]) -> None:
        oldest = self._awaited[0][0]
        self._arrived |= {job_id: each for job_id, each in outcomes.items() if job_id >= oldest}
