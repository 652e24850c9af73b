"""The `distrt checkpoint show` and `merge` commands. They run in one process."""

from __future__ import annotations

import dataclasses
import math
import os
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from distrt._backends import cpu_backend
from distrt._core.tensor.host import HostArray
from distrt._layout.boxes import box_shape, whole_box
from distrt.checkpoint import _safetensors as safetensors
from distrt.checkpoint._documents import file_errors, require
from distrt.checkpoint._grid import BLOCK_BYTES, make_grid
from distrt.checkpoint._index import INDEX_NAME, Index
from distrt.checkpoint._reader import Reader
from distrt.checkpoint._values import Encoder, Keys, Reference, children, dotted, leaves, mapped

#: The blocks of a tensor that was split by columns are read once for each slab that they cross.
_SLAB_BYTES = 4 * BLOCK_BYTES


def show(op: str, folder: Path, verify: bool) -> list[str]:
    """The lines of a summary, and then of a table of the values."""
    with Reader(op, folder) as reader:
        index = reader.index
        reader.check_files(range(len(index.files)))
        stored = {tensor.name: tensor for tensor in index.tensors.values()}.values()
        for tensor in stored if verify else ():
            reader.verify(tensor, whole_box(tensor.shape))
    elements = sum(math.prod(tensor.shape) for tensor in stored)
    rows = [row for key, value in index.state.items() for row in _rows(index, value, (key,))]
    width = max((len(name) for name, _ in rows), default=0)
    return [
        f"checkpoint: {folder}",
        f"format version: {index.version}, ranks: {len(index.random.ranks)}, "
        f"shard files: {len(index.files)}, checksums: {'right' if verify else 'not read'}",
        f"tensors: {len(stored):,}, elements: {elements:,}, "
        f"bytes: {sum(file.size for file in index.files):,}",
        "",
        *(f"{name:<{width}}  {text}" for name, text in rows),
    ]


def _rows(index: Index, value: Any, keys: Keys) -> Iterator[tuple[str, str]]:
    name = dotted(keys)
    name = name if name.isprintable() else repr(name)
    if isinstance(value, Reference):
        tensor = index.tensors[value.name]
        tie = "" if tensor.name == value.name else f", tied to {tensor.name!r}"
        yield name, f"{tensor.dtype._name} {tensor.shape}{tie}"
    elif any(isinstance(leaf, Reference) for leaf in leaves(value)) or (
        isinstance(value, dict) and value
    ):
        for key, item in children(value):
            yield from _rows(index, item, (*keys, key))
    else:
        try:
            yield name, reprlib.repr(value)
        except ValueError:
            yield name, "(too long to print)"


def merge(op: str, folder: Path, destination: Path, only: str | None) -> int:
    """Write the state, or one entry of it, as `flow.save` would. Returns the count of tensors."""
    with Reader(op, folder) as reader:
        index = reader.index
        reader.check_files(range(len(index.files)))
        with file_errors(op, folder):
            require(only in (None, *index.state), f"it has no {only!r}, only {list(index.state)}")
        with file_errors(op, destination):
            own = [folder / INDEX_NAME, *(folder / file.name for file in index.files)]
            is_own = os.path.realpath(destination) in map(os.path.realpath, own)
            require(not is_own, "it is a file of the checkpoint")
        encoder = Encoder(op)
        value = index.state if only is None else index.state[only]
        members = encoder.members("value", mapped(value, _on_cpu))
        sources = {name: index.tensors[found.name] for name, found in encoder.tensors.items()}
        firsts: dict[str, str] = {}
        ties = {
            name: first
            for name, stored in sources.items()
            if (first := firsts.setdefault(stored.name, name)) != name
        }

        def slabs(entry: safetensors.Entry) -> Iterator[HostArray]:
            grid = make_grid(entry.shape, entry.dtype.itemsize, most_bytes=_SLAB_BYTES)
            for _, box in grid.blocks():
                slab = np.ndarray(box_shape(box), entry.dtype._numpy, buffer)
                reader.fill(sources[entry.name], box, cpu_backend, slab)
                yield slab

        buffer = np.empty(_SLAB_BYTES, np.uint8)
        entries = [safetensors.Entry(name, t.dtype, t.shape) for name, t in sources.items()]
        with file_errors(op, destination):
            safetensors.write(destination, members, safetensors.in_file_order(entries), ties, slabs)
    return len(entries)


def _on_cpu(leaf: Any) -> Any:
    return dataclasses.replace(leaf, device="cpu") if isinstance(leaf, Reference) else leaf
