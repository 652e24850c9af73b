"""How many threads this rank's BLAS, OpenMP and Numba kernels may use."""

import importlib.util
import math
import operator
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

# A library's own variable wins for that library. The keys are threadpoolctl's names.
_OWN_VARIABLE = {
    "openblas": "OPENBLAS_NUM_THREADS",
    "mkl": "MKL_NUM_THREADS",
    "blis": "BLIS_NUM_THREADS",
    "numba": "NUMBA_NUM_THREADS",
}
# Repeats OMP_NUM_THREADS when distrt set it, so that a job started from this process does not
# mistake it for the user's choice.
_EXPORTED = "DISTRT_EXPORTED_THREADS"
_RANK_VARIABLES = (b"PMI_RANK=", b"PMIX_RANK=", b"OMPI_COMM_WORLD_RANK=")
_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class _Limits:
    """This process's thread counts."""

    #: None until a limit has been set.
    count: int | None = None
    #: Applied when Numba is imported.
    numba = 1


_limits = _Limits()


def share_cores(local_size: int) -> None:
    """Limit this process to its share of the cores that `local_size` ranks on this host use."""
    own_cores = len(_affinity(0))
    count = _chosen_by_user("OMP_NUM_THREADS")
    if count is None:
        job_cores = min(len(_affinity(0) | _launcher_affinity()), _cgroup_quota())
        count = max(1, min(own_cores, int(job_cores // local_size)))
        if count < own_cores or _EXPORTED in os.environ:
            # For libraries that are loaded later, and for child processes.
            os.environ["OMP_NUM_THREADS"] = os.environ[_EXPORTED] = str(count)
    chosen = {name: _chosen_by_user(variable) for name, variable in _OWN_VARIABLE.items()}
    _limit(count, {name: value for name, value in chosen.items() if value is not None})


def get_num_threads() -> int:
    """Return the number of threads that this rank uses for CPU kernels.

    >>> flow.get_num_threads() >= 1
    True
    """
    return _limits.count or len(_affinity(0))


def set_num_threads(count: int, /) -> None:
    """Set the number of threads that this rank uses for CPU kernels.

    The default is an equal share of the host's cores. Numba's kernels never use more threads than
    the process has cores, or than `NUMBA_NUM_THREADS` says.

    >>> before = flow.get_num_threads()
    >>> flow.set_num_threads(1)
    >>> flow.get_num_threads()
    1
    >>> flow.set_num_threads(before)
    """
    if isinstance(count, bool) or not hasattr(count, "__index__"):
        raise TypeError(f"set_num_threads: expected an integer, got {count!r}.")
    if count < 1:
        raise ValueError(f"set_num_threads: expected at least 1 thread, got {count}.")
    _limit(operator.index(count), {})


def _limit(count: int, exceptions: dict[str, int]) -> None:
    import threadpoolctl

    for library in threadpoolctl.ThreadpoolController().lib_controllers:
        library.set_num_threads(exceptions.get(library.internal_api, count))
    _limits.count = count
    _limits.numba = exceptions.get("numba", count)
    if "numba" in sys.modules:
        _limit_numba(sys.modules["numba"])
    elif _NumbaWatcher not in sys.meta_path:
        sys.meta_path.insert(0, _NumbaWatcher)


def _limit_numba(numba: ModuleType) -> None:
    import threadpoolctl

    # Starting Numba's threads resets OpenMP's count, which other libraries share.
    openmp = threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers
    counts = [library.num_threads for library in openmp]
    numba.set_num_threads(min(_limits.numba, numba.config.NUMBA_NUM_THREADS))
    for library, count in zip(openmp, counts, strict=True):
        library.set_num_threads(count)


class _NumbaWatcher:
    """Applies the limit when Numba is imported.

    NUMBA_NUM_THREADS would do it too, but then the count could never be raised again.
    """

    _searching = False

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "numba" or cls._searching:
            return None
        cls._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            cls._searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_limit(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == "numba":
                _limit_numba(module)

        spec.loader.exec_module = execute_and_limit  # type: ignore[method-assign]
        return spec


def _chosen_by_user(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    if variable == "OMP_NUM_THREADS" and value == os.environ.get(_EXPORTED):
        return None
    outermost = value.partition(",")[0].strip()  # OpenMP takes one count per nesting level
    return int(outermost) if outermost.isdecimal() and int(outermost) > 0 else None


def _affinity(pid: int) -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(pid)
    return set(range(os.cpu_count() or 1))


def _launcher_affinity() -> set[int]:
    """The cores of the MPI daemon above this rank, or none if there is no such daemon.

    A rank's own affinity cannot tell whether it was bound to its share of the cores or has to
    share those that it sees. The daemon keeps the cores of the whole job.
    """
    pid = os.getpid()
    try:
        while _started_as_rank(pid):
            status = Path(f"/proc/{pid}/stat").read_bytes()
            pid = int(status.rpartition(b")")[2].split()[1])
        return _affinity(pid)
    except OSError:
        return set()


def _started_as_rank(pid: int) -> bool:
    try:
        entries = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    except PermissionError:  # Slurm's daemon belongs to root
        return False
    return any(entry.startswith(_RANK_VARIABLES) for entry in entries)


def _cgroup_quota(membership: Path = _MEMBERSHIP, root: Path = _CGROUPS) -> float:
    """The CPU time that this process's control groups allow, in cores."""
    quota = math.inf
    for folder in cgroup_folders("cpu", membership, root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            try:
                allowed, period = " ".join((folder / name).read_text() for name in names).split()
            except OSError:
                continue
            if allowed.isdecimal():  # "max" and "-1" mean no limit
                quota = min(quota, int(allowed) / int(period))
    return quota


def cgroup_folders(
    controller: str, membership: Path = _MEMBERSHIP, root: Path = _CGROUPS
) -> Iterator[Path]:
    """The folders of the control groups that may limit this process's "cpu" or "memory"."""
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            for part in (relative, *relative.parents):
                yield root / controllers / part
