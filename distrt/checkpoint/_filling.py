"""Reads stored tensors into the program's own, some of which may share memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from distrt._backends import Array, backend_for
from distrt._core.tensor import Tensor
from distrt._core.tensor.mutation import overwrite
from distrt._core.tensor.views import refresh
from distrt._layout.sbp import P
from distrt._layout.world import world
from distrt.checkpoint._collective import collective_step
from distrt.checkpoint._documents import checksum
from distrt.checkpoint._files import bytes_of
from distrt.checkpoint._grid import packed
from distrt.checkpoint._load_plan import OP, ReadItem
from distrt.checkpoint._reader import Reader


def read_item(reader: Reader, item: ReadItem, shard: Array) -> None:
    spec = item.target._spec
    assert spec.box is not None
    backend = backend_for(spec.layout.device)
    if spec.layout.is_first(P, world.rank):
        reader.fill(item.stored, spec.box, backend, shard)
    else:
        backend.bind(shard.fill)(0)


def fill_in_place(reader: Reader, items: Sequence[ReadItem]) -> None:
    """Overwrite the program's tensors.

    Writing to a view may communicate, so a rank whose read fails still visits every item.
    """
    errors: list[Exception] = []
    sources: dict[int, str] = {}

    def read(item: ReadItem, shard: Array) -> None:
        if errors or sources.get(id(shard)) == item.stored.name:
            return
        try:
            read_item(reader, item, shard)
        except (OSError, RuntimeError) as error:
            errors.append(error)
        if item.target._view is None:
            sources[id(shard)] = item.stored.name

    for item in items:
        overwrite(OP, item.target, functools.partial(read, item))
    if errors:
        raise errors[0]


def require_consistent(reader: Reader, items: Sequence[ReadItem]) -> None:
    """Raise unless tensors that share memory can all hold their saved values at once.

    Views may overlap in any way and on any rank, so this tries it, and puts the old values back.
    """
    before = [_copy_of(item.target) for item in items]

    def overwritten(order: Sequence[ReadItem]) -> list[int]:
        """Fill the tensors in `order`. Returns the items that then lack their saved values."""
        with collective_step(OP, "filling tensors that share memory"):
            fill_in_place(reader, order)
        shards = [refresh(item.target)._data for item in items]
        with collective_step(OP, "comparing tensors that share memory") as step:
            step.report = [
                position
                for position, (item, shard) in enumerate(zip(items, shards, strict=True))
                if shard is not None and not _holds_saved_values(reader, item, shard)
            ]
        return sorted(set().union(*step.reports))

    try:
        if lost := overwritten(items):
            # Whatever overwrote this item is still intact, and loses its values to it in turn.
            first = items[lost[-1]]
            second = items[max(overwritten([first]), default=-1)]
            raise RuntimeError(
                f"{OP}: {first.name} and {second.name} share memory, but were saved with different "
                "values. Give one of them tensors of its own, such as clones."
            )
    finally:
        for item, old in zip(items, before, strict=True):
            overwrite(OP, item.target, functools.partial(_restore, item.target, old))


def _copy_of(tensor: Tensor) -> Array:
    shard = refresh(tensor)._data
    return None if shard is None else backend_for(tensor._spec.layout.device).bind(shard.copy)()


def _restore(tensor: Tensor, old: Array, shard: Array) -> None:
    backend_for(tensor._spec.layout.device).copy_each([shard], [old])


def _holds_saved_values(reader: Reader, item: ReadItem, shard: Array) -> bool:
    backend = backend_for(item.target._spec.layout.device)
    saved = backend.empty(shard.shape, item.target.dtype)
    read_item(reader, item, saved)
    return checksum(bytes_of(packed(backend, saved))) == checksum(bytes_of(packed(backend, shard)))
