"""`distrt checkpoint`: look into a checkpoint, or turn it into one file."""

import argparse
from pathlib import Path
from types import ModuleType

from ._errors import LaunchError
from ._single_process import outside_any_job, print_result


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="distrt checkpoint", description="Needs no MPI or GPU.")
    actions = parser.add_subparsers(dest="action", required=True)
    show = actions.add_parser("show", help="list the tensors and values")
    show.add_argument("folder", type=Path, metavar="DIR")
    show.add_argument("--verify", action="store_true", help="also read and check every block")
    merge = actions.add_parser("merge", help="write the whole tensors as one safetensors file")
    merge.add_argument("folder", type=Path, metavar="DIR")
    merge.add_argument("out", type=Path, metavar="OUT.safetensors")
    merge.add_argument("--only", metavar="KEY", help="one entry of the state, such as model")
    return parser


def _commands() -> ModuleType:
    with outside_any_job():
        from distrt.checkpoint import _commands as commands
    return commands


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    commands, action = _commands(), options.action
    try:
        if action == "show":
            lines = commands.show(action, options.folder, options.verify)
        else:
            count = commands.merge(action, options.folder, options.out, options.only)
            lines = [f"wrote {options.out}, tensors: {count:,}"]
    except OSError as error:
        raise LaunchError(f"{error.strerror}: {error.filename}") from None
    except RuntimeError as error:
        raise LaunchError(str(error)) from None
    print_result("\n".join(lines))
    return 0
