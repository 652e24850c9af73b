"""The grad modes, such as `no_grad`, which turn the recording of the tape on and off."""

from __future__ import annotations

from typing import Any

from distrt._core.modes import Function, Mode
from distrt._core.state import state


class _GradMode(Mode):
    _enabled: bool

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Used as a decorator without parentheses.
        if args and callable(args[0]):
            return cls()(args[0])
        return super().__new__(cls)

    def __init__(self, function: Any = None, /) -> None:
        pass

    def _changes(self) -> dict[str, Any]:
        return {"grad_enabled": self._enabled}


class no_grad(_GradMode):
    """Record nothing for backward. A context manager and a decorator, for the current thread.

    >>> with flow.no_grad():
    ...     (flow.ones(2, requires_grad=True) * 2).requires_grad
    False
    """

    _enabled = False


class enable_grad(_GradMode):
    """Record for backward again, inside `no_grad`.

    >>> with flow.no_grad(), flow.enable_grad():
    ...     flow.is_grad_enabled()
    True
    """

    _enabled = True


class inference_mode(_GradMode):
    """`no_grad`, if `mode` is true. Tensors made inside it are ordinary ones.

    >>> with flow.inference_mode():
    ...     flow.is_grad_enabled()
    False
    """

    def __init__(self, mode: Any = True) -> None:
        self._enabled = not mode


class set_grad_enabled(Mode):
    """Turn recording on or off: from now on, or for a `with` block or a decorated function.

    >>> with flow.set_grad_enabled(False):
    ...     flow.is_grad_enabled()
    False
    """

    def __init__(self, mode: bool) -> None:
        self._previous, self._enabled = state.grad_enabled, bool(mode)
        state.grad_enabled = self._enabled

    def _changes(self) -> dict[str, Any]:
        return {"grad_enabled": self._enabled}

    def __enter__(self) -> None:
        state.grad_enabled = self._previous
        super().__enter__()

    def __call__(self, function: Function) -> Function:
        state.grad_enabled = self._previous
        return super().__call__(function)


def is_grad_enabled() -> bool:
    """Whether ops in this thread are recorded for backward.

    >>> flow.is_grad_enabled()
    True
    """
    return state.grad_enabled
