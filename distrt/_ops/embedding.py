"""Embedding lookup. A split table is never gathered, and neither is its gradient."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Bounds, Op, Result
from distrt._core.state import override
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._layout import dtypes
from distrt._layout.rule import FIRST, Rule
from distrt._layout.sbp import B, split
from distrt._layout.spec import Spec
from distrt._ops.arguments import tensor_argument
from distrt._ops.indexing.arrays import UnsafeIndex, index_argument
from distrt._ops.indexing.kernels import store, take
from distrt._ops.reductions.base import with_gradient

__all__ = ["embedding"]


class Embedding(Op):
    computes = False
    padding_idx: int | None

    def infer(self, weight: Spec, ids: Spec) -> Result:
        return Result((*ids.shape, weight.shape[1]), weight.dtype)

    def rule(self, weight: Spec, ids: Spec) -> Rule:
        return Rule.parse("vf,...->...f", 2, ids.ndim, linear=FIRST)

    def bounds(self, weight: Spec, ids: Spec) -> Sequence[Bounds]:
        rows = weight.shape[0]
        return [Bounds(1, range(rows), f"index {{}} is out of range for a table of {rows} rows.")]

    def kernel(self, ctx: KernelContext, weight: Array, ids: Array) -> Array:
        return take(ctx, weight, 0, [ids])

    def grad_weight(self, grad: Tensor, ids: Tensor, specs: Sequence[Spec]) -> Tensor:
        table = specs[0]
        # Along a mesh axis that splits the table, `grad` must have this sbp. Otherwise each rank
        # would make a gradient as large as the whole table.
        wanted = {split(0): B, split(1): split(grad.ndim - 1)}
        pairs = zip(table.layout.sbp, grad._spec.layout.sbp, strict=True)
        layout = grad._spec.layout.with_sbp([wanted.get(entry, own) for entry, own in pairs])
        grad = convert("embedding_backward", grad, layout=layout)
        return apply(EmbeddingBackward, grad, ids, like=table, padding_idx=self.padding_idx)


class EmbeddingBackward(Op):
    """The gradient of the table `like`. Half precision gives float32."""

    like: Spec
    padding_idx: int | None

    def infer(self, rows: Spec, ids: Spec) -> Result:
        return Result(self.like.shape, dtypes.widened(rows.dtype))

    def rule(self, rows: Spec, ids: Spec) -> Rule:
        sbp = self.like.layout.sbp
        return Rule.parse("...f,...->vf", rows.ndim, ids.ndim, linear=FIRST, prefer=sbp)

    def kernel(self, ctx: KernelContext, rows: Array, ids: Array) -> Array:
        table = store(ctx, ctx.xp.zeros(ctx.shape, ctx.dtype), 0, [ids], rows, adds=True)
        if self.padding_idx is not None and self.padding_idx in ctx.box[0]:
            table[self.padding_idx - ctx.box[0].start] = 0
        return table

    def grad_rows(self, grad: Tensor, ids: Tensor) -> Tensor:
        rows: Tensor = apply(UnsafeIndex, grad, ids, dim=0)
        if self.padding_idx is None:
            return rows
        return rows.masked_fill((ids == self.padding_idx).unsqueeze(-1), 0)


def _occurrences(ids: Tensor, rows: int) -> Tensor:
    """How often `ids` names each row."""
    flat = ids.flatten()
    return flat.new_zeros(rows).index_add(0, flat, flat.new_ones(flat.shape))


def _renormalize(weight: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> None:
    """Scale the rows that `ids` names down to `max_norm`, in place."""
    with override(grad_enabled=False, autocast=()):
        is_named = _occurrences(ids, len(weight)).unsqueeze(1) > 0
        norms = weight.norm(norm_type, 1, keepdim=True)
        weight.mul_((max_norm / (norms + 1e-7)).where(is_named & (norms > max_norm), 1))


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` that `input` names. The row `padding_idx` gets no gradient.

    A table that is split by rows gives a partial sum, and one split by columns a split result. With
    the former, sequences of ids that are split by position give a result that is split so too.
    `max_norm` shortens the named rows of `weight` itself. The gradient is dense even with `sparse`.

    >>> table = flow.tensor([[0.0, 1.0], [2.0, 3.0]])
    >>> flow.nn.functional.embedding(flow.tensor([1, 1, 0]), table).tolist()
    [[2.0, 3.0], [2.0, 3.0], [0.0, 1.0]]
    """
    table, ids = tensor_argument("embedding", weight, "weight")._spec.computed, input
    index_argument("embedding", ids)
    if table.ndim != 2:
        raise RuntimeError(f"embedding: weight must be 2-D, not of shape {table.shape}.")
    if padding_idx is not None:
        rows = table.shape[0]
        if not -rows <= padding_idx < rows:
            raise AssertionError(f"embedding: padding_idx {padding_idx} is not one of {rows} rows.")
        padding_idx = int(padding_idx % rows)
    layout = ids._spec.layout
    if layout.placement is not None and layout.placement == table.layout.placement:
        # Gather the ids and not the table, even if the table has fewer bytes.
        pairs = zip(table.layout.sbp, layout.sbp, strict=True)
        sbp = [own if entry._dim is None else B for entry, own in pairs]
        ids = convert("embedding", ids, layout=layout.with_sbp(sbp))
    if max_norm is not None:
        _renormalize(weight, ids, max_norm, norm_type)
    out: Tensor = apply(Embedding, weight, ids, padding_idx=padding_idx)
    triples = zip(table.layout.sbp, layout.sbp, out._spec.layout.sbp, strict=True)
    sbp = [given if held._dim == 0 and given._dim else own for held, given, own in triples]
    out = convert("embedding", out, layout=out._spec.layout.with_sbp(sbp))
    if not (scale_grad_by_freq and out.requires_grad):
        return out
    counts = _occurrences(ids, table.shape[0])[ids].unsqueeze(-1)
    return with_gradient("embedding", out, out.detach(), operator.truediv, counts)
