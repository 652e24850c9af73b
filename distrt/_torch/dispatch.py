"""Sends PyTorch's function calls to distrt, and converts the tensors of calls between the two."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, redispatch_function, resolve_name

from distrt._core.state import state
from distrt._core.tensor import Tensor, pytree
from distrt._layout.layout import HOST, Layout
from distrt._torch import private_api
from distrt._torch.functions import counterpart
from distrt._torch.scope import Scope, thread
from distrt._torch.wrapper import WrapperTensor, wrap, wrap_result
from distrt._transport.watchdog.status import add_library, user_line

Function = Callable[..., Any]

add_library(torch)

_ERRORS = (TypeError, ValueError, IndexError, RuntimeError)
#: The methods that take a function, which distrt will call with its own tensors.
_TAKE_HOOKS = (torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook)


class DistrtMode(TorchFunctionMode):
    """PyTorch calls this in place of each of its functions, those that create tensors included."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        scope, target = self._scope, counterpart(function)
        try:
            if target is None or private_api.is_transformed():
                return self._without_counterpart(function, types, args, kwargs or {})
            scope.follow_pytorch()
            arguments = scope.unwrap(args)
            if function in _TAKE_HOOKS:
                return target(arguments[0], for_distrt(args[1]))
            if not kwargs:
                return wrap_result(target(*arguments))
            return wrap_result(target(*arguments, **{k: scope.unwrap(kwargs[k]) for k in kwargs}))
        except _ERRORS as error:
            _name_the_call(error, function)
            raise

    def _without_counterpart(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Let PyTorch break the call down, into other functions or for `operators.py`."""
        if isinstance(function, FunctionType):
            # It is written in Python, with other functions.
            with self:
                return redispatch_function(function, types, args, kwargs)  # type: ignore[no-untyped-call]
        args, kwargs = _convert((args, kwargs), torch.Tensor, self._wrapped)
        with private_api.no_torch_function():
            return function(*args, **kwargs)

    def _wrapped(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if private_api.is_of_transform(tensor) else wrap(self._scope.copy_of(tensor))


def _name_the_call(error: Exception, function: Any) -> None:
    """Add the PyTorch function and the model's line to the message, unless an inner call has."""
    if len(error.args) == 1 and isinstance(error.args[0], str) and _WHERE not in error.args[0]:
        place, code = user_line(sys._getframe())
        name = resolve_name(function) or getattr(function, "__name__", function)
        error.args = (f"{error.args[0]}{_WHERE}{name}, called at {place}: {code}",)


_WHERE = "\nThis was in "


def _convert(value: Any, kind: Any, convert: Function) -> Any:
    """Convert each instance of `kind` in `value`. A container without any is not copied."""
    if type(value) is tuple:
        return tuple([_convert(each, kind, convert) for each in value])
    found: dict[int, Any] = {}
    converted = pytree.map_instances(value, kind, convert, found)
    return converted if found else value


def convert_call(args: Any, kwargs: dict[str, Any], kind: Any, convert: Function) -> Any:
    return _convert(args, kind, convert), {k: _convert(kwargs[k], kind, convert) for k in kwargs}


def layout_for(tensors: Iterable[Tensor]) -> Layout:
    """The layout for the tensors that PyTorch code makes to go with the first of `tensors`."""
    first = next(iter(tensors), None)
    return (state.default_layout or HOST if first is None else first._spec.layout).replicated()


def call_pytorch(
    function: Function, args: Any, kwargs: dict[str, Any], layout: Layout, *, by_user: bool = False
) -> Any:
    """Call PyTorch code with distrt's tensors, and return its result with distrt's tensors in it.

    A call `by_user` also obeys PyTorch's modes, and checks that all ranks pass the same PyTorch
    tensors. Other calls, such as those of backward, run in exactly the modes that distrt has.
    """
    scope = Scope(layout)

    def wrapped(tensor: Any) -> WrapperTensor:
        if not isinstance(tensor, Tensor):
            tensor = scope.copy_of(tensor, compares_ranks=by_user)
        return wrap(tensor)

    with scope.entered(obeys_pytorch=by_user):
        args, kwargs = convert_call(args, kwargs, Tensor | torch.Tensor, wrapped)
        with DistrtMode(scope):
            result = function(*args, **kwargs)
        return _convert(result, torch.Tensor, scope.copy_of)


def call_distrt(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call distrt code from PyTorch code. This is the inverse of `call_pytorch`."""
    scope = thread.scope
    if scope is None:
        run = functools.partial(call_distrt, function, args, kwargs)
        return in_own_scope(run, args, kwargs)
    scope.follow_pytorch()
    args, kwargs = convert_call(args, kwargs, torch.Tensor, scope.copy_of)
    return _convert(function(*args, **kwargs), Tensor, wrap)


def for_distrt(function: Function) -> Function:
    """PyTorch code as a function that distrt can call later, with tensors of its own."""
    assert thread.scope is not None
    layout = thread.scope.layout
    return lambda *args, **kwargs: call_pytorch(function, args, kwargs, layout)


def wrapped_in(value: Any) -> list[Tensor]:
    """The distrt tensors inside the wrappers in `value`."""
    found: dict[int, Tensor] = {}
    pytree.map_instances(value, WrapperTensor, lambda each: each.wrapped, found)
    return list(found.values())


def in_own_scope(run: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
    with Scope(layout_for(wrapped_in((args, kwargs)))).entered(obeys_pytorch=True):
        return run()


def call_outside_module(function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a PyTorch function that has been given a wrapper while no module is running."""

    def run() -> Any:
        assert thread.scope is not None
        return DistrtMode(thread.scope).__torch_function__(function, types, args, kwargs)

    return in_own_scope(run, args, kwargs)
