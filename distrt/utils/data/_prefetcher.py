"""Submits jobs ahead of time and returns this rank's batches in order. It never communicates."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator
from typing import Any

from distrt.utils.data._fetcher import Fetcher, IndexJob, LocalBatch, StreamJob
from distrt.utils.data._protocol import Allocate, Pool


class InProcessPool:
    """A `Pool` with no processes: a job runs when its batch is asked for."""

    def __init__(self, fetcher: Fetcher, allocate: Allocate) -> None:
        self._fetcher = fetcher
        self._allocate = allocate
        self._jobs: collections.deque[Any] = collections.deque()

    def submit(self, worker: int, job: Any) -> None:
        self._jobs.append(job)

    def next(self) -> Any:
        return self._fetcher(self._jobs.popleft(), self._allocate)

    def reset(self) -> None:
        self._jobs.clear()

    close = reset


class IndexPrefetcher:
    """Prefetches a map-style dataset: `depth` jobs are in flight, besides the one awaited."""

    def __init__(self, pool: Pool, jobs: Iterator[IndexJob], workers: int, depth: int) -> None:
        self._pool = pool
        self._jobs = jobs
        self._workers = itertools.cycle(range(workers))
        self._depth = depth
        #: An error from the sampler is queued too, so it is raised after the batches before it.
        self._pending: collections.deque[IndexJob | Exception] = collections.deque()
        #: The number of samples in the batch that was last asked for, even if it failed.
        self.count = 0
        #: The value of `Progress.checksum` after that batch.
        self.checksum: int | None = None
        self._fill(depth)

    def _fill(self, depth: int) -> None:
        try:
            for job in itertools.islice(self._jobs, max(depth - len(self._pending), 0)):
                if job.indices:
                    self._pool.submit(next(self._workers), job)
                self._pending.append(job)
        except Exception as error:
            self._pending.append(error)
            self._jobs = iter(())

    def next(self) -> LocalBatch | None:
        self.count = 0
        self._fill(1)
        if not self._pending:
            return None
        job = self._pending.popleft()
        if isinstance(job, Exception):
            raise job
        self.count, self.checksum = job.count, job.checksum
        loaded = self._pool.next() if job.indices else LocalBatch(None, 0, job.count, job.source)
        self._fill(self._depth)
        return loaded


class StreamPrefetcher:
    """Prefetches an iterable dataset: one batch from each worker in turn, until all have ended."""

    def __init__(self, pool: Pool, seed: int, workers: int, depth: int, skip: int) -> None:
        self._pool = pool
        self._job = StreamJob(seed, restarts=False)
        #: A stream cannot seek, so the batches that were handed out before a resume are read again.
        self._skip = skip
        self._pending: collections.deque[int] = collections.deque()
        self._ended: set[int] = set()
        self.count = 0
        self.checksum = None
        for turn in range(max(depth, workers)):
            self._submit(turn % workers, StreamJob(seed, restarts=turn < workers))

    def _submit(self, worker: int, job: StreamJob) -> None:
        self._pool.submit(worker, job)
        self._pending.append(worker)

    def next(self) -> LocalBatch | None:
        self.count = 0
        while self._pending:
            worker = self._pending.popleft()
            if worker not in self._ended:
                self._submit(worker, self._job)
            loaded: LocalBatch | None = self._pool.next()
            if loaded is None:
                self._ended.add(worker)
            elif self._skip:
                self._skip -= 1
            else:
                self.count = loaded.count
                return loaded
        return None
