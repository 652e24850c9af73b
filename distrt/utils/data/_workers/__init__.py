"""The loader's worker processes, and the shared memory in which they return batches.

`pool` and `worker` run in the rank's process, and `worker_loop` and `isolation` in each worker.
The two sides exchange messages over a `channel`. A `shared_batch` is a pickle whose large arrays
are in shared-memory `blocks`.
"""

from distrt.utils.data._workers.pool import WorkerPool

__all__ = ["WorkerPool"]
