"""The base class of modes such as `no_grad`, which are context managers and decorators."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

from distrt._core.state import override, state

Function = TypeVar("Function", bound=Callable[..., Any])


class Mode:
    """Sets fields of the thread's state. One instance may be entered again, from any thread."""

    def _changes(self) -> dict[str, Any]:
        """The fields of `state` to set, with their values."""
        raise NotImplementedError

    def _scope(self) -> AbstractContextManager[None]:
        """The context manager that a decorated function runs in."""
        return override(**self._changes())

    def __enter__(self) -> None:
        change = override(**self._changes())
        change.__enter__()
        state.entered_modes.append(change)

    def __exit__(self, *exception: object) -> None:
        state.entered_modes.pop().__exit__()

    def __call__(self, function: Function) -> Function:
        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            with self._scope():
                return function(*args, **kwargs)

        @functools.wraps(function)
        def run_generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            # The mode holds while the generator runs, and not while it is suspended.
            generator = function(*args, **kwargs)
            resume, argument = generator.send, None
            while True:
                try:
                    with self._scope():
                        yielded = resume(argument)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, argument = generator.send, (yield yielded)
                except BaseException as error:
                    resume, argument = generator.throw, error

        return cast(Function, run_generator if inspect.isgeneratorfunction(function) else run)
