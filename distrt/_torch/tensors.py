"""Takes a PyTorch module's parameters and buffers over as distrt tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from distrt._core.tensor import Tensor, meta, storage_of, wrap
from distrt._layout.layout import HOST
from distrt._layout.spec import make_spec
from distrt._torch import private_api
from distrt._torch.dispatch import call_pytorch, layout_for
from distrt._torch.scope import thread
from distrt._torch.wrapper import WrapperTensor, distrt_dtype, point_at, share_with_distrt
from distrt.nn._parameter import Parameter


def take_tensor(kind: str, value: torch.Tensor, path: str) -> Tensor:
    if isinstance(value, WrapperTensor):
        tensor = value.wrapped
        # PyTorch code has made a parameter. `functional_call` also puts computed tensors there.
        if kind == "parameters" and tensor.is_leaf and not isinstance(tensor, Parameter):
            point_at(value, Parameter(tensor, tensor.requires_grad))
        return value.wrapped
    if kind == "buffers" and thread.scope is not None:
        return thread.scope.copy_of(value)
    try:
        tensor = _shared(value, path)
    except (BufferError, RuntimeError, ValueError) as error:
        raise type(error)(f"from_torch: cannot take {path}: {error}") from None
    # PyTorch gives the memory up, so distrt sees every write to it.
    storage_of(tensor).memory.is_foreign = False
    with private_api.no_torch_function():
        if kind == "parameters":
            tensor = Parameter(tensor, value.requires_grad)
            _take_gradient_state(tensor, value)
    return tensor


def _shared(value: torch.Tensor, path: str) -> Tensor:
    with private_api.no_torch_function():
        if not value.is_meta:
            return share_with_distrt(value)
        spec = make_spec(value.shape, distrt_dtype(value.dtype), HOST)
    return meta.make_meta(wrap(None, spec), meta.MissingShard(path))


def _take_gradient_state(parameter: Tensor, original: torch.Tensor) -> None:
    """Give a new parameter the gradient and the hooks of the PyTorch parameter that it replaces."""
    if original.grad is not None:
        parameter.grad = share_with_distrt(original.grad).clone()
    before, after = private_api.gradient_hooks_of(original)
    if before:
        parameter.register_hook(functools.partial(_run_hooks, before))
    if after:
        parameter.register_post_accumulate_grad_hook(functools.partial(_run_hooks, after))


def _run_hooks(hooks: dict[int, Callable[..., Any]], tensor: Tensor) -> Any:
    """`hooks` is PyTorch's own dict, so the handles that it gave out still remove them."""
    replaced = None
    for hook in list(hooks.values()):
        if (result := call_pytorch(hook, (tensor,), {}, layout_for([tensor]))) is not None:
            tensor = replaced = result
    return replaced
