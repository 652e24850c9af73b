"""Finds this process's rank from its environment, and starts MPI if a launcher started it.

A child process of a rank reports its parent's rank, but cannot communicate.
"""

import atexit
import contextlib
import ctypes
import dataclasses
import functools
import json
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distrt._layout.world import world
from distrt._transport.bootstrap import launchers
from distrt._transport.bootstrap.rendezvous import copy_of_world, initialise_watched
from distrt._transport.bootstrap.shutdown import (
    leave_at_exit,
    preserve_output,
    report_uncaught_exceptions,
)
from distrt._transport.connection import DESCENDANT, link
from distrt._transport.watchdog.control import control

#: This variable tells child processes which process owns MPI, and its rank.
_OWNER = "DISTRT_OWNER"
#: Variables of which at least one changes whenever a launcher starts a process.
_JOB_IDENTITY = (
    *launchers.CONNECTION,
    "PMIX_NAMESPACE",
    "PMIX_RANK",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
)


def start() -> None:
    """Fill in `world`, and connect to the other ranks if there are any."""
    if link.comm is not None:
        return
    ancestor = json.loads(os.environ.get(_OWNER) or "null")
    inherited = ancestor is not None and ancestor["job"] == _job_identity()
    if inherited and ancestor["world"]["size"] > 1:
        for name, value in ancestor["world"].items():
            setattr(world, name, value)
        link.refusal = DESCENDANT
        return

    report_dir = os.environ.get("DISTRT_REPORT_DIR")
    if report_dir and (ancestor is None or ancestor["report_dir"] != report_dir):
        link.report_dir = Path(report_dir)
    launched_size = None if inherited else launchers.launched_size()
    launchers.refuse_torchrun(1 if inherited else _size_of_running_mpi() or launched_size)
    _connect(launched_size)
    if link.report_dir is not None:
        # From this `distrt run` learns what MPI has put in /dev/shm, however soon the rank dies.
        with contextlib.suppress(OSError), open(link.report_dir / "mapped.txt", "ab") as notes:
            notes.write(Path("/proc/self/maps").read_bytes())

    owner = {
        "pid": os.getpid(),
        "job": _job_identity(),
        "report_dir": report_dir,
        "world": dataclasses.asdict(world),
        "exported": _export_ranks(ancestor["exported"] if ancestor else {}),
    }
    os.environ[_OWNER] = json.dumps(owner)
    os.register_at_fork(after_in_child=_disconnect_child)
    if link.mpi is not None or link.report_dir is not None:
        report_uncaught_exceptions()


def _export_ranks(stale: dict[str, str]) -> dict[str, str]:
    """Set RANK and the like for other tools, unless the user has. `stale` has an outer job's."""
    ranks = {"RANK": world.rank, "LOCAL_RANK": world.local_rank, "WORLD_SIZE": world.size}
    for name, value in ranks.items():
        if os.environ.get(name) in (None, stale.get(name)):
            os.environ[name] = str(value)
    return {name: os.environ[name] for name in ranks}


def _job_identity() -> list[str | None]:
    return [os.environ.get(name) for name in _JOB_IDENTITY]


def _size_of_running_mpi() -> int | None:
    """The number of ranks, if the script has started MPI itself and there are several."""
    mpi: Any = sys.modules.get("mpi4py.MPI")
    is_running = mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()
    return mpi.COMM_WORLD.Get_size() if is_running and mpi.COMM_WORLD.Get_size() > 1 else None


def _connect(launched_size: int | None) -> None:
    """Start MPI if there is a launcher, or adopt an MPI that the script has started."""
    mpi: Any = sys.modules.get("mpi4py.MPI")
    ours = mpi is None or not mpi.Is_initialized()
    if ours and launched_size is None:
        return
    _read_limits()
    if ours:
        mpi = _initialise()
    elif mpi.Is_finalized():
        raise RuntimeError("distrt was imported after MPI.Finalize(). Import it before.")
    for name in launchers.CONNECTION:
        os.environ.pop(name, None)
    if mpi.COMM_WORLD.Get_size() > 1:
        _join(mpi)
        preserve_output()
        leave_at_exit(finalize=ours)
        return
    if ours:
        atexit.register(_finalize_alone, mpi, os.getpid())
    launchers.refuse_world_of_one(mpi, launched_size)


def _finalize_alone(mpi: Any, owner: int) -> None:
    if os.getpid() == owner and not mpi.Is_finalized():
        mpi.Finalize()


def _initialise() -> Any:
    import mpi4py

    # Left to itself, mpi4py would also finalise MPI in a forked child.
    mpi4py.rc.initialize = mpi4py.rc.finalize = False
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            "this process was started by an MPI launcher, but no MPI library could be loaded. "
            "Install one with `pip install mpich`, or set MPI4PY_LIBMPI to your site's."
        ) from error
    launchers.prepare_library(MPI)
    if launchers.offers_pmi():
        initialise_watched(MPI)
    else:
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
    return MPI


def _join(mpi: Any) -> None:
    """Fill in `world` and `link` from an initialised MPI, and open the control channel."""
    comm = copy_of_world(mpi)
    node = comm.Split_type(mpi.COMM_TYPE_SHARED, key=comm.Get_rank())
    world.rank, world.size = comm.Get_rank(), comm.Get_size()
    world.local_rank, world.local_size = node.Get_rank(), node.Get_size()
    link.nodes = dict(enumerate(comm.allgather(node.bcast(world.rank))))
    world.node_count = len(set(link.nodes.values()))
    link.hash_seeds_differ = len(set(comm.allgather(hash("distrt")))) > 1
    if world.local_size > len(set().union(*node.allgather(_usable_cores()))):
        # There are more ranks than cores, so the awaited rank may need this core.
        link.spins = 4
    node.Free()
    link.mpi, link.comm, link.refusal = mpi, comm, None
    # The watchdog thread reads the counts too. A factory written in C is atomic under the GIL.
    zeros: Callable[[], list[int]] = functools.partial(list, [0] * world.size)
    link.sent, link.received = defaultdict(zeros), defaultdict(zeros)
    link.reads_gpu = _reads_gpu(mpi)
    control.open()


def _reads_gpu(mpi: Any) -> bool:
    """Whether the initialised MPI library accepts device pointers, and may be given them."""
    if os.environ.get("DISTRT_CUDA_AWARE_MPI") == "0":
        return False
    try:
        return bool(ctypes.CDLL(mpi.__file__).MPIX_Query_cuda_support())
    except (OSError, AttributeError):
        return False


def _usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _read_limits() -> None:
    link.warn_after = _seconds("DISTRT_WARN_AFTER", link.warn_after)
    link.timeout = _seconds("DISTRT_TIMEOUT", link.timeout)


def _seconds(name: str, default: float) -> float:
    text = os.environ.get(name) or str(default)
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0.0
    if not seconds > 0:
        raise ValueError(f"{name} must be a positive number of seconds, or inf, not {text!r}.")
    return seconds


def _disconnect_child() -> None:
    link.mpi, link.report_dir, link.refusal = None, None, DESCENDANT
