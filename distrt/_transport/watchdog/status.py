"""Describes what a rank is doing, for reports of divergence, deadlock and timeouts."""

import linecache
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FrameType, ModuleType
from typing import NamedTuple

import numpy as np

from distrt._layout.formatting import name_ranks

_PYTHON = os.path.dirname(traceback.__file__) + os.sep
_LIBRARIES = [
    str(Path(__file__).parents[2]) + os.sep,
    os.path.dirname(np.__file__) + os.sep,
    "<frozen ",
]
_describe_scope: Callable[[], str] = str


class Status(NamedTuple):
    """One rank's entry in a report."""

    #: A phrase that can follow "rank 3: ".
    activity: str
    #: The user's file and line, and the text of that line.
    place: str = ""
    code: str = ""
    scope: str = ""
    #: The group whose handshake or data the rank is waiting for.
    group: tuple[int, ...] = ()
    stack: str = ""


NO_ANSWER = Status("did not answer (it is stopped, or in a long call into compiled code)")


def set_scope_describer(describe_scope: Callable[[], str]) -> None:
    """Set the function that describes the calling thread's autocast scope in reports."""
    global _describe_scope
    _describe_scope = describe_scope


def current_scope() -> str:
    return _describe_scope()


def add_library(package: ModuleType) -> None:
    """Have reports look past the files of `package` for the user's line."""
    _LIBRARIES.extend(folder + os.sep for folder in package.__path__)


def is_the_users(filename: str) -> bool:
    """Whether the file is outside distrt, the libraries that it runs on and Python's own."""
    is_standard = filename.startswith(_PYTHON) and "-packages" not in filename
    return not (is_standard or filename.startswith(tuple(_LIBRARIES)))


def user_line(frame: FrameType | None) -> tuple[str, str]:
    """The place and the text of the user's innermost line, from `frame` outwards."""
    while frame is not None and not is_the_users(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return "", ""
    filename, number = frame.f_code.co_filename, frame.f_lineno or 0
    return f"{filename}:{number}", linecache.getline(filename, number).strip()


def stack_of(frame: FrameType | None) -> str:
    """The stack from the script to `frame`, without the transport's own frames."""
    if frame is None:
        return ""
    transport, script = str(Path(__file__).parents[1]) + os.sep, script_frame(frame)
    frames = traceback.extract_stack(frame)
    if script is not None:
        del frames[: sum(1 for _ in traceback.walk_stack(script)) - 1]
    return "".join(
        traceback.format_list([f for f in frames if not f.filename.startswith(transport)])
    )


def script_frame(frame: FrameType | None) -> FrameType | None:
    """The outermost frame of the main module, from `frame` outwards."""
    main, found = vars(sys.modules["__main__"]), None
    while frame is not None:
        if frame.f_globals is main:
            found = frame
        frame = frame.f_back
    return found


def tabulate(statuses: Mapping[int, Status], *, stacks: bool = False) -> str:
    """Format the statuses as text, merging the ranks that are doing the same thing."""
    alike: dict[str, list[int]] = {}
    for rank, status in sorted(statuses.items()):
        lines = [status.activity]
        if status.place:
            lines.append(f"at {status.place}" + (f": {status.code}" if status.code else ""))
        if status.scope:
            lines.append(f"scope: {status.scope}")
        if stacks:
            lines += status.stack.splitlines()
        alike.setdefault("\n    ".join(lines), []).append(rank)
    return "\n".join(f"  {name_ranks(ranks)}: {text}" for text, ranks in alike.items())
