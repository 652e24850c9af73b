"""Datasets, and ways to combine and divide them."""

from __future__ import annotations

import bisect
import itertools
import math
import operator
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from distrt._core.random import Generator
from distrt._core.tensor import Tensor
from distrt.utils.data._rng import shuffle_rng

T_co = TypeVar("T_co", covariant=True)


class Dataset(Generic[T_co]):
    """Samples by index. Any object with `__len__` and `__getitem__` serves as well.

    >>> class Squares(flow.utils.data.Dataset):
    ...     def __len__(self):
    ...         return 3
    ...     def __getitem__(self, index):
    ...         return index**2
    >>> (Squares() + Squares())[5]
    4
    """

    def __getitem__(self, index: Any) -> T_co:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__.")

    def __add__(self, other: Dataset[T_co]) -> Dataset[T_co]:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[T_co], Iterable[T_co]):
    """A stream of samples. Each worker iterates over its own copy: see `get_worker_info`.

    >>> class Counting(flow.utils.data.IterableDataset):
    ...     def __iter__(self):
    ...         return iter(range(3))
    >>> [batch.tolist() for batch in flow.utils.data.DataLoader(Counting(), batch_size=2)]
    [[0, 1], [2]]
    """

    def __add__(self, other: Dataset[T_co]) -> Dataset[T_co]:
        return ChainDataset([self, other])


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Sample i is the tuple of each tensor's row i.

    >>> x, y = flow.utils.data.TensorDataset(flow.eye(3), flow.arange(3))[1]
    >>> x.tolist(), y.item()
    ([0.0, 1.0, 0.0], 1)
    """

    def __init__(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    f"TensorDataset: expected tensors, not {type(tensor).__name__}. Convert it "
                    "with flow.tensor, or use StackDataset."
                )
        shapes = [tuple(tensor.shape) for tensor in tensors]
        if not shapes or any(not shape or shape[0] != shapes[0][0] for shape in shapes):
            raise ValueError(
                "TensorDataset: expected one or more tensors of one size in dimension 0, but the "
                f"shapes are {shapes}."
            )
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)

    def __len__(self) -> int:
        return self.tensors[0].shape[0]


class StackDataset(Dataset[Any]):
    """Sample i is the tuple, or with keywords the dict, of each dataset's sample i.

    >>> flow.utils.data.StackDataset(word=["a", "b"], label=[0, 1])[1]
    {'word': 'b', 'label': 1}
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if bool(args) == bool(kwargs):
            raise ValueError("StackDataset: pass datasets either by position or by keyword.")
        self.datasets: tuple[Any, ...] | dict[str, Any] = args or kwargs
        lengths = [len(dataset) for dataset in args or kwargs.values()]
        if len(set(lengths)) > 1:
            raise ValueError(f"StackDataset: the datasets must have one length, not {lengths}.")
        self._length = lengths[0]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(self.datasets, dict):
            return {name: dataset[index] for name, dataset in self.datasets.items()}
        return tuple(dataset[index] for dataset in self.datasets)

    def __len__(self) -> int:
        return self._length


class ConcatDataset(Dataset[T_co]):
    """The samples of several datasets, one after another.

    >>> flow.utils.data.ConcatDataset([["a", "b"], ["c"]])[2]
    'c'
    """

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets:
            raise ValueError("ConcatDataset: pass at least one dataset.")
        if any(isinstance(dataset, IterableDataset) for dataset in self.datasets):
            raise TypeError("ConcatDataset: an IterableDataset has no indices. Use ChainDataset.")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: Any) -> T_co:
        position, length = operator.index(index), len(self)
        if not -length <= position < length:
            raise IndexError(f"ConcatDataset: there is no index {position} in {length} samples.")
        position %= length
        part = bisect.bisect_right(self.cumulative_sizes, position)
        return self.datasets[part][position - (self.cumulative_sizes[part - 1] if part else 0)]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


class ChainDataset(IterableDataset[Any]):
    """The samples of several iterable datasets, one after another.

    >>> class Pair(flow.utils.data.IterableDataset):
    ...     def __iter__(self):
    ...         return iter("ab")
    >>> "".join(flow.utils.data.ChainDataset([Pair(), Pair()]))
    'abab'
    """

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = datasets

    def __iter__(self) -> Iterator[Any]:
        for dataset in self.datasets:
            if not isinstance(dataset, IterableDataset):
                raise TypeError(
                    f"ChainDataset: a {type(dataset).__name__} is not an IterableDataset. Use "
                    "ConcatDataset."
                )
            yield from dataset

    def __len__(self) -> int:
        return sum(map(len, self.datasets))


class Subset(Dataset[T_co]):
    """The samples of `dataset` at `indices`.

    >>> flow.utils.data.Subset("abcd", [3, 1])[0]
    'd'
    """

    def __init__(self, dataset: Any, indices: Sequence[Any]) -> None:
        self.dataset = dataset
        self.indices = indices.tolist() if isinstance(indices, Tensor) else indices

    def __getitem__(self, index: Any) -> T_co:
        if isinstance(index, list):
            return self.dataset[[self.indices[each] for each in index]]
        return self.dataset[self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


def random_split(
    dataset: Any, lengths: Sequence[float], generator: Generator | None = None
) -> list[Subset[Any]]:
    """Random subsets with no sample in common. `lengths` are counts, or fractions that add to 1.

    It does not communicate, so ranks get the same subsets only if they were seeded alike.

    >>> [len(part) for part in flow.utils.data.random_split(range(10), [0.75, 0.25])]
    [8, 2]
    """
    total = len(dataset)
    counts = _counts(lengths, total)
    order = shuffle_rng("random_split", generator).permutation(total).tolist()
    bounds = [0, *itertools.accumulate(counts)]
    return [Subset(dataset, order[start:stop]) for start, stop in itertools.pairwise(bounds)]


def _counts(lengths: Sequence[float], total: int) -> list[int]:
    if all(length >= 0 for length in lengths):
        if sum(lengths) == total and all(length == int(length) for length in lengths):
            return [int(length) for length in lengths]
        if math.isclose(sum(lengths), 1):
            counts = [math.floor(total * fraction) for fraction in lengths]
            for turn in range(total - sum(counts)):
                counts[turn % len(counts)] += 1
            if 0 in counts:
                warnings.warn(f"random_split: subset {counts.index(0)} is empty.", stacklevel=3)
            return counts
    raise ValueError(
        f"random_split: the lengths {list(lengths)} must be counts that add up to the dataset's "
        f"{total}, or fractions that add up to 1."
    )


def only_looks_up(dataset: Any) -> bool:
    """Whether indexing `dataset` is known to run none of the user's code."""
    stores = (TensorDataset, Tensor, np.ndarray, np.memmap, list, tuple, range)
    known = (*stores, Subset, ConcatDataset, StackDataset)
    return all(type(part) in known for part in nested_datasets(dataset))


def nested_datasets(dataset: Any) -> Iterator[Any]:
    """Yield `dataset` and every dataset inside its Subsets, ConcatDatasets and StackDatasets."""
    yield dataset
    parts: Iterable[Any] = ()
    if isinstance(dataset, Subset):
        parts = [dataset.dataset]
    elif isinstance(dataset, ConcatDataset | StackDataset):
        parts = dataset.datasets
    for part in parts.values() if isinstance(parts, dict) else parts:
        yield from nested_datasets(part)
