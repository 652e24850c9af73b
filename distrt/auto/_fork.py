"""Calls a function in a silent fork of this process, for a limited time."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Generic, TypeVar

from distrt.auto._problem import SearchError
from distrt.utils.data._workers.isolation import Parent, as_parent, isolate

#: A loop that waits for a value may never end on placeholders.
_TIMEOUT_SECONDS = 300
_PACKAGE = os.path.dirname(__file__) + os.sep

T = TypeVar("T")


class Fork(Generic[T]):
    def __init__(self, function: Callable[[], T]) -> None:
        context = multiprocessing.get_context("fork")
        self._reader, writer = context.Pipe(duplex=False)
        arguments = function, writer, as_parent()
        self._process = context.Process(target=_run, args=arguments, daemon=True)
        with writer, warnings.catch_warnings():
            # The threads of MPI, BLAS and the kernels hold nothing that the fork uses.
            warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
            self._process.start()

    def result(self) -> T:
        """Wait for what the function returns. Raises `SearchError` if it fails."""
        result: T
        try:
            result, failure = self._reader.recv()
        except EOFError:
            failure = f"It was killed, or took over {_TIMEOUT_SECONDS} s."
        finally:
            self.end()
        if failure is not None:
            raise SearchError(
                "a step failed when it ran on global tensors without data, where every value that "
                f"it reads is 1.\n{failure}"
            )
        return result

    def end(self) -> None:
        self._process.kill()
        self._process.join()
        self._reader.close()


def _run(function: Callable[[], object], writer: Connection, parent: Parent) -> None:
    isolate(parent)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_TIMEOUT_SECONDS)
    # Neither a debugger nor `distrt verify` is to follow this run.
    sys.settrace(None)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    try:
        writer.send((function(), None))
    except BaseException as error:
        report = traceback.TracebackException.from_exception(error)
        # The search's own frames would bury the user's.
        outer = [n for n, frame in enumerate(report.stack) if frame.filename.startswith(_PACKAGE)]
        del report.stack[: outer[-1]]
        writer.send((None, "".join(report.format()).rstrip()))
