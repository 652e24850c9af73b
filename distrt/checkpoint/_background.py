"""Saves that go on in a thread while the program trains.

The thread never communicates, so the ranks' collectives keep their order. A rank that has written
its shard file leaves a receipt beside it, with the blocks' checksums. Rank 0's thread commits once
it has all receipts, without waiting for the program to call `wait`. A rank that fails removes the
save's claim, which stops rank 0's thread.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

import numpy as np

from distrt._core.tasks import refuse_while_recording
from distrt._core.tensor.host import HostArray
from distrt._layout.world import world
from distrt._transport.watchdog.failure import end_job
from distrt.checkpoint._collective import collective_step, consume_all
from distrt.checkpoint._documents import FormatError, decode_document, encode_document, file_errors
from distrt.checkpoint._files import OutputFile, bytes_of, remove
from distrt.checkpoint._folder import POLL_SECONDS, claim_name, is_claimed, receipt_name
from distrt.checkpoint._save_plan import OP
from distrt.checkpoint._writer import Checksums, Writer

_RECEIPT = "distrt-receipt"


@functools.lru_cache(maxsize=1)
def _staging_buffer(size: int) -> HostArray:
    """Kept for the next save, since the page faults of new memory cost more than the copy."""
    return np.empty(size, np.uint8)


class _BackgroundSave:
    """Takes a copy of this rank's blocks, begins the save, and starts the thread."""

    def __init__(self, writer: Writer, blocks: Iterator[HostArray]) -> None:
        self._writer = writer
        with collective_step(OP, "copying the shards"):
            copies = consume_all(blocks, self._copy)
        writer.begin()
        #: The checksums that `finish` gathers, which make the receipts needless.
        self._gathered = Future[Checksums]()
        thread = ThreadPoolExecutor(1, "distrt-checkpoint")
        self._written = thread.submit(self._write, copies)
        self._committed = thread.submit(self._commit) if world.rank == 0 else None
        thread.shutdown(wait=False)

    # On the main thread

    def _copy(self, blocks: Iterator[HostArray]) -> list[HostArray]:
        rest, copies = _staging_buffer(self._writer.plan.sizes[world.rank]), []
        for block in blocks:
            copy, rest = rest[: block.nbytes], rest[block.nbytes :]
            copy[:] = bytes_of(block)
            copies.append(copy)
        return copies

    def finish(self) -> None:
        def commit(checksums: Checksums) -> list[str]:
            assert self._committed is not None
            self._gathered.set_result(checksums)
            self._committed.result()
            return []

        try:
            self._writer.finish(self._written.result, commit)
        except Exception:
            self._gathered.cancel()
            raise

    def finish_at_exit(self) -> None:
        """Like `finish`, but without a collective, since the other ranks may work on for hours."""
        for future in (self._written, self._committed):
            if future is not None and (error := future.exception()):
                end_job(f"distrt: rank {world.rank} ends with a failed background save: {error}")
        # If this rank exits with an error status, the launcher kills rank 0 too.
        while is_claimed(self._writer.folder, self._writer.token):
            time.sleep(POLL_SECONDS)

    # On the background thread

    def _write(self, blocks: list[HostArray]) -> list[str]:
        writer = self._writer
        with self._stopping_on_error():
            checksums = writer.write_shard(blocks)
            if checksums:
                path = writer.folder / receipt_name(writer.token, world.rank)
                with file_errors(OP, path), OutputFile(path) as file:
                    file.write(encode_document(_RECEIPT, {"checksums": checksums}).encode())
        return checksums

    def _commit(self) -> None:
        writer = self._writer
        try:
            self._written.result()
            with self._stopping_on_error():
                unneeded = writer.commit({r: self._checksums_of(r) for r in writer.plan.writers})
        except Exception:
            writer.replacement.abandon()
            raise
        finally:
            writer.replacement.unlock()
        for name in unneeded:
            remove(writer.folder / name)

    def _checksums_of(self, rank: int) -> list[str]:
        path = self._writer.folder / receipt_name(self._writer.token, rank)
        while True:
            # The receipt may be missing, or not yet complete.
            with contextlib.suppress(OSError, FormatError):
                return list(decode_document(_RECEIPT, path.read_bytes())["checksums"])
            with contextlib.suppress(TimeoutError):
                return list(self._gathered.result(POLL_SECONDS)[rank])
            self._writer.replacement.require_claim()

    @contextlib.contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except CancelledError:
            raise
        except Exception as error:
            # The program may not wait for hours, and counts on this checkpoint meanwhile.
            sys.stderr.write(f"distrt: a background save failed on rank {world.rank}: {error}\n")
            remove(self._writer.folder / claim_name(self._writer.token))
            raise


class SaveHandle:
    """A save that may still be running, as `save(..., wait=False)` returns it.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     handle = flow.checkpoint.save(folder, {"w": flow.ones(2)}, wait=False)
        ...     handle.wait()
        ...     flow.checkpoint.exists(folder)
        True
    """

    _save: _BackgroundSave | None = None
    _error: Exception | None = None

    def wait(self) -> None:
        """Return once the checkpoint is complete. All ranks call it, any number of times.

        Raises:
            OSError: If writing failed on any rank. It is raised on every rank.
            RuntimeError: If another job's save into the folder has stopped this one.
        """
        refuse_while_recording(OP)
        if self._save is not None:
            try:
                self._save.finish()
            except Exception as error:
                self._error = error
            self._save = None
        if self._error is not None:
            raise self._error


#: The latest background save. Only one runs at a time.
_latest = SaveHandle()


def start(writer: Writer, blocks: Iterator[HostArray]) -> SaveHandle:
    global _latest
    _latest = SaveHandle()
    _latest._save = _BackgroundSave(writer, blocks)
    return _latest


def wait_for_background_save() -> None:
    if _latest._save is not None:
        _latest.wait()


@atexit.register
def _finish_at_exit() -> None:
    if _latest._save is not None:
        _latest._save.finish_at_exit()


os.register_at_fork(after_in_child=lambda: setattr(_latest, "_save", None))
