"""Autocast for the forward and backward of a custom `autograd.Function`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from distrt._core.state import override, state
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._core.tensor.pytree import map_tensors
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt.amp._autocast import autocast, is_autocast_enabled


def custom_fwd(
    fwd: Callable[..., Any] | None = None, *, device_type: str, cast_inputs: DType | None = None
) -> Any:
    """Decorates a `forward`, so that a `custom_bwd` runs in the same autocast scope.

    With `cast_inputs`, floating point tensors get that dtype, and both run with autocast off.

    >>> class Square(flow.autograd.Function):
    ...     @staticmethod
    ...     @flow.amp.custom_fwd(device_type="cpu", cast_inputs=flow.float32)
    ...     def forward(ctx, x):
    ...         return x @ x
    >>> with flow.autocast("cpu"):
    ...     Square.apply(flow.ones(2, 2).bfloat16()).dtype
    distrt.float32
    """
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    def cast(tensor: Tensor) -> Tensor:
        is_eligible = tensor.dtype.is_floating_point and tensor.dtype is not dtypes.float64
        is_here = tensor.device.type == device_type
        return convert("custom_fwd", tensor, cast_inputs) if is_eligible and is_here else tensor

    @functools.wraps(fwd)
    def run(ctx: Any, *args: Any) -> Any:
        if cast_inputs is None or not is_autocast_enabled(device_type):
            ctx._autocast = state.autocast
            return fwd(ctx, *args)
        with autocast(device_type, enabled=False):
            ctx._autocast = state.autocast
            return fwd(ctx, *map_tensors(args, cast))

    return run


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str) -> Any:
    """Decorates a `backward`, which then runs in the scope that its `custom_fwd` ran in.

    >>> @flow.amp.custom_bwd(device_type="cpu")
    ... def backward(ctx, grad):
    ...     return grad @ ctx.weight
    """
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def run(ctx: Any, *grads: Any) -> Any:
        with override(autocast=ctx._autocast):
            return bwd(ctx, *grads)

    return run
