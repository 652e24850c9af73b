"""Runs PyTorch's custom `Function`s and its activation checkpointing as distrt's.

Neither passes through `__torch_function__`. Left alone, a `Function` would lose its gradient, and
`checkpoint` would save no memory. Calls that do not involve distrt stay PyTorch's.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from distrt._core.autograd.recomputation import run_recomputed
from distrt._torch import private_api
from distrt._torch.dispatch import call_distrt, for_distrt
from distrt._torch.scope import thread
from distrt._torch.wrapper import WrapperTensor, wrap_result
from distrt.autograd.function import Function, FunctionCtx

#: Options of `checkpoint` that choose only how PyTorch recomputes or checks, and not the result.
_HINTS = ("use_reentrant", "context_fn", "determinism_check", "debug", "early_stop")


def intercept() -> None:
    private_api.intercept_function_apply(_apply)
    private_api.watch_function_contexts(_refuse_inside_module)
    private_api.intercept_checkpoint(_checkpoint)


def _is_for_distrt(args: tuple[Any, ...]) -> bool:
    return thread.scope is not None or WrapperTensor in map(type, args)


def _refuse_inside_module(function: type) -> None:
    if thread.scope is not None:
        name = function.__name__
        raise NotImplementedError(
            f"{name} would lose its gradient, since it was called through an alias of `apply` that "
            f"is older than the first flow.from_torch. Write `{name}.apply(...)` at the call, or "
            f"call flow.from_torch(torch.nn.Identity()) before {function.__module__} is imported."
        )


class _Context:
    """The `ctx` that a PyTorch `Function` sees. Its own attributes stay here, as they are."""

    def __init__(self, ctx: FunctionCtx) -> None:
        # `ctx` refers to this object, and a cycle would keep the saved tensors until a collection.
        self._distrt_ctx = weakref.proxy(ctx)
        self.needs_input_grad = ctx.needs_input_grad

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return wrap_result(self._distrt_ctx.saved_tensors)

    def save_for_backward(self, *tensors: torch.Tensor | None) -> None:
        call_distrt(self._distrt_ctx.save_for_backward, tensors, {})

    def mark_dirty(self, *tensors: torch.Tensor) -> None:
        call_distrt(self._distrt_ctx.mark_dirty, tensors, {})

    def mark_non_differentiable(self, *tensors: torch.Tensor) -> None:
        call_distrt(self._distrt_ctx.mark_non_differentiable, tensors, {})

    def set_materialize_grads(self, value: bool) -> None:
        self._distrt_ctx.set_materialize_grads(value)

    def save_for_forward(self, *tensors: torch.Tensor) -> None:
        """Only forward-mode differentiation would read these, and distrt has none."""


def _apply(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_for_distrt(args):
        return original(*args, **kwargs)
    if function is private_api.BackwardHookFunction:
        raise NotImplementedError(
            "distrt cannot run a backward hook that was registered on a PyTorch module. Register "
            "it on the module that from_torch returns, or on one of its children."
        )
    takes_ctx = function.setup_context is torch.autograd.Function.setup_context
    if kwargs or not takes_ctx:
        bound = inspect.signature(function.forward).bind(*[None] * takes_ctx, *args, **kwargs)
        bound.apply_defaults()
        args = bound.args[takes_ctx:]
    return call_distrt(_as_distrt_function(function, takes_ctx).apply, args, {})


@functools.cache
def _as_distrt_function(function: Any, takes_ctx: bool) -> type[Function]:
    def run_forward(context: _Context, *args: Any) -> Any:
        if takes_ctx:
            return function.forward(context, *args)
        output = function.forward(*args)
        function.setup_context(context, args, output)
        return output

    def forward(ctx: Any, *args: Any) -> Any:
        context = _Context(ctx)
        ctx.run_backward = for_distrt(functools.partial(function.backward, context))
        return for_distrt(run_forward)(context, *args)

    def backward(ctx: Any, *grads: Any) -> Any:
        return ctx.run_backward(*grads)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(function.__name__, (Function,), methods)


def _checkpoint(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_for_distrt(args):
        return original(function, *args, **kwargs)
    same_draws = kwargs.pop("preserve_rng_state", True)

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        return run_recomputed(for_distrt(function), (args, kwargs), same_draws)

    return call_distrt(recomputed, args, {k: kwargs[k] for k in kwargs if k not in _HINTS})
