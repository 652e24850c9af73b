"""The stream of calls that the user's code makes into distrt, with their arguments and results.

The ops inside one call depend on the layouts and the number of ranks, but the calls themselves
depend only on the user's program. They are found with Python's trace function, as a debugger finds
them, so a run without a listener pays nothing. PyTorch's functions count as distrt's, because a
model from `from_torch` reaches distrt through them.
"""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import sys
from collections.abc import Callable
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from distrt._transport.watchdog.status import is_the_users

_CALLED_PACKAGES = ("distrt", "torch")
#: The methods whose op is named after the class of `self`.
_OF_A_CLASS = ("__call__", "__init__", "_wrapped_call_impl")


class Site(NamedTuple):
    """A line of the user's code, and the op that it calls."""

    filename: str
    lineno: int
    op: str


class Call(NamedTuple):
    """One call from the user's code."""

    site: Site
    #: The name of the function, such as "__init__", and the file of the code that runs first.
    function: str
    filename: str
    arguments: list[Any]


#: Is told of a call that begins. It may return a function to be given the call's result, which is
#: None if the call raises. What either does itself is not reported.
Listener = Callable[[Call], Callable[[Any], None] | None]


def listen(listener: Listener) -> None:
    """Report this thread's calls from now on."""
    is_user: dict[str, bool] = {}
    is_called: dict[str, bool] = {}

    def classify(frame: FrameType) -> None:
        filename = frame.f_code.co_filename
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        # Generated code, such as a dataclass's methods, has one name in every package.
        is_file, is_ours = not filename.startswith("<"), package in _CALLED_PACKAGES
        is_called[filename] = is_file and is_ours
        is_user[filename] = is_file and not is_ours and is_the_users(filename)

    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        # This runs for every Python function, so it rules most of them out at once.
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
        if (ended := listener(_call_in(frame, caller))) is None:
            return None

        def on_return(frame: FrameType, event: str, result: object) -> None:
            if event == "return":
                # A generator's frame runs again, and that is another call.
                frame.f_trace = None
                ended(result)

        frame.f_trace_lines = False
        return on_return

    sys.settrace(on_call)


def stop_listening() -> None:
    sys.settrace(None)


def _call_in(frame: FrameType, caller: FrameType) -> Call:
    code, values = frame.f_code, frame.f_locals
    named = code.co_argcount + code.co_kwonlyargcount
    starred = (code.co_flags & (CO_VARARGS | CO_VARKEYWORDS)).bit_count()
    arguments = [values.get(name) for name in code.co_varnames[: named + starred]]
    if code.co_flags & CO_VARARGS:
        arguments[named : named + 1] = arguments[named] or ()

    function = code.co_name
    if "<locals>" in code.co_qualname:
        # A decorator's wrapper has the real function in its closure.
        enclosed = [values.get(name) for name in code.co_freevars]
        function = next((f.__name__ for f in enclosed if isinstance(f, FunctionType)), function)
    elif function == "__torch_function__":
        function = getattr(values.get("function"), "__name__", function)
    if function in _OF_A_CLASS and arguments:
        op = type(arguments[0]).__name__
    else:
        op = _name_in_source(caller.f_code, caller.f_lasti) or function.strip("_")
    site = Site(caller.f_code.co_filename, caller.f_lineno or 0, op)
    return Call(site, function, code.co_filename, arguments)


@functools.lru_cache(maxsize=16384)
def _name_in_source(code: CodeType, offset: int) -> str:
    """The name or the binary operator that the instruction at `offset` calls, or else ""."""
    first, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    lines = [
        line.encode() for line in linecache.getlines(code.co_filename)[(first or 1) - 1 : last]
    ]
    text = (b"".join(lines[:-1]) + b"".join(lines[-1:])[:end])[start:]
    try:
        expression = ast.parse(b"(%b)" % text, mode="eval").body
    except (SyntaxError, ValueError):
        return ""
    if isinstance(expression, ast.BinOp):
        return type(expression.op).__name__.lower().replace("mult", "mul")
    called = expression.func if isinstance(expression, ast.Call) else None
    return getattr(called, "attr", None) or getattr(called, "id", "")
