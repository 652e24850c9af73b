"""Decides which of the launcher's environment variables reach which ranks."""

import os
import re
from collections.abc import Iterable

# Variables that a rank or `import distrt` sets. A job started from there must not inherit them.
_RANK = re.compile(
    r"PMI_.*|PMIX_(RANK|NAMESPACE|SERVER_.*)|OMPI_COMM_WORLD_.*|MPI_LOCAL(RANKID|NRANKS)"
    r"|DISTRT_(OWNER|SPARE|REPORT_DIR|TRACE_SPANS)|RANK|LOCAL_RANK|WORLD_SIZE|LOCAL_WORLD_SIZE"
)
# Variables that describe this host: its name, devices, cores and scratch folders.
_HOST = re.compile(
    r"HOST|HOSTNAME|\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|NCCL_HOSTID"
    r"|CUDA_MPS_(PIPE|LOG)_DIRECTORY|GOMP_CPU_AFFINITY|TMPDIR|TMP|TEMP|TEMPDIR|XDG_RUNTIME_DIR"
)
# Variables that describe this login, or this process's place in a scheduler's job. mpiexec may need
# them to reach the other hosts.
_SESSION = re.compile(
    r"SSH_.*|KRB5CCNAME|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY|DBUS_SESSION_BUS_ADDRESS|TMUX.*|STY|_"
    r"|XDG_(SESSION_.*|SEAT|VTNR)|PBS_(NODENUM|TASKNUM|VNODENUM)|SLURMD_NODENAME"
    r"|SLURM_(NODEID|LOCALID|PROCID|GTIDS|TASK_PID|JOB_GPUS|\w+_ON_NODE|MEM_PER_NODE)"
    r"|SLURM_(STEP|CPU_BIND|TOPOLOGY_ADDR).*"
)


def for_mpiexec(one_host: bool) -> dict[str, str]:
    """mpiexec's own environment. The ranks that it starts on this host inherit all of it."""
    held = withheld(one_host)
    environment = {k: v for k, v in os.environ.items() if not _RANK.fullmatch(k) and k not in held}
    if not one_host:
        # mpiexec may reach the hosts through srun, and MPICH aborts if that offers PMIx as well.
        environment["SLURM_MPI_TYPE"] = "none"
    return environment


def withheld(one_host: bool) -> dict[str, str]:
    """The variables that the launcher gives to this host's ranks itself, and not to mpiexec.

    Under Slurm mpiexec reaches the hosts through srun, which copies its whole environment to each.
    """
    if one_host or "SLURM_JOB_ID" not in os.environ:
        return {}
    return {name: value for name, value in os.environ.items() if _HOST.fullmatch(name)}


def for_other_hosts(names: Iterable[str]) -> list[str]:
    """Those of `names` that mpiexec should pass on to every host."""
    return [name for name in names if not _HOST.fullmatch(name) and not _SESSION.fullmatch(name)]
