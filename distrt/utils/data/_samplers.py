"""Samplers: the orders in which a dataset's indices are visited."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

import numpy as np

from distrt._core.random import Generator
from distrt._core.tensor import Tensor
from distrt._layout.world import world
from distrt._ops.interop import from_numpy
from distrt.utils.data._rng import check_generator, derive, shuffle_rng, stable_rng

T_co = TypeVar("T_co", covariant=True)


def count_argument(op: str, name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{op}: {name} must be an integer of at least {least}, not {value!r}.")
    return int(value)


def _flag(op: str, name: str, value: object, error: type[Exception] = ValueError) -> bool:
    if not isinstance(value, bool):
        raise error(f"{op}: {name} must be True or False, not {value!r}.")
    return value


def _numbers(array: np.ndarray[Any, Any]) -> Iterator[int]:
    """Yield Python integers in chunks, since they take several times the array's memory."""
    for start in range(0, len(array), 4096):
        yield from array[start : start + 4096].tolist()


def grouped(items: Iterator[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    while group := list(itertools.islice(items, size)):
        if len(group) == size or not drop_last:
            yield group


class Sampler(Generic[T_co]):
    """An order of indices. Any iterable serves as well.

    >>> class Backwards(flow.utils.data.Sampler):
    ...     def __iter__(self):
    ...         return iter([2, 1, 0])
    >>> list(flow.utils.data.DataLoader("abc", batch_size=None, sampler=Backwards()))
    ['c', 'b', 'a']
    """

    def __init__(self, data_source: Sized | None = None) -> None:
        # Older subclasses pass their dataset on, and PyTorch never used it either.
        del data_source

    def __iter__(self) -> Iterator[T_co]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__.")


class SequentialSampler(Sampler[int]):
    """Every index, in order.

    >>> list(flow.utils.data.SequentialSampler("abc"))
    [0, 1, 2]
    """

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self.data_source)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """Indices in a random order. Without replacement, none returns before all have appeared.

    >>> sorted(flow.utils.data.RandomSampler("abc"))
    [0, 1, 2]
    """

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        check_generator("RandomSampler", generator)
        self.data_source = data_source
        self.replacement = _flag("RandomSampler", "replacement", replacement, TypeError)
        self._num_samples = num_samples
        self.generator = generator
        if len(data_source) == 0:
            raise ValueError("RandomSampler: the dataset is empty, so there is nothing to draw.")
        count_argument("RandomSampler", "num_samples", self.num_samples)

    @property
    def num_samples(self) -> int:
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        rng, size = shuffle_rng("RandomSampler", self.generator), len(self.data_source)

        def rounds() -> Iterator[int]:
            while size:
                drawn = rng.randint(size, size=1024) if self.replacement else None
                yield from _numbers(rng.permutation(size) if drawn is None else drawn)

        return itertools.islice(rounds(), self.num_samples)

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """The given indices in a random order.

    >>> sorted(flow.utils.data.SubsetRandomSampler([7, 3]))
    [3, 7]
    """

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        check_generator("SubsetRandomSampler", generator)
        self.indices = indices.tolist() if isinstance(indices, Tensor) else indices
        self.generator = generator

    def __iter__(self) -> Iterator[int]:
        order = shuffle_rng("SubsetRandomSampler", self.generator).permutation(len(self.indices))
        return map(self.indices.__getitem__, _numbers(order))

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """Indices drawn in proportion to `weights`.

    >>> list(flow.utils.data.WeightedRandomSampler([0, 2.5, 0], num_samples=2))
    [1, 1]
    """

    def __init__(
        self,
        weights: Sequence[float] | Tensor,
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        op = "WeightedRandomSampler"
        check_generator(op, generator)
        self.num_samples = count_argument(op, "num_samples", num_samples)
        self.replacement = _flag(op, "replacement", replacement)
        self.generator = generator
        self.weights = from_numpy(_weights(weights, 1 if replacement else num_samples))

    def __iter__(self) -> Iterator[int]:
        weights = _weights(self.weights, 1 if self.replacement else self.num_samples)
        rng = shuffle_rng("WeightedRandomSampler", self.generator)
        if self.replacement:
            shares = weights / weights.max()
            return _numbers(rng.choice(len(shares), self.num_samples, p=shares / shares.sum()))
        # Draw an exponential time for each index, with its weight as the rate. The earliest win.
        with np.errstate(divide="ignore"):
            times = np.log(rng.standard_exponential(len(weights))) - np.log(weights)
        return _numbers(np.argsort(times, kind="stable")[: self.num_samples])

    def __len__(self) -> int:
        return self.num_samples


def _weights(weights: Any, needed: int) -> np.ndarray[Any, Any]:
    op = "WeightedRandomSampler"
    array = np.array(weights.numpy() if isinstance(weights, Tensor) else weights, np.float64)
    if array.ndim != 1:
        raise ValueError(f"{op}: weights must have one dimension, not the shape {array.shape}.")
    if (bad := array[~np.isfinite(array) | (array < 0)]).size:
        raise ValueError(f"{op}: weights must be finite and not negative, but one is {bad[0]}.")
    if (positive := np.count_nonzero(array)) < needed:
        raise ValueError(f"{op}: {needed} of the weights must be positive, but {positive} are.")
    return array


class BatchSampler(Sampler[list[int]]):
    """Another sampler's indices, in lists of `batch_size`.

    >>> list(flow.utils.data.BatchSampler(range(5), batch_size=2, drop_last=False))
    [[0, 1], [2, 3], [4]]
    """

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        self.sampler: Any = sampler
        self.batch_size = count_argument("BatchSampler", "batch_size", batch_size)
        self.drop_last = _flag("BatchSampler", "drop_last", drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        return grouped(iter(self.sampler), self.batch_size, self.drop_last)

    def __len__(self) -> int:
        return batch_count(len(self.sampler), self.batch_size, self.drop_last)


def batch_count(samples: int, batch_size: int, drop_last: bool) -> int:
    return samples // batch_size if drop_last else math.ceil(samples / batch_size)


class DistributedSampler(Sampler[int]):
    """One rank's share of the indices, for local batches under `DistributedDataParallel`.

    Indices are repeated, or with `drop_last` dropped, to make the shares equal. The order changes
    only through `set_epoch`. A loader with a `placement` needs no such sampler.

    >>> list(flow.utils.data.DistributedSampler("abcde", num_replicas=2, rank=1, shuffle=False))
    [1, 3, 0]
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        op = "DistributedSampler"
        replicas = world.size if num_replicas is None else num_replicas
        self.num_replicas = count_argument(op, "num_replicas", replicas)
        self.rank = count_argument(op, "rank", world.rank if rank is None else rank, least=0)
        if self.rank >= replicas:
            raise ValueError(f"{op}: there is no rank {self.rank} among {replicas} replicas.")
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = operator.index(seed)
        self.drop_last = drop_last
        self.epoch = 0
        self.num_samples = batch_count(len(dataset), replicas, drop_last)
        self.total_size = self.num_samples * replicas

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next iterations."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        return self._after(0)

    def _after(self, done: int) -> Iterator[int]:
        """This rank's share of what is left when the ranks together have had `done` samples."""
        size = len(self.dataset)
        order = np.arange(size)
        if self.shuffle:
            order = stable_rng(derive(self.seed, self.epoch)).permutation(size)
        share = batch_count(max(size - done, 0), self.num_replicas, self.drop_last)
        positions = done + self.rank + self.num_replicas * np.arange(share)
        return _numbers(order.take(positions, mode="wrap"))

    def __len__(self) -> int:
        return self.num_samples
