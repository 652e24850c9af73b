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

    def run(self, ranks: int, folder: Path, output: IO[bytes], perturbation: int | None) -> str:
        """Make one run, whose records go into `folder`. Returns why it failed, or ""."""
        folder.mkdir()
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
    if failure := launcher.run(ranks, scratch / "parallel", sys.stderr.buffer, None):
        raise LaunchError(f"with -n {ranks}, the script {failure}.")
    with (scratch / "output").open("w+b") as output:
        if failure := launcher.run(1, scratch / "reference", output, None):
            output.seek(0)
            sys.stderr.buffer.write(output.read())
            raise LaunchError(f"on 1 rank, which is the reference, the script {failure}.")
        with outside_any_job():
            from distrt._verification import comparison, records, report

        def perturbed_run(number: int) -> records.Run:
            # The errors may fail one of the script's own checks. The values before that count.
            folder = scratch / f"perturbed-{number}"
            launcher.run(1, folder, output, number)
            return records.Run(folder, 1)

        reference = records.Run(scratch / "reference", 1)
        parallel = records.Run(scratch / "parallel", ranks)
        outcome = comparison.compare(reference, parallel, perturbed_run)
    print_result(report.render(outcome))
    return outcome.status
