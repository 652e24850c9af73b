"""Argument parsing that `distrt run`, `distrt plan` and `distrt verify` share."""

import argparse
import math
import os
from collections.abc import Callable

from ._errors import LaunchError


def number(kind: type, wanted: str, allowed: Callable[[float], bool]) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not allowed(value):
            raise argparse.ArgumentTypeError(f"expected {wanted}, got {text!r}")
        return value

    return convert


def add_program(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as Python")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def program_of(
    parser: argparse.ArgumentParser, options: argparse.Namespace, arguments: list[str]
) -> list[str]:
    """Return the script or module and its arguments, as they would follow `python`."""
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
    return program
