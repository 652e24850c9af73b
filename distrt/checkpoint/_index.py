"""Writes and validates index.json, the table of contents that docs/checkpoints.md specifies."""

from __future__ import annotations

import itertools
import math
import re
import reprlib
from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt.checkpoint._documents import (
    count,
    decode_document,
    encode_document,
    expect,
    require,
    row,
    shape_of,
)
from distrt.checkpoint._files import InputFile
from distrt.checkpoint._grid import BLOCK_BYTES, Grid
from distrt.checkpoint._random_state import RandomState
from distrt.checkpoint._values import Keys, decode_by_keys, decode_value

FORMAT = "distrt-checkpoint"
INDEX_NAME = "index.json"
_LARGEST_INDEX = 256 << 20
_FILE_NAME = re.compile(r"[\w-][\w.-]{0,199}", re.ASCII)
_DTYPES = {dtype._name: dtype for dtype in dtypes.ALL}


class Block(NamedTuple):
    #: A position in the list of files.
    file: int
    offset: int
    checksum: str


class StoredTensor(NamedTuple):
    name: str
    dtype: DType
    grid: Grid
    blocks: list[Block]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.grid.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class ShardFile(NamedTuple):
    name: str
    size: int


@dataclass(frozen=True)
class Index:
    version: int
    checksum: str
    #: The saved state, with a `Reference` in the place of each tensor.
    state: dict[Any, Any]
    #: Tied names have the same entry.
    tensors: dict[str, StoredTensor]
    files: list[ShardFile]
    random: RandomState
    #: Each rank's own value of the entries that `_per_rank.py` describes, by their keys.
    per_rank: dict[Keys, list[Any]]
    #: What `describe_optimizers` says of each parameter of an optimizer, by the optimizer's keys.
    optimizers: dict[Keys, list[Any]]


def index_text(
    members: Mapping[str, Any], tensors: list[StoredTensor], files: list[ShardFile]
) -> bytes:
    """Return the contents of index.json. `members` has all of them but "files" and "tensors"."""
    entries = {
        name: {"dtype": dtype._name, "shape": grid.shape, "cuts": grid.cuts, "blocks": blocks}
        for name, dtype, grid, blocks in tensors
    }
    listed = [file._asdict() for file in files]
    text = encode_document(FORMAT, {"files": listed, **members, "tensors": entries}).encode()
    _check_size(len(text))
    return text


def _check_size(size: int) -> None:
    require(size <= _LARGEST_INDEX, f"an index has at most {_LARGEST_INDEX} bytes, not {size}")


def _read_document(folder: Path) -> tuple[dict[str, Any], list[ShardFile]]:
    with InputFile(folder / INDEX_NAME) as file:
        _check_size(file.size)
        document = decode_document(FORMAT, file.read(file.size))
    return document, [_file(entry) for entry in expect(document.get("files"), list, '"files"')]


def read_file_list(folder: Path) -> list[ShardFile]:
    return _read_document(folder)[1]


def read_index(folder: Path) -> Index:
    document, files = _read_document(folder)
    require(len({file.name for file in files}) == len(files), "it lists a file twice")
    ends = [0] * len(files)
    tensors = {
        name: _tensor(name, entry, ends)
        for name, entry in expect(document.get("tensors"), dict, '"tensors"').items()
    }
    for (name, size), end in zip(files, ends, strict=True):
        require(size == end, f"it gives {name} {size} bytes, but blocks of {end} bytes")
    ties = read_ties(document, tensors)
    tensors |= {name: tensors[first] for name, first in ties.items()}
    state = decode_value(document, "state", tensors)
    require(isinstance(state, dict), '"state" must be a dict')
    random = RandomState.read(document.get("random"))
    per_rank = decode_by_keys(document, "per_rank", list, tensors)
    for values in per_rank.values():
        row(values, len(random.ranks), 'an entry of "per_rank"')
    optimizers = decode_by_keys(document, "optimizers", list)
    for parameter in itertools.chain(*optimizers.values()):
        names, _, place = row(parameter, 3, "an optimizer's parameter")
        expect(place, int, "a parameter's place")
        for name in expect(names, list, "a parameter's names"):
            expect(name, str, "a parameter's name")
    version, checksum = document["version"], document["checksum"]
    return Index(version, checksum, state, tensors, files, random, per_rank, optimizers)


def read_ties(document: Mapping[str, Any], names: Container[str]) -> dict[str, str]:
    ties = expect(document.get("ties"), dict, '"ties"')
    for name, first in ties.items():
        is_stored = expect(first, str, f"the tie of {name!r}") in names and first not in ties
        require(is_stored, f"it ties {name!r} to a tensor {first!r} that it does not hold")
    return ties


def _file(entry: object) -> ShardFile:
    fields = expect(entry, dict, "a file")
    name = expect(fields.get("name"), str, "a file's name")
    require(_FILE_NAME.fullmatch(name), f"{name[:200]!r} is not the name of a file in the folder")
    return ShardFile(name, count(fields.get("size"), f"the size of {name}"))


def _tensor(name: str, entry: object, ends: list[int]) -> StoredTensor:
    """Parse one tensor's entry, and advance `ends`, the end of the last block in each file."""
    fields = expect(entry, dict, f"the tensor {name!r}")
    dtype_name = expect(fields.get("dtype"), str, f"the dtype of {name!r}")
    require(dtype_name in _DTYPES, f"{name!r} has the unknown dtype {reprlib.repr(dtype_name)}")
    dtype = _DTYPES[dtype_name]
    grid = _grid(fields.get("cuts"), shape_of(fields.get("shape"), dtype, name), name)
    what = f"a block of {name!r}"
    rows = row(fields.get("blocks"), grid.block_count, f"the blocks of {name!r}")
    blocks = []
    for number, box in grid.blocks():
        file, offset, checksum = row(rows[number], 3, what)
        count(file, f"the file of {what}", below=len(ends))
        # Blocks cannot overlap, so an index cannot claim more data than its files hold.
        is_next = type(offset) is int and offset == ends[file]
        require(is_next, f"{what} does not start where the one before it in its file ends")
        size = math.prod(map(len, box)) * dtype.itemsize
        require(size <= BLOCK_BYTES, f"{what} has {size} bytes, and the most is {BLOCK_BYTES}")
        ends[file] += size
        blocks.append(Block(file, offset, expect(checksum, str, f"the checksum of {what}")))
    return StoredTensor(name, dtype, grid, blocks)


def _grid(value: object, shape: tuple[int, ...], name: str) -> Grid:
    what = f"the cuts of {name!r}"
    cuts = []
    for listed, size in zip(row(value, len(shape), what), shape, strict=True):
        edges = tuple(count(edge, what) for edge in expect(listed, list, what))
        rises = all(before < after for before, after in itertools.pairwise(edges))
        spans = edges[:1] == (0,) and edges[-1] == size
        require(rises and spans, f"{what} must rise from 0 to the size, {size}")
        cuts.append(edges)
    return Grid(tuple(cuts))
