"""The checks as an epoch starts: the ranks' loaders and data agree, and the shuffle is new."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from distrt._core.random import Generator
from distrt.checkpoint._collective import collective_step
from distrt.utils.data._datasets import Subset, nested_datasets
from distrt.utils.data._global_batch import BatchMetadata
from distrt.utils.data._index_jobs import sampler_of, seed_sources
from distrt.utils.data._progress import Progress
from distrt.utils.data._rng import fingerprint
from distrt.utils.data._samplers import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

if TYPE_CHECKING:
    from distrt.utils.data._loader import DataLoader

_OP = "DataLoader"
_SUBSETS = "subsets"


class _ShuffleHistory:
    """The first order of every loader that a generator has served since it was last seeded."""

    def __init__(self) -> None:
        self._orders: weakref.WeakKeyDictionary[Generator, tuple[int, set[object]]]
        self._orders = weakref.WeakKeyDictionary()

    def of(self, generator: Generator) -> set[object]:
        restarts, orders = self._orders.get(generator, (None, set()))
        if restarts != generator._restarts:
            orders = set()
            self._orders[generator] = generator._restarts, orders
        return orders


_history = _ShuffleHistory()


def agreed_seed(loader: DataLoader[Any], progress: Progress) -> int:
    """Return rank 0's seed. Raise on every rank unless all are about to load the same batches."""
    with collective_step(_OP, "beginning an epoch") as step:
        subsets = [part for part in nested_datasets(loader.dataset) if isinstance(part, Subset)]
        conditions = loader._conditions()
        facts = {
            "placement and sbp": f"{loader.sbp} on {loader.placement}",
            "batch size": loader.batch_size,
            "epoch and number of batches handed out": (progress.epoch, progress.batches),
            "number of samples": conditions.dataset_length,
            "number of workers": conditions.streams,
            _SUBSETS: fingerprint([part.indices for part in subsets]),
        }
        step.report = (loader._own_seed(), facts)
    seed, first = step.reports[0]
    for rank, (_, facts) in enumerate(step.reports):
        for name, value in facts.items():
            if value != first[name]:
                raise RuntimeError(_difference(name, first[name], value, rank))
    return seed


def _difference(name: str, first: object, other: object, rank: int) -> str:
    if name == _SUBSETS:
        return (
            f"{_OP}: the dataset is one Subset on rank 0 and another on rank {rank}. Seed all "
            "ranks alike before random_split, or pass it generator=flow.Generator().manual_seed(0)."
        )
    return (
        f"{_OP}: the {name} is {first} on rank 0 and {other} on rank {rank}. With a placement, all "
        "ranks make the same loader over the whole dataset, and iterate over it together."
    )


def warn_if_datasets_differ(reports: Sequence[BatchMetadata]) -> None:
    """Warn if the ranks have read different values at the same index.

    A dataset with a random generator of its own differs from itself too, which proves nothing.
    """
    found = {rank: each.common for rank, each in enumerate(reports) if each.common is not None}
    if len(set(found.values())) < 2 or any(report.is_unrepeatable for report in reports):
        return
    first = min(found)
    other = next(rank for rank in found if found[rank] != found[first])
    warnings.warn(
        f"{_OP}: the ranks' datasets differ: ranks {first} and {other} have different samples at "
        "the same index, so an epoch may repeat some samples and miss others. With a placement, "
        "all ranks need the whole dataset in the same order, and the loader shares it out. Sort "
        "lists of files, and shuffle with shuffle=True or with the same seed on all ranks.",
        stacklevel=5,
    )


def warn_if_repeating(loader: DataLoader[Any], seed: int, epoch: int) -> None:
    """Warn if a new loader shuffles exactly as an earlier one did. PyTorch's would reshuffle."""
    sampler = sampler_of(loader)
    if type(sampler) not in (RandomSampler, SubsetRandomSampler, WeightedRandomSampler):
        return
    orders = _history.of(seed_sources(loader)[0])
    order = (type(sampler), len(sampler), seed, epoch)
    if order in orders:
        warnings.warn(
            f"{_OP}: this loader shuffles exactly as an earlier one did, since the order depends "
            "on the seed and the epoch alone. For another order keep one loader for all epochs, "
            "call set_epoch(epoch), or pass generator=flow.Generator().manual_seed(n).",
            stacklevel=3,
        )
    orders.add(order)
