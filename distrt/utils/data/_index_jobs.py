"""Turns a loader's sampler into the jobs of one epoch. Every rank runs the whole sampler."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from distrt._core.random import Generator, default_generator
from distrt._core.tensor import Tensor
from distrt._layout.world import world
from distrt.utils.data._datasets import only_looks_up
from distrt.utils.data._fetcher import IndexJob, ShardCoords, own_rows, plain_modes
from distrt.utils.data._progress import Progress
from distrt.utils.data._rng import PrivateRngs, derive, fingerprint
from distrt.utils.data._samplers import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    grouped,
)

if TYPE_CHECKING:
    from distrt.utils.data._loader import DataLoader

_MOST_COMPARED = 8
#: Samplers that make no draws from the global RNGs after `__iter__` has returned.
_SELF_CONTAINED = (
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    list,
    range,
    tuple,
)


def sampler_of(loader: DataLoader[Any]) -> Any:
    """The sampler of single indices, or the batch sampler itself if it does not expose one."""
    batches = loader.batch_sampler
    return loader.sampler if batches is None else getattr(batches, "sampler", batches)


def seed_sources(loader: DataLoader[Any]) -> list[Generator]:
    """The generators of the loader and of its nested samplers, or else the default one."""
    owners: list[Any] = [loader]
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while sampler is not None and not any(sampler is owner for owner in owners):
        owners.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    found = [getattr(owner, "generator", None) for owner in owners]
    generators = dict.fromkeys(each for each in found if isinstance(each, Generator))
    return list(generators) or [default_generator]


def replicas_of(loader: DataLoader[Any]) -> int:
    """The number of ranks among which a DistributedSampler divides the epoch, or else 1."""
    sampler = sampler_of(loader)
    return sampler.num_replicas if type(sampler) is DistributedSampler else 1


class _Keys:
    """Gives each sample an RNG key, from its index and how often that index has occurred before."""

    def __init__(self, sampler: Any) -> None:
        kind = type(sampler)
        self._are_unique = kind in (SequentialSampler, DistributedSampler) or (
            kind is RandomSampler
            and not sampler.replacement
            and len(sampler) <= len(sampler.data_source)
        )
        self._seen: collections.Counter[int] = collections.Counter()
        #: A checksum of all keys so far. It does not depend on their order or batching.
        self.checksum = 0

    def of(self, indices: Sequence[Any]) -> list[int]:
        keys = list(indices) if self._are_unique else self._numbered(indices)
        # Plain sums of small numbers would often agree by chance.
        self.checksum = (self.checksum + sum([(key + 1) ** 3 for key in keys])) % 2**63
        return keys

    def _numbered(self, indices: Sequence[Any]) -> list[int]:
        keys = []
        for key in map(fingerprint, indices):
            repeats = self._seen[key]
            self._seen[key] += 1
            keys.append(derive(key, repeats) if repeats else key)
        return keys

    def skip(self, groups: Iterator[Sequence[Any]]) -> None:
        for group in groups:
            self.of(group)


def index_jobs(
    loader: DataLoader[Any], seed: int, start: Progress, coords: ShardCoords | None
) -> Iterator[IndexJob]:
    """The jobs after `start`. `coords` is None on a rank that loads nothing."""
    batches, sampler = loader.batch_sampler, sampler_of(loader)
    is_regular = batches is None or type(batches) is BatchSampler
    rngs: contextlib.AbstractContextManager[None]
    rngs = PrivateRngs(derive(seed, start.epoch, "order"), seed_sources(loader))
    keys = _Keys(sampler if is_regular else None)
    with rngs, plain_modes():
        if is_regular:
            size, drop_last = (
                (1, False) if batches is None else (batches.batch_size, batches.drop_last)
            )
            groups = grouped(_indices_after(sampler, start.samples, keys), size, drop_last)
        else:
            groups = map(_as_list, batches)
            keys.skip(itertools.islice(groups, start.batches))
    is_shared_anew = is_regular and type(sampler) is DistributedSampler
    if not is_shared_anew and start.checksum not in (None, keys.checksum):
        raise RuntimeError(
            f"DataLoader: cannot resume epoch {start.epoch}, because the sampler now begins it "
            "with other samples than were handed out, so some would be lost and some repeated. "
            "A sampler must repeat its order: let it draw from random, np.random or distrt, and "
            f"not depend on the number of ranks. Or go on with set_epoch({start.epoch + 1})."
        )
    if is_regular and type(sampler) in _SELF_CONTAINED:
        rngs = contextlib.nullcontext()

    sample_seed = derive(seed, start.epoch, "samples")
    # Ranks that share out a batch compare samples of the first: only one, if the user's code runs.
    is_shared_out = not world.is_fake and any(parts > 1 for parts, _ in coords or ())
    compared = (_MOST_COMPARED if only_looks_up(loader.dataset) else 1) if is_shared_out else 0
    while True:
        with rngs, plain_modes():
            group = next(groups, None)
        if group is None:
            return
        rows = slice(0) if coords is None else own_rows(len(group), coords)
        all_keys = keys.of(group)
        source = hash(tuple(all_keys))
        common, compared = list(zip(group[:compared], all_keys, strict=False)), 0
        yield IndexJob(
            sample_seed, group[rows], all_keys[rows], len(group), source, keys.checksum, common
        )


def _indices_after(sampler: Any, done: int, keys: _Keys) -> Iterator[Any]:
    if type(sampler) is DistributedSampler:
        return sampler._after(done)
    indices = iter(sampler.tolist() if isinstance(sampler, Tensor) else sampler)
    keys.skip(grouped(itertools.islice(indices, done), 4096, False))
    return indices


def _as_list(indices: Any) -> list[Any]:
    group = indices.tolist() if isinstance(indices, Tensor) else list(indices)
    if not group:
        raise ValueError("DataLoader: the batch_sampler gave a batch with no indices.")
    return group
