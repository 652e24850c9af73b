"""Finds the MPI library that mpi4py loads and the mpiexec that belongs to it."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from . import _block_sigterm, _environment, _probe
from ._errors import LaunchError

MPICH = "MPICH"
OPEN_MPI = "Open MPI"

_NAMES = {
    MPICH: ("mpiexec.mpich", "mpiexec.hydra", "mpiexec", "mpirun"),
    OPEN_MPI: ("mpiexec.openmpi", "mpiexec", "mpirun"),
}
# Open MPI and the scheduler set these on each host themselves.
_OPEN_MPI_VARIABLES = ("OMPI_", "PMIX_", "PRTE_", "SLURM_", "PBS_")


@dataclass(frozen=True)
class Library:
    vendor: str
    version: str
    path: str | None

    @property
    def family(self) -> str:
        """Intel MPI, MVAPICH and the like descend from MPICH, and share its launcher."""
        return OPEN_MPI if self.vendor == OPEN_MPI else MPICH


@dataclass(frozen=True)
class Mpiexec:
    path: str
    family: str
    #: The program that Open MPI starts on each other host.
    daemon: str = "orted"

    def command(
        self, hosts: Mapping[str, int], one_host: bool, environment: Mapping[str, str]
    ) -> list[str]:
        """The command line that starts the ranks on `hosts`, up to the program's name."""
        ranks = sum(hosts.values())
        placed = {"localhost": ranks} if one_host else hosts
        listed = ",".join(f"{host}:{count}" for host, count in placed.items())
        passed_on = _environment.for_other_hosts(environment)
        if self.family == MPICH:
            if one_host:
                # Inside a scheduler's allocation Hydra would otherwise start ranks through it.
                words = [self.path, "-launcher", "fork"]
            else:
                # -genvlist overlooks the last variable of the environment, so add a spare one.
                words = ["env", "DISTRT_SPARE=", self.path, "-genvlist", ",".join(passed_on)]
            return [*words, "-hosts", listed, "-n", str(ranks)]
        block_sigterm = [sys.executable, "-I", _block_sigterm.__file__]
        words = [*block_sigterm, self.path, "--host", listed, "-n", str(ranks), "--oversubscribe"]
        if os.geteuid() == 0:
            words.append("--allow-run-as-root")
        # Open MPI would bind each rank to one core and leave the other cores idle.
        if not any(name.endswith("_binding_policy") for name in environment):
            words += ["--bind-to", "none"]
        if (
            one_host
            and ranks > usable_cores()
            and "OMPI_MCA_mpi_yield_when_idle" not in environment
        ):
            words += ["--mca", "mpi_yield_when_idle", "1"]
        if not one_host:
            agent = " ".join([*block_sigterm, self.daemon])
            fits = agent.split()[:-1] == block_sigterm  # Open MPI splits it at every space
            if fits and not any(name.endswith("_launch_agent") for name in environment):
                words += ["--launch-agent", agent]
            for name in passed_on:
                if name.isidentifier() and not name.startswith(_OPEN_MPI_VARIABLES):
                    words += ["-x", name]
        return words


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def find_library() -> Library:
    try:
        return Library(**_probe.ask("mpi"))
    except LaunchError as error:
        raise LaunchError(
            f"mpi4py cannot load an MPI library: {error}\n"
            "Run `pip install --force-reinstall mpi4py mpich`, "
            "or set MPI4PY_LIBMPI to the path of your MPI's libmpi.so. Debian's MPICH also needs "
            "a link named libmpi.so.12 to its libmpich.so.12, in a folder on LD_LIBRARY_PATH."
        ) from None


def find_mpiexec(library: Library) -> Mpiexec:
    """Find the mpiexec that matches `library`. Any other would start separate one-rank jobs."""
    daemon = "orted" if int(library.version.partition(".")[0]) < 5 else "prted"
    chosen = os.environ.get("DISTRT_MPIEXEC")
    if chosen:
        path = shutil.which(chosen)
        if path is None:
            raise LaunchError(f"DISTRT_MPIEXEC names {chosen}, which is not a program. Unset it.")
        family = family_of(path)
        if family != library.family:
            raise LaunchError(
                f"DISTRT_MPIEXEC names {path}, which belongs to {family or 'no known MPI'}, "
                f"but mpi4py loads {library.vendor} from {library.path}. "
                "Unset it, or set MPI4PY_LIBMPI to that launcher's libmpi.so."
            )
        return Mpiexec(os.path.abspath(path), family, daemon)
    for path in _candidates(library):
        if family_of(path) == library.family:
            return Mpiexec(os.path.abspath(path), library.family, daemon)
    raise LaunchError(
        f"mpi4py loads {library.vendor} from {library.path}, but that MPI's mpiexec is neither "
        "beside it nor on PATH. Set DISTRT_MPIEXEC to its path, or run "
        "`pip install --force-reinstall mpich` and unset MPI4PY_LIBMPI."
    )


def hidden_site_mpi(library: Library) -> str | None:
    """A warning with its remedy, if the bundled MPI is used by default and PATH has another."""
    if os.environ.get("MPI4PY_LIBMPI") or library.path is None:
        return None
    wheels = importlib.metadata.distributions(name="mpich")
    bundled = {os.path.realpath(file.locate()) for wheel in wheels for file in wheel.files or ()}
    if os.path.realpath(library.path) not in bundled:
        return None
    for folder in os.get_exec_path():
        path = shutil.which("mpiexec", path=folder)
        if path is None or os.path.realpath(path) in bundled:
            continue
        prefix = Path(path).resolve().parent.parent
        found = [*sorted(prefix.glob("lib*/libmpi.so*")), *sorted(prefix.glob("lib/*/libmpi.so*"))]
        return (
            f"the bundled MPICH is used in place of this site's MPI ({path}), so traffic between "
            "hosts may take TCP and not the site's fast network.\n"
            f"To use the site's, set MPI4PY_LIBMPI={found[0] if found else '/path/to/libmpi.so'}. "
            f"To keep the bundled one without this warning, set it to {library.path}."
        )
    return None


def _candidates(library: Library) -> Iterator[str]:
    # The library is in PREFIX/lib, or one folder further down.
    prefixes = Path(library.path).parents[1:3] if library.path else ()
    folders = [str(prefix / "bin") for prefix in prefixes]
    for folder in [*folders, *os.get_exec_path(), sysconfig.get_path("scripts")]:
        for name in _NAMES[library.family]:
            if path := shutil.which(name, path=folder):
                yield path


def family_of(mpiexec: str) -> str | None:
    try:
        done = subprocess.run(
            [os.path.abspath(mpiexec), "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=30,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    text = done.stdout + done.stderr
    if re.search(rb"Open MPI|OpenRTE|open-mpi", text):
        return OPEN_MPI
    return MPICH if re.search(rb"HYDRA|Intel\(R\) MPI", text) else None
