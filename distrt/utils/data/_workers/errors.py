"""Carries a worker's exception, or the news of its death, to the main process."""

from __future__ import annotations

import contextlib
import pickle
import signal
import traceback
from typing import NamedTuple

from distrt._layout.world import world


def worker_name(index: int) -> str:
    return f"DataLoader worker {index} of rank {world.rank}"


class _Text(str):
    """KeyError shows the repr of its argument, which would put a traceback on one line."""

    def __repr__(self) -> str:
        return str(self)


class Failure(NamedTuple):
    #: Who raised what, with the traceback.
    text: str
    #: The exception and its class, each pickled, or empty if it cannot be.
    error: bytes
    kind: bytes

    @classmethod
    def of(cls, error: BaseException, worker: int) -> Failure:
        trace = "".join(traceback.format_exception(error)).rstrip()
        summary = traceback.format_exception_only(error)[0].strip().partition("\n")[0]
        text = f"{worker_name(worker)} raised {summary}\n\nIn the worker:\n{trace}"
        return cls(text, _pickled(error), _pickled(type(error)))

    def exception(self) -> Exception:
        """Rebuild the exception in its own class if possible, so the same `except` catches it."""
        original, kind = _unpickled(self.error), _unpickled(self.kind)
        # The caller would mistake StopIteration for the end of the epoch.
        if not isinstance(kind, type) or not issubclass(kind, Exception) or kind is StopIteration:
            return RuntimeError(self.text)
        with contextlib.suppress(Exception):
            error = kind(_Text(self.text))
            if self.text in str(error):
                vars(error).update(getattr(original, "__dict__", {}))
                if isinstance(error, OSError) and isinstance(original, OSError):
                    error.errno = original.errno
                return error
        if isinstance(original, Exception):
            original.add_note(self.text)
            return original
        return RuntimeError(self.text)


def _pickled(value: object) -> bytes:
    try:
        return pickle.dumps(value)
    except Exception:
        return b""


def _unpickled(data: bytes) -> object:
    try:
        return pickle.loads(data)
    except Exception:
        return None


def death(worker: int, pid: int | None, code: int | None) -> RuntimeError:
    """`code` is the exit status, the negated number of a signal, or None if it still runs."""
    if code is None:
        how = "closed its connection"
    elif code >= 0:
        how = f"exited with status {code}"
    else:
        names = {member.value: member.name for member in signal.Signals}
        how = f"was killed by {names.get(-code, f'signal {-code}')}"
    if code == -signal.SIGKILL:
        remedy = "If the system ran out of memory, lower num_workers or prefetch_factor."
    else:
        remedy = "With num_workers=0 the dataset runs in this process, where it is easier to debug."
    return RuntimeError(f"{worker_name(worker)} (pid {pid}) {how}. {remedy}")
