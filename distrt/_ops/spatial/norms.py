"""The norms over channels: batch, instance, group and local response norm."""

from __future__ import annotations

import math
import operator

from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Autocast
from distrt._core.dispatch.plan import common_layout
from distrt._core.state import override, state
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import autocast_as, convert
from distrt._core.tensor.mutation import update
from distrt._layout import dtypes
from distrt._ops.arguments import checked_count, tensor_argument
from distrt._ops.normalization.norms import LayerNorm
from distrt._ops.reductions.base import reduce_partial, require_floats
from distrt._ops.reductions.blockwise import is_split_along
from distrt._ops.spatial.average_pooling import Mean, window_means
from distrt._ops.spatial.batch_norm_ops import BatchNorm, BatchNormElemt
from distrt._ops.spatial.batch_statistics import (
    RunningStatistics,
    batch_count,
    batch_dims,
    per_channel,
    split_moments,
)
from distrt._ops.spatial.windows import Sliding


def _check(op: str, input: Tensor, **vectors: Tensor | None) -> None:
    """`input` must be floats with channels, and each of `vectors` have one value per channel."""
    x = tensor_argument(op, input)._spec
    if x.ndim < 2:
        raise RuntimeError(f"{op}: the input needs a batch and channels, but has shape {x.shape}.")
    require_floats(op, input)
    for name, vector in vectors.items():
        if vector is None:
            continue
        spec = tensor_argument(op, vector, name)._spec
        if spec.layout.placement is not x.layout.placement or spec.layout.device != x.layout.device:
            common_layout(op, [x, spec])
        if spec.shape != x.shape[1:2]:
            raise RuntimeError(
                f"{op}: {name} has the shape {spec.shape}, but the input of shape {x.shape} has "
                f"{x.shape[1]} channels."
            )
        if spec.dtype is not x.dtype and spec.dtype is not dtypes.widened(x.dtype):
            raise RuntimeError(
                f"{op}: the input is {x.dtype}, but {name} is {spec.dtype}. Cast one with .to()."
            )


def _running(op: str, mean: Tensor | None, variance: Tensor | None) -> list[Tensor]:
    """Both running statistics, or neither."""
    given = [each for each in (mean, variance) if each is not None]
    if len(given) == 1:
        raise ValueError(f"{op}: give both running_mean and running_var, or neither.")
    if state.grad_enabled and any(each.requires_grad for each in given):
        raise RuntimeError(f"{op}: the running statistics have no gradient. Detach them.")
    return given


def _with_running(
    op: str,
    input: Tensor,
    running: list[Tensor],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    if not running:
        raise RuntimeError(f"{op}: evaluation mode needs running_mean and running_var.")
    if state.grad_enabled:
        # A training step may update them before this result's backward.
        running = [convert(op, each, copy=True) for each in running]
    return apply(BatchNormElemt, input, weight, bias, *running, eps=eps, from_batch=False)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Mean 0 and variance 1 in each channel (dimension 1), then times `weight`, plus `bias`.

    Training uses the statistics of the whole batch, however it is split, and moves the running ones
    towards them by `momentum`. Evaluation uses the running ones.

    >>> x = flow.tensor([[1.0], [5.0]])
    >>> flow.nn.functional.batch_norm(x, None, None, training=True).round().tolist()
    [[-1.0], [1.0]]
    """
    op, eps = "batch_norm", float(eps)
    _check(op, input, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)
    running = _running(op, running_mean, running_var)
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"{op}: eps must be positive, not {eps}.")
    if not training:
        return _with_running(op, input, running, weight, bias, eps)
    count = batch_count(input._spec.shape)
    if count == 1:
        raise ValueError(
            f"{op}: training needs more than 1 value per channel, but the input's shape is "
            f"{input._spec.shape}. Use a larger batch, or evaluation mode."
        )
    if is_split_along(input, batch_dims(input._spec.ndim)):
        input = reduce_partial(op, input)
        with override(grad_enabled=False):
            mean, variance = split_moments(op, input)
        out = apply(BatchNormElemt, input, weight, bias, mean, variance, eps=eps, from_batch=True)
    else:
        out, mean, variance = apply(BatchNorm, input, weight, bias, eps=eps)
    if running and count and not state.is_recomputing:
        update(RunningStatistics, running, mean, variance, momentum, count / (count - 1))
    return out


def _over_groups(
    op: str, input: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    shape, dtype = input._spec.shape, input._spec.dtype
    size = math.prod(shape[1:]) // max(groups, 1)
    rows = convert(op, input, dtypes.widened(dtype)).reshape(shape[0], groups, size)
    out = apply(LayerNorm, rows, None, None, features=(size,), eps=float(eps))[0].reshape(shape)
    if weight is not None:
        out = out * per_channel(weight, len(shape))
    if bias is not None:
        out = out + per_channel(bias, len(shape))
    return convert(op, out, dtype)


@autocast_as(Autocast.FLOAT32)
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Mean 0 and variance 1 in each sample's groups of channels, then `weight` and `bias`.

    >>> flow.nn.functional.group_norm(flow.tensor([[1.0, 5.0, 8.0, 2.0]]), 2, eps=0).tolist()
    [[-1.0, 1.0, 1.0, -1.0]]
    """
    _check("group_norm", input, weight=weight, bias=bias)
    if operator.index(num_groups) < 1 or input._spec.shape[1] % num_groups:
        raise RuntimeError(
            f"group_norm: num_groups is {num_groups}, but it must divide the channels of the "
            f"input of shape {input._spec.shape}."
        )
    return _over_groups("group_norm", input, num_groups, weight, bias, eps)


@autocast_as(None)
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Mean 0 and variance 1 in each channel of each sample, then `weight` and `bias`.

    >>> flow.nn.functional.instance_norm(flow.tensor([[[1.0, 5.0]]]), eps=0).tolist()
    [[[-1.0, 1.0]]]
    """
    op = "instance_norm"
    _check(op, input, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)
    running, shape = _running(op, running_mean, running_var), input._spec.shape
    if not use_input_stats:
        return _with_running(op, input, running, weight, bias, float(eps))
    if math.prod(shape[2:]) == 1:
        raise ValueError(
            f"{op}: training needs more than 1 spatial element, but the input's shape is {shape}."
        )
    out = _over_groups(op, input, shape[1], weight, bias, eps)
    if running and input._spec.numel and not state.is_recomputing:
        x = convert(op, input.detach(), dtypes.widened(input.dtype))
        mean, variance = x.mean(batch_dims(x.ndim)), x.var(tuple(range(2, x.ndim))).mean(0)
        update(RunningStatistics, running, mean, variance, momentum, 1.0)
    return out


def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """`input / (k + alpha * m) ** beta`, where `m` is the mean square of `size` nearby channels.

    >>> flow.nn.functional.local_response_norm(flow.tensor([[[2.0]]]), 1, 1, 1, 0).tolist()
    [[[0.5]]]
    """
    op = "local_response_norm"
    if tensor_argument(op, input).ndim < 3:
        raise ValueError(f"{op}: expected a shape (N, C, L, ...), not {input._spec.shape}.")
    size = checked_count(op, "size", size)
    if not input.numel():
        return input
    mean = Mean(Sliding(size, before=size // 2, after=(size - 1) // 2), counts_padding=True)
    nearby = window_means(op, (input * input).movedim(1, -1), (mean,)).movedim(-1, 1)
    return input / (nearby * alpha + k) ** beta
