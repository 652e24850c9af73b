"""Tracks and ends a process's descendants, so that none is left behind."""

import contextlib
import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Callable, Collection

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def adopt_orphans() -> None:
    """Become the parent of descendants that lose theirs, daemons included."""
    if _prctl is not None:
        _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def ends_with_parent(number: int) -> Callable[[], None]:
    """A `preexec_fn` after which the child gets this signal when the calling thread dies."""
    parent = os.getpid()

    def arrange() -> None:
        if _prctl is not None:
            _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))
        if os.getppid() != parent:
            os._exit(1)

    return arrange


def interrupt_after_this_process(pid: int, seconds: int) -> subprocess.Popen[bytes]:
    """Start a guard that interrupts `pid` some time after this process dies, however it dies.

    The guard waits for the end of its input, so the caller must keep the result.
    """
    return subprocess.Popen(
        ["/bin/sh", "-c", f"read _; sleep {seconds}; kill -INT {pid}"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def children() -> list[psutil.Process]:
    return psutil.Process().children()


def end_descendants(spared: Collection[psutil.Process] = ()) -> None:
    """End every descendant but the `spared` children and theirs.

    SIGTERM comes first: multiprocessing's resource tracker ignores it, and frees the shared
    memory of the others once they are gone.
    """
    start = time.monotonic()
    asked = set()
    while (alive := _living_descendants(spared)) and time.monotonic() < start + 5:
        for process in alive:
            with contextlib.suppress(psutil.Error):
                if time.monotonic() > start + 0.5:
                    process.kill()
                elif process not in asked:
                    asked.add(process)
                    process.terminate()
        time.sleep(0.02)


def _living_descendants(spared: Collection[psutil.Process]) -> list[psutil.Process]:
    alive = []
    for child in children():
        if child in spared:
            continue
        with contextlib.suppress(psutil.Error, ChildProcessError):
            if os.waitpid(child.pid, os.WNOHANG)[0] == 0:
                alive.append(child)
                alive += child.children(recursive=True)
    return alive
