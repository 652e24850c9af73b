"""What a rank is doing, in words for the user."""

import linecache
import os
import traceback
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import NamedTuple

#: How the names of files that are not the user's begin.
_NOT_THE_USERS = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen ")
_describe_scope: Callable[[], str] = str


class Status(NamedTuple):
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


def user_line(frame: FrameType | None) -> tuple[str, str]:
    """The place and the text of the innermost line outside distrt, from `frame` outwards."""
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    if frame is None:
        return "", ""
    filename, number = frame.f_code.co_filename, frame.f_lineno or 0
    return f"{filename}:{number}", linecache.getline(filename, number).strip()


def stack_of(frame: FrameType | None) -> str:
    """The stack that leads to `frame`, without the transport's own frames."""
    if frame is None:
        return ""
    transport = os.path.dirname(__file__) + os.sep
    frames = [f for f in traceback.extract_stack(frame) if not f.filename.startswith(transport)]
    return "".join(traceback.format_list(frames))


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(map(str, ordered))


def tabulate(statuses: Mapping[int, Status], *, stacks: bool = False) -> str:
    """One entry for each set of ranks that are doing the same thing."""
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
