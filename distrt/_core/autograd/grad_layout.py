"""Checks gradients, and brings them to the shape, dtype and layout of their tensors."""

from __future__ import annotations

from collections.abc import Callable

from distrt._backends.plans import plan_cache
from distrt._core.dispatch.preparation import preparation
from distrt._core.dispatch.reuse import known_sum, summed
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._core.tensor.views import refresh
from distrt._layout import dtypes
from distrt._layout.formatting import type_name
from distrt._layout.layout import Layout
from distrt._layout.sbp import B, P
from distrt._layout.spec import Spec


def check_gradient(op: str, grad: object, spec: Spec, *, may_be_broadcast: bool = False) -> None:
    """Raise unless `grad`, which a user supplied, can be the gradient of a tensor of `spec`."""
    if not isinstance(grad, Tensor):
        raise TypeError(f"{op}: a gradient must be a tensor, not {type_name(type(grad))}")
    given = grad._spec
    fits = given.shape == spec.shape
    if may_be_broadcast and given.ndim >= spec.ndim:
        sizes = zip(reversed(spec.shape), reversed(given.shape), strict=False)
        fits = all(size in (1, other) for size, other in sizes)
    if not fits or given.layout.placement != spec.layout.placement:
        raise RuntimeError(
            f"{op}: the gradient is {given}, but its tensor is {spec}. They need the same shape, "
            "and the same placement if they are global."
        )


def conform_grad(grad: Tensor, spec: Spec, reduces: bool = True) -> Tensor:
    """Return `grad` with the shape, dtype and placement of `spec`, and split wherever `spec` is.

    If a broadcast gradient of a split tensor stayed broadcast, every rank would do all of the work
    that follows. A partial gradient of a broadcast tensor stays partial until its value is needed.
    Without `reduces`, a partial gradient is left as it is wherever it would have to be added up.
    """
    while grad._spec is not spec and (step := _conforming_step(grad._spec, spec, reduces)):
        grad = step(grad)
    return grad


def grad_of_addends(grad: Tensor, spec: Spec) -> Tensor:
    """`grad`, broadcast along the mesh axes on which its tensor is a partial sum.

    Each addend has the whole gradient of the sum, so one move here serves all of a node's operands.
    """
    have = grad._spec.layout
    layout = _whole_where_partial(have, spec.layout)
    if layout is have:
        return grad
    if have.is_partial and layout is have.reduced():
        return summed("backward", None, grad)
    return convert("backward", grad, layout=layout)


@plan_cache(1024)
def _whole_where_partial(layout: Layout, other: Layout) -> Layout:
    pairs = zip(layout.sbp, other.sbp, strict=True)
    return layout.with_sbp([B if theirs is P else own for own, theirs in pairs])


def sum_if_known(grad: Tensor) -> Tensor:
    """The sum of a partial gradient if another node has needed it, and otherwise `grad`."""
    total = known_sum("backward", grad) if grad._spec.layout.is_partial else None
    return grad if total is None else total


@plan_cache(8192)
def _conforming_step(given: Spec, wanted: Spec, reduces: bool) -> Callable[[Tensor], Tensor] | None:
    """The next change that a gradient of `given` needs, or None if it needs no more."""
    if given.shape != wanted.shape:
        return lambda grad: grad._sum_to_shape(wanted.shape)
    have, want = given.layout, wanted.computed.layout
    if have.placement != want.placement or have.device != want.device:
        layout = want.reduced()
    elif have.is_partial and not reduces:
        widens = given.dtype is not wanted.dtype and dtypes.keeps_sums(given.dtype, wanted.dtype)
        return (lambda grad: convert("backward", grad, wanted.dtype)) if widens else None
    else:
        layout = want.with_sbp(
            [w if w._dim is not None else h for h, w in zip(have.sbp, want.sbp, strict=True)]
        )
    if given.dtype is not wanted.dtype:
        moved = None if layout is have else layout
        return lambda grad: convert("backward", grad, wanted.dtype, moved)
    if layout is have:
        return None
    step = preparation("backward", given, given.dtype, layout)
    return lambda grad: step(refresh(grad))
