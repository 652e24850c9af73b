"""`distrt doctor`: what was found, whether it works, and the remedy for each problem."""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from . import _gpu_paths, _measure, _mpi, _probe
from ._errors import LaunchError
from ._gpu_paths import Verdict

_CHECK_SECONDS = 120
_TWO_RANKS = """\
import sys

import distrt as flow
from distrt import _backends, _transport

total = flow.tensor([flow.env.get_rank() + 1], device=sys.argv[1])
flow.comm.all_reduce(total)
if (flow.env.get_world_size(), total.item()) != (2, 3):
    raise SystemExit(f"{flow.env.get_world_size()} ranks added 1 and 2 to {total.item()}")
if total.is_cuda:
    backend = _backends.backend_for(total.device)
    print("route:", _transport.current.route_name(_transport.world_group(), backend))
"""
_INSTALL_CUPY = (
    "Install distrt's `cuda12` or `cuda13` extra, whichever matches the CUDA version that "
    "nvidia-smi shows, and keep only one CuPy package."
)
#: For each library, how to install it and what happens without it.
_LIBRARIES = {
    "CuPy": _INSTALL_CUPY,
    "cuBLASLt": (
        "Install CuPy, and nvidia-cublas (CUDA 13) or nvidia-cublas-cu12. Matrix products need it."
    ),
    "cuDNN": (
        "Install CuPy, and nvidia-cudnn-cu13 or nvidia-cudnn-cu12. Without it convolution, batch "
        "norm and attention take slower formulas."
    ),
    "cuDNN frontend": "Install nvidia-cudnn-frontend==1.28.0. cuDNN is not used without it.",
    "NCCL": (
        "Install CuPy, and nvidia-nccl-cu13 or nvidia-nccl-cu12. Without it GPU arrays go through "
        "MPI."
    ),
}
_ROUTES = {
    "nccl": "NCCL",
    "cuda_aware_mpi": "CUDA-aware MPI",
    "pinned": "pinned host memory and MPI",
    "plain": "ordinary host memory and MPI, since DISTRT_CUDA_OFF has `pinned`",
}


class _Report:
    """Prints findings. A warning leaves `distrt run` usable; a problem does not."""

    def __init__(self) -> None:
        self.problems = self.warnings = 0

    def ok(self, subject: str, finding: str) -> None:
        self._print("ok", subject, finding)

    def warning(self, subject: str, finding: str) -> None:
        self.warnings += 1
        self._print("warning", subject, finding)

    def problem(self, subject: str, finding: str) -> None:
        self.problems += 1
        self._print("PROBLEM", subject, finding)

    @staticmethod
    def _print(verdict: str, subject: str, finding: str) -> None:
        start = f"{verdict:8} {subject:16} "
        print(start + finding.replace("\n", "\n" + " " * len(start)), flush=True)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="distrt doctor",
        description="Check the MPI and CUDA installation, and compare each tuned GPU path with its "
        "plain formula. Exits with 1 if there is a problem.",
    )
    _measure.add_options(parser)
    options = parser.parse_args(arguments)
    if options.devices is not None:
        return _measure.run(options)
    if options != parser.parse_args([]):
        parser.error("these options are for a measurement. Add --devices FILE.")
    report = _Report()
    report.ok("distrt", f"{version('distrt')} on Python {platform.python_version()}")
    mpi_works = _check_mpi(report)
    gpus = _check_cuda(report)
    two_ranks_work = mpi_works and _check_two_ranks(report)
    if gpus and two_ranks_work:
        _check_route(report, gpus)
    if gpus:
        _check_paths(report, two_ranks_work)
    return 1 if report.problems else 0


def _check_mpi(report: _Report) -> bool:
    try:
        library = _mpi.find_library()
    except LaunchError as error:
        report.problem("MPI library", str(error))
        return False
    report.ok("MPI library", f"{library.vendor} {library.version} at {library.path}")
    try:
        mpiexec = _mpi.find_mpiexec(library)
    except LaunchError as error:
        report.problem("launcher", str(error))
        return False
    report.ok("launcher", f"{mpiexec.path}, which matches the library")
    if warning := _mpi.hidden_site_mpi(library):
        report.warning("site's MPI", warning)
    for name in ("mpiexec", "mpirun"):
        path = shutil.which(name)
        if path is not None and (family := _mpi.family_of(path)) != library.family:
            report.warning(
                f"{name} on PATH",
                f"{path} belongs to {family or 'an unknown MPI'} and does not match the library.\n"
                f"Use `distrt run` or {mpiexec.path}, or set MPI4PY_LIBMPI to its libmpi.so.",
            )
    try:
        direct = _probe.ask("mpi_reads_gpu")
    except LaunchError as error:
        report.warning("CUDA-aware MPI", f"unknown, since MPI did not start on its own: {error}")
    else:
        staged = "no: GPU memory is staged through the host"
        report.ok("CUDA-aware MPI", "yes: MPI reads GPU memory" if direct else staged)
    return True


def _check_cuda(report: _Report) -> int:
    """Returns how many GPUs distrt can use."""
    try:
        gpus = _probe.ask("gpus")
    except LaunchError as error:
        report.problem("GPUs", f"{error}\nCheck the NVIDIA driver with nvidia-smi.")
        return 0
    report.ok("GPUs", str(gpus or "none"))
    # Without a GPU nothing needs these libraries.
    missing = report.warning if gpus else report.ok
    working = set()
    for name, remedy in _LIBRARIES.items():
        try:
            found = _probe.ask(name.lower().replace(" ", "_"))
        except LaunchError as error:
            broken = report.problem if gpus and name == "CuPy" else report.warning
            broken(name, f"installed, but does not work: {error}\n{remedy}")
            continue
        if found:
            report.ok(name, found)
            working.add(name)
        else:
            missing(name, f"not installed\n{remedy}" if gpus else "not installed")
    return gpus if "CuPy" in working else 0


def _run_two_ranks(device: str) -> str:
    """What two ranks print after a sum on `device`."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "two_ranks.py")
        script.write_text(_TWO_RANKS)
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-m", "distrt_launch", "run", "-n", "2", script, device],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_CHECK_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise LaunchError(f"no result within {_CHECK_SECONDS} s") from None
    if done.returncode:
        raise LaunchError(done.stderr.strip() or "it failed")
    return done.stdout


def _check_two_ranks(report: _Report) -> bool:
    try:
        _run_two_ranks("cpu")
    except LaunchError as error:
        report.problem(
            "two ranks",
            f"{error}\nCheck that this host's name resolves and that /dev/shm has room. To go "
            "back to the bundled MPI, unset MPI4PY_LIBMPI and DISTRT_MPIEXEC and run "
            "`pip install --force-reinstall mpi4py mpich`.",
        )
        return False
    report.ok("two ranks", "started, and agreed on a sum")
    return True


def _check_route(report: _Report, gpus: int) -> None:
    try:
        name = re.findall(r"route: (\w+)", _run_two_ranks("cuda"))[0]
    except LaunchError as error:
        report.problem("GPU route", f"{error}\nEach route is checked on its own below.")
        return
    where = "one GPU" if gpus == 1 else "two GPUs"
    report.ok(
        "GPU route",
        f"two ranks on {where} agreed on a sum through {_ROUTES[name]}\n"
        f"NCCL needs a GPU for each rank, so at most {gpus} on this host.",
    )


def _check_paths(
    report: _Report, two_ranks_work: bool, program: Sequence[str] = _gpu_paths.PROGRAM
) -> None:
    try:
        paths = _gpu_paths.list_paths(program)
    except LaunchError as error:
        report.problem("tuned paths", str(error))
        return
    print("Comparing the tuned paths with their formulas. The first time, this compiles them.")
    chosen = [path for path in paths if path.ranks == 1 or two_ranks_work]
    switches = []
    for name, verdict, text, switch in _gpu_paths.Checker(paths, program).findings(chosen):
        subject = "all together" if name == "all" else name
        if switch is not None:
            switches.append(switch)
            report.problem(subject, f"{text}\nIt passes with DISTRT_CUDA_OFF={switch}.")
        elif verdict is Verdict.FAILED:
            report.problem(
                subject,
                f"{text}\nIt fails with DISTRT_CUDA_OFF={name} too. Check the driver, CuPy and the "
                "GPU's free memory.",
            )
        else:
            (report.warning if verdict is Verdict.DOUBTFUL else report.ok)(subject, text)
    if switches:
        names = [*os.environ.get("DISTRT_CUDA_OFF", "").replace(",", " ").split(), *switches]
        setting = "all" if "all" in switches else ",".join(names)
        print(f"\nTo run without the faulty paths:\n    export DISTRT_CUDA_OFF={setting}")
