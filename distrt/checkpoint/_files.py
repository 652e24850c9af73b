"""File I/O: reads that do not trust the file, and writes that survive a crash."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from distrt._core.tensor.host import HostArray
from distrt.checkpoint._documents import FormatError, require

PathLike = str | os.PathLike[str]

_FLUSH_BYTES = 16 << 20
_SYNC_FILE_RANGE_WRITE = 2


def path_argument(op: str, path: object) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{op}: expected a path, not {type(path).__name__}.")
    if not (text := os.fsdecode(path)):
        raise ValueError(f"{op}: the path is empty.")
    return Path(text)


def new_token() -> str:
    """A random string for unique file names. It does not depend on any seed."""
    return os.urandom(8).hex()


def bytes_of(array: HostArray) -> memoryview:
    """The memory of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8).data


class InputFile(contextlib.AbstractContextManager["InputFile"]):
    def __init__(self, path: Path) -> None:
        # Opening a named pipe would otherwise wait for a writer.
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        status = os.fstat(self._descriptor)
        self.size = status.st_size
        if not stat.S_ISREG(status.st_mode):
            self.close()
            raise FormatError("it is not a regular file")

    def read_into(self, buffer: memoryview, offset: int) -> None:
        while len(buffer):
            done = os.preadv(self._descriptor, [buffer], offset)
            require(done, f"it is cut short at byte {offset}")
            buffer, offset = buffer[done:], offset + done

    def read(self, length: int, offset: int = 0) -> bytes:
        """Up to `length` bytes."""
        buffer = bytearray(max(0, min(length, self.size - offset)))
        self.read_into(memoryview(buffer), offset)
        return bytes(buffer)

    def mapped(self) -> mmap.mmap:
        return mmap.mmap(self._descriptor, self.size, access=mmap.ACCESS_READ)

    def close(self) -> None:
        os.close(self._descriptor)

    def __exit__(self, *exception: object) -> None:
        self.close()


class OutputFile(contextlib.AbstractContextManager["OutputFile"]):
    """A file that is on the disk once its `with` block has ended without an error."""

    def __init__(self, path: Path, *, create: bool = True) -> None:
        flags = os.O_CREAT | os.O_EXCL if create else 0
        self._descriptor = os.open(path, os.O_WRONLY | flags, 0o666)
        self._unflushed = 0

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        self._unflushed += len(rest)
        while len(rest):
            rest = rest[os.write(self._descriptor, rest) :]
        if self._unflushed >= _FLUSH_BYTES:
            self._unflushed = 0
            _start_flushing(self._descriptor)

    def rewind(self) -> None:
        os.lseek(self._descriptor, 0, os.SEEK_SET)

    def __exit__(self, error_type: object, *_: Any) -> None:
        try:
            if error_type is None:
                os.fsync(self._descriptor)
        finally:
            os.close(self._descriptor)


def _start_flushing(descriptor: int) -> None:
    """On Linux, let the disk work while the rest is written. Errors surface in the final fsync."""
    if start := getattr(ctypes.CDLL(None), "sync_file_range", None):
        start(descriptor, ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE)


def sync_folder(folder: Path) -> None:
    """Flush the folder's entries to disk, if the permissions and the file system allow it."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def refresh_folder(folder: Path) -> None:
    """Make this host see what other hosts have created in `folder`, and the folder itself.

    An NFS client remembers for up to a minute what a name stood for, or that it did not exist. It
    asks the server again once the directory has been opened.
    """
    with contextlib.suppress(OSError):
        if not folder.exists() and folder != folder.parent:
            refresh_folder(folder.parent)
        os.listdir(folder)


def remove(path: Path) -> None:
    """Delete a file that nothing refers to. Errors are ignored, since it does no harm to stay."""
    with contextlib.suppress(OSError):
        path.unlink()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[OutputFile]:
    """Yield a temporary file that atomically replaces `path`, and keeps its permissions."""
    path = Path(os.path.realpath(path))
    if path.is_dir():
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    require(path.is_file() or not path.exists(), "it is not a regular file")
    draft = path.with_name(f".distrt-{new_token()}.tmp")
    try:
        with OutputFile(draft) as file:
            with contextlib.suppress(OSError):
                draft.chmod(stat.S_IMODE(path.stat().st_mode))
            yield file
        os.replace(draft, path)
    finally:
        remove(draft)
    sync_folder(path.parent)
