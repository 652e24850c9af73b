"""Datasets, samplers and the data loader, with PyTorch's interface.

A batch passes through these modules, in this order:

    _loader        the arguments, the epoch count and the saved state
    _iterator      one epoch
    _index_jobs    the sampler's indices, as one job per batch
    _prefetcher    submits jobs ahead of time, to `_workers` or to this process
    _fetcher       reads and collates this rank's samples
    _global_batch  with a placement, turns the ranks' local batches into global tensors
"""

from distrt import _public_names
from distrt.utils.data import dataloader, dataset, distributed, sampler, transforms
from distrt.utils.data._collate import default_collate, default_convert
from distrt.utils.data._datasets import (
    ChainDataset,
    ConcatDataset,
    Dataset,
    IterableDataset,
    StackDataset,
    Subset,
    TensorDataset,
    random_split,
)
from distrt.utils.data._fetcher import get_worker_info
from distrt.utils.data._image_folder import ImageFolder
from distrt.utils.data._loader import DataLoader
from distrt.utils.data._samplers import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

__all__ = [
    "BatchSampler",
    "ChainDataset",
    "ConcatDataset",
    "DataLoader",
    "Dataset",
    "DistributedSampler",
    "ImageFolder",
    "IterableDataset",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "StackDataset",
    "Subset",
    "SubsetRandomSampler",
    "TensorDataset",
    "WeightedRandomSampler",
    "dataloader",
    "dataset",
    "default_collate",
    "default_convert",
    "distributed",
    "get_worker_info",
    "random_split",
    "sampler",
    "transforms",
]

# `import distrt` does not load this package, so it has not published these names.
_public_names.publish(__name__)
