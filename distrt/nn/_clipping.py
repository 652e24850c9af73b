"""Gradient clipping."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from distrt._core.dispatch.foreach import foreach_update, with_gradients
from distrt._core.state import override
from distrt._core.tensor import Tensor
from distrt._layout import dtypes
from distrt._ops.arguments import tensor_argument
from distrt._ops.layout_copies import Copies
from distrt._ops.optimizer_steps import ClipGradValue
from distrt._ops.total_norm import rescale_gradients, total_norm


def _distinct(op: str, parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for each in given:
        if not isinstance(each, Tensor):
            tensor_argument(op, each, "each parameter")
    return list(dict(zip(map(id, given), given, strict=True)).values())


def _limit(op: str, name: str, value: float) -> float:
    if not float(value) >= 0:
        raise ValueError(f"{op}: {name} must be at least 0, not {value}.")
    return float(value)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients down so that their joint norm is at most `max_norm`. Returns that norm.

    The parameters may differ in placement, sbp and device. If any is global, all ranks call this,
    and the norm is broadcast on the whole world; local gradients among them count once, as replicas
    do, on the rank where their norm is largest. With only local parameters, each rank clips its own
    and nothing moves. `foreach` is a hint that changes nothing.

    >>> w = flow.zeros(2, requires_grad=True)
    >>> w.grad = flow.tensor([3.0, 4.0])
    >>> flow.nn.utils.clip_grad_norm_(w, 1.0).item(), round(w.grad.norm().item(), 4)
    (5.0, 1.0)
    """
    op = "clip_grad_norm_"
    limit, order = _limit(op, "max_norm", max_norm), float(norm_type)
    if not order > 0:
        raise ValueError(f"{op}: norm_type must be positive or inf, not {norm_type}.")
    tensors = _distinct(op, parameters)
    kinds = [kind for kind in {each._spec.dtype for each in tensors} if kind.is_floating_point]
    dtype = functools.reduce(dtypes.promote_types, kinds or [dtypes.default_float()])
    with override(grad_enabled=False, autocast=()):
        norm, layout, lineage = total_norm(op, tensors, order)
        if error_if_nonfinite and not math.isfinite(norm.item()):
            raise RuntimeError(
                f"{op}: the gradients' total norm is non-finite ({norm.item()}), so they cannot be "
                "clipped. Pass error_if_nonfinite=False to scale them all the same."
            )
        factor = (limit / (norm + 1e-6)).clamp(max=1.0)
        rescale_gradients(tensors, Copies(op, factor, lineage))
        return Copies(op, norm.to(dtype), lineage)[layout]


def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Clamp every gradient element to the range from `-clip_value` to `clip_value`.

    `foreach` is a hint that changes nothing.

    >>> w = flow.zeros(2, requires_grad=True)
    >>> w.grad = flow.tensor([0.5, -4.0])
    >>> flow.nn.utils.clip_grad_value_(w, 1.0)
    >>> w.grad.tolist()
    [0.5, -1.0]
    """
    limit = _limit("clip_grad_value_", "clip_value", clip_value)
    grads = with_gradients(_distinct("clip_grad_value_", parameters))[1]
    foreach_update(ClipGradValue, [grads], [], lambda place: [limit])
