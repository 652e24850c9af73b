"""The losses that compare two tensors element by element."""

from __future__ import annotations

import warnings

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Autocast, Bounds
from distrt._core.state import state
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import autocast_as, convert
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.spec import Spec, common_dtype
from distrt._ops.activations import logsigmoid
from distrt._ops.arguments import broadcast_shape, tensor_argument
from distrt._ops.elementwise.base import Pointwise
from distrt._ops.elementwise.special import xlogy
from distrt._ops.losses.reduction import REDUCTIONS, chosen_reduction, reduce_losses
from distrt._ops.reductions.norms import pairwise_distance

#: The lower limits of binary cross-entropy's logarithms and of its gradient's divisor.
_LEAST_LOG = -100.0
_LEAST_VARIANCE = 1e-12


class BinaryCrossEntropy(Pointwise):
    def kernel(self, ctx: KernelContext, x: Array, target: Array) -> Array:
        xp = ctx.xp
        log_yes, log_no = xp.maximum(xp.log(x), _LEAST_LOG), xp.maximum(xp.log1p(-x), _LEAST_LOG)
        return (target - 1) * log_no - target * log_yes

    def grad_x(self, grad: Tensor, x: Tensor, target: Tensor) -> Tensor:
        return grad * (x - target) / (x * (1 - x)).clamp(min=_LEAST_VARIANCE)

    def grad_target(self, grad: Tensor, x: Tensor) -> Tensor:
        return grad * ((-x).log1p() - x.log())


class Huber(Pointwise):
    """Half the square up to `delta`, and a straight line beyond."""

    def kernel(self, ctx: KernelContext, x: Array, delta: float) -> Array:
        size = ctx.xp.abs(x)
        return ctx.xp.where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta))

    def grad_x(self, grad: Tensor, x: Tensor, delta: float) -> Tensor:
        return grad * x.clamp(-delta, delta)


class CheckProbabilities(Pointwise):
    """Raises on every rank if any flag is set. The flags mark values outside [0, 1]."""

    name = "binary_cross_entropy"

    def bounds(self, flags: Spec) -> list[Bounds]:
        message = (
            "the input and the target must be from 0 to 1. For logits, use "
            "binary_cross_entropy_with_logits."
        )
        return [Bounds(0, range(1), message, error=RuntimeError)]

    def kernel(self, ctx: KernelContext, flags: Array) -> Array:
        return flags.copy()


def _widened(op: str, **tensors: Tensor) -> tuple[DType, list[Tensor]]:
    """The dtype of the loss, and the tensors in the dtype that it is computed in."""
    dtype = common_dtype([tensor_argument(op, x, name)._spec for name, x in tensors.items()])
    if not dtype.is_floating_point:
        found = " and ".join(str(x.dtype) for x in tensors.values())
        raise RuntimeError(f"{op}: a loss needs floating point tensors, not {found}.")
    broadcast_shape(op, *(x._spec.shape for x in tensors.values()))
    return dtype, [convert(op, x, dtypes.widened(dtype)) for x in tensors.values()]


def _difference(
    op: str, input: Tensor, target: Tensor, weight: Tensor | None = None
) -> tuple[DType, Tensor]:
    dtype, (input, target) = _widened(op, input=input, target=target)
    shape = input._spec.shape
    if target._spec.shape != shape:
        warnings.warn(
            f"{op}: the target's shape {target._spec.shape} is not the input's {shape}. They are "
            "broadcast, which is rarely meant.",
            stacklevel=4,
        )
    if weight is not None and tensor_argument(op, weight, "weight")._spec.shape != shape:
        raise ValueError(
            f"{op}: weight has the shape {weight._spec.shape}, not the input's {shape}."
        )
    difference = input - target
    return dtype, convert(op, difference, layout=difference._spec.layout.reduced())


def _weighted_mean(
    op: str, losses: Tensor, weight: Tensor | None, reduction: str, dtype: DType
) -> Tensor:
    """The reduced losses, where a mean divides by the sum of the weights."""
    if weight is None:
        return reduce_losses(op, losses, reduction, dtype)
    dtype = dtypes.promote_types(dtype, weight.dtype)
    repeats = losses._spec.numel // max(weight._spec.numel, 1)
    count = weight if repeats == 1 else weight / repeats
    return reduce_losses(op, losses * weight, reduction, dtype, count.expand(losses.shape))


def _check_binary(op: str, input: Tensor, target: Tensor, **weights: Tensor | None) -> None:
    shape = input._spec.shape
    if target._spec.shape != shape:
        raise ValueError(
            f"{op}: the target's shape {target._spec.shape} is not the input's {shape}."
        )
    for name, weight in weights.items():
        given = shape if weight is None else tensor_argument(op, weight, name)._spec.shape
        if broadcast_shape(op, shape, given) != shape:
            raise RuntimeError(
                f"{op}: {name} has the shape {given}, which does not broadcast to the input's "
                f"{shape}."
            )


@autocast_as(Autocast.FLOAT32)
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The squared difference.

    >>> flow.nn.functional.mse_loss(flow.tensor([1.0, 3.0]), flow.zeros(2)).item()
    5.0
    """
    op = "mse_loss"
    reduction = chosen_reduction(op, size_average, reduce, reduction)
    dtype, difference = _difference(op, input, target, weight)
    return _weighted_mean(op, difference.square(), weight, reduction, dtype)


@autocast_as(Autocast.FLOAT32)
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The absolute difference.

    >>> flow.nn.functional.l1_loss(flow.tensor([1.0, -3.0]), flow.zeros(2)).item()
    2.0
    """
    op = "l1_loss"
    reduction = chosen_reduction(op, size_average, reduce, reduction)
    dtype, difference = _difference(op, input, target, weight)
    return _weighted_mean(op, difference.abs(), weight, reduction, dtype)


@autocast_as(Autocast.FLOAT32)
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """The absolute difference, rounded off into a parabola where it is below `beta`.

    >>> flow.nn.functional.smooth_l1_loss(flow.tensor([0.5, 3.0]), flow.zeros(2)).item()
    1.3125
    """
    op = "smooth_l1_loss"
    reduction = chosen_reduction(op, size_average, reduce, reduction)
    if beta < 0:
        raise RuntimeError(f"{op}: beta must not be negative, but it is {beta}.")
    dtype, difference = _difference(op, input, target)
    losses = apply(Huber, difference, beta) / beta if beta else difference.abs()
    return reduce_losses(op, losses, reduction, dtype)


@autocast_as(Autocast.FLOAT32)
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    """Half the squared difference up to `delta`, and a straight line beyond.

    >>> flow.nn.functional.huber_loss(flow.tensor([1.0, 3.0]), flow.zeros(2), delta=2.0).item()
    2.25
    """
    op = "huber_loss"
    reduction = chosen_reduction(op, None, None, reduction)
    if delta <= 0:
        raise RuntimeError(f"{op}: delta must be positive, not {delta}.")
    dtype, difference = _difference(op, input, target, weight)
    losses = apply(Huber, difference, delta)
    if weight is not None:
        losses, dtype = losses * weight, dtypes.promote_types(dtype, weight.dtype)
    return reduce_losses(op, losses, reduction, dtype)


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The cross-entropy of the probabilities `input` with `target`. A logarithm stops at -100.

    >>> flow.nn.functional.binary_cross_entropy(flow.tensor([0.0, 1.0]), flow.ones(2)).item()
    50.0
    """
    op = "binary_cross_entropy"
    reduction = chosen_reduction(op, size_average, reduce, reduction)
    dtype, (input, target) = _widened(op, input=input, target=target)
    if input._spec.layout.device.type in dict(state.autocast):
        raise RuntimeError(
            f"{op}: probabilities are unsafe under autocast, since its gradient overflows in low "
            "precision. Use binary_cross_entropy_with_logits, or BCEWithLogitsLoss, on the logits."
        )
    _check_binary(op, input, target, weight=weight)
    input, target = (convert(op, x, layout=x._spec.layout.reduced()) for x in (input, target))
    apply(CheckProbabilities, ~((input >= 0) & (input <= 1) & (target >= 0) & (target <= 1)))
    losses = apply(BinaryCrossEntropy, input, target)
    return reduce_losses(op, losses if weight is None else losses * weight, reduction, dtype)


@autocast_as(Autocast.FLOAT32)
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `input.sigmoid()`, accurate for logits of any size.

    `pos_weight` multiplies the part of the loss that is due to positive targets.

    >>> F = flow.nn.functional
    >>> F.binary_cross_entropy_with_logits(flow.tensor([-200.0]), flow.ones(1)).item()
    200.0
    """
    op = "binary_cross_entropy_with_logits"
    reduction = chosen_reduction(op, size_average, reduce, reduction)
    dtype, (input, target) = _widened(op, input=input, target=target)
    _check_binary(op, input, target, weight=weight, pos_weight=pos_weight)
    input, target = (convert(op, x, layout=x._spec.layout.reduced()) for x in (input, target))
    if_positive = -logsigmoid(input)
    if pos_weight is not None:
        if_positive = if_positive * ((pos_weight - 1) * target + 1)
    losses = (1 - target) * input + if_positive
    return reduce_losses(op, losses if weight is None else losses * weight, reduction, dtype)


@autocast_as(Autocast.FLOAT32)
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """The Kullback-Leibler divergence of `target` from the log-probabilities `input`.

    The reduction "batchmean" divides the sum by the batch size, which gives the divergence per
    sample. "mean" divides by the number of elements.

    >>> input, target = flow.tensor([[-2.0, -1.0]]), flow.tensor([[1.0, 0.0]])
    >>> flow.nn.functional.kl_div(input, target, reduction="batchmean").item()
    2.0
    """
    op = "kl_div"
    reduction = chosen_reduction(op, size_average, reduce, reduction, (*REDUCTIONS, "batchmean"))
    dtype, (input, target) = _widened(op, input=input, target=target)
    target = convert(op, target, layout=target._spec.layout.reduced())
    if log_target:
        losses = target.exp() * (target - input)
    else:
        losses = xlogy(target, target) - target * input
    batch = input.shape[0] if input.ndim else 1
    return reduce_losses(op, losses, reduction, dtype, batch if reduction == "batchmean" else None)


@autocast_as(Autocast.FLOAT32)
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """By how much `input1` fails to lead by `margin` where `target` is 1, or to trail where -1.

    >>> first, second = flow.tensor([1.0, 4.0]), flow.tensor([2.0, 2.0])
    >>> flow.nn.functional.margin_ranking_loss(first, second, flow.ones(2)).item()
    0.5
    """
    op = "margin_ranking_loss"
    reduction = chosen_reduction(op, size_average, reduce, reduction)
    dtype, (input1, input2, target) = _widened(op, input1=input1, input2=input2, target=target)
    if not input1.ndim == input2.ndim == target.ndim:
        raise RuntimeError(
            f"{op}: the inputs and the target need the same number of dimensions, but their shapes "
            f"are {input1._spec.shape}, {input2._spec.shape} and {target._spec.shape}."
        )
    losses = (margin - target * (input1 - input2)).clamp(min=0)
    return reduce_losses(op, losses, reduction, dtype)


@autocast_as(Autocast.FLOAT32)
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """By how much `negative` fails to be `margin` further from `anchor` than `positive` is.

    With `swap`, its distance from `positive` counts if that is smaller.

    >>> x = flow.ones(1, 2)
    >>> flow.nn.functional.triplet_margin_loss(x, x, x, margin=0.5, eps=0).item()
    0.5
    """
    op = "triplet_margin_loss"
    reduction = chosen_reduction(op, size_average, reduce, reduction)
    if not margin > 0:
        raise ValueError(f"{op}: margin must be greater than 0, not {margin}.")
    dtype, parts = _widened(op, anchor=anchor, positive=positive, negative=negative)
    if len({part.ndim for part in parts}) > 1:
        raise RuntimeError(
            f"{op}: the inputs need the same number of dimensions, but their shapes are "
            f"{[part._spec.shape for part in parts]}."
        )
    anchor, positive, negative = parts
    far = pairwise_distance(anchor, negative, p, eps)
    if swap:
        far = far.minimum(pairwise_distance(positive, negative, p, eps))
    losses = (margin + pairwise_distance(anchor, positive, p, eps) - far).clamp(min=0)
    return reduce_losses(op, losses, reduction, dtype)
