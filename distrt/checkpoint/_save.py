"""`checkpoint.save`: each rank writes its blocks, and then rank 0 commits the index."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from distrt import _transport as transport
from distrt._backends import backend_for
from distrt._core.dispatch import deferred_errors
from distrt._core.random import default_generator
from distrt._core.tasks import refuse_while_recording
from distrt._core.tensor import Tensor
from distrt._core.tensor.host import HostArray
from distrt._core.trace import events
from distrt._core.trace.origins import explicit_transfers, tracking
from distrt._layout.boxes import Box
from distrt._layout.sbp import P
from distrt._layout.spec import Spec
from distrt._layout.world import world
from distrt.checkpoint._collective import (
    collective_step,
    consume_all,
    find_ties,
    require_same_tensors,
)
from distrt.checkpoint._documents import checksum, file_errors, require
from distrt.checkpoint._files import OutputFile, PathLike, bytes_of, path_argument, remove
from distrt.checkpoint._folder import Replacement, claim_name, shard_name
from distrt.checkpoint._grid import Grid, make_grid, packed, part_of
from distrt.checkpoint._index import INDEX_NAME, Block, ShardFile, StoredTensor, index_text
from distrt.checkpoint._random_state import RandomState
from distrt.checkpoint._storage import current_storage
from distrt.checkpoint._values import Encoder

_OP = "checkpoint.save"


class _WriteItem(NamedTuple):
    name: str
    tensor: Tensor
    grid: Grid
    #: For each block, the rank that writes it and the offset in that rank's file.
    places: dict[int, tuple[int, int]]


@explicit_transfers("saving or loading brings the values to where they are needed")
def save(path: PathLike, state: Mapping[Any, Any]) -> None:
    """Save `state` and the random state as a checkpoint. All ranks call it.

    Each rank writes its own shards of global tensors. Local tensors and plain values are taken
    from rank 0. A checkpoint that is already in the folder stays loadable until the new one is
    complete.

    Args:
        path: A folder on a file system that all ranks share. It is created if it is missing.
        state: A dict of tensors, plain values and objects that have a `state_dict()`, such as
            modules, optimizers and loaders. They may be nested in dicts, lists and tuples.

    Raises:
        TypeError: If `state` is not a dict, or holds a value that cannot be stored.
        RuntimeError: If the ranks pass different tensors or see different folders, if the folder
            holds other files and no checkpoint, or if another job is saving into it.
        OSError: If writing fails on any rank. Like the others, it is raised on every rank.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     flow.checkpoint.save(folder, {"model": flow.nn.Linear(2, 3), "step": 7})
        ...     flow.checkpoint.exists(folder)
        True
    """
    refuse_while_recording(_OP)
    deferred_errors.raise_pending()
    with collective_step(_OP, "collecting the state") as step:
        folder = path_argument(_OP, path)
        if not isinstance(state, Mapping):
            raise TypeError(
                f'{_OP}: the state must be a dict, such as {{"model": model}}, not '
                f"{type(state).__name__}."
            )
        encoder = Encoder(_OP, takes_objects=True)
        tree = encoder.encode(dict(state))
        step.report = default_generator._state
    if current_storage().save_in_memory(folder, state):
        return
    random = RandomState.of(step.reports)
    require_same_tensors(_OP, encoder.tensors)
    ties = find_ties(_OP, encoder.tensors)
    work, sizes = _assign_writers({n: t for n, t in encoder.tensors.items() if n not in ties})

    with Replacement(_OP, folder) as replacement:
        try:
            token = _begin(replacement, folder)
            checksums = _write_shards(folder / shard_name(token, world.rank), work, sizes)
            with collective_step(_OP, "writing the index") as step:
                if world.rank == 0:
                    tensors, files = _listing(token, work, sizes, checksums)
                    with file_errors(_OP, folder / INDEX_NAME):
                        text = index_text(tree, tensors, ties, files, random)
                    step.report = replacement.commit(text, files)
        except transport.DivergenceError:
            raise
        except Exception:
            with collective_step(_OP, "removing the unfinished files"):
                if world.rank == 0:
                    replacement.abandon()
            raise
        with collective_step(_OP, "removing the old files"):
            for name in step.reports[0][world.rank :: world.size]:
                remove(folder / name)


def _begin(replacement: Replacement, folder: Path) -> str:
    """Prepare the folder, check that all ranks see it, and return the token for file names."""
    with collective_step(_OP, "preparing the folder") as step:
        if world.rank == 0:
            replacement.begin()
            step.report = replacement.token
    token = step.reports[0]
    with collective_step(_OP, "finding the folder"), file_errors(_OP, folder):
        require(
            (folder / claim_name(token)).exists(),
            "it is not the folder that rank 0 sees. All ranks must name one folder, on a file "
            "system that they share",
        )
    return token


def _assign_writers(tensors: Mapping[str, Tensor]) -> tuple[list[_WriteItem], list[int]]:
    """Gives each block to the holder with least to write. Also returns each rank's bytes."""
    work, sizes = [], [0] * world.size
    for name, tensor in sorted(tensors.items()):
        spec = tensor._spec
        grid = make_grid(spec.shape, spec.dtype.itemsize, spec.layout)
        places = {}
        for box, ranks in _holders(spec).items():
            for number, block in grid.blocks(box):
                writer = min(ranks, key=sizes.__getitem__)
                places[number] = (writer, sizes[writer])
                sizes[writer] += math.prod(map(len, block)) * spec.dtype.itemsize
        work.append(_WriteItem(name, tensor, grid, places))
    return work, sizes


def _holders(spec: Spec) -> dict[Box, list[int]]:
    placement = spec.layout.placement
    holders: dict[Box, list[int]] = {}
    # Copies of a local tensor may differ, so one rank writes all of it.
    for rank in (0,) if placement is None else placement._ranks:
        box = spec.layout.box(spec.shape, rank)
        assert box is not None
        holders.setdefault(box, []).append(rank)
    return holders


def _write_shards(path: Path, work: Sequence[_WriteItem], sizes: Sequence[int]) -> list[list[str]]:
    """Write this rank's file, and return the checksums of the blocks in every rank's file."""
    checksums = []

    def write(blocks: Iterator[HostArray]) -> None:
        if sizes[world.rank]:
            with file_errors(_OP, path), OutputFile(path) as file:
                for block in blocks:
                    checksums.append(checksum(bytes_of(block)))
                    file.write(bytes_of(block))

    with collective_step(_OP, "writing the shards") as step:
        consume_all((block for item in work for block in _own_blocks(item)), write)
        step.report = checksums
    return step.reports


def _own_blocks(work: _WriteItem) -> Iterator[HostArray]:
    """The blocks that this rank writes. Partial sums are added up a block at a time."""
    tensor, spec = work.tensor, work.tensor._spec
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
            descriptor = transport.CollectiveDescriptor(f"{_OP}: adding up {spec}")
            addend = backend.bind(values.copy)(order="C")
            timing = events.UNTIMED
            if tracking.listeners:
                origin = events.explicit_origin(
                    _OP, "a partial sum is added up before it is written"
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


def _listing(
    token: str, work: Sequence[_WriteItem], sizes: Sequence[int], checksums: Sequence[Sequence[str]]
) -> tuple[list[StoredTensor], list[ShardFile]]:
    writers = [rank for rank, size in enumerate(sizes) if size]
    file_of = {rank: number for number, rank in enumerate(writers)}
    remaining = [iter(listed) for listed in checksums]
    tensors = []
    for name, tensor, grid, places in work:
        blocks = [
            Block(file_of[rank], offset, next(remaining[rank]))
            for _, (rank, offset) in sorted(places.items())
        ]
        tensors.append(StoredTensor(name, tensor.dtype, grid, blocks))
    return tensors, [ShardFile(shard_name(token, rank), sizes[rank]) for rank in writers]
