"""The stream of calls that the user's code makes into distrt, with their arguments and results.

The ops inside one call depend on the layouts and the number of ranks, but the calls themselves
depend only on the user's program. They are found with Python's trace function, as a debugger finds
them, so a run without a listener pays nothing. PyTorch's functions count as distrt's, because a
model from `from_torch` reaches distrt through them.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import FrameType, FunctionType
from typing import Any, NamedTuple, Protocol

from distrt._transport.watchdog.status import is_the_users

_CALLED_PACKAGES = ("distrt", "torch")
#: The methods whose op is named after the class of `self`.
_OF_A_CLASS = ("__call__", "__init__", "_wrapped_call_impl")


class Site(NamedTuple):
    """A line of the user's code, and the op that it calls."""

    filename: str
    lineno: int
    op: str


@dataclass(eq=False)
class Call:
    """One call from the user's code."""

    site: Site
    #: The name of the Python function that runs, such as "__init__", and its file.
    function: str
    filename: str
    arguments: dict[str, Any]
    #: The call that ran the user's code which made this one, as a module's runs its `forward`.
    parent: Call | None
    #: Whether it has been the parent of another call.
    runs_user_code: bool = False


class Listener(Protocol):
    """Is told of each call. What it does itself is not reported."""

    def began(self, call: Call) -> Callable[[Any], None] | None:
        """Returns a function to be given the call's result, which is None if the call raises."""


def listen(listener: Listener) -> None:
    """Report this thread's calls from now on."""
    is_user: dict[str, bool] = {}
    is_called: dict[str, bool] = {}
    innermost: Call | None = None

    def classify(frame: FrameType) -> None:
        filename = frame.f_code.co_filename
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        # Generated code, such as a dataclass's methods, has one filename in every package.
        is_called[filename] = package in _CALLED_PACKAGES and not filename.startswith("<")
        is_user[filename] = package not in _CALLED_PACKAGES and is_the_users(filename)

    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        # This runs for every Python function, so the usual cases come first.
        nonlocal innermost
        caller = frame.f_back
        if caller is None:
            return None
        try:
            if not (is_user[caller.f_code.co_filename] and is_called[frame.f_code.co_filename]):
                return None
        except KeyError:
            classify(caller)
            classify(frame)
            return on_call(frame, event, argument)

        code, arguments = frame.f_code, _arguments(frame)
        site = Site(caller.f_code.co_filename, caller.f_lineno or 0, _op_name(frame, arguments))
        if innermost is not None:
            innermost.runs_user_code = True
        call = Call(site, code.co_name, code.co_filename, arguments, innermost)
        if (ended := listener.began(call)) is None:
            return None
        innermost = call

        def on_return(frame: FrameType, event: str, result: object) -> None:
            nonlocal innermost
            if event == "return":
                innermost, frame.f_trace = call.parent, None
                ended(result)

        frame.f_trace_lines = False
        return on_return

    sys.settrace(on_call)


def stop_listening() -> None:
    sys.settrace(None)


def _arguments(frame: FrameType) -> dict[str, Any]:
    code, values = frame.f_code, frame.f_locals
    starred = (code.co_flags & (CO_VARARGS | CO_VARKEYWORDS)).bit_count()
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]
    return {name: values.get(name) for name in names}


def _op_name(frame: FrameType, arguments: dict[str, Any]) -> str:
    """The name by which the user knows the function that `frame` runs."""
    code = frame.f_code
    name = code.co_name
    if name in _OF_A_CLASS and "self" in arguments:
        return type(arguments["self"]).__name__
    if name == "__torch_function__":
        name = getattr(arguments.get("function"), "__name__", name)
    elif "<locals>" in code.co_qualname:
        # It is a decorator's wrapper, or one of a family of functions.
        enclosed = [frame.f_locals.get(each) for each in code.co_freevars]
        names = [each.__name__ for each in enclosed if isinstance(each, FunctionType)]
        name = next(iter(names + [each for each in enclosed if isinstance(each, str)]), name)
    return name.strip("_") if name.startswith("__") else name
