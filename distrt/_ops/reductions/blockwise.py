"""Reductions such as max and prod, whose result cannot be left as a partial sum.

Over a split dimension they take two steps. Each rank first reduces its own *block*, which is its
piece of that dimension, to one element. The ranks then gather those few elements and reduce them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._backends.fusion.primitives import Primitive
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Op, Result
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._layout import dtypes
from distrt._layout.boxes import nested_pieces
from distrt._layout.dtypes import DType
from distrt._layout.rule import Rule
from distrt._layout.sbp import B
from distrt._layout.spec import Spec
from distrt._ops.reductions.base import Reduction
from distrt._ops.reductions.sums import accurate_sum, row_reduction

#: The name of the array method that reduces.
Kind = Literal["max", "min", "prod", "sum"]
#: The sizes of the mesh axes that cut one dimension into blocks: see `Layout.parts`.
Parts = tuple[int, ...]


def held_blocks(ctx: KernelContext, dim: int, parts: Parts) -> list[tuple[int, slice]]:
    """The blocks of the first operand on this rank, as (block number, slice of the shard).

    `Rule.cut_as` ensures that this is either one block or all of them. Empty blocks are not told
    apart.
    """
    spec = ctx.operands[0]
    assert spec is not None
    pieces = nested_pieces(spec.shape[dim], parts)
    if spec.layout.parts(dim):
        return [(pieces.index(ctx.held(0, dim)), slice(None))]
    return [(number, slice(piece.start, piece.stop)) for number, piece in enumerate(pieces)]


def _identity(kind: Kind, dtype: DType) -> float:
    """The identity element of the reduction, which is its result for no elements."""
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    if dtype.is_floating_point:
        return -math.inf if kind == "max" else math.inf
    if dtype is dtypes.bool_:
        return kind == "min"
    limits = np.iinfo(dtype._numpy)
    return int(limits.min if kind == "max" else limits.max)


def _reduce(
    ctx: KernelContext, kind: Kind, x: Array, dims: tuple[int, ...], keepdim: bool
) -> Array:
    if not x.size:
        sizes = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
        shape = sizes if keepdim else ctx.shape
        return ctx.xp.full(shape, _identity(kind, ctx.outputs[0].dtype), ctx.dtype)
    if kind == "sum":
        return accurate_sum(ctx, x, dims, keepdim)
    return getattr(x, kind)(axis=dims, keepdims=keepdim)


class Reduce(Reduction):
    """Reduces dimensions that are not split."""

    kind: Kind

    def infer(self, x: Spec) -> Result:
        return Result(self.reduced_shape(x), x.dtype)

    def rule(self, x: Spec) -> Rule:
        operand = [None if dim in self.dims else dim for dim in range(x.ndim)]
        return Rule([operand], [self.kept(x.ndim)])

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        return _reduce(ctx, self.kind, x, self.dims, self.keepdim)

    def primitive(self, ctx: KernelContext, numbers: Mapping[int, Any]) -> Primitive | None:
        is_float = ctx.outputs[0].dtype.is_floating_point
        if not is_float or self.kind not in ("max", "min"):
            return None
        return row_reduction(ctx, self.kind, self.dims)


class ReduceBlocks(Op):
    """Reduces each block of `dims` to one element, so the result is split like the operand."""

    kind: Kind
    dims: tuple[int, ...]
    #: One for each of `dims`.
    parts: tuple[Parts, ...]

    def infer(self, x: Spec) -> Result:
        counts = dict(zip(self.dims, map(math.prod, self.parts), strict=True))
        return Result([counts.get(dim, size) for dim, size in enumerate(x.shape)], x.dtype)

    def rule(self, x: Spec) -> Rule:
        dims = range(x.ndim)
        return Rule([dims], [dims], cut_as=dict(zip(self.dims, self.parts, strict=True)))

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        out = ctx.xp.empty(ctx.shape, ctx.dtype)
        blocks = [held_blocks(ctx, *cut) for cut in zip(self.dims, self.parts, strict=True)]
        source, target = [slice(None)] * x.ndim, [slice(None)] * x.ndim
        for block in itertools.product(*map(enumerate, blocks)):
            for dim, (position, (_, piece)) in zip(self.dims, block, strict=True):
                source[dim], target[dim] = piece, slice(position, position + 1)
            out[tuple(target)] = _reduce(ctx, self.kind, x[tuple(source)], self.dims, True)
        return out


def is_split_along(input: Tensor, dims: Sequence[int]) -> bool:
    return any(entry._dim in dims for entry in input._spec.layout.sbp)


def gathered(op: str, blocks: Tensor, dims: Sequence[int]) -> Tensor:
    """All-gather the blocks' small results along `dims`. Other splits are kept."""
    layout = blocks._spec.layout
    whole = [B if entry._dim in dims else entry for entry in layout.sbp]
    return convert(op, blocks, layout=layout.with_sbp(whole))


def reduce_blocks(op: str, kind: Kind, input: Tensor, dims: tuple[int, ...]) -> Tensor:
    """One result for each block into which `input`'s layout cuts `dims`. Not differentiable."""
    parts = tuple(map(input._spec.layout.parts, dims))
    return gathered(op, apply(ReduceBlocks, input, kind=kind, dims=dims, parts=parts), dims)


def reduce_dims(op: str, kind: Kind, input: Tensor, dims: tuple[int, ...], keepdim: bool) -> Tensor:
    """Reduce exactly `dims`, which may be empty, without moving `input`. Not differentiable."""
    if is_split_along(input, dims):
        input = reduce_blocks(op, kind, input, dims)
    return apply(Reduce, input, dims=dims, keepdim=keepdim, kind=kind)
