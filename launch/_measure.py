"""`distrt doctor --devices`: starts a job that measures its hardware, and saves the result."""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from . import _probe
from ._arguments import number
from ._errors import LaunchError
from ._single_process import outside_any_job, print_result

#: The arguments to `distrt run` that name the measuring program.
PROGRAM = ("-m", "distrt._planning.measure")
#: The longest that a rank waits for the others. The first run compiles kernels.
_WAIT_SECONDS = 300


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("measuring the hardware, in place of the checks")
    group.add_argument(
        "--devices",
        metavar="FILE",
        type=Path,
        help="measure products, memory and links, and write them to FILE for `distrt plan`",
    )
    group.add_argument(
        "-n",
        "-np",
        dest="ranks",
        metavar="N",
        type=number(int, "a whole number of at least 1", lambda value: value >= 1),
        help="number of ranks (default: the hosts' slots, else the number of GPUs, else 2)",
    )
    where = group.add_mutually_exclusive_group()
    where.add_argument("--hosts", metavar="A:2,B:2", help="hosts and their slots")
    where.add_argument("--hostfile", metavar="F", help="a file of hosts, as for `distrt run`")
    group.add_argument("--cpu", action="store_true", help="measure the CPUs even if there are GPUs")


def run(options: argparse.Namespace) -> int:
    with outside_any_job():
        from distrt._planning import device_file

    try:
        device_file.check(options.devices)
        if (measured := _measure(options)) is None:
            return 1
        entry = device_file.save(options.devices, device_file.Measurement(**measured))
    except device_file.PlanError as error:
        raise LaunchError(str(error)) from None
    print_result(
        f"{entry}\nSaved in {options.devices}. To plan with it, pass --devices or:\n"
        f"    export DISTRT_DEVICES={shlex.quote(str(options.devices.absolute()))}"
    )
    return 0


def _measure(options: argparse.Namespace) -> dict[str, Any] | None:
    """What the job has measured. If it fails, that is reported and the result is None."""
    given = {"-n": options.ranks, "--hosts": options.hosts, "--hostfile": options.hostfile}
    if all(value is None for value in given.values()):
        given["-n"] = (not options.cpu and _probe.ask("gpus")) or 2
    command = [sys.executable, "-P", "-m", "distrt_launch", "run", f"--timeout={_WAIT_SECONDS}"]
    command += [f"{name}={value}" for name, value in given.items() if value is not None]
    print("Measuring. The first time, this also compiles kernels.", file=sys.stderr)
    done = subprocess.run(
        [*command, *PROGRAM, *["cpu"] * options.cpu],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        errors="replace",
    )
    # MPI and NCCL may print lines of their own.
    results = [line for line in done.stdout.splitlines() if line.startswith('{"name"')]
    if done.returncode or not results:
        print(
            f"distrt doctor: the measurement failed, so {options.devices} was not written. "
            "Without --devices, the doctor checks the installation.",
            file=sys.stderr,
        )
        return None
    return dict(json.loads(results[0]))
