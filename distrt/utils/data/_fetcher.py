"""Reads and collates this rank's samples of one batch, in a worker or in the rank's process."""

from __future__ import annotations

import contextlib
import dataclasses
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from distrt._core.state import override
from distrt._core.tensor import Tensor
from distrt._core.tensor.views import refresh
from distrt._layout.boxes import cut
from distrt.utils.data._collate import (
    allocator,
    default_collate,
    default_convert,
    host_tensor,
    is_plain,
)
from distrt.utils.data._collate_validation import CollateValidator
from distrt.utils.data._datasets import Subset, TensorDataset, only_looks_up
from distrt.utils.data._protocol import Allocate
from distrt.utils.data._rng import (
    ForkedRngs,
    PrivateRngs,
    derive,
    fingerprint,
    seed_rngs,
)
from distrt.utils.data._samplers import grouped

#: Which samples a rank loads: the size of each mesh axis that splits them, and its index there.
ShardCoords = tuple[tuple[int, int], ...]


def own_rows(count: int, coords: ShardCoords) -> slice:
    """The part of a batch of `count` samples that the rank at `coords` loads."""
    rows = range(count)
    for parts, index in coords:
        rows = cut(rows, parts, index)
    return slice(rows.start, rows.stop)


class IndexJob(NamedTuple):
    """A request for one batch of a map-style dataset."""

    #: Together with a sample's key, this seeds the random numbers that the dataset draws for it.
    seed: int
    #: The indices of this rank's samples, and their keys.
    indices: list[Any]
    keys: list[int]
    #: These two are copied into the `LocalBatch`.
    count: int  # type: ignore[assignment]
    source: int
    #: The value of `Progress.checksum` once this batch has been returned.
    checksum: int
    #: The indices and keys of samples that every rank reads, to compare the ranks' datasets.
    common: Sequence[tuple[Any, int]] = ()


class StreamJob(NamedTuple):
    """A request for the next batch of an iterable dataset."""

    seed: int
    #: Whether to start a new pass over the dataset first.
    restarts: bool


class LocalBatch(NamedTuple):
    """This rank's samples of one batch, collated."""

    batch: Any
    #: The number of samples in `batch`, and in the batch of all ranks together.
    rows: int
    count: int  # type: ignore[assignment]
    #: A fingerprint of the whole batch, by which ranks check that they are loading the same one.
    source: int
    #: A fingerprint of the job's common samples, if it has any and this rank could read them.
    common: int | None = None
    #: Whether this rank read a common sample twice, and got different values.
    is_unrepeatable: bool = False


@dataclasses.dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    #: This worker's copy of the dataset.
    dataset: Any


_worker_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a loader's worker, its `id`, `num_workers`, `seed` and `dataset`. Elsewhere None.

    >>> flow.utils.data.get_worker_info() is None
    True
    """
    return _worker_info


def plain_modes() -> override:
    """Turn off the training loop's `global_mode` and autocast while data is loaded."""
    return override(default_layout=None, autocast=(), cast_cache=None)


@dataclasses.dataclass
class Fetcher:
    """Implements `Fetch`. The result of a job is a `LocalBatch`, or None at the end of a stream."""

    dataset: Any
    collate: Callable[[Any], Any]
    worker_init: Callable[[int], None] | None
    #: The base seed. Worker i is seeded with `seed + i`.
    seed: int
    is_batched: bool
    #: Whether the batch is going to be joined with those of other ranks.
    is_global: bool
    #: How an iterable dataset's samples are batched and divided among the ranks.
    batch_size: int
    drop_last: bool
    coords: ShardCoords

    def __post_init__(self) -> None:
        self._worker: int | None = None
        self._groups: Iterator[list[Any]] = iter(())
        self._rngs: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        is_joined = self.coords and self.collate is not default_collate
        self._validator = CollateValidator(self.collate) if is_joined else None
        #: A fingerprint of the first sample of the current job, if that is also a common sample.
        self._first: int | None = None
        self._draws = not only_looks_up(self.dataset)

    def start_worker(self, worker: int, num_workers: int) -> None:
        global _worker_info
        self._worker = worker
        _worker_info = WorkerInfo(worker, num_workers, self.seed + worker, self.dataset)
        seed_rngs(_worker_info.seed)
        if torch := sys.modules.get("torch"):
            # Otherwise torchvision's transforms would draw alike in every forked worker and epoch.
            torch.default_generator.manual_seed(_worker_info.seed % 2**64)
        if self.worker_init is not None:
            with plain_modes():
                self.worker_init(worker)

    def __call__(
        self, job: IndexJob | StreamJob, allocate: Allocate = np.empty
    ) -> LocalBatch | None:
        try:
            with plain_modes():
                if isinstance(job, StreamJob):
                    return self._from_stream(job, allocate)
                self._first = None
                batch = self._by_index(job, allocate) if job.indices else None
                loaded = LocalBatch(batch, len(job.indices), job.count, job.source)
                return self._with_common(job, loaded) if job.common else loaded
        except StopIteration as error:
            # The caller would mistake StopIteration for the end of the epoch.
            raise RuntimeError("DataLoader: loading a batch raised StopIteration.") from error

    def _by_index(self, job: IndexJob, allocate: Allocate) -> Any:
        dataset, indices = self.dataset, job.indices
        if self.is_batched:
            while type(dataset) is Subset and not isinstance(indices[0], list):
                dataset, indices = dataset.dataset, [dataset.indices[i] for i in indices]
        is_default = self.collate is (default_collate if self.is_batched else default_convert)
        if is_default and not self._draws:
            # No user code runs, so skip the seeding, which would be most of the cost.
            is_table = self.is_batched and type(dataset) is TensorDataset
            rows = _take(dataset, indices, allocate) if is_table else []
            return rows or self._collated([dataset[index] for index in indices], allocate)
        with ForkedRngs() if self._worker is None else contextlib.nullcontext():
            samples = self._samples(dataset, indices, job.keys, job.seed)
            if job.common and job.keys[0] == job.common[0][1] and type(samples) is list:
                self._first = fingerprint(samples[0])
            batch = self._collated(samples, allocate)
        # `__getitems__` may have made the batch itself, for a `collate_fn` that passes it on.
        is_ready_made = batch is samples and hasattr(dataset, "__getitems__")
        if type(samples) is list and len(samples) == len(indices) and not is_ready_made:
            self._validate_collated(samples, batch, job.count)
        return batch

    def _samples(self, dataset: Any, indices: list[Any], keys: list[int], seed: int) -> Any:
        if self.is_batched and getattr(dataset, "__getitems__", None):
            seed_rngs(seed, keys[0])
            return dataset.__getitems__(indices)
        if not self._draws:
            seed_rngs(seed, keys[-1])
            return [dataset[index] for index in indices]
        samples = []
        for index, key in zip(indices, keys, strict=True):
            seed_rngs(seed, key)
            samples.append(dataset[index])
        return samples

    def _with_common(self, job: IndexJob, loaded: LocalBatch) -> LocalBatch:
        """Read the common samples too. One that is really bad raises on the rank that needs it."""
        indices, keys = map(list, zip(*job.common, strict=True))
        with ForkedRngs(), contextlib.suppress(Exception):
            samples = self._samples(self.dataset, indices, keys, job.seed)
            varies = self._first is not None and self._first != fingerprint(samples[0])
            return loaded._replace(common=fingerprint(samples), is_unrepeatable=varies)
        return loaded

    def _from_stream(self, job: StreamJob, allocate: Allocate) -> LocalBatch | None:
        if job.restarts:
            seed = derive(job.seed, self._worker or 0)
            if self._worker is None:
                self._rngs = PrivateRngs(seed)
            else:
                seed_rngs(seed)
            self._groups = iter(())
            with self._rngs:
                self._groups = grouped(iter(self.dataset), self.batch_size, self.drop_last)
        with self._rngs:
            group = next(self._groups, None)
            if group is None:
                return None
            source = fingerprint(group[0]) if self.is_global else 0
            rows = own_rows(len(group), self.coords)
            own = group[rows]
            rngs: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
            if self.is_global and self.collate is not default_collate:
                # Ranks collate different samples, but the dataset's RNGs must stay in step.
                rngs = PrivateRngs(derive(random.getrandbits(64), rows.start))
            with rngs:
                batch = self._collated(own, allocate) if own else None
            self._validate_collated(own, batch, len(group))
        return LocalBatch(batch, len(own), len(group), source)

    def _collated(self, samples: Any, allocate: Allocate) -> Any:
        token = allocator.set(allocate)
        try:
            return self.collate(samples if self.is_batched else samples[0])
        finally:
            allocator.reset(token)

    def _validate_collated(self, samples: list[Any], batch: Any, count: int) -> None:
        if self._validator is not None and count > 1:
            self._validator.require(samples, batch)


def _take(dataset: TensorDataset, indices: Sequence[Any], allocate: Allocate) -> list[Tensor]:
    """Collate a TensorDataset with one `take` per tensor. Return [] if this fast path is unfit."""
    if not set(map(type, indices)) <= {int, np.int32, np.int64} or not all(
        map(is_plain, dataset.tensors)
    ):
        return []
    if min(indices) < 0 or max(indices) >= len(dataset):
        return []
    rows, batch = np.array(indices), []
    for tensor in dataset.tensors:
        array = refresh(tensor)._data
        out = allocate((len(rows), *array.shape[1:]), array.dtype)
        if array.flags.c_contiguous:
            # The indices were checked above, and mode="raise" would copy through a buffer.
            array.take(rows, axis=0, out=out, mode="clip")
        else:
            # `take` would first copy the whole dataset.
            out[...] = array[rows]
        batch.append(host_tensor(out))
    return batch
