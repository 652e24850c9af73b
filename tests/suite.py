"""What scripts/test.sh runs: a plain pytest, then one under mpiexec for each rank count."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from distrt_launch import _mpi, _processes

PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "tests.suite_plugin"]
PLAIN = ["--doctest-modules", "-o", "testpaths=tests distrt", "-n", "2", "--dist", "worksteal"]
# Ranks are out of step after a failure, so they stop at the first. distrt reports a divergence on
# descriptor 2 and ends the process, so that descriptor must not be captured.
UNDER_MPI = ["--only-mpi", "-x", "--capture=sys", "-o", "faulthandler_timeout=180"]
REDIRECT = """
files=$0/${PMI_RANK:-${OMPI_COMM_WORLD_RANK:-0}}
export SUITE_STATUS_FILE="$files.status"
exec "$@" >"$files.log" 2>&1
"""
PASSED, NO_TESTS = 0, 5
# How long the other ranks get to finish once one has failed.
PATIENCE_SECONDS = 5


class Run:
    """One pytest run, in the background. `ranks` is None for the plain one."""

    def __init__(self, ranks, mpiexec, arguments, scratch):
        self.name = "plain" if ranks is None else f"{ranks} rank{'s' * (ranks > 1)}"
        self.size = ranks or 1
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        self.limit = float(os.environ.get("TEST_SECONDS", "1800"))
        self.started = time.monotonic()
        self.seconds = self.failed_at = None
        self.timed_out = False
        command = ["sh", "-c", REDIRECT, self.folder, *PYTEST]
        if ranks is None:
            command += PLAIN
        else:
            launcher = mpiexec.command({"localhost": ranks}, True, os.environ)
            cache = ["-o", f"cache_dir=.pytest_cache/ranks-{ranks}"]
            command = [*launcher, *command, *UNDER_MPI, *cache]
        with (self.folder / "mpiexec.log").open("wb") as log:
            self.process = subprocess.Popen(
                [*command, *arguments], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def read(self, name):
        path = self.folder / name
        return path.read_text(errors="replace") if path.exists() else ""

    def statuses(self):
        """Each rank's pytest status, or None where it has not finished."""
        texts = [self.read(f"{rank}.status") for rank in range(self.size)]
        return [int(text) if text else None for text in texts]

    def is_over(self):
        """Also ends a run that is out of time, or in which a rank has failed."""
        now = time.monotonic()
        if self.seconds is None and self.process.poll() is None:
            if self.failed_at is None and set(self.statuses()) - {None, PASSED, NO_TESTS}:
                self.failed_at = now
            self.timed_out = now > self.started + self.limit
            if not (self.timed_out or now > (self.failed_at or now) + PATIENCE_SECONDS):
                return False
            self.process.terminate()
            try:
                self.process.wait(5)
            except subprocess.TimeoutExpired:
                self.process.kill()
        self.seconds = self.seconds or now - self.started
        return True

    def verdict(self):
        statuses = set(self.statuses())
        if self.timed_out:
            return f"FAILED: not finished after {self.limit:g} s"
        if statuses == {NO_TESTS}:
            return "no tests"
        return "passed" if statuses == {PASSED} and self.process.returncode == 0 else "FAILED"

    def show(self, others):
        """Print rank 0's output as it comes, and then what the other ranks have to add."""
        print(f"\n== {self.name}", flush=True)
        shown, over = 0, False
        while not over:
            time.sleep(0.1)
            for other in others:
                other.is_over()
            over = self.is_over()
            text = self.read("0.log")
            print(text[shown:], end="", flush=True)
            shown = len(text)
        if not self.verdict().startswith("FAILED"):
            return
        for rank, status in list(enumerate(self.statuses()))[1:]:
            if status not in (PASSED, NO_TESTS):
                how = "did not finish" if status is None else "failed"
                print(f"\n-- rank {rank} of {self.size} {how}\n{self.read(f'{rank}.log')}")
        print(self.read("mpiexec.log"), flush=True)


def main(arguments):
    default = "1 2" if "--quick" in arguments else "1 2 3 4"
    counts = [int(word) for word in os.environ.get("TEST_RANKS", default).split()]
    # The two runs of one process each go side by side.
    rounds = [[None, 1] if 1 in counts else [None], *([count] for count in counts if count != 1)]
    mpiexec = _mpi.find_mpiexec(_mpi.find_library())
    _processes.adopt_orphans()
    spared = _processes.children()
    finished = []
    with tempfile.TemporaryDirectory() as scratch:
        for together in rounds:
            try:
                runs = [Run(ranks, mpiexec, arguments, scratch) for ranks in together]
                for run in runs:
                    run.show(runs)
            finally:
                _processes.end_descendants(spared)
            finished += [(run.name, run.verdict(), run.seconds) for run in runs]
    print("\n== summary")
    for name, verdict, seconds in finished:
        print(f"{name:8} {seconds:5.0f} s  {verdict}")
    verdicts = {verdict for _, verdict, _ in finished}
    return 0 if verdicts - {"no tests"} == {"passed"} else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
