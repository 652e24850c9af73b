"""Where checkpoints and tensor files are kept: on disk, or only in memory on a fake rank.

`distrt plan` and `distrt verify` must not overwrite a job's files, and a plan reads no tensor data.
`current_storage` is the one place in this package that asks whether the rank is fake.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from distrt._backends import Array, Backend
from distrt._backends.meta.events import note_guess
from distrt._backends.meta.values import mark_unknown
from distrt._core.tensor.host import HostArray
from distrt._layout.boxes import Box
from distrt._layout.digest import digest
from distrt._layout.world import world
from distrt.checkpoint import _safetensors as safetensors
from distrt.checkpoint._documents import file_errors
from distrt.checkpoint._files import PathLike, path_argument
from distrt.checkpoint._index import INDEX_NAME, StoredTensor
from distrt.checkpoint._reader import Reader
from distrt.checkpoint._safetensors import Entry, Header
from distrt.checkpoint._tensor_files import TensorFiles
from distrt.checkpoint._values import decode_value

#: Reads one tensor of an open file onto a device.
ReadTensor = Callable[[Entry, Backend], Array]


class Storage:
    """The file system."""

    def destination(self, path: Path) -> Path:
        """Where a checkpoint or a file that is saved as `path` is written."""
        return path

    def source(self, path: Path) -> Path:
        """Where one that is loaded as `path` is read."""
        return path

    # Checkpoint folders

    def has_checkpoint(self, folder: Path, is_on_disk: Callable[[Path], bool]) -> bool:
        return is_on_disk(self.destination(folder))

    def save_in_memory(self, folder: Path, state: Mapping[Any, Any]) -> bool:
        """Returns True if that completes the save, so that nothing may be written."""
        return False

    def load_from_memory(self, folder: Path, state: MutableMapping[Any, Any]) -> bool:
        """Returns True if that completes the load, so that the folder need not be opened."""
        return False

    def open_folder(self, op: str, folder: Path) -> Reader:
        return Reader(op, self.source(folder))

    # Single files

    def acts_for(self, rank: int) -> bool:
        """Whether this process does the reading and writing that is assigned to `rank`."""
        return rank == world.rank

    def write_file(
        self,
        op: str,
        path: PathLike,
        members: Mapping[str, Any],
        entries: list[Entry],
        ties: Mapping[str, str],
        parts: Callable[[Entry], Iterable[HostArray]],
    ) -> None:
        destination = self.destination(path_argument(op, path))
        with file_errors(op, destination):
            safetensors.write(destination, members, entries, ties, parts)

    def open_file(
        self, op: str, path: Path, stack: contextlib.ExitStack
    ) -> tuple[Header, ReadTensor]:
        """The file stays open until `stack` is closed."""
        files = TensorFiles(op, self.source(path), stack)
        return files.header, lambda entry, backend: backend.from_host(files.read(entry))


class ScratchStorage(Storage):
    """Saves into a scratch folder, and loads from there what it has saved.

    Other checkpoints and files can be loaded, but `checkpoint.exists` does not see them, so that a
    job starts afresh.
    """

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch

    def destination(self, path: Path) -> Path:
        return self._scratch / f"{digest(ascii(path.resolve())):x}{path.suffix}"

    def source(self, path: Path) -> Path:
        saved = self.destination(path)
        return saved if saved.exists() else path


class _FakeReader(Reader):
    """Reads the index of a real checkpoint, but none of its blocks."""

    reads_values = False

    def verify(self, stored: StoredTensor, box: Box) -> None:
        pass

    def fill(self, stored: StoredTensor, box: Box, backend: Backend, shard: Array) -> None:
        mark_unknown(shard)


class FakeStorage(Storage):
    """Remembers what would have been written. Of real files it reads only indexes and headers."""

    def __init__(self) -> None:
        #: The top-level plain values of each saved checkpoint.
        self._folders: dict[Path, dict[Any, Any]] = {}
        self._files: dict[Path, Header] = {}

    def has_checkpoint(self, folder: Path, is_on_disk: Callable[[Path], bool]) -> bool:
        """A plan starts afresh, since a checkpoint on disk may be that of a run's last step."""
        is_saved = folder.resolve() in self._folders
        if not is_saved and (folder / INDEX_NAME).exists():
            note_guess(
                f"checkpoint.exists gets False for {folder}, so that the plan starts afresh."
            )
        return is_saved

    def save_in_memory(self, folder: Path, state: Mapping[Any, Any]) -> bool:
        plain = bool | int | float | str
        self._folders[folder.resolve()] = {k: v for k, v in state.items() if isinstance(v, plain)}
        return True

    def load_from_memory(self, folder: Path, state: MutableMapping[Any, Any]) -> bool:
        if folder.resolve() in self._folders:
            state.update(self._folders[folder.resolve()])
        elif (folder / INDEX_NAME).exists():
            # A real checkpoint supplies the shapes and the plain values.
            return False
        else:
            note_guess(f"checkpoint.load finds nothing in {folder}, and leaves the state as it is.")
        return True

    def open_folder(self, op: str, folder: Path) -> Reader:
        return _FakeReader(op, folder)

    def acts_for(self, rank: int) -> bool:
        return True

    def write_file(
        self,
        op: str,
        path: PathLike,
        members: Mapping[str, Any],
        entries: list[Entry],
        ties: Mapping[str, str],
        parts: Callable[[Entry], Iterable[HostArray]],
    ) -> None:
        # A rank that is not the writer may pass no path.
        if path is not None:
            by_name = {entry.name: entry for entry in entries}
            by_name |= {name: by_name[first] for name, first in ties.items()}
            header = Header(
                decode_value(json.loads(json.dumps(members)), "value", by_name), by_name
            )
            self._files[path_argument(op, path).resolve()] = header

    def open_file(
        self, op: str, path: Path, stack: contextlib.ExitStack
    ) -> tuple[Header, ReadTensor]:
        header = self._files.get(path.resolve())
        if header is None:
            header, _ = super().open_file(op, path, stack)
        return header, lambda entry, backend: backend.empty(entry.shape, entry.dtype)


_real, _FAKE = Storage(), FakeStorage()


def use_storage(storage: Storage) -> None:
    global _real
    _real = storage


def current_storage() -> Storage:
    return _FAKE if world.is_fake else _real
