"""Recognises the launcher of this process by its variables, and refuses one that MPI cannot use.

A launcher tells MPI about the other ranks through one of two protocols. MPICH and its descendants
speak PMI, and Open MPI speaks PMIx. With the wrong one, MPI either aborts as it starts or makes
each process a job of its own.
"""

import os
import re
import shlex
import sys
import warnings
from typing import Any

#: The variables that connect MPICH to its launcher. Their values repeat from job to job, so a rank
#: removes them. A child process that has one was therefore started by a launcher of its own.
CONNECTION = ("PMI_FD", "PMI_PORT")
_RANKS = ("PMI_RANK", "PMI_ID", "PMIX_RANK")
_MISMATCH = (
    "the launcher does not match the MPI library. Start the job with `distrt run`, or choose a "
    "pair that matches. MPICH needs its own mpiexec or `srun --mpi=pmi2`. Open MPI needs its own "
    "mpiexec or `srun --mpi=pmix`, and is chosen by setting MPI4PY_LIBMPI to the path of its "
    "libmpi.so. `distrt doctor` shows what was found."
)


def _any_set(*names: str) -> bool:
    return any(name in os.environ for name in names)


def offers_pmi() -> bool:
    return _any_set(*CONNECTION)


def launched_size() -> int | None:
    """How many ranks an MPI launcher says it started: None without one, 0 if it does not say."""
    names = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"]
    if offers_pmi():
        names.reverse()
    for name in names:
        if name in os.environ:
            return int(os.environ[name])
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", "0"))
    return tasks if tasks > 1 or _any_set(*CONNECTION, *_RANKS) else None


def refuse_torchrun(size: int | None) -> None:
    """Raise if a launcher of PyTorch's kind started several processes, which MPI cannot join.

    `size` is the number of ranks of the job that this process belongs to, or None if there is none.
    An MPI job may have the same variables, which its script sets for other libraries.
    """
    wanted = os.environ.get("WORLD_SIZE", "")
    if not wanted.isdecimal() or int(wanted) in (0, 1, size):
        return
    advice = (
        "distrt's ranks connect through MPI, so each process is a job of its own. Start the job "
        f"with:\n    distrt run -n {wanted} {shlex.join(_program())}\n"
        "Add --hosts for several hosts. If separate jobs are what you want, unset WORLD_SIZE."
    )
    if _any_set("TORCHELASTIC_RUN_ID") or (
        size is None and _any_set("LOCAL_RANK") and _any_set("MASTER_ADDR")
    ):
        raise RuntimeError(f"torchrun or a similar launcher started {wanted} processes. {advice}")
    if size is None and _any_set("RANK"):
        # Some schedulers set only these two, for a process that goes on to start the ranks itself.
        warnings.warn(
            f"WORLD_SIZE is {wanted}, but there is no MPI launcher. {advice}", stacklevel=1
        )


def _program() -> list[str]:
    """The script or module, and its arguments, without the interpreter's own options."""
    start = max(len(sys.orig_argv) - len(sys.argv), 1)
    return sys.orig_argv[start - (sys.orig_argv[start - 1] == "-m") :]


def prepare_library(mpi: Any) -> None:
    """Deal with the pairs of launcher and library that would abort the process inside MPI_Init."""
    vendor = mpi.get_vendor()[0]
    if vendor == "MPICH":
        _prepare_mpich(mpi)
    elif vendor == "Open MPI" and _any_set("SLURM_STEP_NUM_TASKS") and not _any_set("PMIX_RANK"):
        # Some builds of Open MPI 4 also speak Slurm's PMI, and the library does not say which.
        warnings.warn(
            f"srun does not offer PMIx. If {_library(mpi)} aborts, {_MISMATCH}", stacklevel=1
        )


def _prepare_mpich(mpi: Any) -> None:
    build = mpi.Get_library_version().lower()
    only_pmix = _any_set("PMIX_RANK", "PMIX_NAMESPACE", "OMPI_COMM_WORLD_SIZE") and not _any_set(
        *CONNECTION, "PMI_RANK"
    )
    if only_pmix and "pmix" not in build:
        raise RuntimeError(
            "the launcher of this process speaks PMIx, as Open MPI's mpiexec and `srun --mpi=pmix` "
            f"do, but {_library(mpi)} does not: {_MISMATCH}"
        )
    # UCX's addresses are too long for the PMI server of srun, and libfabric's are not. MPICH's own
    # launcher, which sets MPI_LOCALNRANKS, has no such limit.
    under_srun = _any_set("SLURM_STEP_ID") and offers_pmi() and not _any_set("MPI_LOCALNRANKS")
    if under_srun and re.search(r"device:.*ucx.*ofi", build):
        os.environ.setdefault("MPIR_CVAR_CH4_NETMOD", "ofi")


def refuse_world_of_one(mpi: Any, size: int | None) -> None:
    """Raise if MPI has started alone, although the launcher started `size` ranks."""
    # A launcher that does not tell the size still tells each rank its number.
    if size is not None and (size > 1 or any(os.environ.get(name, "0") != "0" for name in _RANKS)):
        raise RuntimeError(
            f"the launcher started {size or 'several'} ranks, but {_library(mpi)} sees a world of "
            f"one: {_MISMATCH}"
        )


def _library(mpi: Any) -> str:
    name, version = mpi.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"
