"""Runs the ATen operators that PyTorch's C++ code calls on a wrapper.

That code is TorchScript, `torch.vmap`, `torch.ops.aten`, or a function that is made of others. An
operator becomes distrt's function of the same name, or else PyTorch's own decomposition of it.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from distrt._torch import private_api
from distrt._torch.adapters import Function
from distrt._torch.dispatch import DistrtMode, convert_call, in_own_scope
from distrt._torch.functions import counterpart
from distrt._torch.scope import Scope, thread
from distrt._torch.wrapper import WrapperTensor, wrap, wrap_result


def call_operator(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    scope = thread.scope
    if scope is None:
        return in_own_scope(lambda: call_operator(operator, args, kwargs), args, kwargs)
    try:
        return _call(scope, operator, args, kwargs)
    except Exception as error:
        scope.operator_error = error
        raise


def _call(scope: Scope, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    # Tensors that the C++ code has made are ordinary ones, on which it runs its own kernels. It
    # would not see a write to distrt's copy of one, nor would a copy that was kept see its writes.
    if torch.Tensor in map(type, private_api.written_by(operator, args, kwargs)):
        raise NotImplementedError(
            f"PyTorch's operator {operator} would write to a tensor that PyTorch's C++ code has "
            "made, which distrt cannot follow. Make that tensor in Python."
        )

    def wrapped(tensor: torch.Tensor) -> WrapperTensor:
        return wrap(scope.copy_of(tensor, is_kept=False))

    args, kwargs = convert_call(args, kwargs, torch.Tensor, wrapped)
    if target := _by_name(operator):
        scope.follow_pytorch()
        keywords = {name: scope.unwrap(each) for name, each in kwargs.items()}
        return wrap_result(target(*scope.unwrap(args), **keywords))
    missing = NotImplementedError(f"distrt has no function for PyTorch's operator {operator}.")
    if not (decomposition := private_api.decomposition_of(operator)):
        raise missing
    try:
        with private_api.torch_function(), DistrtMode(scope):
            return decomposition(*args, **kwargs)
    except NotImplementedError as error:
        raise missing from error


@functools.cache
def _by_name(operator: Any) -> Function | None:
    if "as_strided" in str(operator):
        # C++ code works out its arguments from a storage offset, which wrappers do not report.
        return None
    functions = (operator, *private_api.bindings_of(operator))
    return next(filter(None, map(counterpart, functions)), None)
