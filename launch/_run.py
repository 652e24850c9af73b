"""The command line of `distrt run`. `_job` runs the job."""

import argparse
import sys
from pathlib import Path

from . import _hosts, _job, _mpi, _probe
from ._arguments import add_program, number, program_of
from ._attempt import Job
from ._errors import LaunchError
from ._trace import Trace

_USAGE = "distrt run [options] (script.py | -m module) [arguments]"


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
        type=number(int, "a whole number of at least 1", lambda value: value >= 1),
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
        type=number(int, "a whole number of at least 0", lambda value: value >= 0),
        default=0,
        help="run a failed job again, at most K times (default: 0)",
    )
    parser.add_argument(
        "--min-ranks",
        metavar="M",
        type=number(int, "a whole number of at least 1", lambda value: value >= 1),
        help="go on without hosts that do not answer, if the rest have M slots (default: N)",
    )
    parser.add_argument(
        "--timeout",
        metavar="S",
        type=number(float, "seconds above 0", lambda value: value > 0),
        help="longest that a rank waits for others, in seconds (default: 1800)",
    )
    parser.add_argument(
        "--grace",
        metavar="S",
        type=number(float, "0 or more seconds", lambda value: value >= 0),
        default=Job.grace,
        help="seconds between asking ranks to stop and killing them (default: %(default)g)",
    )
    parser.add_argument(
        "--log-dir", metavar="D", type=Path, help="also append each rank's output to D/rank-N.log"
    )
    parser.add_argument(
        "--tag-output", action="store_true", help="start each line of output with its rank"
    )
    parser.add_argument(
        "--trace",
        metavar="FILE",
        type=Path,
        help="report the transfers at the end, and write a timeline for Perfetto to FILE",
    )
    add_program(parser)
    return parser


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    program = program_of(parser, options, arguments)

    if options.hosts is not None:
        listed = _hosts.parse_hosts(options.hosts)
    elif options.hostfile is not None:
        listed = _hosts.read_hostfile(options.hostfile)
    else:
        listed = {"localhost": options.ranks or _probe.ask("gpus") or 1}
    hosts = _hosts.assign_ranks(listed, options.ranks)
    ranks = sum(hosts.values())
    if (min_ranks := options.min_ranks or ranks) > ranks:
        raise LaunchError(f"--min-ranks is {min_ranks}, but the job's size is {ranks}. Lower it.")

    library = _mpi.find_library()
    if len(hosts) > 1 and (warning := _mpi.hidden_site_mpi(library)):
        print(f"distrt: {warning}", file=sys.stderr)
    return _job.run(
        Job(
            program=program,
            slots={host: count or hosts.get(host, 1) for host, count in listed.items()},
            ranks=ranks,
            min_ranks=min_ranks,
            mpiexec=_mpi.find_mpiexec(library),
            timeout=options.timeout,
            grace=options.grace,
            max_restarts=options.max_restarts,
            log_dir=options.log_dir,
            tag_output=options.tag_output,
            trace=options.trace and Trace(options.trace, ranks),
        )
    )
