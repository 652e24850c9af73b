"""Finding the user's line behind a transfer, and the part of distrt that it called.

All of it is read off the call stack, so the code on the way pays nothing while nobody watches.
"""

from __future__ import annotations

import enum
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from distrt._core.state import override, state
from distrt._core.trace.requests import IN_BACKWARD, REQUESTS, Request
from distrt._transport.watchdog.status import is_the_users

Result = TypeVar("Result")
_PACKAGE = str(Path(__file__).parents[2]) + os.sep


class Origin(NamedTuple):
    filename: str = ""
    lineno: int = 0
    module: str = ""
    #: The function that the line called, where it is known.
    op: str = ""
    #: Empty unless the user asked for whatever moves here, or a move has been explained.
    reason: str = ""
    explicit: bool = False
    in_backward: bool = False
    #: Whether what moves here is a leaf's gradient, whose partial sums are due to be added up.
    is_for_leaf: bool = False


class Use(NamedTuple):
    """Where a leaf's latest gradient comes from."""

    forward: Origin
    #: The call to `backward`.
    backward: Origin


class _Watch:
    __slots__ = ("count",)

    def __init__(self) -> None:
        #: How many listeners, guards and recordings need origins now.
        self.count = 0


watch = _Watch()


@contextmanager
def watched() -> Iterator[None]:
    watch.count += 1
    try:
        yield
    finally:
        watch.count -= 1


def charged(
    origin: Origin, function: Callable[..., Result], /, *args: Any, **kwargs: Any
) -> Result:
    """Call `function`. What it moves goes back to `origin`, unless the user's code is nearer."""
    with override(origin=origin):
        return function(*args, **kwargs)


class _Role(enum.Enum):
    USER = enum.auto()
    CHARGE = enum.auto()
    MODULE = enum.auto()
    FORWARD = enum.auto()
    #: A public function of tensors.
    OP = enum.auto()
    OTHER = enum.auto()


class _Function(NamedTuple):
    role: _Role
    request: Request | None = None
    in_backward: bool = False


def here() -> Origin:
    """The origin of what the caller is doing. Of nested calls into distrt, the outermost counts."""
    frame: FrameType | None = sys._getframe(1)
    line: Origin | None = None
    op, request, in_backward, in_forward = "", None, False, False
    modules = []
    while frame is not None:
        code = frame.f_code
        function = _function(code.co_filename, code.co_qualname)
        role = function.role
        in_backward = in_backward or function.in_backward
        if role is _Role.MODULE:
            modules.append(frame.f_locals["self"])
        if role in (_Role.MODULE, _Role.FORWARD):
            in_forward = True
        elif line is not None:
            pass
        elif role is _Role.USER:
            line = Origin(code.co_filename, frame.f_lineno or 0)
        elif role is _Role.CHARGE:
            assert state.origin is not None
            if not in_forward and (request is None or state.origin.explicit):
                return state.origin
            # A module that backward runs again answers for itself, and so does a request.
            line = Origin(state.origin.filename, state.origin.lineno)
        elif not in_forward:
            request = function.request or request
            op = code.co_name if role is _Role.OP else op
        frame = frame.f_back
    filename, lineno = (line or Origin())[:2]
    module = _path(modules[-1], modules[0]) if modules else ""
    if request is None:
        return Origin(filename, lineno, module, op, "", False, in_backward)
    return Origin(filename, lineno, module, request.op or op, request.reason, True, in_backward)


@functools.lru_cache(maxsize=8192)
def _function(filename: str, qualified_name: str) -> _Function:
    if not filename.startswith(_PACKAGE):
        return _Function(_Role.USER if is_the_users(filename) else _Role.OTHER)
    module = filename.removeprefix(_PACKAGE).removesuffix(".py").split(os.sep)
    parts = [*module, *qualified_name.split(".")]
    # The longest name comes first, so a function's entry overrides its module's.
    names = [".".join(parts[:length]) for length in range(len(parts), 0, -1)]
    role = _Role.OTHER
    if names[0] == "_core.trace.origins.charged":
        role = _Role.CHARGE
    elif names[0] == "nn._module.Module.__call__":
        role = _Role.MODULE
    elif parts[-1] == "forward" and parts[-2] != "Pipeline":
        role = _Role.FORWARD
    elif module[0] == "_ops" and _is_public(qualified_name):
        role = _Role.OP
    request = next((REQUESTS[name] for name in names if name in REQUESTS), None)
    return _Function(role, request, not IN_BACKWARD.isdisjoint(names))


def _is_public(name: str) -> bool:
    package = sys.modules["distrt"]
    homes = (package, package.Tensor, package.nn.functional)
    return not name.startswith("_") and any(hasattr(home, name) for home in homes)


#: By the identity of an outermost module, and then of a module that it runs.
_paths: dict[int, dict[int, str]] = {}


def _path(root: Any, module: Any) -> str:
    if id(root) not in _paths:
        weakref.finalize(root, _paths.pop, id(root), None)
    paths = _paths.setdefault(id(root), {})
    if id(module) not in paths:
        top = type(root).__name__
        paths.update({id(each): f"{top}.{name}".rstrip(".") for name, each in root.named_modules()})
    return paths.setdefault(id(module), "") or type(module).__name__
