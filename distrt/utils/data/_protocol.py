"""The interfaces between a loader and its pool of worker processes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

#: Gives an uninitialised, writable, C-contiguous host array of a shape and a dtype.
Allocate = Callable[[tuple[int, ...], np.dtype[Any]], np.ndarray[Any, Any]]


class Fetch(Protocol):
    """Turns jobs into batches. It is picklable if the user's dataset and functions are."""

    def start_worker(self, worker: int, num_workers: int) -> None:
        """Called once in each worker, before its first job."""

    def __call__(self, job: Any, allocate: Allocate = ...) -> Any:
        """The batch: any picklable object, with local CPU tensors anywhere inside it.

        The tensors that `default_collate` stacks have arrays from `allocate` as their shards. A
        custom collate function may drop those, return views of them, or make tensors elsewhere.
        """


class Pool(Protocol):
    """Runs jobs in worker processes. No method communicates with other ranks.

    The workers end when the pool is dropped, and at exit.
    """

    def submit(self, worker: int, job: Any) -> None:
        """Queue a picklable job. Each worker runs its own in order. Never waits for a worker."""

    def next(self) -> Any:
        """Wait for the batch of the oldest job that has not been collected.

        What the job raised is raised here, naming the worker, and the pool can go on. A worker's
        death and a timeout raise RuntimeError, after which the pool is only closed.
        """

    def reset(self) -> None:
        """Forget the jobs that have not been collected."""

    def close(self) -> None:
        """End the workers. Batches already handed out stay valid. May be called again."""
