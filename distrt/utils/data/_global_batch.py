"""Assembles the ranks' local batches into one batch of global tensors.

The ranks all-gather only metadata. Each then wraps its own arrays as shards, so data moves only if
a `collate_fn` made unbalanced pieces, or if replicas differ.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from distrt._backends import backend_for
from distrt._core.distributed.local_global import global_to_global, local_to_global
from distrt._core.tensor import Tensor, wrap
from distrt._core.tensor.views import refresh
from distrt._layout import dtypes
from distrt._layout.boxes import whole_box, within
from distrt._layout.layout import Layout
from distrt._layout.sbp import B
from distrt._layout.spec import Spec, make_spec
from distrt._layout.world import world
from distrt._ops.pinned_memory import upload_mode
from distrt.utils.data._collate import host_tensor, is_plain
from distrt.utils.data._fetcher import LocalBatch, ShardCoords
from distrt.utils.data._pytree_spec import (
    Path,
    TensorField,
    TreeSpec,
    flatten_batch,
    name_of,
    summary,
    unflatten_batch,
)
from distrt.utils.data._rng import fingerprint


class BatchMetadata(NamedTuple):
    """What a rank of the placement tells all others about a batch."""

    #: These two come from the `LocalBatch`. The count is 0 at the end of the epoch.
    count: int  # type: ignore[assignment]
    source: int
    #: None on a rank without samples.
    tree: TreeSpec | None
    #: These two come from the `LocalBatch` too.
    common: int | None = None
    is_unrepeatable: bool = False


class BatchAssembler:
    """For each batch, call `report`, all-gather the results, then `agreed_count` and `join`."""

    def __init__(self, layout: Layout, is_batched: bool, is_default: bool) -> None:
        """`is_default` tells whether `default_collate` makes the batches."""
        assert layout.placement is not None
        self.layout = layout
        self._placement = layout.placement
        self._is_default = is_default
        #: The layout of the data as loaded. Ranks can divide only dimension 0, the samples.
        self._loaded = layout.with_sbp(
            [entry if entry._dim == 0 and is_batched else B for entry in layout.sbp]
        )
        self._is_split = any(entry is not B for entry in self._loaded.sbp)
        self._coords = {rank: self._coords_of(rank) for rank in self._placement._ranks}
        self._has_replicas = len(set(self._coords.values())) < len(self._coords)
        #: None outside the placement.
        self.coords = self._coords.get(world.rank)

    def _coords_of(self, rank: int) -> ShardCoords:
        axes = zip(
            self._loaded.sbp,
            self.layout.mesh_shape,
            self._placement._coordinates[rank],
            strict=True,
        )
        return tuple((parts, index) for entry, parts, index in axes if entry is not B)

    def report(self, loaded: LocalBatch | None) -> tuple[BatchMetadata, dict[Path, Any]]:
        """Return the metadata to all-gather, and the batch's fields for `join`."""
        if loaded is None:
            return BatchMetadata(0, 0, None), {}
        tree: TreeSpec | None = None
        values: dict[Path, Any] = {}
        if loaded.rows:
            tree, values = flatten_batch(loaded.batch, self._describe, self._is_default)
        return BatchMetadata(
            loaded.count, loaded.source, tree, loaded.common, loaded.is_unrepeatable
        ), values

    def _describe(self, tensor: Tensor) -> TensorField:
        if tensor.is_global:
            raise RuntimeError(
                "DataLoader: with a placement, samples must be made of local tensors, but one "
                f"holds {tensor._spec}. The loader makes them global."
            )
        checksum = fingerprint(tensor) if self._has_replicas else 0
        return TensorField(tensor._spec.shape, tensor.dtype._name, is_plain(tensor), checksum)

    def agreed_count(self, reports: list[BatchMetadata]) -> int:
        """The number of samples in the batch, or 0 at the end of the epoch."""
        first, *others = self._placement._ranks
        count, source = reports[first][:2]
        for rank in others:
            if reports[rank][:2] != (count, source):
                other = reports[rank].count
                found = "other samples" if other == count else f"{other} samples, not {count},"
                raise RuntimeError(
                    f"DataLoader: rank {rank} has {found} in this batch, compared with rank "
                    f"{first}. With a placement, the sampler or the iterable dataset must give "
                    "every rank the same samples, and the loader shares them out. Do not divide "
                    "them by rank, and seed any random generator of your own alike on all ranks."
                )
        return count

    def join(self, reports: list[BatchMetadata], values: dict[Path, Any], lineage: int) -> Any:
        """Return the global batch. Any error is raised on every rank."""
        trees = {
            rank: tree
            for rank in self._placement._ranks
            if (tree := reports[rank].tree) is not None
        }
        _require_one_structure(trees)

        def make(path: Path) -> Tensor:
            fields: Any = {rank: tree[path] for rank, tree in trees.items()}
            return self._global(path, fields, values.get(path), hash((lineage, next(numbers))))

        first = next(iter(trees.values()))
        numbers = iter(range(len(first)))
        return unflatten_batch(first, values, make)

    def _global(
        self, path: Path, fields: dict[int, TensorField], own: Tensor | None, lineage: int
    ) -> Tensor:
        shape = self._global_shape(path, fields)
        dtype = dtypes.from_name(next(iter(fields.values())).dtype)
        spec = make_spec(shape, dtype, layout_for(self.layout, len(shape)))
        if self._needs_no_transfer(shape, fields):
            return wrap(None if spec.box is None else self._shard(spec, own), spec, lineage)
        if own is None:
            own = host_tensor(np.empty((0, *shape[1:]), dtype._numpy))
        joined = local_to_global(own, self._placement, self._loaded.sbp, copy=True)
        return global_to_global(joined, sbp=spec.layout.sbp)

    def _global_shape(self, path: Path, fields: dict[int, TensorField]) -> tuple[int, ...]:
        first, shape = next((rank, field.shape) for rank, field in fields.items())
        pieces: dict[ShardCoords, tuple[int, ...]] = {}
        for rank, field in fields.items():
            if self._is_split and not field.shape:
                raise RuntimeError(
                    f"DataLoader: {name_of(path)} has no dimension 0 along which to join the "
                    "ranks' samples. Return one value per sample from collate_fn, or a number, "
                    "which stays local."
                )
            replica = pieces.setdefault(self._coords[rank], field.shape)
            if field.shape[1:] != shape[1:] or field.shape != replica:
                raise RuntimeError(
                    f"DataLoader: {name_of(path)} has the shape {shape} on rank {first} and "
                    f"{field.shape} on rank {rank}. Each rank collates only its own samples, so "
                    "pad to a fixed size, and not to the largest in the batch. Or pass "
                    "sbp=flow.sbp.broadcast, with which every rank collates all samples."
                )
        return (sum(piece[0] for piece in pieces.values()), *shape[1:]) if self._is_split else shape

    def _needs_no_transfer(self, shape: tuple[int, ...], fields: dict[int, TensorField]) -> bool:
        """Whether every rank has the rows that it is to hold, and replicas have equal values."""
        checksums: dict[ShardCoords, int] = {}
        for rank, field in fields.items():
            checksum = checksums.setdefault(self._coords[rank], field.checksum)
            if not field.is_plain or field.checksum != checksum:
                return False
        if not self._is_split:
            return True
        rows = [fields[rank].shape[0] if rank in fields else 0 for rank in self._placement._ranks]
        return rows == _balanced_rows(self._loaded, shape[0])

    def _shard(self, spec: Spec, own: Tensor | None) -> Any:
        assert spec.box is not None and spec.local_shape is not None
        backend = backend_for(spec.layout.device)
        if own is None:
            return backend.empty(spec.local_shape, spec.dtype)
        array = refresh(own)._data
        if array.shape != spec.local_shape:
            held = self._loaded.box(spec.shape, world.rank) or whole_box(spec.shape)
            array = array[within(spec.box, held)]
        if backend.on_host:
            # Copy after a user's `collate_fn`, whose result may alias the dataset or another field.
            return np.array(array, order="C", copy=None if self._is_default else True)
        with upload_mode(non_blocking=self._is_default):
            return backend.from_host(array)


@functools.lru_cache(maxsize=64)
def layout_for(layout: Layout, ndim: int) -> Layout:
    """A field is broadcast where it lacks the dimension that the sbp splits."""
    return layout.with_sbp([B if (entry._dim or 0) >= ndim else entry for entry in layout.sbp])


@functools.lru_cache(maxsize=64)
def _balanced_rows(layout: Layout, count: int) -> list[int]:
    assert layout.placement is not None
    boxes = [layout.box((count,), rank) for rank in layout.placement._ranks]
    return [len(box[0]) for box in boxes if box is not None]


def _require_one_structure(trees: dict[int, TreeSpec]) -> None:
    (first, model), *others = trees.items()
    for rank, tree in others:
        if tree == model:
            continue
        for path, node in model.items():
            expected, found = summary(node), summary(tree.get(path))
            if expected != found:
                raise RuntimeError(
                    f"DataLoader: {name_of(path)} is {expected} on rank {first} and {found} on "
                    f"rank {rank}. All samples must have the same fields and dtypes."
                )
