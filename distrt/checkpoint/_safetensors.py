"""Reads and writes safetensors files, with the nesting and plain values in their metadata.

The safetensors library is not used, because it needs all tensors in memory at once to write a file.
"""

from __future__ import annotations

import json
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from distrt._core.tensor.host import HostArray
from distrt._layout import dtypes
from distrt._layout.boxes import Box, box_shape, whole_box, within
from distrt._layout.dtypes import DType
from distrt.checkpoint import _documents as documents
from distrt.checkpoint._documents import FormatError, count, expect, require, row
from distrt.checkpoint._files import InputFile, bytes_of, replacing
from distrt.checkpoint._index import read_ties
from distrt.checkpoint._values import Reference, decode_value

_FORMAT = "distrt-file"
#: The limit of the safetensors library.
LARGEST_HEADER = 100_000_000
_DTYPES = {
    "BOOL": dtypes.bool_,
    "U8": dtypes.uint8,
    "I8": dtypes.int8,
    "I16": dtypes.int16,
    "I32": dtypes.int32,
    "I64": dtypes.int64,
    "F16": dtypes.float16,
    "BF16": dtypes.bfloat16,
    "F32": dtypes.float32,
    "F64": dtypes.float64,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class Entry(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int, ...]
    #: Where its bytes start in a file that is being read.
    offset: int = 0
    checksum: str | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def hasher(self) -> xxhash.xxh3_64:
        return xxhash.xxh3_64(" ".join([_CODES[self.dtype], *map(str, self.shape), ""]).encode())


class Header(NamedTuple):
    #: The saved object, with a `Reference` in the place of each tensor.
    value: Any
    #: Tied names have the same entry.
    entries: dict[str, Entry]


def in_file_order(entries: Iterable[Entry]) -> list[Entry]:
    """Wide elements come first, so that every tensor is aligned."""
    return sorted(entries, key=lambda entry: (-entry.dtype.itemsize, entry.name))


def write(
    path: Path,
    members: Mapping[str, Any],
    entries: list[Entry],
    ties: Mapping[str, str],
    parts: Callable[[Entry], Iterable[HostArray]],
) -> None:
    """`members` is from `Encoder`. `parts` gives a tensor's elements as C-contiguous arrays."""
    checksums = {entry.name: entry.hasher().hexdigest() for entry in entries}
    # The header is written again once the checksums are known. Its length stays the same.
    placeholder = _header_bytes(members, entries, ties, checksums)
    with replacing(path) as file:
        file.write(placeholder)
        for entry in entries:
            hasher = entry.hasher()
            for part in parts(entry):
                hasher.update(bytes_of(part))
                file.write(bytes_of(part))
                del part
            checksums[entry.name] = hasher.hexdigest()
        file.rewind()
        file.write(_header_bytes(members, entries, ties, checksums))


def _header_bytes(
    members: Mapping[str, Any],
    entries: list[Entry],
    ties: Mapping[str, str],
    checksums: Mapping[str, str],
) -> bytes:
    document = documents.encode_document(_FORMAT, {**members, "ties": ties, "checksums": checksums})
    # Hugging Face's loaders look for "format".
    header: dict[str, Any] = {"__metadata__": {"format": "pt", "distrt": document}}
    end = 0
    for entry in entries:
        start, end = end, end + entry.nbytes
        code = _CODES[entry.dtype]
        header[entry.name] = {"dtype": code, "shape": entry.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    _check_length(len(text))
    return len(text).to_bytes(8, "little") + text


def is_our_file(path: Path) -> bool:
    """Whether `path` is a file that `write` has made."""
    start = b'{"__metadata__":{"format":"pt","distrt":'
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(8 + len(start))[8:] == start


def _check_length(length: int) -> None:
    require(length <= LARGEST_HEADER, f"a header has at most {LARGEST_HEADER} bytes, not {length}")


def read_header(file: InputFile, path: Path) -> Header:
    start = file.read(9)
    length = int.from_bytes(start[:8], "little")
    if length > file.size - 8:
        _refuse_pickle(start, path)
    require(start[8:] == b"{", "it is not a safetensors file")
    _check_length(length)
    require(length <= file.size - 8, f"it is cut short: its header alone claims {length} bytes")
    header = documents.parse(file.read(length, 8))
    metadata = expect(header.pop("__metadata__", None) or {}, dict, "the metadata")
    entries = {name: _entry(name, fields, 8 + length) for name, fields in header.items()}
    end = 8 + length
    for entry in sorted(entries.values(), key=lambda entry: (entry.offset, entry.nbytes)):
        require(entry.offset == end, f"{entry.name!r} does not start where the one before it ends")
        end += entry.nbytes
    require(end == file.size, f"it has {file.size} bytes, and its header describes {end}")
    if "distrt" not in metadata:
        return Header({name: Reference(name) for name in entries}, entries)

    text = expect(metadata["distrt"], str, "the metadata").encode(errors="replace")
    document = documents.decode_document(_FORMAT, text)
    checksums = expect(document.get("checksums"), dict, '"checksums"')
    for name, entry in entries.items():
        checksum = expect(checksums.get(name), str, f"the checksum of {name!r}")
        entries[name] = entry._replace(checksum=checksum)
    entries |= {name: entries[first] for name, first in read_ties(document, entries).items()}
    return Header(decode_value(document, "value", entries), entries)


def _refuse_pickle(start: bytes, path: Path) -> None:
    is_pickle = start[:1] == b"\x80" and start[1:2] in (b"\2", b"\3", b"\4", b"\5")
    if is_pickle or start[:2] in (b"PK", b"(d", b"(l", b"cc"):
        raise FormatError(
            "it is a pickle, and loading one can run any code. Convert a state dict from PyTorch "
            "with\n  import torch, safetensors.torch; safetensors.torch.save_file({k: "
            f"v.contiguous().clone() for k, v in torch.load(open({str(path)!r}, 'rb'), "
            f"weights_only=True).items()}}, {str(path.with_suffix('.converted.safetensors'))!r})\n"
            "and load the result"
        )


def _entry(name: str, value: object, data_start: int) -> Entry:
    fields = expect(value, dict, f"the tensor {name!r}")
    code = expect(fields.get("dtype"), str, f"the dtype of {name!r}")
    require(code in _DTYPES, f"{name!r} has the dtype {reprlib.repr(code)}, which distrt lacks")
    what = f"the offsets of {name!r}"
    start, end = (count(offset, what) for offset in row(fields.get("data_offsets"), 2, what))
    shape = documents.shape_of(fields.get("shape"), _DTYPES[code], name)
    entry = Entry(name, _DTYPES[code], shape, data_start + start)
    require(end - start == entry.nbytes, f"{what} do not fit {code} elements of shape {shape}")
    return entry


def read_tensor(file: InputFile, entry: Entry) -> HostArray:
    array = np.empty(entry.shape, entry.dtype._numpy)
    file.read_into(bytes_of(array), entry.offset)
    if entry.checksum is not None:
        hasher = entry.hasher()
        hasher.update(bytes_of(array))
        is_intact = hasher.hexdigest() == entry.checksum
        require(is_intact, f"{entry.name!r} has the wrong checksum, so the file has been altered")
    return array


def read_part(file: InputFile, entry: Entry, box: Box) -> HostArray:
    part = np.empty(box_shape(box), entry.dtype._numpy)
    if part.size:
        whole = np.ndarray(entry.shape, part.dtype, file.mapped(), entry.offset)
        part[...] = whole[within(box, whole_box(entry.shape))]
    return part
