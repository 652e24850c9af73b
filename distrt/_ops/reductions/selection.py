"""The (values, indices) result of `max`, `min`, `sort` and `topk`, and its gradient."""

from __future__ import annotations

from typing import NamedTuple

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Op, Result
from distrt._core.tensor import Tensor
from distrt._layout.rule import FIRST, Rule
from distrt._layout.sbp import Sbp
from distrt._layout.spec import Spec
from distrt._ops.reductions.base import with_gradient


class Selection(NamedTuple):
    """What `max`, `min`, `sort` and `topk` return along a dimension."""

    values: Tensor
    indices: Tensor


class SelectionBackward(Op):
    """Zeros of `shape`, with `values` at their distinct `indices` along `dim`.

    The operands may lack that dimension, if there is one index for it.
    """

    computes = False
    dim: int
    shape: tuple[int, ...]
    sbp: tuple[Sbp, ...]

    def infer(self, values: Spec, indices: Spec) -> Result:
        return Result(self.shape, values.dtype)

    def rule(self, values: Spec, indices: Spec) -> Rule:
        dims = range(len(self.shape))
        chosen = [None if dim == self.dim else dim for dim in dims]
        if values.ndim < len(dims):
            del chosen[self.dim]
        # Reduce the small operand, not the full-size result, if the result is to be split.
        linear = FIRST if all(entry._dim is None for entry in self.sbp) else ()
        return Rule([chosen, chosen], [dims], linear=linear, prefer=self.sbp)

    def kernel(self, ctx: KernelContext, values: Array, indices: Array) -> Array:
        xp, held = ctx.xp, ctx.box[self.dim]
        if values.ndim < len(self.shape):
            values, indices = xp.expand_dims(values, self.dim), xp.expand_dims(indices, self.dim)
        # An extra position along the dimension absorbs the values that belong to other ranks.
        shape = [size + (dim == self.dim) for dim, size in enumerate(ctx.shape)]
        out = xp.zeros(shape, values.dtype)
        is_held = (indices >= held.start) & (indices < held.stop)
        xp.put_along_axis(out, xp.where(is_held, indices - held.start, len(held)), values, self.dim)
        return out[tuple(map(slice, ctx.shape))].copy()

    def grad_values(self, grad: Tensor, indices: Tensor) -> Tensor:
        if indices.ndim == grad.ndim:
            return grad.gather(self.dim, indices)
        return grad.gather(self.dim, indices.unsqueeze(self.dim)).squeeze(self.dim)


def selected(op: str, input: Tensor, values: Tensor, indices: Tensor, dim: int) -> Selection:
    """The result of `op`, whose gradient goes to the elements of `input` that it chose."""
    shape, sbp = input._spec.shape, input._spec.layout.sbp

    def gradient(grad: Tensor, indices: Tensor) -> Tensor:
        return (
            apply(SelectionBackward, grad, indices, dim=dim, shape=shape, sbp=sbp)
            if shape
            else grad
        )

    return Selection(with_gradient(op, input, values, gradient, indices), indices)
