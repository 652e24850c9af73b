"""The table of `distrt` subcommands."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from ._errors import LaunchError

__all__ = ["main"]

# Each module has `main(arguments: list[str]) -> int`, and is imported only when it is chosen.
_COMMANDS = {
    "run": ("._run", "run a script on several ranks"),
    "plan": ("._plan", "foresee a job's memory, transfers and step time, without running it"),
    "verify": ("._verify", "check that a script computes on several ranks what it does on one"),
    "doctor": ("._doctor", "check the MPI and CUDA installation, or measure the hardware"),
    "checkpoint": ("._checkpoint", "show a checkpoint, or merge it into one file"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `distrt` command, such as `main(["doctor"])`, and return its exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(prog="distrt", description="Global tensors across MPI ranks.")
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    chosen = parser.parse_args(words[:1])
    if chosen.version:
        from importlib.metadata import version

        print(f"distrt {version('distrt')}")
        return 0
    if chosen.command is None:
        parser.print_help(sys.stderr)
        return 2
    try:
        module = importlib.import_module(_COMMANDS[chosen.command][0], __package__)
        return module.main(words[1:])
    except LaunchError as error:
        print(f"distrt {chosen.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
