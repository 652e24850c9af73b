"""`distrt run`: its command line."""

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path

from . import _hosts, _job, _mpi, _probe
from ._errors import LaunchError

_USAGE = "distrt run [options] (script.py | -m module) [arguments]"


def _number(kind: type, wanted: str, allowed: Callable[[float], bool]) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not allowed(value):
            raise argparse.ArgumentTypeError(f"expected {wanted}, got {text!r}")
        return value

    return convert


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="distrt run",
        usage=_USAGE,
        description="Run a script on several ranks. What follows the script's name is its own.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-n",
        "-np",
        dest="ranks",
        metavar="N",
        type=_number(int, "a whole number of at least 1", lambda value: value >= 1),
        help="number of ranks (default: the hosts' slots, else the number of GPUs, else 1)",
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--hosts", metavar="A:2,B:2", help="hosts and their slots")
    where.add_argument(
        "--hostfile", metavar="F", type=Path, help="a file of 'host:2' or 'host slots=2' lines"
    )
    parser.add_argument(
        "--max-restarts",
        metavar="K",
        type=_number(int, "a whole number of at least 0", lambda value: value >= 0),
        default=0,
        help="run a failed job again, at most K times (default: 0)",
    )
    parser.add_argument(
        "--timeout",
        metavar="S",
        type=_number(float, "seconds above 0", lambda value: value > 0),
        help="longest that a rank waits for others, in seconds (default: 1800)",
    )
    parser.add_argument(
        "--grace",
        metavar="S",
        type=_number(float, "0 or more seconds", lambda value: value >= 0),
        default=_job.Job.grace,
        help="seconds between asking ranks to stop and killing them (default: %(default)g)",
    )
    parser.add_argument(
        "--log-dir", metavar="D", type=Path, help="also append each rank's output to D/rank-N.log"
    )
    parser.add_argument(
        "--tag-output", action="store_true", help="start each line of output with its rank"
    )
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as Python")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    # Cut from the original words, because argparse may drop a "--" that belongs to the script.
    program = arguments[len(arguments) - len(options.program) :]
    if program[:1] == ["--"]:
        del program[0]
    if not program:
        parser.error("name a script, or a module after -m")
    if options.module:
        program.insert(0, "-m")
    elif not os.path.exists(program[0]):
        hint = " Leave out `python`." if program[0].startswith("python") else ""
        raise LaunchError(f"cannot find the script {program[0]}.{hint}")

    if options.hosts is not None:
        hosts = _hosts.assign_ranks(_hosts.parse_hosts(options.hosts), options.ranks)
    elif options.hostfile is not None:
        hosts = _hosts.assign_ranks(_hosts.read_hostfile(options.hostfile), options.ranks)
    else:
        hosts = {"localhost": options.ranks or _probe.ask("gpus") or 1}

    return _job.run(
        _job.Job(
            program=program,
            hosts=hosts,
            mpiexec=_mpi.find_mpiexec(_mpi.find_library()),
            timeout=options.timeout,
            grace=options.grace,
            max_restarts=options.max_restarts,
            log_dir=options.log_dir,
            tag_output=options.tag_output,
        )
    )
