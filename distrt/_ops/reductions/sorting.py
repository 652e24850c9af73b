"""Sorting. It is always stable, so that ties come out the same on every layout."""

from __future__ import annotations

import math
from collections.abc import Sequence

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Op, Result
from distrt._core.tensor import Tensor
from distrt._layout import dtypes
from distrt._layout.boxes import nested_pieces
from distrt._layout.rule import Rule
from distrt._layout.spec import Spec
from distrt._ops.arguments import flag, integer, numpy_keywords
from distrt._ops.reductions.base import one_dim
from distrt._ops.reductions.blockwise import Parts, gathered, held_blocks
from distrt._ops.reductions.selection import Selection, selected


class Sort(Op):
    """The first `k` values of each block of `dim` in sorted order, and their indices.

    NaN counts as the largest value. If there are `labels`, they stand in for the indices.
    """

    waits_for_device = True

    dim: int
    k: int
    descending: bool
    parts: Parts

    def infer(self, x: Spec, labels: Spec | None) -> Sequence[Result]:
        shape = list(x.shape)
        shape[self.dim] = self.k * math.prod(self.parts)
        return Result(shape, x.dtype), Result(shape, dtypes.int64)

    def rule(self, x: Spec, labels: Spec | None) -> Rule:
        dims = range(x.ndim)
        return Rule([dims, dims], [dims, dims], cut_as={self.dim: self.parts})

    def kernel(self, ctx: KernelContext, x: Array, labels: Array | None) -> tuple[Array, Array]:
        xp, before = ctx.xp, (slice(None),) * self.dim
        orders = [
            self._order(ctx, x[(*before, piece)]) + (piece.start or 0)
            for _, piece in held_blocks(ctx, self.dim, self.parts)
        ]
        order = orders[0] if len(orders) == 1 else xp.concatenate(orders, axis=self.dim)
        values = xp.take_along_axis(x, order, self.dim)
        if labels is None:
            return values, order + ctx.held(0, self.dim).start
        return values, xp.take_along_axis(labels, order, self.dim)

    def _order(self, ctx: KernelContext, block: Array) -> Array:
        xp, first = ctx.xp, (*[slice(None)] * self.dim, slice(self.k))
        if not self.descending:
            return xp.argsort(block, axis=self.dim, kind="stable")[first]
        # Sorting the reversed block and reading that backwards keeps ties in their order.
        reversed_order = xp.argsort(xp.flip(block, self.dim), axis=self.dim, kind="stable")
        return block.shape[self.dim] - 1 - xp.flip(reversed_order, self.dim)[first]


def _first_sorted(op: str, input: Tensor, k: int | None, dim: int, descending: bool) -> Selection:
    dims, descending = one_dim(op, input, dim), flag(op, "the direction", descending)
    size = input._spec.shape[dims[0]] if dims else 1
    k = size if k is None else k
    if not 0 <= k <= size:
        raise RuntimeError(
            f"{op}: k is {k}, but dimension {dim} of the shape {input._spec.shape} has {size} "
            "elements."
        )
    if not dims:
        return Selection(input.clone(), input.new_zeros((), dtype=dtypes.int64))
    (dim,) = dims
    candidates, labels = input, None
    parts = input._spec.layout.parts(dim)
    # Take each rank's top k first. If a block is shorter than k, that would save almost nothing.
    if parts and k < size and k <= min(map(len, nested_pieces(size, parts))):
        best = apply(Sort, input, None, dim=dim, k=k, descending=descending, parts=parts)
        candidates, labels = (gathered(op, each, dims) for each in best)
    values, indices = apply(Sort, candidates, labels, dim=dim, k=k, descending=descending, parts=())
    return selected(op, input, values, indices, dim)


@numpy_keywords
def sort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = False
) -> Selection:
    """The sorted `values` along `dim`, and their `indices`. Ties always keep their order.

    >>> flow.tensor([5, 1, 3]).sort().values.tolist()
    [1, 3, 5]
    """
    return _first_sorted("sort", input, None, dim, descending)


@numpy_keywords
def argsort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Tensor:
    """The indices that sort along `dim`. Ties always keep their order.

    >>> flow.tensor([5, 1, 3]).argsort().tolist()
    [1, 2, 0]
    """
    return _first_sorted("argsort", input, None, dim, descending).indices


@numpy_keywords
def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Selection:
    """The `k` largest `values` along `dim`, or the smallest, and their `indices`, always in order.

    Of a split dimension, only each rank's `k` best move.

    >>> flow.tensor([5, 1, 3]).topk(2).indices.tolist()
    [0, 2]
    """
    return _first_sorted("topk", input, integer("topk", "k", k), dim, largest)


@numpy_keywords
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Selection:
    """The `k`th smallest `values` along `dim`, counted from 1, and their `indices`.

    >>> flow.tensor([5, 1, 3]).kthvalue(2).values.item()
    3
    """
    if (k := integer("kthvalue", "k", k)) < 1:
        raise RuntimeError(f"kthvalue: k must be at least 1, not {k}.")
    smallest = _first_sorted("kthvalue", input, k, dim, descending=False)
    if not input.ndim:
        return smallest
    last = (each.narrow(dim, k - 1, 1) if keepdim else each.select(dim, k - 1) for each in smallest)
    return Selection(*(each.clone() for each in last))


class SortMethods:
    kthvalue = kthvalue
    sort = sort
    argsort = argsort
    topk = topk
