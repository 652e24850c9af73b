"""The data loader: its arguments, its epochs and its state."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from distrt._backends.cuda import gpu_count
from distrt._core.random import Generator
from distrt._core.tensor import Tensor
from distrt._layout.layout import parse_layout
from distrt._layout.placement import Placement
from distrt._layout.sbp import B, Sbp, split
from distrt._layout.world import world
from distrt.utils.data._collate import default_collate, default_convert
from distrt.utils.data._datasets import IterableDataset, TensorDataset, nested_datasets
from distrt.utils.data._epoch_checks import agreed_seed, warn_if_repeating
from distrt.utils.data._fake import FakeLoaderIterator
from distrt.utils.data._index_jobs import sampler_of, seed_sources
from distrt.utils.data._iterator import LoaderIterator, Workers, refuse_in_graph
from distrt.utils.data._progress import Conditions, Progress, from_state_dict, to_state_dict
from distrt.utils.data._rng import check_generator, derive
from distrt.utils.data._samplers import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    batch_count,
    count_argument,
)

T_co = TypeVar("T_co", covariant=True)

_OP = "DataLoader"
#: Attributes that cannot be changed after construction, because others are derived from them.
_FIXED = frozenset(
    {"dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers"}
    | {"placement", "sbp"}
)


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(f"{_OP}: {problem}")


class DataLoader(Generic[T_co]):
    """Iterate over a dataset in batches, of local tensors or of global ones.

    The order, and the random numbers that the dataset draws, depend only on the epoch and on the
    seed that `generator`, or else `flow.manual_seed`, was given before the first iteration. Use
    `state_dict` and `load_state_dict` to resume in the middle of an epoch.

    The arguments that are not listed here are PyTorch's.

    Args:
        batch_size: The number of samples in a batch. With a placement, it counts all ranks.
        placement: If given, batches are made of global tensors on it, and each rank loads only
            the samples that it holds. All ranks must then make the same loader, over the whole
            dataset, and iterate over it together.
        sbp: How each tensor of a batch is laid out on `placement`. The default is `split(0)` on
            the first mesh axis and `broadcast` on the others. A tensor that lacks the split
            dimension is broadcast.

    Raises:
        ValueError: If arguments conflict, `sbp` has `partial_sum`, or a placement is combined with
            a `DistributedSampler` or a dataset of global tensors.
        RuntimeError: During iteration with a placement, on every rank, if the ranks disagree about
            the samples or if their batches cannot be concatenated along dimension 0.

    Example:
        >>> loader = flow.utils.data.DataLoader(range(5), 2, placement=flow.placement.all("cpu"))
        >>> [batch.tolist() for batch in loader]
        [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        placement: Placement | None = None,
        sbp: Sbp | Sequence[Sbp] | None = None,
    ) -> None:
        check_generator(_OP, generator)
        self.dataset = dataset
        self.generator = generator
        self._is_stream = isinstance(dataset, IterableDataset)
        self._is_batched = batch_size is not None or batch_sampler is not None
        self._set_order(batch_size, shuffle, sampler, batch_sampler, drop_last)
        self.collate_fn = collate_fn or (default_collate if self._is_batched else default_convert)

        self.num_workers = count_argument(_OP, "num_workers", num_workers, least=0)
        self.prefetch_factor = 2 if num_workers and prefetch_factor is None else prefetch_factor
        self.persistent_workers = persistent_workers
        self.timeout = timeout
        self.worker_init_fn = worker_init_fn
        self.multiprocessing_context = multiprocessing_context
        self.pin_memory = pin_memory
        self.pin_memory_device = pin_memory_device
        #: Batches come in order either way, which `in_order=False` also allows.
        self.in_order = in_order
        self._check_workers()
        self._set_layout(placement, sbp)
        self._check_dataset()

        #: Fixed by the first iteration, or by a saved state.
        self._seed: int | None = None
        self._progress = Progress()
        #: Whether an iteration has begun at `_progress`, so that the next one is a new epoch.
        self._has_begun = False
        self._kept_workers: Workers | None = None

    def _set_order(
        self, batch_size: int | None, shuffle: Any, sampler: Any, batches: Any, drop_last: bool
    ) -> None:
        if self._is_stream:
            _require(
                not shuffle and sampler is None and batches is None,
                "an IterableDataset has its own order, so it takes no shuffle, sampler or "
                "batch_sampler.",
            )
        elif not hasattr(self.dataset, "__getitem__"):
            raise TypeError(
                f"{_OP}: a {type(self.dataset).__name__} is not a dataset. Define __len__ and "
                "__getitem__, or subclass IterableDataset."
            )
        _require(sampler is None or not shuffle, "pass either a sampler or shuffle=True, not both.")
        if batches is not None:
            _require(
                batch_size == 1 and not shuffle and sampler is None and not drop_last,
                "a batch_sampler takes the place of batch_size, shuffle, sampler and drop_last.",
            )
            batch_size = None
        elif batch_size is None:
            _require(not drop_last, "batch_size=None makes no batches, so drop_last cannot apply.")
        else:
            batch_size = count_argument(_OP, "batch_size", batch_size)
        if shuffle:
            sampler = RandomSampler(self.dataset, generator=self.generator)
        elif sampler is None and not self._is_stream:
            sampler = SequentialSampler(self.dataset)
        if batch_size is not None and not self._is_stream:
            batches = BatchSampler(sampler, batch_size, drop_last)
        self.batch_size = batch_size
        self.drop_last = drop_last
        self.sampler: Any = sampler
        self.batch_sampler: Any = batches

    def _check_workers(self) -> None:
        _require(self.timeout >= 0, f"timeout must not be negative, but is {self.timeout}.")
        _require(
            self.pin_memory_device in ("", "cuda"),
            f'memory can be pinned only for "cuda", not for {self.pin_memory_device!r}.',
        )
        if self.num_workers:
            count_argument(_OP, "prefetch_factor", self.prefetch_factor)
        else:
            for name in ("prefetch_factor", "multiprocessing_context"):
                _require(getattr(self, name) is None, f"{name} needs num_workers > 0.")
            for name in ("persistent_workers", "timeout"):
                _require(not getattr(self, name), f"{name} needs num_workers > 0.")
        if self.pin_memory and not gpu_count():
            warnings.warn(f"{_OP}: there is no GPU, so no memory is pinned.", stacklevel=3)

    def _set_layout(self, placement: Placement | None, sbp: Sbp | Sequence[Sbp] | None) -> None:
        self.placement = placement
        self.sbp: tuple[Sbp, ...] | None = None
        if placement is not None or sbp is not None:
            if sbp is None and isinstance(placement, Placement):
                sbp = [split(0)] + [B] * (len(placement._shape) - 1)
            layout = parse_layout(_OP, placement, sbp, None)
            self.sbp = layout.sbp
            _require(not layout.is_partial, "a batch is split or broadcast, not partial_sum.")
            _require(
                not isinstance(sampler_of(self), DistributedSampler),
                "with a placement the loader shares out the samples itself. Replace the "
                "DistributedSampler with shuffle=True, and make batch_size the global size.",
            )

    def _check_dataset(self) -> None:
        if self.placement is None and not self.num_workers:
            return
        for part in nested_datasets(self.dataset):
            tensors = part.tensors if isinstance(part, TensorDataset) else [part]
            _require(
                not any(isinstance(each, Tensor) and each.is_global for each in tensors),
                "with a placement or workers, the dataset must hold local tensors, since "
                "indexing a global one communicates.",
            )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_progress" in vars(self):
            raise ValueError(f"{_OP}: {name} cannot be changed. Make a new loader.")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "_kept_workers": None,
            "_progress": dataclasses.replace(self._progress),
        }

    @property
    def _pins(self) -> bool:
        is_for_gpu = self.placement is not None and self.placement.type == "cuda"
        return (self.pin_memory or is_for_gpu) and gpu_count() > 0

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        if self._is_stream:
            return batch_count(len(self.dataset), self.batch_size or 1, self.drop_last)
        return len(self.sampler if self.batch_sampler is None else self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        refuse_in_graph()
        progress = Progress(self._progress.epoch + 1) if self._has_begun else self._progress
        seed = self._own_seed() if self.placement is None else agreed_seed(self, progress)
        if self._seed is None:
            warn_if_repeating(self, seed, progress.epoch)
        iteration = (FakeLoaderIterator if world.is_fake else LoaderIterator)(self, seed, progress)
        self._seed, self._progress, self._has_begun = seed, progress, True
        return iteration

    def _own_seed(self) -> int:
        if self._seed is not None:
            return self._seed
        seeds = [each.initial_seed() for each in seed_sources(self)]
        return seeds[0] if len(seeds) == 1 else derive(*seeds)

    def _end_epoch(self, progress: Progress) -> None:
        if progress is self._progress:
            self._progress, self._has_begun = Progress(progress.epoch + 1), False

    def _conditions(self) -> Conditions:
        if self._is_stream:
            return Conditions(None, self.batch_size, max(self.num_workers, 1))
        return Conditions(
            len(self.dataset) if hasattr(self.dataset, "__len__") else None, None, None
        )

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iteration. Without this call, epochs count up from 0.

        If a state from the middle of that epoch has just been loaded, it still resumes there.

        Args:
            epoch: The epoch's number, which together with the seed decides the order.

        Raises:
            ValueError: If `epoch` is not an integer of at least 0.

        Example:
            >>> loader = flow.utils.data.DataLoader(range(9), batch_size=9, shuffle=True)
            >>> first = next(iter(loader)).tolist()
            >>> loader.set_epoch(0)
            >>> next(iter(loader)).tolist() == first
            True
        """
        epoch = count_argument(f"{_OP}.set_epoch", "epoch", epoch, least=0)
        if self._has_begun or epoch != self._progress.epoch:
            self._progress, self._has_begun = Progress(epoch), False

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's position, just after the last batch that it yielded.

        Prefetched batches do not count. This never communicates.

        Returns:
            A dict of plain values, which `load_state_dict` accepts.

        Example:
            >>> loader = flow.utils.data.DataLoader(range(5), batch_size=2)
            >>> _ = next(iter(loader))
            >>> loader.state_dict()["samples"]
            2
        """
        is_shared = self.placement is not None or world.size == 1
        return to_state_dict(self._own_seed(), is_shared, self._progress, self._conditions())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iteration resume from a saved position, on any number of ranks.

        Args:
            state_dict: The result of `state_dict()`.

        Raises:
            TypeError: If `state_dict` is not a mapping.
            ValueError: If it is malformed or of another version. Also if it is from the middle of
                an epoch, and the dataset's length has changed since or, for an iterable dataset,
                the batch size or the number of workers.

        Example:
            >>> loader = flow.utils.data.DataLoader(range(5), batch_size=2)
            >>> _ = next(iter(loader))
            >>> resumed = flow.utils.data.DataLoader(range(5), batch_size=2)
            >>> resumed.load_state_dict(loader.state_dict())
            >>> [batch.tolist() for batch in resumed]
            [[2, 3], [4]]
        """
        self._seed, self._progress = from_state_dict(state_dict, self._conditions())
        self._has_begun = False
