"""Applies a loss's `reduction=`. A reduced loss is broadcast on its placement."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Op, Result
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._core.trace.origins import explicit_transfers
from distrt._layout.dtypes import DType
from distrt._layout.rule import Rule
from distrt._layout.spec import Spec
from distrt._ops.losses.means import counted_mean
from distrt._ops.shaping.joining import stack

REDUCTIONS = ("none", "mean", "sum")
_explicit = explicit_transfers("the ranks' losses are added up to one number")


def chosen_reduction(
    op: str,
    size_average: bool | None,
    reduce: bool | None,
    reduction: str,
    choices: Sequence[str] = REDUCTIONS,
) -> str:
    """The reduction that a call asks for. The two older flags win over `reduction`."""
    if size_average is not None or reduce is not None:
        reduction = "mean" if size_average is None or size_average else "sum"
        if reduce is not None and not reduce:
            reduction = "none"
        warnings.warn(
            f"{op}: size_average and reduce are deprecated. Pass reduction={reduction!r}.",
            stacklevel=4,
        )
    if reduction not in choices:
        raise ValueError(
            f"{op}: {reduction!r} is not a reduction. Use one of: {', '.join(choices)}."
        )
    return reduction


class MultiSum(Op):
    """Sums the losses and their weights into one vector, so that one all-reduce completes both."""

    def infer(self, losses: Spec, weights: Spec) -> Result:
        return Result((2,), losses.dtype)

    def rule(self, losses: Spec, weights: Spec) -> Rule:
        return Rule([range(losses.ndim)] * 2, [[None]])

    def kernel(self, ctx: KernelContext, losses: Array, weights: Array) -> Array:
        return ctx.xp.stack([losses.sum(), weights.sum(dtype=ctx.dtype)])

    def grad_losses(self, grad: Tensor, specs: Sequence[Spec]) -> Tensor:
        return grad[0].expand(specs[0].shape)

    def grad_weights(self, grad: Tensor, specs: Sequence[Spec]) -> Tensor:
        return grad[1].expand(specs[1].shape)


@_explicit
def reduce_losses(
    op: str, losses: Tensor, reduction: str, dtype: DType, count: Tensor | int | None = None
) -> Tensor:
    """The result of a loss function, rounded to `dtype` last.

    A mean divides by `count`: a number, the sum of a tensor shaped like `losses`, or by default
    the number of losses.
    """
    if reduction == "none":
        return convert(op, losses, dtype)
    everywhere = losses._spec.layout.replicated()
    if reduction != "sum" and isinstance(count, Tensor):
        totals = convert(op, apply(MultiSum, losses, count), layout=everywhere)
        if count.requires_grad:
            return convert(op, totals[0] / totals[1], dtype)
        mean = counted_mean(totals[0], totals.detach()[1], count.numel(), zero_if_empty=False)
        return convert(op, mean, dtype)
    total = convert(op, losses.sum(), layout=everywhere)
    if reduction != "sum":
        total = total / (losses._spec.numel if count is None else count)
    return convert(op, total, dtype)


@_explicit
def reduce_total(op: str, total: Tensor, dtype: DType, count: Tensor | None) -> Tensor:
    """`reduce_losses` for losses of which each rank has already added up its own.

    For a mean, `count` has the weight of each sample.
    """
    everywhere = total._spec.layout.replicated()
    if count is None:
        return convert(op, convert(op, total, layout=everywhere), dtype)
    totals = convert(op, stack([total, count.sum(dtype=total.dtype)]), layout=everywhere)
    # If no sample counts, the mean is NaN, but the gradients must be zero and not 0 * infinity.
    mean = counted_mean(totals[0], totals.detach()[1], count.numel(), zero_if_empty=True)
    return convert(op, mean, dtype)
