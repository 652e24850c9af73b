"""Timeouts for the start of MPI, which would otherwise wait for ever for a missing rank."""

import contextlib
import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from distrt._layout.formatting import name_ranks
from distrt._transport.connection import link
from distrt._transport.watchdog.failure import say
from distrt._transport.watchdog.status import Status, tabulate, user_line
from distrt._transport.watchdog.waiting import pause

_PERIOD = 1.0
#: The timeout is at least this long, because ranks that load large libraries start seconds apart.
_SHORTEST_TIMEOUT = 20.0


def initialise_watched(mpi: Any) -> None:
    """Call MPI_Init_thread through ctypes, which releases the GIL for the watching thread."""
    initialise = getattr(ctypes.CDLL(mpi.__file__), "MPI_Init_thread", None)
    if initialise is None:
        mpi.Init_thread(mpi.THREAD_MULTIPLE)
        return
    with _watched(int(os.environ.get("PMI_RANK") or os.environ.get("PMI_ID") or 0)):
        error = initialise(None, None, mpi.THREAD_MULTIPLE, ctypes.byref(ctypes.c_int()))
    if error:
        raise RuntimeError(f"MPI could not start (error {error}). Run `distrt doctor`.")
    for comm in (mpi.COMM_SELF, mpi.COMM_WORLD):
        comm.Set_errhandler(mpi.ERRORS_RETURN)


def copy_of_world(mpi: Any) -> Any:
    """Duplicate COMM_WORLD. If the script initialised MPI itself, this is the first wait."""
    comm, request = mpi.COMM_WORLD.Idup()
    start = time.monotonic()
    with _watched(mpi.COMM_WORLD.Get_rank()):
        while not request.Test():
            pause(time.monotonic() - start)
    return comm


@contextlib.contextmanager
def _watched(rank: int) -> Iterator[None]:
    """Run a thread that ends the process if the block waits too long or a local rank has died."""
    status = Status("waits in the import of distrt", *user_line(sys._getframe()))
    joined = threading.Event()
    watcher = threading.Thread(target=_watch, args=(joined, tabulate({rank: status})), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        joined.set()
        watcher.join()


def _watch(joined: threading.Event, here: str) -> None:
    limit = max(link.timeout, _SHORTEST_TIMEOUT)
    start, warned = time.monotonic(), False
    gone: set[int] = set()
    while not joined.wait(_PERIOD):
        waited = time.monotonic() - start
        # A rank that is absent only once may not have been started yet.
        before, gone = gone, _absent_on_this_host()
        if gone & before:
            who = name_ranks(gone & before)
            if os.environ["MPI_LOCALNRANKS"] != os.environ.get("PMI_SIZE"):
                who = f"local {who} of {os.uname().nodename}"
            _end(f"distrt: {who} ended before importing distrt.\n{here}")
        if waited > limit:
            _end(f"distrt: timed out: after {limit:g} s some rank has not imported distrt.\n{here}")
        if waited > max(link.warn_after, _SHORTEST_TIMEOUT) and not warned:
            warned = True
            say(f"distrt: still waiting for every rank to import distrt.\n{here}")


def _end(text: str) -> NoReturn:
    say(text)
    os._exit(1)


def _absent_on_this_host() -> set[int]:
    """The local ranks that have no process under MPICH's launcher. Empty if that is unknown."""
    import psutil

    with contextlib.suppress(psutil.Error, KeyError, ValueError):
        for agent in psutil.Process().parents():
            if agent.name() == "hydra_pmi_proxy":
                alive = [one for one in agent.children() if one.status() != psutil.STATUS_ZOMBIE]
                expected = range(int(os.environ["MPI_LOCALNRANKS"]))
                if len(alive) >= len(expected):
                    break
                return set(expected) - {int(one.environ()["MPI_LOCALRANKID"]) for one in alive}
    return set()
