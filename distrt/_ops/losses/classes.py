"""The classification losses, `nll_loss` and `cross_entropy`."""

from __future__ import annotations

import operator

from distrt._core.dispatch.autocast import autocast_specs
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Autocast
from distrt._core.dispatch.plan import common_layout
from distrt._core.state import state
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import autocast_as, convert
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.spec import Spec
from distrt._ops.arguments import tensor_argument
from distrt._ops.losses.labels import LabelWeights, Nll, per_sample_layout
from distrt._ops.losses.logits import sample_losses
from distrt._ops.losses.reduction import chosen_reduction, reduce_losses
from distrt._ops.normalization.softmaxes import is_split, reduce_partial_and_grad


@autocast_as(Autocast.FLOAT32)
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability that `input` gives the class `target`.

    The classes are dimension 1. A mean is weighted by `weight`, and leaves out `ignore_index`.

    >>> flow.nn.functional.nll_loss(flow.tensor([[-1.0, -3.0]]), flow.tensor([1])).item()
    3.0
    """
    op = "nll_loss"
    reduction = chosen_reduction(op, size_average, reduce, reduction)
    dim, dtype = check_scores(op, tensor_argument(op, input)._spec, target, weight)
    labels = checked_labels(op, input._spec, target, weight, dim)
    ignore_index = operator.index(ignore_index)
    losses = apply(Nll, input, labels, dim=dim, ignore_index=ignore_index)
    weights = sample_weights(labels, weight, ignore_index)
    losses = losses if weight is None else losses * weights
    return reduce_losses(op, losses, reduction, dtype, weights)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of the logits `input` with class indices, or with probabilities.

    The classes are dimension 1. If they are split, only values per sample move between ranks.

    >>> loss = flow.nn.functional.cross_entropy(flow.zeros(3, 2), flow.tensor([0, 1, -100]))
    >>> round(loss.item(), 4)
    0.6931
    """
    op = "cross_entropy"
    reduction = chosen_reduction(op, size_average, reduce, reduction)
    dim, dtype = check_scores(op, tensor_argument(op, input)._spec, target, weight)
    ignore_index = operator.index(ignore_index)
    check_smoothing(op, label_smoothing)
    if target._spec.shape == input._spec.shape:
        losses = _against_probabilities(input, target, weight, dim, ignore_index, label_smoothing)
        for other in (target, weight):
            if other is not None:
                dtype = dtypes.promote_types(dtype, _dtype_under_autocast(other._spec))
        return reduce_losses(op, losses, reduction, dtype)

    labels = checked_labels(op, input._spec, target, weight, dim)
    # The kernels widen half precision as they read, so autocast needs no copy of the logits.
    losses = sample_losses(input, labels, weight, dim, ignore_index, float(label_smoothing))
    count = sample_weights(labels, weight, ignore_index) if reduction == "mean" else None
    return reduce_losses(op, losses, reduction, dtype, count)


def _against_probabilities(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    dim: int,
    ignore_index: int,
    smoothing: float,
) -> Tensor:
    op = "cross_entropy"
    if not target.dtype.is_floating_point:
        raise RuntimeError(
            f"{op}: a target with the input's shape {logits._spec.shape} holds probabilities, so "
            f"it must be floating point, not {target.dtype}."
        )
    if ignore_index >= 0:
        raise RuntimeError(
            f"{op}: ignore_index is {ignore_index}, but the target holds probabilities."
        )
    layout = logits._spec.layout.reduced() if is_split(logits._spec, dim) else None
    target = convert(op, target, dtypes.widened(target.dtype), layout)
    if smoothing:
        target = target * (1 - smoothing) + smoothing / max(logits.shape[dim], 1)
    values = logits.log_softmax(dim, dtype=dtypes.widened(logits.dtype)) * target
    if weight is not None:
        weight = convert(op, weight, layout=weight._spec.layout.replicated())
        values = values * weight.reshape(weight.shape[0], *[1] * (values.ndim - dim - 1))
    return -reduce_partial_and_grad(op, values.sum(dim))


def sample_weights(labels: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """How much each sample counts in a mean."""
    if weight is None:
        return labels.long() != ignore_index
    return apply(LabelWeights, labels, weight, ignore_index=ignore_index)


def _dtype_under_autocast(given: Spec) -> DType:
    if not state.autocast:
        return given.dtype
    (spec,) = autocast_specs(Autocast.FLOAT32, state.autocast, [given])
    assert spec is not None
    return spec.dtype


def check_smoothing(op: str, label_smoothing: float) -> None:
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"{op}: label_smoothing must be from 0 to 1, not {label_smoothing}.")


def check_scores(op: str, spec: Spec, target: Tensor, weight: Tensor | None) -> tuple[int, DType]:
    """Check the arguments. Returns the dimension of the classes and the dtype of the loss."""
    others = [tensor_argument(op, target, "target")._spec]
    if weight is not None:
        others.append(tensor_argument(op, weight, "weight")._spec)
    common_layout(op, [spec, *others])
    if spec.ndim == 0:
        raise ValueError(f"{op}: the input needs a dimension of classes, but its shape is ().")
    if not spec.dtype.is_floating_point:
        raise NotImplementedError(f"{op}: the input must be floating point, not {spec.dtype}.")
    dim, dtype = min(spec.ndim - 1, 1), _dtype_under_autocast(spec)
    if weight is not None and weight._spec.shape != (spec.shape[dim],):
        raise RuntimeError(
            f"{op}: weight needs one value for each of the {spec.shape[dim]} classes, but its "
            f"shape is {weight._spec.shape}."
        )
    return dim, dtype


def checked_labels(
    op: str, scores: Spec, target: Tensor, weight: Tensor | None, dim: int
) -> Tensor:
    """Check `target`. If the classes are split, redistribute it so that the scores do not move."""
    shape = target._spec.shape
    wanted = scores.shape[:dim] + scores.shape[dim + 1 :]
    if not wanted and shape == (1,):
        target = target.reshape(())
    elif shape != wanted:
        error = RuntimeError if shape[:1] == wanted[:1] else ValueError
        raise error(
            f"{op}: an input of shape {scores.shape} has its classes in dimension {dim}, so the "
            f"target must have the shape {wanted}, not {shape}."
        )
    if target.dtype not in (dtypes.int64, dtypes.uint8):
        raise RuntimeError(
            f"{op}: class indices must be int64 or uint8, not {target.dtype}. Use target.long()."
        )
    if weight is not None and _dtype_under_autocast(weight._spec) is not _dtype_under_autocast(
        scores
    ):
        raise RuntimeError(
            f"{op}: the input is {scores.dtype}, but weight is {weight.dtype}. Cast one with .to()."
        )
    if weight is not None and weight.requires_grad and state.grad_enabled:
        raise RuntimeError(f"{op}: class weights have no gradient. Pass weight.detach().")
    if is_split(scores, dim):
        return convert(op, target, layout=per_sample_layout(scores, dim))
    return convert(op, target, layout=target._spec.layout.reduced())
