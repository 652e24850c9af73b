"""Opens a safetensors file, or the files that a Hugging Face index lists, as one set of tensors."""

from __future__ import annotations

import contextlib
from pathlib import Path

from distrt._core.tensor.host import HostArray
from distrt._layout.boxes import Box
from distrt.checkpoint import _safetensors as safetensors
from distrt.checkpoint._documents import expect, file_errors, parse, require
from distrt.checkpoint._files import InputFile, refresh_folder
from distrt.checkpoint._safetensors import Entry, Header
from distrt.checkpoint._values import Reference


class TensorFiles:
    """Reads the headers at once, and a tensor's values when asked. It never communicates.

    `path` is a safetensors file, or an index such as `model.safetensors.index.json`. The files stay
    open until `stack` is closed.
    """

    def __init__(self, op: str, path: Path, stack: contextlib.ExitStack) -> None:
        self._op = op
        self._stack = stack
        self._files: dict[Path, InputFile] = {}
        #: The file that holds each tensor.
        self._paths: dict[str, Path]
        if not _is_index(op, path):
            self.header = self._open(path)
            self._paths = dict.fromkeys(self.header.entries, path)
            return
        self._paths = read_weight_map(op, path)
        headers = {each: self._open(each) for each in dict.fromkeys(self._paths.values())}
        entries = {}
        for name, each in self._paths.items():
            with file_errors(op, each):
                require(name in headers[each].entries, f"it lacks {name!r}, which the index lists")
            entries[name] = headers[each].entries[name]._replace(name=name)
        self.header = Header({name: Reference(name) for name in entries}, entries)

    def _open(self, path: Path) -> Header:
        with file_errors(self._op, path):
            self._files[path] = self._stack.enter_context(InputFile(path))
            return safetensors.read_header(self._files[path], path)

    def read(self, entry: Entry) -> HostArray:
        """The whole tensor. Its checksum is verified if the file has one."""
        path = self._paths[entry.name]
        with file_errors(self._op, path):
            return safetensors.read_tensor(self._files[path], entry)

    def read_part(self, entry: Entry, box: Box) -> HostArray:
        """The elements in `box`, in a new array. Only the pages that hold them are read."""
        path = self._paths[entry.name]
        with file_errors(self._op, path):
            return safetensors.read_part(self._files[path], entry, box)


def _is_index(op: str, path: Path) -> bool:
    with file_errors(op, path):
        if not path.exists():
            refresh_folder(path.parent)
        require(not path.is_dir(), "it is a folder. Use flow.checkpoint.load")
        with InputFile(path) as file:
            # A safetensors file of any name starts with a length, whose high bytes are zero.
            return path.suffix == ".json" and b"\0" not in file.read(8)


def read_weight_map(op: str, index: Path) -> dict[str, Path]:
    """The file beside `index` that holds each tensor. It may be a link, as in the hub's cache."""
    with file_errors(op, index), InputFile(index) as file:
        require(file.size <= safetensors.LARGEST_HEADER, "it is too large to be an index")
        names = parse(file.read(file.size)).get("weight_map")
        require(isinstance(names, dict), 'it is not a safetensors file, and has no "weight_map"')
        paths = {}
        for key, value in expect(names, dict, '"weight_map"').items():
            name = expect(value, str, f"the file of {key!r}")
            is_beside = name.isprintable() and "/" not in name and name not in ("", ".", "..")
            require(is_beside, f"{name[:200]!r} is not the name of a file in the folder")
            paths[key] = index.with_name(name)
        return paths
