"""Reads any part of a stored tensor from a checkpoint's blocks."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from distrt._backends import Array, Backend
from distrt._core.tensor.host import HostArray
from distrt._layout.boxes import Box, box_shape, overlap
from distrt.checkpoint._documents import checksum, file_errors, require
from distrt.checkpoint._files import InputFile, bytes_of, refresh_folder
from distrt.checkpoint._grid import BLOCK_BYTES, part_of
from distrt.checkpoint._index import INDEX_NAME, StoredTensor, read_index

_MOST_OPEN_FILES = 128


class Reader(contextlib.AbstractContextManager["Reader"]):
    """Checks every block that it reads. It never communicates."""

    #: Whether `fill` gives real values.
    reads_values = True

    def __init__(self, op: str, folder: Path) -> None:
        self._op = op
        self._folder = folder
        refresh_folder(folder)
        with file_errors(op, folder):
            require(not folder.is_file(), "it is a file, not a folder. Open it with flow.load")
        with file_errors(op, folder / INDEX_NAME):
            try:
                self.index = read_index(folder)
            except FileNotFoundError:
                raise OSError(errno.ENOENT, "there is no checkpoint, for lack of") from None
        # Files stay open, so that a save by another job cannot take them away during a load.
        self._open: dict[int, InputFile] = {}
        self._buffer = np.empty(BLOCK_BYTES, np.uint8)
        self._verified: set[tuple[str, int]] = set()

    def __exit__(self, *exception: object) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def check_files(self, numbers: Iterable[int]) -> None:
        """Raise unless these files are there, with the right sizes."""
        for number in numbers:
            with file_errors(self._op, self._path(number)):
                self._file(number)

    def verify(self, stored: StoredTensor, box: Box) -> None:
        """Raise unless `fill` will find what it needs intact."""
        for number, block in stored.grid.blocks(box):
            if (stored.name, number) not in self._verified:
                self._read(stored, number, self._spare(stored, block))

    # An overflow in a cast is a value. As a warning it could become an exception on one rank only.
    @np.errstate(all="ignore")
    def fill(self, stored: StoredTensor, box: Box, backend: Backend, shard: Array) -> None:
        """Read `box` of the tensor into `shard`, which may have any dtype and memory order."""
        is_alike = backend.on_host and shard.dtype == stored.dtype._numpy
        assign = backend.bind(type(shard).__setitem__)
        for number, block in stored.grid.blocks(box):
            shared = overlap(block, box)
            assert shared is not None
            target = part_of(shard, box, shared)
            if is_alike and shared == block and target.flags.c_contiguous:
                self._read(stored, number, target)
                continue
            values = self._spare(stored, block)
            self._read(stored, number, values)
            values = part_of(values, block, shared).astype(shard.dtype, copy=False)
            assign(target, ..., backend.from_host(values))

    def _spare(self, stored: StoredTensor, block: Box) -> HostArray:
        return np.ndarray(box_shape(block), stored.dtype._numpy, self._buffer)

    def _read(self, stored: StoredTensor, number: int, into: HostArray) -> None:
        file, offset, expected = stored.blocks[number]
        memory = bytes_of(into)
        with file_errors(self._op, self._path(file)):
            self._file(file).read_into(memory, offset)
            require(
                checksum(memory) == expected,
                f"the block of {stored.name!r} at byte {offset} has the wrong checksum, so the "
                "file has been altered",
            )
        self._verified.add((stored.name, number))

    def _path(self, number: int) -> Path:
        return self._folder / self.index.files[number].name

    def _file(self, number: int) -> InputFile:
        if number not in self._open:
            if len(self._open) == _MOST_OPEN_FILES:
                self._open.pop(next(iter(self._open))).close()
            path = self._path(number)
            require(
                not path.is_symlink(),
                "it is a link, which could lead outside the folder. Copy the folder with cp -rL",
            )
            self._open[number] = InputFile(path)
        file, size = self._open[number], self.index.files[number].size
        require(file.size == size, f"it has {file.size} bytes, and was saved with {size}")
        return file
