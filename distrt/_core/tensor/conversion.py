"""Differentiable changes of dtype, device and layout."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from distrt._backends import backend_for, named_device
from distrt._core.autograd.tape import Gradients, LambdaNode, edge_to
from distrt._core.dispatch import deferred_errors
from distrt._core.dispatch.autocast import autocast_specs
from distrt._core.dispatch.op import Autocast
from distrt._core.dispatch.preparation import preparation
from distrt._core.dispatch.reuse import share_sum, summed
from distrt._core.state import override, state
from distrt._core.tensor import Tensor, meta, wrap
from distrt._core.tensor.views import refresh
from distrt._layout import dtypes
from distrt._layout.device import Device
from distrt._layout.dtypes import DType
from distrt._layout.layout import Layout, global_layout, local_layout
from distrt._layout.spec import Spec, make_spec

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


def _pass_on(grad: Tensor) -> Gradients:
    return (grad,)


def convert(
    op: str,
    tensor: Tensor,
    dtype: DType | None = None,
    layout: Layout | None = None,
    *,
    copy: bool = False,
    gradient: Callable[[Tensor], Gradients] = _pass_on,
) -> Tensor:
    """`tensor` with another dtype or layout, in new memory. Local stays local, global global.

    It is `tensor` itself if nothing changes, unless `copy` is set. Without a `layout`, a partial
    sum is added up if the cast needs that.
    """
    source = tensor._spec
    dtype = source.dtype if dtype is None else dtypes.checked(op, dtype)
    if layout is None:
        layout = (
            source.layout if dtypes.keeps_sums(source.dtype, dtype) else source.layout.reduced()
        )
    if not copy and dtype is source.dtype and layout is source.layout:
        return tensor
    if tensor._view is not None:
        refresh(tensor)
    if tensor.is_cuda and layout.device.type == "cpu":
        deferred_errors.raise_pending()
    casts_addends = dtype is not source.dtype and source.layout.is_partial
    if casts_addends and layout is source.layout.reduced():
        tensor = summed(op, None, tensor)
    step = preparation(op, tensor._spec, dtype, layout)
    lineage = step.stamp and hash((step.stamp, tensor._lineage))
    result = wrap(step.shard(tensor, copy=True), step.dense_spec, lineage)
    widens_addends = casts_addends and dtypes.keeps_sums(source.dtype, dtype)
    # A gradient has one reader, and a leaf can take it without a copy only if it has no storage.
    is_gradient = state.in_backward and not state.is_recomputing
    if widens_addends and layout is source.layout and not is_gradient:
        share_sum(op, tensor, result)
    if source.gather_axis is not None and layout.sbp == source.layout.sbp:
        result._spec = result._spec.gathered_along(source.gather_axis)
    if tensor._node is not None and state.grad_enabled and dtype.is_floating_point:
        result._node = LambdaNode(op, (edge_to(tensor),), result._spec, gradient)
    return result


def convert_member(
    op: str,
    tensor: Tensor,
    dtype: DType | None = None,
    layout: Layout | None = None,
    *,
    copy: bool = False,
) -> Tensor:
    """`convert` for a parameter or a buffer. A meta tensor gives another, so nothing moves."""
    if not tensor.is_meta:
        return convert(op, tensor, dtype, layout, copy=copy)
    source = tensor._spec
    spec = make_spec(source.shape, dtype or source.dtype, layout or source.layout)
    if spec.layout.sbp == source.layout.sbp:
        spec = spec.gathered_along(source.gather_axis)
    return meta.make_meta(wrap(None, spec), meta.MissingShard(meta.missing_shard(tensor).name))


def on_device(layout: Layout, device: Device) -> Layout:
    """`layout` on another device. A global one keeps its ranks and sbp, and so takes no index."""
    if layout.placement is None:
        return local_layout(named_device(device))
    if backend_for(device).device != backend_for(Device(device.type)).device:
        raise RuntimeError(
            f"to: each rank keeps its shard of a global tensor on its own GPU, and {device} is "
            'not this rank\'s. Use "cuda".'
        )
    return global_layout(layout.placement._with_type(device.type), layout.sbp)


def autocast_as(
    policy: Autocast | None,
) -> Callable[[Callable[Arguments, Returned]], Callable[Arguments, Returned]]:
    """Gives a composed function an autocast class, as if it were one op.

    Its tensor arguments are cast by `policy`, and the ops inside it are then left alone.
    """

    def decorate(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Returned:
            if not state.autocast:
                return function(*args, **kwargs)
            values = [*args, *kwargs.values()]
            specs: list[Spec | None] = [v._spec if isinstance(v, Tensor) else None for v in values]
            for index, spec in enumerate(autocast_specs(policy, state.autocast, specs)):
                if spec is not None:
                    values[index] = convert(function.__name__, values[index], spec.dtype)
            with override(autocast=()):
                keywords = dict(zip(kwargs, values[len(args) :], strict=True))
                return function(*values[: len(args)], **keywords)

        return run

    return decorate
