"""The iterator over one epoch of a DataLoader."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from distrt._backends.cuda import cuda_backend
from distrt._core.tasks import refuse_while_recording
from distrt._core.tensor import Tensor
from distrt._core.tensor.pytree import map_tensors
from distrt._core.trace.origins import explicit_transfers
from distrt._layout.layout import global_layout
from distrt._ops.pinned_memory import pin_memory
from distrt.checkpoint._collective import collective_step
from distrt.utils.data._collate import default_collate
from distrt.utils.data._epoch_checks import warn_if_datasets_differ
from distrt.utils.data._fetcher import Fetcher, LocalBatch
from distrt.utils.data._global_batch import BatchAssembler
from distrt.utils.data._index_jobs import index_jobs, replicas_of
from distrt.utils.data._prefetcher import IndexPrefetcher, InProcessPool, StreamPrefetcher
from distrt.utils.data._progress import Progress
from distrt.utils.data._protocol import Allocate, Pool
from distrt.utils.data._rng import derive

if TYPE_CHECKING:
    from distrt.utils.data._loader import DataLoader


def refuse_in_graph() -> None:
    refuse_while_recording(
        "DataLoader", "loads a batch", "Iterate outside build, and pass each batch to the graph."
    )


@dataclasses.dataclass
class Workers:
    """A worker pool, which with `persistent_workers` outlives its iterator."""

    pool: Pool
    #: A token that identifies the iterator that is using the pool.
    user: object = None
    #: After an error a worker may be dead, or have failed to start.
    has_failed: bool = False


class LoaderIterator:
    """Yields the batches of one epoch, and advances `progress` as it does."""

    _assembler_class = BatchAssembler

    def __init__(self, loader: DataLoader[Any], seed: int, progress: Progress) -> None:
        self._loader = loader
        self._seed = seed
        self._progress = progress
        #: Like `_progress`, but it also counts the batches that failed since the last good one.
        self._reached = dataclasses.replace(progress)
        self._assembler: BatchAssembler | None = None
        if loader.placement is not None and loader.sbp is not None:
            layout = global_layout(loader.placement, loader.sbp)
            self._assembler = self._assembler_class(
                layout, loader._is_batched, loader.collate_fn is default_collate
            )
        self._replicas = replicas_of(loader)
        self._coords = () if self._assembler is None else self._assembler.coords
        self._is_over = False
        self._workers: Workers | None = None
        self._prefetcher: IndexPrefetcher | StreamPrefetcher | None = None
        #: With a placement, a failure to start is raised on all ranks by the first `next`.
        self._failure: Exception | None = None
        try:
            self._start()
        except Exception as error:
            if self._assembler is None:
                raise
            self._failure = error

    def _start(self) -> None:
        loader, start = self._loader, dataclasses.replace(self._progress)
        workers = self._worker_count()
        depth = workers * (loader.prefetch_factor or 0)
        pool = self._worker_pool() if workers else InProcessPool(self._fetcher(), self._allocator())
        if not loader._is_stream:
            jobs = index_jobs(loader, self._seed, start, self._coords)
            self._prefetcher = IndexPrefetcher(pool, jobs, max(workers, 1), depth)
        elif self._coords is not None:
            seed = derive(self._seed, start.epoch, "samples")
            self._prefetcher = StreamPrefetcher(pool, seed, max(workers, 1), depth, start.batches)

    def _worker_count(self) -> int:
        return 0 if self._coords is None else self._loader.num_workers

    @property
    def _pins(self) -> bool:
        return self._loader._pins

    def _fetcher(self) -> Fetcher:
        loader = self._loader
        return Fetcher(
            loader.dataset,
            loader.collate_fn,
            loader.worker_init_fn,
            derive(self._seed, self._progress.epoch, "workers"),
            is_batched=loader._is_batched,
            is_global=self._assembler is not None,
            batch_size=loader.batch_size or 1,
            drop_last=loader.drop_last,
            coords=self._coords or (),
        )

    def _allocator(self) -> Allocate:
        if self._pins and self._coords is not None:
            return cuda_backend(None).pinned_empty
        return np.empty

    def _worker_pool(self) -> Pool:
        # A program without workers never pays for importing multiprocessing.
        from distrt.utils.data._workers import WorkerPool

        loader = self._loader
        workers = loader._kept_workers
        if workers is not None and not workers.has_failed:
            workers.pool.reset()
        else:
            if workers is not None:
                workers.pool.close()
            pool = WorkerPool(
                self._fetcher(),
                loader.num_workers,
                prefetch_factor=loader.prefetch_factor or 2,
                timeout=loader.timeout,
                pin_memory=self._pins,
                context=loader.multiprocessing_context,
            )
            workers = Workers(pool)
        self._workers = workers
        self._claim = workers.user = object()
        loader._kept_workers = workers if loader.persistent_workers else None
        return workers.pool

    def __iter__(self) -> LoaderIterator:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    @explicit_transfers("the ranks' samples are joined into one batch", "DataLoader")
    def __next__(self) -> Any:
        refuse_in_graph()
        if self._is_over:
            raise StopIteration
        reached = self._reached
        try:
            count, batch = (
                self._local() if self._assembler is None else self._global(self._assembler)
            )
        except BaseException:
            # The next call goes on after this batch, but a state that is saved now tries it again.
            reached.batches += 1
            reached.samples += (
                0 if self._prefetcher is None else self._prefetcher.count * self._replicas
            )
            raise
        if not count:
            self._end()
            raise StopIteration
        self._progress.batches = reached.batches = reached.batches + 1
        self._progress.samples = reached.samples = reached.samples + count * self._replicas
        self._progress.checksum = None if self._prefetcher is None else self._prefetcher.checksum
        return batch

    def _local(self) -> tuple[int, Any]:
        """The number of samples, which is 0 at the end of the epoch, and the batch."""
        loaded = self._load()
        if loaded is None:
            return 0, None
        if self._pins and self._workers is None:
            return loaded.count, map_tensors(loaded.batch, _pinned)
        return loaded.count, loaded.batch

    def _global(self, assembler: BatchAssembler) -> tuple[int, Any]:
        with collective_step("DataLoader", "agreeing on a batch") as step:
            step.report, values = assembler.report(self._load())
        count = assembler.agreed_count(step.reports)
        if not count:
            return 0, None
        warn_if_datasets_differ(step.reports)
        lineage = hash((self._seed, self._reached.epoch, self._reached.batches))
        return count, assembler.join(step.reports, values, lineage)

    def _load(self) -> LocalBatch | None:
        if self._failure is not None:
            raise self._failure
        if self._workers is not None and self._workers.user is not self._claim:
            self._prefetcher = None
            raise RuntimeError(
                "DataLoader: a later iteration has taken over the persistent workers. To iterate "
                "twice at once, use two loaders or persistent_workers=False."
            )
        try:
            return None if self._prefetcher is None else self._prefetcher.next()
        except BaseException:
            if self._workers is not None:
                self._workers.has_failed = True
            raise

    def _end(self) -> None:
        self._is_over = True
        self._loader._end_epoch(self._progress)
        if self._workers is not None and self._workers is not self._loader._kept_workers:
            self._workers.pool.close()
        self._workers = self._prefetcher = None


def _pinned(tensor: Tensor) -> Tensor:
    return pin_memory(tensor) if tensor.is_cpu and tensor.is_local else tensor
