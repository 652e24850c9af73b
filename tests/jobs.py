"""Runs a script as a real job, with a time limit, and checks that it leaves no process."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from distrt_launch import _mpi

ROOT = Path(__file__).resolve().parent.parent
_MARK = "TEST_JOB_MARK"
_OUTER_JOB = ("PMI_", "PMIX_", "OMPI_COMM_", "MPI_LOCAL", "DISTRT_OWNER", "DISTRT_REPORT_DIR")


@dataclass
class Job:
    returncode: int
    stdout: str
    stderr: str
    seconds: float

    @property
    def output(self):
        return self.stdout + self.stderr


@functools.cache
def _plain_mpiexec():
    mpiexec = _mpi.find_mpiexec(_mpi.find_library())
    options = ["--oversubscribe", "--allow-run-as-root", "--bind-to", "none"]
    return [mpiexec.path, *(options if mpiexec.family == _mpi.OPEN_MPI else [])]


def launch_command(launcher, ranks):
    """The words before the script, for "mpiexec", "distrt", "plan", "verify" or "python"."""
    folder = Path(sys.executable).parent
    if launcher == "mpiexec":
        return [*_plain_mpiexec(), "-n", str(ranks), sys.executable]
    if launcher == "distrt":
        return [str(folder / "distrt"), "run", "-n", str(ranks)]
    if launcher == "plan":
        return [str(folder / "distrt"), "plan", "--json", "-n", str(ranks)]
    if launcher == "verify":
        return [str(folder / "distrt"), "verify", "-n", str(ranks)]
    assert (launcher, ranks) == ("python", 1)
    return [sys.executable]


def run_job(source, ranks, *, launcher="mpiexec", args=(), env=None, timeout=90, options=()):
    """Run `source` as job.py. `args` go to the script, and `options` to `distrt run`."""
    mark = uuid.uuid4().hex
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_OUTER_JOB) and name not in ("RANK", "LOCAL_RANK", "WORLD_SIZE")
    }
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment |= {"PYTHONPATH": os.pathsep.join(paths), _MARK: mark, **(env or {})}
    with tempfile.TemporaryDirectory() as folder:
        script, out, err = (Path(folder, name) for name in ("job.py", "stdout", "stderr"))
        script.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
        command = [*launch_command(launcher, ranks), *options, script, *args]
        start = time.monotonic()
        # Files, since a process that is left behind would hold a pipe open.
        with out.open("wb") as stdout, err.open("wb") as stderr:
            process = subprocess.Popen(
                list(map(str, command)),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout)
            returncode, seconds = process.returncode, time.monotonic() - start
        finally:
            left = _end_survivors(mark, patience=0 if process.returncode is None else 5)
            process.kill()
            process.wait()
        job = Job(returncode, *(p.read_text(errors="replace") for p in (out, err)), seconds)
    assert returncode is not None, f"the job ran for over {timeout} s:\n{job.output}"
    assert not left, f"the job left the processes {left}:\n{job.output}"
    return job


def run_plan(source, ranks, *, args=()):
    """The JSON that `distrt plan` gives for `source`."""
    job = run_job(source, ranks, launcher="plan", args=args)
    assert job.returncode == 0, job.output
    return json.loads(job.stdout)


def _end_survivors(mark, patience):
    deadline = time.monotonic() + patience
    while (survivors := _marked_processes(mark)) and time.monotonic() < deadline:
        time.sleep(0.05)
    for pid in survivors:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return survivors


def _marked_processes(mark):
    """The processes that inherited this job's mark, whatever their parent and group are now."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"{_MARK}={mark}".encode() in path.read_bytes():
                found.append(int(path.parent.name))
    return found
