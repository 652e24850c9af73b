"""The mean and the variance of each channel (dimension 1), over the whole batch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Op, Result
from distrt._core.tensor import Tensor
from distrt._core.trace.origins import explicit_transfers
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.rule import Rule
from distrt._layout.spec import Spec
from distrt._ops.reductions.base import reduce_partial
from distrt._ops.reductions.blockwise import Parts, gathered, held_blocks
from distrt._ops.reductions.sums import accurate_sum

_explicit = explicit_transfers("batch norm's statistics are those of the whole batch", "batch_norm")


def batch_dims(ndim: int) -> tuple[int, ...]:
    """All dimensions but that of the channels."""
    return (0, *range(2, ndim))


def batch_count(shape: Sequence[int]) -> int:
    """The number of values per channel."""
    return shape[0] * math.prod(shape[2:])


def per_channel(vector: Array, ndim: int) -> Array:
    """An array or a tensor with one value per channel, shaped to broadcast with the input."""
    return vector.reshape(vector.shape[0], *[1] * (ndim - 2))


def channel_sums(ctx: KernelContext, x: Array) -> Array:
    return accurate_sum(ctx, x, batch_dims(x.ndim), keepdim=False)


def moments(ctx: KernelContext, x: Array) -> tuple[Array, Array]:
    """The mean and the biased variance of each channel of a shard, in float64. Zero if empty."""
    count = max(batch_count(x.shape), 1)
    rough_mean = channel_sums(ctx, x) / count
    deviations = x - per_channel(rough_mean, x.ndim)
    error = channel_sums(ctx, deviations).astype("float64") / count
    deviations *= deviations
    variance = channel_sums(ctx, deviations).astype("float64") / count - error * error
    return rough_mean + error, ctx.xp.maximum(variance, 0)


class BatchNormStats(Op):
    """Reduces each block of the batch to a count, a mean and a variance, in a last dimension."""

    #: For each dimension, how it is cut into blocks. The channels are not.
    parts: tuple[Parts, ...]

    def infer(self, x: Spec) -> Result:
        first, _, *others = map(math.prod, self.parts)
        return Result((first, x.shape[1], *others, 3), dtypes.float64)

    def rule(self, x: Spec) -> Rule:
        dims = range(x.ndim)
        cuts: dict[Any, Parts] = {dim: self.parts[dim] for dim in batch_dims(x.ndim)}
        return Rule([dims], [[*dims, None]], cut_as=cuts)

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        out = ctx.xp.empty(ctx.shape, "float64")
        blocks = [held_blocks(ctx, dim, self.parts[dim]) for dim in batch_dims(x.ndim)]
        for block in itertools.product(*map(enumerate, blocks)):
            source: list[Any] = [piece for _, (_, piece) in block]
            target: list[Any] = [position for position, _ in block]
            source.insert(1, slice(None))
            target.insert(1, slice(None))
            values, row = x[tuple(source)], out[tuple(target)]
            row[:, 0] = batch_count(values.shape)
            row[:, 1], row[:, 2] = moments(ctx, values)
        return out


class BatchNormGatherStats(Op):
    """The mean and the variance of all blocks. No large sums are subtracted from each other."""

    dtype: DType

    def infer(self, blocks: Spec) -> Sequence[Result]:
        return [Result(blocks.shape[1:2], self.dtype)] * 2

    def rule(self, blocks: Spec) -> Rule:
        return Rule.parse("_c" + "_" * (blocks.ndim - 2) + "->c,c")

    def kernel(self, ctx: KernelContext, blocks: Array) -> Sequence[Array]:
        counts, means, variances = (blocks[..., index] for index in range(3))
        dims = batch_dims(counts.ndim)
        shares = counts / ctx.xp.maximum(counts.sum(axis=dims, keepdims=True), 1)
        mean = (shares * means).sum(axis=dims)
        offsets = means - per_channel(mean, means.ndim)
        # Multiply by the share first, so that an empty block adds zero even if its offset is huge.
        return mean, (shares * variances + shares * offsets * offsets).sum(axis=dims)


@_explicit
def split_moments(op: str, x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of a split batch, by one small transfer per mesh axis."""
    spec = x._spec
    parts = tuple(() if dim == 1 else spec.layout.parts(dim) for dim in range(spec.ndim))
    blocks = gathered(op, apply(BatchNormStats, x, parts=parts), batch_dims(spec.ndim))
    mean, variance = apply(BatchNormGatherStats, blocks, dtype=dtypes.widened(spec.dtype))
    return mean, variance


@_explicit
def over_all_ranks(sums: Tensor) -> Tensor:
    """All-reduce the per-channel sums. Traces do not flag this transfer as implicit."""
    return reduce_partial("batch_norm", sums)


class RunningStatistics(Op):
    """Moves the running mean and variance by `momentum`, a number or a 0-d tensor.

    `correction` is what makes the batch's variance unbiased.
    """

    name = "batch_norm"

    def infer(self, running_mean: Spec, running_var: Spec, *others: Spec) -> Sequence[Result]:
        momentum: Spec | None = others[2]
        if momentum is None or momentum.ndim:
            raise TypeError(f"{self.name}: momentum must be a number, not {momentum}.")
        return [Result(spec.shape, spec.dtype) for spec in (running_mean, running_var)]

    def rule(self, *_: Spec) -> Rule:
        return Rule.parse("c,c,c,c->c,c")

    def kernel(
        self,
        ctx: KernelContext,
        running_mean: Array,
        running_var: Array,
        mean: Array,
        variance: Array,
        momentum: Any,
        correction: float,
    ) -> Sequence[Array]:
        kept = 1 - momentum
        return (
            kept * running_mean + momentum * mean,
            kept * running_var + momentum * correction * variance,
        )
