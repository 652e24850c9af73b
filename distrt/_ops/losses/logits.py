"""The cross-entropy of logits with class indices: its primitives, and each sample's loss.

A sample's loss is the sum over the classes of `target * (logsumexp - logit)`. The target is 1 at
the label and 0 elsewhere. Label smoothing spreads a part of that 1 evenly over all classes, and
class weights then multiply the target. The sum of a sample's target is called its mass. An ignored
sample has a target of zeros.

The logsumexp is kept in two parts: the peak, which is the greatest logit, and the total of the
exponentials after subtracting the peak. As one number, the second part would be lost in the
rounding of large logits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.autograd.backward_plan import BackwardPlan, OpNode
from distrt._core.autograd.tape import edge_to
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Bounds, Op, Result
from distrt._core.state import override, state
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._layout import dtypes, strides
from distrt._layout.dtypes import DType
from distrt._layout.rule import Rule
from distrt._layout.spec import Spec
from distrt._ops.losses.labels import (
    Labelled,
    LabelWeights,
    NllBackward,
    label_bounds,
    per_sample_layout,
)
from distrt._ops.normalization.softmaxes import is_split
from distrt._ops.reductions.base import reduce_partial
from distrt._ops.reductions.blockwise import Parts, held_blocks
from distrt._ops.reductions.sums import accurate_sum

_NAME = "cross_entropy"


class _Target:
    """The samples' targets within a range of the classes, without an array of that size."""

    def __init__(
        self,
        op: _OnLogits,
        ctx: KernelContext,
        labels: Array,
        weight: Array | None,
        held: range,
        count: int,
    ) -> None:
        xp, labels = ctx.xp, labels.astype("int64", copy=False)
        self._ctx, self._dim, self._ndim = ctx, op.dim, labels.ndim + 1
        self.is_counted = labels != op.ignore_index
        self._index, self._is_held = op._locate(ctx, labels, held)
        self._at_label = ctx.dtype.type(1 - op.smoothing)
        if weight is not None:
            self._at_label = self._at_label * weight[xp.clip(labels, 0, count - 1)]
        #: What label smoothing gives to each of the `count` classes.
        self._smoothed, self._held = None, slice(held.start, held.stop)
        if op.smoothing:
            weight = xp.ones(count, ctx.dtype) if weight is None else weight
            self._smoothed = weight * (op.smoothing / count)

    def _held_smoothed(self) -> Array:
        assert self._smoothed is not None
        return self._smoothed[self._held].reshape(-1, *[1] * (self._ndim - self._dim - 1))

    def mass(self) -> Array:
        """The sum of the target over all classes, for samples that are not ignored."""
        return self._at_label if self._smoothed is None else self._at_label + self._smoothed.sum()

    def held_mass(self) -> Array:
        xp = self._ctx.xp
        mass = xp.where(self._is_held, self._at_label, 0)
        if self._smoothed is None:
            return mass
        return xp.where(self.is_counted, mass + self._held_smoothed().sum(), 0)

    def dot(self, values: Array) -> Array:
        """The sum of the target times `values` over the classes that are held."""
        ctx = self._ctx
        result = ctx.xp.where(self._is_held, values[self._index] * self._at_label, 0)
        if self._smoothed is None:
            return result
        smoothed = accurate_sum(ctx, values * self._held_smoothed(), (self._dim,), keepdim=False)
        return ctx.xp.where(self.is_counted, result + smoothed, 0)

    def gradient(self, powers: Array, total: Array, grad: Array) -> Array:
        """The gradient of the logits, written over `powers`, which is `exp(logits - peak)`."""
        xp = self._ctx.xp
        grad = xp.where(self.is_counted, grad, 0)
        powers *= xp.expand_dims(grad * self.mass() / total, self._dim)
        powers[self._index] -= xp.where(self._is_held, grad * self._at_label, 0)
        if self._smoothed is not None:
            powers -= xp.expand_dims(grad, self._dim) * self._held_smoothed()
        return powers


class _OnLogits(Labelled):
    """An op on logits, labels and optional class weights. The class weights are never split."""

    smoothing: float
    #: For local logits that were cut from a shard: their first class, and the total class count.
    window: tuple[int, int] | None = None

    def classes(self, ctx: KernelContext, operand: int) -> tuple[range, int]:
        """The range of classes that this rank holds of `operand`, and the total class count."""
        held, spec = ctx.held(operand, self.dim), ctx.operands[operand]
        assert spec is not None
        first, count = self.window or (0, spec.shape[self.dim])
        return range(first + held.start, first + held.stop), count

    def _exponentiate(
        self, ctx: KernelContext, x: Array, peak: Array, target: _Target
    ) -> tuple[Array, Array, Array]:
        """`exp(x - peak)`, its total, and the sum of `target * (peak - x)`."""
        shifted = x - ctx.xp.expand_dims(peak, self.dim)
        distance = -target.dot(shifted)
        powers = ctx.xp.exp(shifted, out=shifted)
        return powers, accurate_sum(ctx, powers, (self.dim,), keepdim=False), distance


class CrossEntropy(_OnLogits):
    """Each sample's loss, peak and total, from logits whose classes are not split."""

    #: Adds a fourth output, the gradient of the sum of the losses. It may overwrite the logits.
    with_gradient: bool = False

    def cast(self, x: Spec, labels: Spec, weight: Spec | None) -> Sequence[DType | None]:
        return [None, None, dtypes.widened(x.dtype)]

    def infer(self, x: Spec, labels: Spec, weight: Spec | None) -> Sequence[Result]:
        results = [Result(labels.shape, dtypes.widened(x.dtype))] * 3
        return [*results, Result(x.shape, x.dtype)] if self.with_gradient else results

    def rule(self, x: Spec, labels: Spec, weight: Spec | None) -> Rule:
        samples = self._samples(x.ndim)
        logits = [None if dim == self.dim else dim for dim in range(x.ndim)]
        return Rule([logits, samples], [*[samples] * 3, *[logits] * self.with_gradient])

    def bounds(self, x: Spec, labels: Spec, weight: Spec | None) -> Sequence[Bounds]:
        return label_bounds(1, x.shape[self.dim], self.ignore_index)

    def kernel(
        self, ctx: KernelContext, x: Array, labels: Array, weight: Array | None
    ) -> Sequence[Array]:
        xp, count = ctx.xp, x.shape[self.dim]
        if x.size == 0:
            return [xp.zeros(spec.local_shape, ctx.dtype) for spec in ctx.outputs]
        target = _Target(self, ctx, labels, weight, range(count), count)
        peak = x.max(axis=self.dim)
        powers, total, distance = self._exponentiate(ctx, x, peak, target)
        losses = xp.where(target.is_counted, distance + target.mass() * xp.log(total), 0)
        if self.with_gradient:
            return losses, peak, total, target.gradient(powers, total, ctx.dtype.type(1))
        return losses, peak, total

    def grad_x(
        self, grad: Tensor, x: Tensor, labels: Tensor, weight: Tensor | None, rest: Any
    ) -> Tensor:
        if is_split(x._spec, self.dim):
            grad = convert(self.name, grad, layout=per_sample_layout(x._spec, self.dim))
        if state.grad_enabled:
            return self.differentiable_gradient(grad, x, labels, weight)
        options = {"dim": self.dim, "ignore_index": self.ignore_index, "smoothing": self.smoothing}
        return apply(CrossEntropyBackward, grad, x, labels, weight, *rest, **options)

    def differentiable_gradient(
        self, grad: Tensor, x: Tensor, labels: Tensor, weight: Tensor | None
    ) -> Tensor:
        """The gradient of the logits in tensor ops, for second derivatives."""
        dim, ignored, count = self.dim, self.ignore_index, x.shape[self.dim]
        grad = grad.masked_fill(labels.long() == ignored, 0)
        at_label = grad * (1 - self.smoothing)
        if weight is not None:
            at_label = at_label * apply(LabelWeights, labels, weight, ignore_index=ignored)
        minus_target = apply(
            NllBackward, at_label, labels, dim=dim, ignore_index=ignored, classes=count, sbp=()
        )
        if self.smoothing:
            smoothed = grad.unsqueeze(dim) * (self.smoothing / max(count, 1))
            if weight is not None:
                smoothed = smoothed * weight.reshape(count, *[1] * (x.ndim - dim - 1))
            minus_target = minus_target - smoothed
        return minus_target - x.softmax(dim, dtype=grad.dtype) * minus_target.sum(dim, keepdim=True)


class CrossEntropyBlocks(_OnLogits):
    """Reduces each block of split classes to four numbers per sample, for `combine_blocks`.

    They are the block's sum of `target * (peak - logit)`, its peak, its total and its mass. The
    peak is never minus infinity, so a block that is empty or wholly masked has a total of zero.
    """

    parts: Parts = (1,)

    def cast(self, x: Spec, labels: Spec, weight: Spec | None) -> Sequence[DType | None]:
        return [None, None, dtypes.widened(x.dtype)]

    def infer(self, x: Spec, labels: Spec, weight: Spec | None) -> Sequence[Result]:
        shape = list(x.shape)
        shape[self.dim] = math.prod(self.parts)
        return [Result(shape, dtypes.widened(x.dtype))] * 4

    def rule(self, x: Spec, labels: Spec, weight: Spec | None) -> Rule:
        dims = range(x.ndim)
        return Rule([dims, self._samples(x.ndim)], [dims] * 4, cut_as={self.dim: self.parts})

    def bounds(self, x: Spec, labels: Spec, weight: Spec | None) -> Sequence[Bounds]:
        return label_bounds(1, x.shape[self.dim], self.ignore_index)

    def kernel(
        self, ctx: KernelContext, x: Array, labels: Array, weight: Array | None
    ) -> Sequence[Array]:
        xp, lowest, (held, count) = ctx.xp, np.finfo(ctx.dtype).min, self.classes(ctx, 0)
        before = (slice(None),) * self.dim
        outputs = [xp.full(ctx.shape, empty, ctx.dtype) for empty in (0, lowest, 0, 0)]
        for position, (_, piece) in enumerate(held_blocks(ctx, self.dim, self.parts)):
            block = x[(*before, piece)]
            if block.size == 0:
                continue
            target = _Target(self, ctx, labels, weight, held[piece], count)
            peak = xp.maximum(block.max(axis=self.dim), lowest)
            _, total, distance = self._exponentiate(ctx, block, peak, target)
            for output, value in zip(
                outputs, (distance, peak, total, target.held_mass()), strict=True
            ):
                output[(*before, position)] = value
        return outputs


class CrossEntropyBackward(_OnLogits):
    """The gradient of the logits, with its dimensions in their memory order."""

    def cast(self, grad: Spec, x: Spec, *_: Spec | None) -> Sequence[DType | None]:
        return [None, None, None, dtypes.widened(x.dtype), None, None]

    def infer(self, grad: Spec, x: Spec, *_: Spec | None) -> Result:
        return Result(x.shape, x.dtype, strides.following(x.shape, [x.strides]))

    def rule(self, grad: Spec, x: Spec, *_: Spec | None) -> Rule:
        samples, logits = self._samples(x.ndim), range(x.ndim)
        return Rule([samples, logits, samples, [None], samples, samples], [logits])

    def kernel(
        self,
        ctx: KernelContext,
        grad: Array,
        x: Array,
        labels: Array,
        weight: Array | None,
        peak: Array,
        total: Array,
    ) -> Array:
        xp = ctx.xp
        if x.size == 0:
            return xp.zeros(ctx.shape, ctx.dtype)
        target = _Target(self, ctx, labels, weight, *self.classes(ctx, 1))
        shifted = x - xp.expand_dims(peak, self.dim)
        return target.gradient(xp.exp(shifted, out=shifted), total, grad)


def combine_blocks(op: str, blocks: Sequence[Tensor], dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs of `CrossEntropy` from those of `CrossEntropyBlocks`."""
    distances, peaks, totals, masses = blocks
    with override(autocast=()):
        peak = peaks.amax(dim, keepdim=True)
        gaps = peak - peaks
        total = reduce_partial(op, (totals * (-gaps).exp()).sum(dim, keepdim=True))
        # A block without mass adds nothing, even where the logsumexp is not finite.
        shares = distances + (masses * (gaps + total.log())).masked_fill(masses == 0, 0)
        return reduce_partial(op, shares.sum(dim)), peak.squeeze(dim), total.squeeze(dim)


def outputs_for_split_classes(
    op: str, x: Tensor, labels: Tensor, weight: Tensor | None, *, dim: int, **options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs of `CrossEntropy`, without a gradient."""
    parts = x._spec.layout.parts(dim)
    blocks = apply(CrossEntropyBlocks, x, labels, weight, dim=dim, parts=parts, **options)
    return combine_blocks(op, blocks, dim)


def record_as(op: Op, operands: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> None:
    """Give `outputs`, which were computed in several steps, the gradient of `op(*operands)`."""
    edges = [None if operand is None else edge_to(operand) for operand in operands]
    if state.grad_enabled and any(edges):
        specs = [None if operand is None else operand._spec.computed for operand in operands]
        backward_plan = BackwardPlan(op, specs, tuple(edge is not None for edge in edges))
        outputs[0]._node = OpNode(backward_plan, edges, operands, outputs)


def sample_losses(
    x: Tensor, labels: Tensor, weight: Tensor | None, dim: int, ignore_index: int, smoothing: float
) -> Tensor:
    """Each sample's loss. If the classes are split, only values per sample move between ranks."""
    options: dict[str, Any] = {"dim": dim, "ignore_index": ignore_index, "smoothing": smoothing}
    if not is_split(x._spec, dim):
        return apply(CrossEntropy, x, labels, weight, **options)[0]
    x, weight = reduce_partial(_NAME, x), whole(_NAME, weight)
    outputs = outputs_for_split_classes(_NAME, x, labels, weight, **options)
    record_as(CrossEntropy(**options), (x, labels, weight), outputs)
    return outputs[0]


def whole(op: str, weight: Tensor | None) -> Tensor | None:
    """Replicate the class weights now, so that backward need not move them again."""
    return None if weight is None else convert(op, weight, layout=weight._spec.layout.replicated())
