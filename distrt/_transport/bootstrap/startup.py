"""Finds this process's rank from its environment, and starts MPI if a launcher started it.

A child process of a rank reports its parent's rank, but cannot communicate.
"""

import atexit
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
#: The variables that connect MPICH to its launcher. Their values repeat from job to job, so the
#: owner removes them. A child process that has one was therefore started by a launcher of its own.
_CONNECTION = ("PMI_FD", "PMI_PORT")
#: Variables of which at least one changes whenever a launcher starts a process.
_JOB_IDENTITY = (*_CONNECTION, "PMIX_NAMESPACE", "PMIX_RANK", "SLURM_JOB_ID", "SLURM_STEP_ID")
_REMEDY = (
    "Start the job with `distrt run`, or with the mpiexec that belongs to this library, or set "
    "MPI4PY_LIBMPI to the library that belongs to this launcher. With srun, pass --mpi=pmix or "
    "--mpi=pmi2. `distrt doctor` shows what was found."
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
    _connect(None if inherited else _launched_size())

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


def _launched_size() -> int | None:
    """How many ranks the launcher says it started: None without one, 0 if it does not say."""
    names = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"]
    if any(name in os.environ for name in _CONNECTION):
        names.reverse()
    for name in names:
        if name in os.environ:
            return int(os.environ[name])
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", "0"))
    if tasks > 1 or any(name in os.environ for name in (*_CONNECTION, "PMI_RANK", "PMIX_RANK")):
        return tasks
    return None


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
    for name in _CONNECTION:
        os.environ.pop(name, None)
    if mpi.COMM_WORLD.Get_size() > 1:
        _join(mpi)
        preserve_output()
        leave_at_exit(finalize=ours)
        return
    if ours:
        atexit.register(_finalize_alone, mpi, os.getpid())
    if launched_size is not None and launched_size > 1:
        raise RuntimeError(
            f"the launcher started {launched_size} ranks, but {_library(mpi)} sees a world of "
            f"one: the launcher does not match the MPI library. {_REMEDY}"
        )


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
    under_open_mpi = "OMPI_COMM_WORLD_SIZE" in os.environ and not any(
        name in os.environ for name in _CONNECTION
    )
    # This pairing aborts inside MPI_Init, so it has to be caught before.
    speaks_pmix = "pmix" in MPI.Get_library_version().lower()
    if under_open_mpi and MPI.get_vendor()[0] == "MPICH" and not speaks_pmix:
        raise RuntimeError(
            f"Open MPI's launcher started this process, but the library is {_library(MPI)}: the "
            f"launcher does not match the MPI library. {_REMEDY}"
        )
    if any(name in os.environ for name in _CONNECTION):
        initialise_watched(MPI)
    else:
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
    return MPI


def _library(mpi: Any) -> str:
    name, version = mpi.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def _join(mpi: Any) -> None:
    """Fill in `world` and `link` from an initialised MPI, and open the control channel."""
    comm = copy_of_world(mpi)
    node = comm.Split_type(mpi.COMM_TYPE_SHARED, key=comm.Get_rank())
    world.rank, world.size = comm.Get_rank(), comm.Get_size()
    world.local_rank, world.local_size = node.Get_rank(), node.Get_size()
    world.node_count = comm.allreduce(int(world.local_rank == 0))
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
