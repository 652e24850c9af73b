"""A checkpoint's folder: which files in it are distrt's, and how a save atomically swaps them."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
from collections.abc import Iterable
from pathlib import Path

from distrt.checkpoint._documents import (
    FormatError,
    NewerVersionError,
    document_prefix,
    file_errors,
    require,
)
from distrt.checkpoint._files import (
    InputFile,
    OutputFile,
    PathLike,
    new_token,
    path_argument,
    remove,
    sync_folder,
)
from distrt.checkpoint._index import FORMAT, INDEX_NAME, ShardFile, read_index
from distrt.checkpoint._storage import current_storage

#: The only files that a save ever removes.
_OURS = re.compile(r"distrt-[0-9a-f]{16}(-[0-9]{5,}\.shard|\.claim|\.draft)")
#: Entries that the operating system may create. A folder with only these counts as empty.
_IGNORED_NAMES = {"lost+found", ".DS_Store"}


def shard_name(token: str, rank: int) -> str:
    return f"distrt-{token}-{rank:05}.shard"


def claim_name(token: str) -> str:
    """An empty file by which the ranks of a save see that they share the folder."""
    return f"distrt-{token}.claim"


def _our_files(folder: Path) -> list[str]:
    return sorted(filter(_OURS.fullmatch, os.listdir(folder)))


def _has_index(folder: Path) -> bool:
    if not (folder / INDEX_NAME).is_file():
        return False
    start = document_prefix(FORMAT).encode()
    with InputFile(folder / INDEX_NAME) as file:
        return file.read(len(start)) == start or bool(_our_files(folder))


def exists(path: PathLike) -> bool:
    """Return whether a save into a folder has ever finished. This never communicates.

    Args:
        path: The checkpoint's folder.

    Returns:
        True if the folder holds a checkpoint. A damaged one counts, so that a program does not
        start afresh and overwrite it.

    Raises:
        OSError: If the folder's index cannot be read.

    Example:
        >>> flow.checkpoint.exists("no such folder")
        False
    """
    op = "checkpoint.exists"
    folder = path_argument(op, path)
    with file_errors(op, folder):
        return current_storage().has_checkpoint(folder, _has_index)


class Replacement(contextlib.AbstractContextManager["Replacement"]):
    """Rank 0's part in a save. Until `commit` has renamed the index, the folder loads as before."""

    def __init__(self, op: str, folder: Path) -> None:
        self._op = op
        self._folder = folder
        self._lock: int | None = None
        self._is_new = False
        self._may_be_committed = False
        self.token = new_token()

    def __exit__(self, *exception: object) -> None:
        if self._lock is not None:
            os.close(self._lock)

    def begin(self) -> None:
        folder = self._folder
        with file_errors(self._op, folder):
            missing = [path for path in (folder, *folder.parents) if not path.exists()]
            require(missing or folder.is_dir(), "it is a file, and a checkpoint is a folder")
            folder.mkdir(parents=True, exist_ok=True)
            self._is_new = bool(missing)
            for path in missing:
                sync_folder(path.parent)
            self._take_lock()
            self._clear_leftovers()
            (folder / claim_name(self.token)).touch(exist_ok=False)

    def _take_lock(self) -> None:
        self._lock = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FormatError("another job is saving into it") from None
        except OSError:
            # Some network file systems have no locks.
            return

    def _clear_leftovers(self) -> None:
        """Raise if the folder is someone else's. Free the space that killed saves took."""
        folder = self._folder
        leftovers = set(_our_files(folder))
        if _has_index(folder):
            try:
                leftovers -= {file.name for file in read_index(folder).files}
            except NewerVersionError:
                raise
            except FormatError:
                return
        elif others := sorted(set(os.listdir(folder)) - leftovers - _IGNORED_NAMES):
            require(
                leftovers and INDEX_NAME not in others,
                f"it is not a checkpoint, and it holds {others[0]!r}. Choose a new or empty folder",
            )
        for name in leftovers:
            remove(folder / name)

    def commit(self, text: bytes, files: Iterable[ShardFile]) -> list[str]:
        """Make `text` the index. Returns the names of the files that are no longer needed."""
        folder, kept = self._folder, set()
        for name, size in files:
            with file_errors(self._op, folder / name), InputFile(folder / name) as shard:
                require(shard.size == size, f"{size} bytes were written, but it has {shard.size}")
            kept.add(name)
        with file_errors(self._op, folder / INDEX_NAME):
            with OutputFile(self._draft) as file:
                file.write(text)
            sync_folder(folder)
            self._may_be_committed = True
            os.replace(self._draft, folder / INDEX_NAME)
            sync_folder(folder)
            return [name for name in _our_files(folder) if name not in kept]

    @property
    def _draft(self) -> Path:
        return self._folder / f"distrt-{self.token}.draft"

    def abandon(self) -> None:
        """Remove what this save wrote, unless the index already refers to it."""
        with contextlib.suppress(OSError):
            if self._may_be_committed and not self._draft.exists():
                return
            for name in _our_files(self._folder):
                if self.token in name:
                    remove(self._folder / name)
            if self._is_new:
                self._folder.rmdir()
