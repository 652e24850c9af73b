"""The ops of scaled dot-product attention, with their plain formulas."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from distrt._backends import Array
from distrt._backends.attention import keys_seen_by_first_query, sum_over_queries, times_shared
from distrt._backends.context import KernelContext
from distrt._core.autograd.tape import Gradients
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Autocast, Op, Result, Source
from distrt._core.random import Key
from distrt._core.state import state
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._layout import dtypes, strides
from distrt._layout.rule import Factors, Rule
from distrt._layout.sbp import B
from distrt._layout.spec import Spec, make_spec
from distrt._ops.creation.filled import filled
from distrt._ops.creation.philox import draw_shard

NAME = "scaled_dot_product_attention"


class AttentionOp(Op):
    """Base class of attention and its backward.

    The first operands are the query, the key, the value, the mask and `keep`. The first three have
    the same batch dimensions, except that the key and the value may have fewer heads (dimension
    -3), each for a group of query heads. `keep` is the dropout mask, or None without dropout. The
    batch dimensions and the queries may be split.
    """

    scale: float
    is_causal: bool
    #: With `is_causal`, query i sees the keys from 0 to i + diagonal.
    diagonal: int
    dropout_p: float
    #: Whether the keys are only a block of those that the softmax is over, as in ring attention.
    is_block: bool = dataclasses.field(default=False, kw_only=True)

    @property
    def keep_scale(self) -> float:
        return 1 / (1 - self.dropout_p) if self.dropout_p < 1 else 0.0

    def _factors(self, query: Spec, key: Spec, mask: Spec | None) -> list[Factors]:
        """The factors of the first five operands. The scores and the output have the query's."""
        batch = range(query.ndim - 2)
        rows, whole = [*batch, "queries", None], [*batch, None, None]
        if query.shape[:-2] != key.shape[:-2] and key.shape[-3] == 1:
            # Every rank needs the one key head, however the query heads are split.
            whole[-3] = None
        return [rows, whole, whole, rows[query.ndim - (mask.ndim if mask else 0) :], rows]

    def _scores(self, ctx: KernelContext, scaled_query: Array, key: Array, mask: Array) -> Array:
        xp = ctx.xp
        scores = _pairs(ctx, scaled_query, key)
        zero, lowest = ctx.dtype.type(0), ctx.dtype.type(-math.inf)
        if self.is_causal:
            seen = xp.arange(scores.shape[-2]) + keys_seen_by_first_query(self, ctx)
            scores += xp.where(xp.arange(scores.shape[-1]) < seen[:, None], zero, lowest)
        if mask is not None:
            scores += xp.where(mask, zero, lowest) if mask.dtype == bool else mask
        return scores

    def _composed_gradients(
        self,
        grad: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        keep: Tensor | None,
    ) -> Gradients:
        wide = dtypes.widened(query.dtype)
        grad, query, key, value = (convert(NAME, x, wide) for x in (grad, query, key, value))
        is_grouped, shared = query.shape[:-2] != key.shape[:-2], key.shape[:-2]
        if is_grouped:
            key, value = (repeat_heads(x, query.shape[-3]) for x in (key, value))
        weights = self._composed_weights(query, key, mask)
        kept = weights if keep is None else weights * keep * self.keep_scale
        products = kept * (grad @ value.transpose(-1, -2))
        of_scores = products - weights * products.sum(-1, keepdim=True)
        of_key = of_scores.transpose(-1, -2) @ query * self.scale
        of_value = kept.transpose(-1, -2) @ grad
        if is_grouped:
            groups = shared[-1], query.shape[-3] // shared[-1]
            of_key, of_value = (x.unflatten(-3, groups).sum(-3) for x in (of_key, of_value))
        return of_scores @ key * self.scale, of_key, of_value, of_scores, None

    def _composed_weights(self, query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
        """The attention weights, from differentiable ops. They are 0 if a query sees no key."""
        scores = (query * self.scale) @ key.transpose(-1, -2)
        if self.is_causal:
            spec = make_spec(scores.shape[-2:], dtypes.bool_, scores._spec.layout.replicated())
            scores = scores.masked_fill(filled(spec, True).triu(self.diagonal + 1), -math.inf)
        if mask is not None:
            scores = scores.where(mask, -math.inf) if mask.dtype is dtypes.bool_ else scores + mask
        elif self.diagonal >= 0:
            return scores.softmax(-1)
        blind = (scores == -math.inf).all(-1, keepdim=True)
        return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)


class Attention(AttentionOp):
    """Gives the output, and the logsumexp of each query's scores: zero if it sees no key.

    With `is_block` a third output has each query's sum of exp(score - logsumexp). It is zero if the
    query sees no key, and otherwise one, unless huge scores have left the logsumexp rounded.
    """

    name = NAME
    autocast = Autocast.LOW

    def infer(
        self, query: Spec, key: Spec, value: Spec, mask: Spec | None, keep: Spec | None
    ) -> Sequence[Result]:
        _check_dtypes(query, key, value, mask)
        shape = (*query.shape[:-1], value.shape[-1])
        # PyTorch's output has the query's memory order only in its fused, 4-D kernels.
        follows = query.ndim == 4 and query.strides[-1] == 1
        steps = strides.following(shape, [query.strides]) if follows else None
        per_query = Result(shape[:-1], dtypes.widened(query.dtype))
        return Result(shape, query.dtype, steps), *[per_query] * (1 + self.is_block)

    def rule(
        self, query: Spec, key: Spec, value: Spec, mask: Spec | None, keep: Spec | None
    ) -> Rule:
        factors = self._factors(query, key, mask)
        return Rule(factors, [factors[0], factors[0][:-1]])

    def kernel(
        self, ctx: KernelContext, query: Array, key: Array, value: Array, mask: Array, keep: Array
    ) -> Sequence[Array]:
        xp = ctx.xp
        if key.shape[-2] == 0:
            return xp.zeros(ctx.shape, ctx.dtype), xp.zeros(ctx.shape[:-1], ctx.dtype)
        weights = self._scores(ctx, query * self.scale, key, mask)
        peak = weights.max(axis=-1, keepdims=True)
        peak = xp.where(peak == -math.inf, 0, peak)
        weights -= peak
        total = xp.exp(weights, out=weights).sum(axis=-1, keepdims=True)
        divisor = _one_if_zero(ctx, total)
        if keep is not None:
            weights *= keep
        # Normalise the output and not the weights, because the output is smaller.
        out = times_shared(ctx, weights, value, _empty_output(ctx, 0))
        out *= self.keep_scale / divisor
        logsumexp = peak + xp.log(divisor)
        if self.is_block:
            return out, logsumexp[..., 0], (total * xp.exp(peak - logsumexp))[..., 0]
        return out, logsumexp[..., 0]

    def grads(
        self,
        grad: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        keep: Tensor | None,
        out: Any,
        needs: Sequence[bool],
    ) -> Gradients:
        if state.grad_enabled:
            return self._composed_gradients(grad, query, key, value, mask, keep)
        operands = (query, key, value, mask, keep, grad, *out)
        grads = apply(AttentionBackward, *operands, **vars(self), of_mask=needs[3])
        return (*grads[:3], grads[3] if needs[3] else None, None)


class AttentionBackward(AttentionOp):
    """The gradients of the query, the key and the value. It computes the weights again."""

    #: Whether to add a fourth output: the gradient of the scores, and so of an additive mask.
    of_mask: bool

    def infer(self, query: Spec, key: Spec, value: Spec, *_: Spec | None) -> Sequence[Result]:
        results = [
            Result(x.shape, x.dtype, strides.following(x.shape, [x.strides]))
            for x in (query, key, value)
        ]
        scores = Result((*query.shape[:-1], key.shape[-2]), dtypes.widened(query.dtype))
        return [*results, scores] if self.of_mask else results

    def rule(self, query: Spec, key: Spec, value: Spec, mask: Spec | None, *_: Spec | None) -> Rule:
        factors = self._factors(query, key, mask)
        rows = factors[0]
        outputs = [*factors[:3], rows] if self.of_mask else factors[:3]
        return Rule([*factors, rows, rows, rows[:-1]], outputs)

    def kernel(
        self,
        ctx: KernelContext,
        query: Array,
        key: Array,
        value: Array,
        mask: Array,
        keep: Array,
        grad: Array,
        out: Array,
        logsumexp: Array,
    ) -> Sequence[Array]:
        xp, query = ctx.xp, query * self.scale
        weights = self._scores(ctx, query, key, mask)
        weights -= logsumexp[..., None]
        xp.exp(weights, out=weights)
        # Renormalise, because huge mask values round the logsumexp and the sum is then not one.
        grad = grad / (1 if self.is_block else _one_if_zero(ctx, weights.sum(-1, keepdims=True)))
        expected = xp.einsum("...i,...i->...", grad, out)[..., None]
        if keep is not None:
            grad *= self.keep_scale

        of_scores = _pairs(ctx, grad, value)
        if keep is not None:
            of_scores *= keep
        of_scores -= expected
        of_scores *= weights
        if keep is not None:
            weights *= keep

        of_query = times_shared(ctx, of_scores, key, _empty_output(ctx, 0))
        of_query *= self.scale
        of_key = sum_over_queries(ctx, of_scores, query, _empty_output(ctx, 1))
        of_value = sum_over_queries(ctx, weights, grad, _empty_output(ctx, 2))
        grads = [of_query, of_key, of_value]
        return [*grads, of_scores] if self.of_mask else grads


class AttentionDropoutMask(Source):
    """Attention's dropout mask: true where `dropout` with the same random key keeps an element."""

    def kernel(self, ctx: KernelContext, seed: int, draw: int, p: float) -> Array:
        last_dropped = math.ceil(p * 2**32) - 1
        key = Key(seed, draw)
        return draw_shard(ctx, self.spec, key, "bool", lambda bits: bits.words() > last_dropped)


def dropout_mask_spec(query: Spec, key: Spec) -> Spec:
    """The spec of the dropout mask: one bool per attention weight, split like the query."""
    sbp = [B if entry._dim in (None, query.ndim - 1) else entry for entry in query.layout.sbp]
    return make_spec((*query.shape[:-1], key.shape[-2]), dtypes.bool_, query.layout.with_sbp(sbp))


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """`x` with each of its heads repeated, so that it has `heads` of them."""
    *batch, own, length, width = x._spec.shape
    if own == heads:
        return x
    grouped = x.unsqueeze(-3).expand(*batch, own, heads // own, length, width)
    return grouped.reshape(*batch, heads, length, width)


def _pairs(ctx: KernelContext, rows: Array, shared: Array) -> Array:
    """The dot product of each query's row with each key's row."""
    out = ctx.xp.empty((*rows.shape[:-1], shared.shape[-2]), ctx.dtype)
    return times_shared(ctx, rows, shared.swapaxes(-1, -2), out)


def _one_if_zero(ctx: KernelContext, total: Array) -> Array:
    return ctx.xp.where(total == 0, 1, total)


def _empty_output(ctx: KernelContext, index: int) -> Array:
    """A shard whose memory order is that of the output's strides, so that reshaping it is free."""
    spec = ctx.outputs[index]
    assert spec.local_shape is not None
    order = sorted(range(spec.ndim), key=lambda dim: -spec.strides[dim])
    memory = ctx.xp.empty([spec.local_shape[dim] for dim in order], ctx.dtype)
    return memory.transpose([order.index(dim) for dim in range(spec.ndim)])


def _check_dtypes(query: Spec, key: Spec, value: Spec, mask: Spec | None) -> None:
    if not (query.dtype is key.dtype is value.dtype and query.dtype.is_floating_point):
        raise RuntimeError(
            f"{NAME}: query, key and value need one floating point dtype, but they are "
            f"{query.dtype}, {key.dtype} and {value.dtype}."
        )
    if mask is not None and mask.dtype not in (dtypes.bool_, dtypes.float32, query.dtype):
        raise RuntimeError(
            f"{NAME}: attn_mask must be bool, float32 or the query's {query.dtype}, not "
            f"{mask.dtype}."
        )
