"""`distrt checkpoint`: look into a checkpoint, or turn it into one file."""

import argparse
import os
import sys
from pathlib import Path
from types import ModuleType

from ._errors import LaunchError

#: The variables by which distrt would take this process for a rank of a job.
_JOB_VARIABLES = ("PMI_", "PMIX_", "OMPI_COMM_", "SLURM_STEP_", "DISTRT_OWNER", "DISTRT_REPORT_DIR")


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
    """Imports distrt as a world of one, which does not load MPI, even inside a job."""
    hidden = {
        name: os.environ.pop(name) for name in list(os.environ) if name.startswith(_JOB_VARIABLES)
    }
    try:
        from distrt.checkpoint import _commands as commands
    finally:
        os.environ.update(hidden)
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
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        # Python would try again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
