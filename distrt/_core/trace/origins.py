"""The origin of a transfer: the user's line behind it, and whether the user asked for it.

The reason for a transfer is passed down in the thread's state. A function whose transfers the user
asks for by calling it says so with `@explicit_transfers`. Backward and graph replays, which run far
from the line that caused their work, pass that line down with `with_origin`. Only the user's file
and line, the op that it called and the running module are read off the call stack.

None of this happens unless something traces, records or forbids transfers (`tracking.count`).
"""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar, cast

from distrt._core.state import override, state
from distrt._transport.watchdog.status import is_the_users

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])
_OPS = str(Path(__file__).parents[2] / "_ops") + os.sep


class Origin(NamedTuple):
    """Where a transfer comes from. `Transfer` documents the fields that it shares."""

    filename: str = ""
    lineno: int = 0
    module: str = ""
    #: The function that the line called, if that is known.
    op: str = ""
    #: Empty for an implicit transfer, until `reasons.check_move` has worked out why it is needed.
    reason: str = ""
    explicit: bool = False
    in_backward: bool = False
    #: Whether the tensor that moves is a leaf's gradient, whose partial sums must be added up.
    is_for_leaf: bool = False


class Use(NamedTuple):
    """Where a leaf's latest gradient comes from."""

    #: The op that used the leaf.
    forward: Origin
    #: The call to `backward`.
    backward: Origin


class _Tracking:
    """The process-wide state of tracing: who listens, and what names the running module."""

    __slots__ = ("count", "listeners", "module_calls", "module_paths")

    def __init__(self) -> None:
        #: How many listeners, `no_implicit_transfers` blocks and recordings need origins now.
        self.count = 0
        #: Each is called with a `Transfer` that has ended. See `events.listen`.
        self.listeners: list[Callable[[Any], object]] = []
        #: The code of the methods that are marked with `@module_call`.
        self.module_calls: list[CodeType] = []
        #: Paths such as "GPT.blocks.0", by the id of the outermost module and then of the inner.
        self.module_paths: dict[int, dict[int, str]] = {}


tracking = _Tracking()


@contextmanager
def tracked() -> Iterator[None]:
    """Keep track of origins for the length of the block."""
    tracking.count += 1
    try:
        yield
    finally:
        tracking.count -= 1


def with_origin(
    origin: Origin, function: Callable[..., Result], /, *args: Any, **kwargs: Any
) -> Result:
    """Call `function`, and attribute its transfers to `origin`.

    The user's code and modules that it calls, such as hooks, remain the origin of their own.
    """
    with override(origin=origin):
        return function(*args, **kwargs)


def explicit_transfers(
    reason: str, op: str = "", *, in_backward: bool = False
) -> Callable[[Function], Function]:
    """Decorate a function whose transfers the user asks for, by calling it or by turning it on.

    Its transfers are reported with `reason`, and `no_implicit_transfers` allows them. That covers
    all that it calls, except the user's code, a module's `forward` and the nodes of a backward
    pass. If decorated functions nest, the outermost gives the reason.

    Args:
        reason: Why the data moves, in words that a report can print.
        op: The op to report. By default it is the function that the user called.
        in_backward: Whether the function finishes the work of a backward pass.
    """

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            if not tracking.count:
                return function(*args, **kwargs)
            with override(in_backward=in_backward or state.in_backward):
                return with_origin(current_origin(reason, op), function, *args, **kwargs)

        return cast(Function, run)

    return decorate


def module_call(method: Function) -> Function:
    """Mark the method that runs the module `self`, so that origins name it. It adds no wrapper."""
    tracking.module_calls.append(method.__code__)
    return method


def current_origin(reason: str = "", op: str = "") -> Origin:
    """The origin of what the caller is doing.

    With a `reason` it is explicit, unless an explicit origin has already been passed down: that one
    is returned instead. Without an `op`, the op is the outermost public one below the user's line.
    """
    frame: FrameType | None = sys._getframe(1)
    line: tuple[str, int] | None = None
    called, in_forward = "", False
    modules = []
    while frame is not None:
        code = frame.f_code
        if code in tracking.module_calls:
            modules.append(frame.f_locals["self"])
            in_forward = True
        elif line is not None:
            pass
        elif code is with_origin.__code__:
            passed = state.origin
            assert passed is not None
            if not in_forward and (passed.explicit or not reason):
                in_backward = passed.in_backward or state.in_backward
                return passed._replace(op=passed.op or called, in_backward=in_backward)
            # A module or an explicit call inside takes only the line from what was passed down.
            line = passed.filename, passed.lineno
        elif _is_user_file(code.co_filename):
            line = code.co_filename, frame.f_lineno or 0
        elif code.co_name == "forward":
            # Recomputation calls a module's `forward` directly.
            in_forward = True
        elif not in_forward and _is_public_op(code.co_filename, code.co_qualname):
            called = code.co_name
        frame = frame.f_back
    filename, lineno = line or ("", 0)
    module = _module_path(modules[-1], modules[0]) if modules else ""
    return Origin(filename, lineno, module, op or called, reason, bool(reason), state.in_backward)


_is_user_file = functools.lru_cache(maxsize=4096)(is_the_users)


@functools.lru_cache(maxsize=8192)
def _is_public_op(filename: str, name: str) -> bool:
    package = sys.modules["distrt"]
    if not filename.startswith(_OPS) or name.startswith("_"):
        return False
    return any(hasattr(home, name) for home in (package, package.Tensor, package.nn.functional))


def _module_path(root: Any, module: Any) -> str:
    known = tracking.module_paths
    if id(root) not in known:
        weakref.finalize(root, known.pop, id(root), None)
    paths = known.setdefault(id(root), {})
    if id(module) not in paths:
        top = type(root).__name__
        paths.update({id(each): f"{top}.{name}".rstrip(".") for name, each in root.named_modules()})
    return paths.setdefault(id(module), "") or type(module).__name__
