"""Plans a save: which rank writes each block of each tensor, and where in its shard file."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from distrt import _transport as transport
from distrt._backends import backend_for
from distrt._core.tensor import Tensor
from distrt._core.tensor.host import HostArray
from distrt._core.trace import events
from distrt._core.trace.origins import tracking
from distrt._layout.boxes import Box
from distrt._layout.dtypes import DType
from distrt._layout.sbp import P
from distrt._layout.spec import Spec
from distrt._layout.world import world
from distrt.checkpoint._folder import shard_name
from distrt.checkpoint._grid import Grid, make_grid, packed, part_of
from distrt.checkpoint._index import Block, ShardFile, StoredTensor

OP = "checkpoint.save"


class _WriteItem(NamedTuple):
    name: str
    dtype: DType
    grid: Grid
    #: For each block, the rank that writes it and the offset in that rank's file.
    places: dict[int, tuple[int, int]]


class SavePlan:
    """Gives each block to the holder with least to write. It keeps no tensor alive."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._items: list[_WriteItem] = []
        #: The size of each rank's file.
        self.sizes = [0] * world.size
        for name, tensor in sorted(tensors.items()):
            spec = tensor._spec
            grid = make_grid(spec.shape, spec.dtype.itemsize, spec.layout)
            places = {}
            for box, ranks in _holders(spec).items():
                for number, block in grid.blocks(box):
                    writer = min(ranks, key=self.sizes.__getitem__)
                    places[number] = (writer, self.sizes[writer])
                    self.sizes[writer] += math.prod(map(len, block)) * spec.dtype.itemsize
            self._items.append(_WriteItem(name, spec.dtype, grid, places))
        #: The ranks that have a file.
        self.writers = [rank for rank, size in enumerate(self.sizes) if size]

    def own_blocks(self, tensors: Mapping[str, Tensor]) -> Iterator[HostArray]:
        """The contents of this rank's file. This communicates if a tensor is a partial sum."""
        for item in self._items:
            yield from _own_blocks(item, tensors[item.name])

    def listing(
        self, token: str, checksums: Mapping[int, Sequence[str]]
    ) -> tuple[list[StoredTensor], list[ShardFile]]:
        """The index's tensors and files, given the checksums of the blocks of each writer."""
        file_of = {rank: number for number, rank in enumerate(self.writers)}
        remaining = {rank: iter(listed) for rank, listed in checksums.items()}
        tensors = []
        for name, dtype, grid, places in self._items:
            blocks = [
                Block(file_of[rank], offset, next(remaining[rank]))
                for _, (rank, offset) in sorted(places.items())
            ]
            tensors.append(StoredTensor(name, dtype, grid, blocks))
        files = [ShardFile(shard_name(token, rank), self.sizes[rank]) for rank in self.writers]
        return tensors, files


def _holders(spec: Spec) -> dict[Box, list[int]]:
    placement = spec.layout.placement
    holders: dict[Box, list[int]] = {}
    # Copies of a local tensor may differ, so one rank writes all of it.
    for rank in (0,) if placement is None else placement._ranks:
        box = spec.layout.box(spec.shape, rank)
        assert box is not None
        holders.setdefault(box, []).append(rank)
    return holders


def _own_blocks(work: _WriteItem, tensor: Tensor) -> Iterator[HostArray]:
    """The blocks that this rank writes. Partial sums are added up a block at a time."""
    spec = tensor._spec
    if spec.box is None:
        return
    backend, placement = backend_for(spec.layout.device), spec.layout.placement
    group = None
    if placement is not None and spec.layout.is_partial:
        axes = [axis for axis, entry in enumerate(spec.layout.sbp) if entry is P]
        group = transport.group(placement._ranks_along(axes, placement._coordinates[world.rank]))
    for number, block in work.grid.blocks(spec.box):
        writer, _ = work.places[number]
        values = part_of(tensor._data, spec.box, block)
        if group is not None and writer in group.ranks:
            descriptor = transport.CollectiveDescriptor(f"{OP}: adding up {spec}")
            addend = backend.bind(values.copy)(order="C")
            timing = events.UNTIMED
            if tracking.listeners:
                origin = events.explicit_origin(
                    OP, "a partial sum is added up before it is written"
                )
                sizes = addend.nbytes, addend.nbytes
                layouts = spec.layout, spec.layout.reduced()
                payload = events.Payload("all_reduce", *sizes, *layouts, group.ranks)
                timing = events.Timing(origin, payload, backend)
            with timing:
                values = transport.current.all_reduce(
                    group, descriptor, tensor._lineage, backend, addend
                )
        if writer == world.rank:
            yield packed(backend, values)
