"""The command line of `distrt plan`. The planner itself is in `distrt._planning`."""

import argparse
import functools
import json
import sys
from pathlib import Path

from . import _runner
from ._arguments import add_program, number, program_of
from ._errors import LaunchError
from ._single_process import outside_any_job, print_result

_MOST_RANKS = 2**20


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="distrt plan",
        usage="distrt plan -n N [options] (script.py | -m module) [arguments]",
        description="Run a script without data, MPI or a GPU, and report the memory, the transfers "
        "and the estimated time of one training step. What follows the script's name is its own.",
        allow_abbrev=False,
    )
    count = number(int, f"a whole number from 1 to {_MOST_RANKS}", lambda n: 1 <= n <= _MOST_RANKS)
    add = parser.add_argument
    add("-n", "-np", dest="ranks", metavar="N", type=count, required=True, help="number of ranks")
    add(
        "--gpus-per-node",
        metavar="G",
        type=count,
        help="ranks per node (default: as many as were measured, else 8)",
    )
    add(
        "--device",
        metavar="NAME",
        help="such as h200, a100, cpu (default: the measured device, else h100)",
    )
    add(
        "--devices",
        metavar="FILE",
        type=Path,
        help="a TOML file that adds or changes devices, such as `distrt doctor --devices` writes "
        "(default: $DISTRT_DEVICES)",
    )
    add("--json", action="store_true", help="print the plan as JSON")
    add(
        "--timeout",
        metavar="S",
        type=number(float, "seconds above 0", lambda value: value > 0),
        default=300,
        help="longest that the script may take for its first steps, in seconds (default: 300)",
    )
    add_program(parser)
    return parser


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    program = program_of(parser, options, arguments)
    with outside_any_job():
        from distrt._planning import planner

        try:
            plan = planner.make_plan(
                functools.partial(_runner._execute, program),
                ranks=options.ranks,
                gpus_per_node=options.gpus_per_node,
                device=options.device,
                devices=options.devices,
                timeout=options.timeout,
            )
        except planner.ScriptError as error:
            print(f"distrt plan: {error}", file=sys.stderr)
            return 1
        except planner.PlanError as error:
            raise LaunchError(str(error)) from None
    print_result(json.dumps(plan) if options.json else planner.render(plan))
    return 0
