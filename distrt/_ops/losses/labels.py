"""The ops of the losses whose targets are class indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Bounds, Op, Result
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._layout import dtypes
from distrt._layout.layout import Layout
from distrt._layout.rule import FIRST, Rule
from distrt._layout.sbp import B, Sbp, split
from distrt._layout.spec import Spec


def per_sample_layout(scores: Spec, dim: int) -> Layout:
    """The layout of one value per sample, split as the samples of `scores` are."""
    dims = [entry._dim for entry in scores.layout.sbp]
    sbp = [B if d is None or d == dim else split(d - (d > dim)) for d in dims]
    return scores.layout.with_sbp(sbp)


def label_bounds(operand: int, classes: int, ignore_index: int) -> Sequence[Bounds]:
    """The check that each label in an operand is a class, or is ignored."""
    message = (
        f"target {{}} is out of bounds. There are {classes} classes, and ignore_index is "
        f"{ignore_index}."
    )
    return [Bounds(operand, range(classes), message, ignore_index)]


class Labelled(Op):
    """An op on scores and on labels, which have the scores' shape without the classes."""

    #: The dimension of the classes.
    dim: int
    ignore_index: int

    def _samples(self, ndim: int) -> list[int]:
        return [dim for dim in range(ndim) if dim != self.dim]

    def _locate(self, ctx: KernelContext, labels: Array, classes: range) -> tuple[Any, Array]:
        """The index of each label in a shard that holds `classes`, and which labels count there.

        A label that does not count points at the first class.
        """
        xp, labels = ctx.xp, labels.astype("int64", copy=False)
        counts = (labels != self.ignore_index) & (labels >= classes.start) & (labels < classes.stop)
        index = list(xp.ix_(*map(xp.arange, labels.shape)))
        index.insert(self.dim, xp.where(counts, labels - classes.start, 0))
        return tuple(index), counts


class Nll(Labelled):
    """Minus each sample's score at its label, or zero where that is ignored."""

    def infer(self, x: Spec, labels: Spec) -> Result:
        return Result(labels.shape, dtypes.widened(x.dtype))

    def rule(self, x: Spec, labels: Spec) -> Rule:
        samples = self._samples(x.ndim)
        return Rule([range(x.ndim), samples], [samples], linear=FIRST)

    def bounds(self, x: Spec, labels: Spec) -> Sequence[Bounds]:
        return label_bounds(1, x.shape[self.dim], self.ignore_index)

    def kernel(self, ctx: KernelContext, x: Array, labels: Array) -> Array:
        if x.size == 0:
            return ctx.xp.zeros(ctx.shape, ctx.dtype)
        index, counts = self._locate(ctx, labels, ctx.held(0, self.dim))
        return ctx.xp.where(counts, -x[index], 0)

    def grad_x(self, grad: Tensor, labels: Tensor, specs: Sequence[Spec]) -> Tensor:
        x = specs[0]
        if x.layout.parts(self.dim):
            # Move the small gradient now. Otherwise the full-size result would have to move.
            grad = convert(self.name, grad, layout=per_sample_layout(x, self.dim))
        return apply(
            NllBackward, grad, labels, classes=x.shape[self.dim], sbp=x.layout.sbp, **vars(self)
        )


class NllBackward(Labelled):
    """Zeros, with minus each sample's `grad` at its label."""

    classes: int
    #: The sbp of the scores.
    sbp: tuple[Sbp, ...]

    def infer(self, grad: Spec, labels: Spec) -> Result:
        shape = list(labels.shape)
        shape.insert(self.dim, self.classes)
        return Result(shape, grad.dtype)

    def rule(self, grad: Spec, labels: Spec) -> Rule:
        samples = self._samples(labels.ndim + 1)
        return Rule([samples, samples], [range(labels.ndim + 1)], linear=FIRST, prefer=self.sbp)

    def kernel(self, ctx: KernelContext, grad: Array, labels: Array) -> Array:
        result = ctx.xp.zeros(ctx.shape, ctx.dtype)
        if result.size:
            index, counts = self._locate(ctx, labels, ctx.box[self.dim])
            result[index] = ctx.xp.where(counts, -grad, 0)
        return result

    def grad_grad(self, grad: Tensor, labels: Tensor) -> Tensor:
        return apply(Nll, grad, labels, dim=self.dim, ignore_index=self.ignore_index)


class LabelWeights(Op):
    """The weight of each sample's class, or zero where its label is ignored."""

    ignore_index: int

    def infer(self, labels: Spec, weight: Spec) -> Result:
        return Result(labels.shape, dtypes.widened(weight.dtype))

    def rule(self, labels: Spec, weight: Spec) -> Rule:
        return Rule([range(labels.ndim)], [range(labels.ndim)])

    def kernel(self, ctx: KernelContext, labels: Array, weight: Array) -> Array:
        xp, labels = ctx.xp, labels.astype("int64", copy=False)
        if weight.size == 0:
            return xp.zeros(ctx.shape, ctx.dtype)
        found = weight[xp.clip(labels, 0, weight.size - 1)]
        return xp.where(labels != self.ignore_index, found, 0)
