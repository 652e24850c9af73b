"""The command line of `distrt verify`. It starts runs, which `distrt._verification` compares."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from . import _processes, _signals
from ._arguments import add_program, number, program_of
from ._errors import LaunchError
from ._single_process import outside_any_job, print_result
from ._wire import STDERR


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="distrt verify",
        usage="distrt verify -n N [options] (script.py | -m module) [arguments]",
        description="Run a script on N ranks and on one, and report the first value that differs "
        "by more than rounding. What follows the script's name is its own. The exit status is 0 if "
        "the runs agree, 1 if they differ, and 2 if the script fails.",
        allow_abbrev=False,
    )
    count = number(int, "a whole number of at least 1", lambda value: value >= 1)
    add = parser.add_argument
    add("-n", "-np", dest="ranks", metavar="N", type=count, required=True, help="number of ranks")
    add("--steps", metavar="K", type=count, default=3, help="stop after K steps (default: 3)")
    add(
        "--timeout",
        metavar="S",
        type=number(float, "seconds above 0", lambda value: value > 0),
        default=600,
        help="longest that each run may take, in seconds (default: 600)",
    )
    add("--tag-output", action="store_true", help="start each line of output with its rank")
    add_program(parser)
    return parser


@dataclass(frozen=True)
class _Launcher:
    """Runs the script through `distrt run`."""

    program: list[str]
    options: argparse.Namespace
    environment: dict[str, str]

    def run(
        self, ranks: int, folder: Path, output: IO[bytes] | int, perturbation: object = None
    ) -> str:
        """Make one run, whose records go into `folder`. Returns why it failed, or ""."""
        command = [sys.executable, "-P", "-m", __package__, "run", "-n", str(ranks), "--grace", "2"]
        command += ["--tag-output"] * self.options.tag_output
        command += ["-m", f"{__package__}._verify_rank", str(folder), str(self.options.steps)]
        with subprocess.Popen(
            [*command, json.dumps(perturbation), *self.program],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=self.environment,
            preexec_fn=_processes.ends_with_parent(signal.SIGTERM),
        ) as job:
            try:
                return "failed" if job.wait(min(self.options.timeout, sys.maxsize)) else ""
            except subprocess.TimeoutExpired:
                return (
                    f"neither ended nor took {self.options.steps} steps within "
                    f"{self.options.timeout:g} s (--timeout)"
                )
            finally:
                job.terminate()


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    launcher = _Launcher(program_of(parser, options, arguments), options, dict(os.environ))
    with _signals.catching(_exit), tempfile.TemporaryDirectory(prefix="distrt-verify-") as scratch:
        return _verify(launcher, options.ranks, Path(scratch))


def _exit(number: int, frame: object) -> None:
    """Leave by an exception, so that the job is stopped and the records are removed."""
    sys.exit(128 + number)


def _verify(launcher: _Launcher, ranks: int, scratch: Path) -> int:
    parallel, reference = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2))
    failure = launcher.run(ranks, parallel, STDERR)
    with outside_any_job():
        from distrt._verification.comparison import compare
        from distrt._verification.records import Run
        from distrt._verification.report import render

    parallel_run = Run(parallel, ranks)
    # Ranks often diverge because of an earlier value that differs, which can still be found.
    if failure and not parallel_run.has_diverged:
        raise LaunchError(f"with -n {ranks}, the script {failure}.")
    with tempfile.TemporaryFile(dir=scratch) as output:
        if failure := launcher.run(1, reference, output):
            output.seek(0)
            print(output.read().decode(errors="replace"), end="", file=sys.stderr)
            raise LaunchError(f"on 1 rank, which is the reference, the script {failure}.")

    def perturbed_run(perturbation: object) -> Run:
        # The errors may fail one of the script's own checks. The values before that still count.
        folder = Path(tempfile.mkdtemp(dir=scratch))
        launcher.run(1, folder, subprocess.DEVNULL, perturbation)
        return Run(folder, 1)

    outcome = compare(Run(reference, 1), parallel_run, perturbed_run)
    print_result(render(outcome))
    return outcome.status
