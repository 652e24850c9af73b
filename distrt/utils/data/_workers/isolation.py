"""Isolates a rank's child, such as a loader's worker: it has one thread, and dies with its rank."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import os
import signal
import sys
import threading
from pathlib import Path
from typing import NamedTuple

from distrt._backends.cpu.threads import set_num_threads
from distrt._backends.plans import retire_plans
from distrt._core.state import state

#: What terminals and schedulers send to every process of a job.
JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1


class Parent(NamedTuple):
    """The process that starts the child."""

    pid: int
    #: The JOB_SIGNALS that it handled or ignored when the child was started.
    survives: frozenset[int]
    #: The kernel ties a child to the thread that started it, and other threads may end early.
    is_main_thread: bool


def as_parent() -> Parent:
    """Describe this process, for a child that it is about to start."""
    return Parent(
        os.getpid(),
        frozenset(n for n in JOB_SIGNALS if signal.getsignal(n) not in (signal.SIG_DFL, None)),
        threading.current_thread() is threading.main_thread(),
    )


def isolate(parent: Parent) -> None:
    """Set up this process as a child. The transport itself disables MPI in a rank's children."""
    # Collecting the parent's garbage would copy its pages, and could free its GPU memory.
    gc.freeze()
    if sys.platform == "linux" and parent.is_main_thread and os.getppid() == parent.pid:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    _follow_parent_on_signals(parent)
    if not faulthandler.is_enabled():
        with contextlib.suppress(OSError, RuntimeError):
            faulthandler.enable(2, all_threads=False)

    retire_plans()
    state.__init__()  # type: ignore[misc]
    _use_one_thread()


def _use_one_thread() -> None:
    """OpenMP's threads do not survive a fork, but a team of one never calls on them."""
    os.environ["OMP_NUM_THREADS"] = "1"
    set_num_threads(1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    # Numba ends a process that runs a parallel loop if it was its parent that started this pool.
    if start := getattr(sys.modules.get("numba.np.ufunc.omppool"), "launch_threads", None):
        ctypes.CFUNCTYPE(None, ctypes.c_int)(start)(1)


def _follow_parent_on_signals(parent: Parent) -> None:
    """A rank that handles a signal, say to finish its step and save, still needs its batches."""

    def handle(number: int, frame: object) -> None:
        if not _survives(parent, number):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    signal.set_wakeup_fd(-1)
    for number in JOB_SIGNALS:
        signal.signal(number, handle)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)


def _survives(parent: Parent, number: int) -> bool:
    """Whether the parent survives the signal. /proc shows handlers installed since the fork."""
    try:
        lines = Path(f"/proc/{parent.pid}/status").read_bytes().splitlines()
    except OSError:
        lines = []
    masks = [int(line.split()[1], 16) for line in lines if line.startswith((b"SigIgn", b"SigCgt"))]
    return number in parent.survives or any(mask >> (number - 1) & 1 for mask in masks)
