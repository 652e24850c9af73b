"""Batch norm, alone or fused with a following sum and ReLU. Each direction takes two passes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from distrt._backends.base import Array, Kernel, Stage
from distrt._backends.context import KernelContext
from distrt._backends.cpu.tuned import channel_loops as loops
from distrt._backends.cpu.tuned import parallel
from distrt._backends.cpu.tuned.channels import (
    FEWEST_CHANNELS,
    empty_channels_last,
    is_channels_last,
    pixels,
)
from distrt._layout.spec import Spec

#: The most rows that are added up in float32.
_GROUP = 128
#: The shards of one op in a fused run.
_Shards = Sequence[Array]


class _Relu(NamedTuple):
    """The ReLU after a norm, as matrices."""

    #: What is added first: forward to the norm's result, and backward to the ReLU's gradient.
    addend: Array | None
    #: For backward: the ReLU's result, and where its input's gradient goes.
    y: Array = None
    masked: Array = None


def _vector(array: Array) -> Array:
    return np.ascontiguousarray(array, np.float32)


def _scale(op: Any, variance: Array, weight: Array | None = None) -> Array:
    return (1 if weight is None else _vector(weight)) / np.sqrt(_vector(variance) + op.eps)


def _groups(x: Array, kinds: int) -> Array:
    """A buffer for each group's sums. The groups are a multiple of four, to balance threads."""
    count = -(-len(x) // _GROUP)
    return np.empty((count if count == 1 else count + -count % 4, kinds, x.shape[1]), np.float32)


def _moments(x: Array) -> Array:
    groups, moments = _groups(x, 3), np.zeros((2, x.shape[1]))
    parallel.run(loops.group_moments, len(groups), 2 * x.size, groups, x)
    loops.merge_moments(moments, groups, len(x))
    return moments


def _forward(op: Any, out: Array, shards: _Shards, relu: _Relu | None = None) -> list[Array]:
    """Fills `out`. Returns the batch's statistics, unless `shards` has statistics."""
    images, weight, bias, *given = shards
    x = pixels(images)
    mean, variance = map(_vector, given or _moments(x))
    bias = np.zeros_like(mean) if bias is None else _vector(bias)
    addend = relu and relu.addend
    after = x if addend is None else addend, addend is not None, relu is not None
    factors = mean, _scale(op, variance, weight), bias
    parallel.run(loops.normalize, len(x), 2 * x.size, pixels(out), x, *factors, *after)
    return [] if given else [mean, variance]


def _gradient_sums(
    op: Any, grad: Array, x: Array, mean: Array, variance: Array, relu: _Relu | None = None
) -> Array:
    groups, totals = _groups(x, 2), np.zeros((2, x.shape[1]))
    addend, y, masked = relu or (None, grad, grad)
    before = masked, y, grad if addend is None else addend, addend is not None, relu is not None
    arguments = groups, grad, x, _vector(mean), *before
    parallel.run(loops.group_gradient_sums, len(groups), 2 * x.size, *arguments)
    loops.merge_sums(totals, groups)
    totals[0] *= _scale(op, variance)
    return totals


def _input_gradient(
    op: Any, ctx: KernelContext, out: Array, grad: Array, x: Array, vectors: _Shards, sums: _Shards
) -> None:
    weight, mean, variance = vectors
    batch, _, *plane = ctx.outputs[0].shape
    count = batch * math.prod(plane)
    slope, shift = sums[0] * _scale(op, variance) / count, sums[1] / count
    factors = _vector(mean), slope, shift, _scale(op, variance, weight)
    parallel.run(loops.input_gradient, len(x), 2 * x.size, pixels(out), grad, x, *factors)


def _backward(
    op: Any, ctx: KernelContext, out: Array, shards: _Shards, relu: _Relu | None = None
) -> list[Array]:
    """Fills `out`, and returns the gradients of the weight and the bias."""
    grad, x, vectors = pixels(shards[0]), pixels(shards[1]), shards[2:]
    sums = list(map(_vector, _gradient_sums(op, grad, x, vectors[1], vectors[2], relu)))
    _input_gradient(op, ctx, out, grad if relu is None else relu.masked, x, vectors, sums)
    return sums


def _has_channels(spec: Spec | None) -> bool:
    shape = spec and spec.local_shape
    return bool(shape and len(shape) > 1 and shape[1] >= FEWEST_CHANNELS)


def _result(ctx: KernelContext) -> Array:
    return empty_channels_last(ctx.shape, ctx.outputs[0].dtype)


def forward(op: Any, ctx: KernelContext) -> Kernel | None:
    def kernel(*shards: Array) -> Any:
        out = _result(ctx)
        statistics = _forward(op, out, shards)
        return (out, *statistics) if statistics else out

    return kernel if _has_channels(ctx.operands[0]) else None


def backward(op: Any, ctx: KernelContext) -> Kernel | None:
    def kernel(*shards: Array) -> Any:
        out = _result(ctx)
        return out, *_backward(op, ctx, out, shards)

    return kernel if _has_channels(ctx.operands[0]) else None


def stats(op: Any, ctx: KernelContext) -> Kernel | None:
    def kernel(images: Array) -> Array:
        x = pixels(images)
        return np.stack([np.full(x.shape[1], len(x)), *_moments(x)], axis=1).reshape(ctx.shape)

    holds_one_block = math.prod(ctx.shape) == 3 * ctx.shape[1]
    return kernel if holds_one_block and _has_channels(ctx.operands[0]) else None


def backward_reduce(op: Any, ctx: KernelContext) -> Kernel | None:
    def kernel(grad: Array, x: Array, mean: Array, variance: Array) -> Array:
        return _gradient_sums(op, pixels(grad), pixels(x), mean, variance)

    return kernel if _has_channels(ctx.operands[0]) else None


def backward_elemt(op: Any, ctx: KernelContext) -> Kernel | None:
    def kernel(grad: Array, x: Array, *others: Array) -> Array:
        out = _result(ctx)
        _input_gradient(op, ctx, out, pixels(grad), pixels(x), others[:-1], others[-1])
        return out

    return kernel if _has_channels(ctx.operands[0]) else None


def _can_fuse(norm: Stage, others: Sequence[Stage]) -> bool:
    return _has_channels(norm.ctx.operands[0]) and all(_is_uniform(each.ctx) for each in others)


def _is_uniform(ctx: KernelContext) -> bool:
    """Whether the operands are floats with the shape and the dtype of the result."""
    dtype = ctx.outputs[0].dtype
    return dtype.is_floating_point and all(
        spec and not spec.is_number and spec.dtype is dtype and spec.local_shape == ctx.shape
        for spec in ctx.operands
    )


def _donated(stages: Sequence[Stage], shards: Sequence[_Shards], shape: Any) -> list[Array]:
    arrays = [each[index] for s, each in zip(stages, shards, strict=True) for index in s.donated]
    return [array for array in arrays if array.shape == shape]


def _are_channels_last(shards: Sequence[_Shards]) -> bool:
    arrays = [shard for each in shards for shard in each if shard is not None and shard.ndim > 1]
    return all(map(is_channels_last, arrays))


def fused_forward(stages: Sequence[Stage]) -> Kernel | None:
    """Batch norm, perhaps a sum, and a ReLU."""
    norm, *others = stages
    if not _can_fuse(norm, others) or any(stage.is_kept for stage in stages[:-1]):
        return None
    adds = len(stages) == 3

    def kernel(*shards: _Shards) -> Any:
        if not _are_channels_last(shards):
            return None
        donated = _donated(stages, shards, norm.ctx.shape)
        out = donated[0] if donated else _result(norm.ctx)
        relu = _Relu(pixels(shards[1][1 - stages[1].link]) if adds else None)
        statistics = _forward(norm.op, out, shards[0], relu)
        return [None, *statistics, *[None] * adds, out]

    return kernel


def fused_backward(stages: Sequence[Stage]) -> Kernel | None:
    """Perhaps a sum, the gradient of a ReLU, and that of batch norm."""
    *others, relu, norm = stages
    adds = bool(others)
    if not _can_fuse(norm, stages[:-1]) or any(stage.is_kept for stage in others):
        return None
    if norm.link != 0 or (adds and relu.link != 0):
        return None

    def kernel(*shards: _Shards) -> Any:
        if not _are_channels_last(shards):
            return None
        # The second pass reads the norm's input, so only that pass may write over it.
        donated = _donated(stages[:-1], shards[:-1], norm.ctx.shape)
        masked = donated.pop(0) if donated else _result(norm.ctx)
        free = [
            *[masked] * (not relu.is_kept),
            *_donated([norm], shards[-1:], masked.shape),
            *donated,
        ]
        out = free[0] if free else _result(norm.ctx)
        addend = pixels(shards[0][1]) if adds else None
        before = _Relu(addend, pixels(shards[-2][1]), pixels(masked))
        sums = _backward(norm.op, norm.ctx, out, [shards[0][0], *shards[-1][1:]], before)
        return [*[None] * adds, masked, out, *sums]

    return kernel
