"""A checkpoint's folder: which files in it are distrt's, and how a save atomically swaps them.

A lock may hold on one host only, and a host that was cut off may still be writing. So a whole
checkpoint is kept by three rules, which need only that renaming and removing are atomic:

1. A save creates its claim file before any other, and never creates it again.
2. It commits by writing the index into its claim, and renaming that. So once a claim is gone, its
   save has either committed or never will. A new save removes all the claims that it finds.
3. A file is removed only if its claim is gone, and an index that was read after that does not list
   it. No later index can list it.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import time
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
    refresh_folder,
    remove,
    sync_folder,
)
from distrt.checkpoint._index import FORMAT, INDEX_NAME, ShardFile, read_file_list
from distrt.checkpoint._storage import current_storage

#: The only files that a save ever removes.
_OURS = re.compile(r"distrt-[0-9a-f]{16}(-[0-9]{5,}\.(shard|receipt)|\.claim|\.draft)")
#: Entries that the operating system may create. A folder with only these counts as empty.
_IGNORED_NAMES = {"lost+found", ".DS_Store"}
#: How long a rank looks for rank 0's claim. Some mounts forget a missing name only with time.
_FINDING_SECONDS = 10.0
POLL_SECONDS = 0.1


def shard_name(token: str, rank: int) -> str:
    return f"distrt-{token}-{rank:05}.shard"


def receipt_name(token: str, rank: int) -> str:
    return f"distrt-{token}-{rank:05}.receipt"


def claim_name(token: str) -> str:
    return f"distrt-{token}.claim"


def _token_of(name: str) -> str:
    return name.removeprefix("distrt-")[:16]


def is_claimed(folder: Path, token: str) -> bool:
    """Whether the save with this token can still commit."""
    refresh_folder(folder)
    return (folder / claim_name(token)).exists()


def require_shared(folder: Path, token: str) -> None:
    """Raise unless this rank sees the claim that rank 0 has created."""
    deadline = time.monotonic() + _FINDING_SECONDS
    while not is_claimed(folder, token):
        require(
            time.monotonic() < deadline,
            "it is not the folder that rank 0 sees, or another job is saving into it. All ranks "
            "must name one folder, on a file system that they share",
        )
        time.sleep(POLL_SECONDS)


def _our_files(folder: Path) -> list[str]:
    return sorted(filter(_OURS.fullmatch, os.listdir(folder)))


def _unneeded_files(folder: Path) -> list[str]:
    """The files that no checkpoint needs or will need. The order of the reads is rule 3."""
    names = _our_files(folder)
    # One listing could miss a claim that was created while it ran, and yet show its shards.
    claims = set(_our_files(folder))
    names = [name for name in names if claim_name(_token_of(name)) not in claims]
    if INDEX_NAME in os.listdir(folder) or (folder / INDEX_NAME).exists():
        try:
            needed = {file.name for file in read_file_list(folder)}
        except NewerVersionError:
            raise
        except FormatError:
            return []
        names = [name for name in names if name not in needed]
    if names:
        # After a power cut, the folder must not go back to an index that lists them.
        sync_folder(folder)
    return names


def has_index(folder: Path) -> bool:
    refresh_folder(folder)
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
        start afresh and overwrite it. A first save that is still running in the background
        does not count.

    Raises:
        OSError: If the folder's index cannot be read.

    Example:
        >>> flow.checkpoint.exists("no such folder")
        False
    """
    op = "checkpoint.exists"
    folder = path_argument(op, path)
    with file_errors(op, folder):
        return current_storage().has_checkpoint(folder, has_index)


class Replacement:
    """Rank 0's part in a save. Until `commit` has renamed the index, the folder loads as before."""

    def __init__(self, op: str, folder: Path) -> None:
        self._op = op
        self._folder = folder
        self._lock: int | None = None
        self._is_new = False
        self._may_be_committed = False
        self.token = new_token()
        self._claim = folder / claim_name(self.token)

    def unlock(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            # Closing alone would leave the lock with a worker process that was forked meanwhile.
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_UN)
            os.close(lock)

    def begin(self) -> None:
        folder = self._folder
        with file_errors(self._op, folder):
            refresh_folder(folder)
            missing = [path for path in (folder, *folder.parents) if not path.exists()]
            require(missing or folder.is_dir(), "it is a file, and a checkpoint is a folder")
            folder.mkdir(parents=True, exist_ok=True)
            self._is_new = bool(missing)
            for path in missing:
                sync_folder(path.parent)
            self._take_lock()
            self._clear_leftovers()
            self._claim.touch(exist_ok=False)

    def _take_lock(self) -> None:
        """Where it works, the lock refuses the later of two saves before it stops the earlier."""
        self._lock = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FormatError("another job is saving into it") from None
        except OSError:
            # Some network file systems have no locks.
            return

    def _clear_leftovers(self) -> None:
        """Raise if the folder is someone else's. Stop earlier saves, and free their space."""
        folder = self._folder
        names = set(os.listdir(folder))
        ours = set(filter(_OURS.fullmatch, names))
        others = sorted(names - ours - _IGNORED_NAMES)
        if others and not has_index(folder):
            require(
                ours and INDEX_NAME not in others,
                f"it is not a checkpoint, and it holds {others[0]!r}. Choose a new or empty folder",
            )
        for name in ours:
            if name.endswith(".claim"):
                remove(folder / name)
        for name in _unneeded_files(folder):
            remove(folder / name)

    def require_claim(self) -> None:
        with file_errors(self._op, self._folder):
            require(
                is_claimed(self._folder, self.token),
                "another job is saving into it, or this save has failed on another rank",
            )

    def commit(self, text: bytes, files: Iterable[ShardFile]) -> list[str]:
        """Make `text` the index. Returns the names of the files that are no longer needed."""
        folder = self._folder
        try:
            for name, size in files:
                with file_errors(self._op, folder / name), InputFile(folder / name) as shard:
                    require(shard.size == size, f"{size} bytes were written, not {shard.size}")
            with file_errors(self._op, folder / INDEX_NAME):
                with OutputFile(self._claim, create=False) as file:
                    file.write(text)
                sync_folder(folder)
                self._may_be_committed = True
                os.replace(self._claim, folder / INDEX_NAME)
        except OSError:
            self.require_claim()
            raise
        with file_errors(self._op, folder / INDEX_NAME):
            sync_folder(folder)
        with contextlib.suppress(OSError, FormatError):
            return _unneeded_files(folder)
        return []

    def abandon(self) -> None:
        """Remove what this save wrote, unless the index refers to it."""
        try:
            self._claim.unlink()
        except OSError:
            # Another job may have stopped this save, and be about to use the folder.
            self._is_new = False
        with contextlib.suppress(OSError, FormatError):
            for name in (_unneeded_files if self._may_be_committed else _our_files)(self._folder):
                if _token_of(name) == self.token:
                    remove(self._folder / name)
            if self._is_new:
                self._folder.rmdir()
