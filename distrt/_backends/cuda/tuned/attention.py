"""Attention: cuDNN's flash kernels, and otherwise matrix products with one kernel between them.

Both implementations produce and accept the same logsumexp, so forward and backward choose
independently. cuDNN's own dropout is never used, since its random numbers depend on the layout. It
is given our mask instead.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from distrt._backends.attention import (
    keys_seen_by_first_query,
    local_shape,
    sum_over_queries,
    times_shared,
)
from distrt._backends.base import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.cuda import compiler
from distrt._backends.cuda.arrays import C_TYPES
from distrt._backends.cuda.compiler import Launcher
from distrt._backends.cuda.copies import dense, packed
from distrt._backends.cuda.cudnn import ALIGNMENT, FLOAT32, Operand, Problem, Routine
from distrt._backends.cuda.switches import settings
from distrt._layout import dtypes
from distrt._layout.spec import Spec

#: cuDNN compiles a kernel for each shape, and text generation meets every length. So a length that
#: is not a multiple of `_ROUND_LENGTH` goes to cuDNN only with at least this many scores.
FLASH_MIN_SCORES = 1 << 24
_ROUND_LENGTH = 64
_ROWS_PER_BLOCK = 4
_THREADS = 256
#: A logsumexp that is this far above a mask makes its weights zero, and is safe to give to cuDNN.
_FAR_ABOVE = 131072


def _launcher(name: str) -> Launcher:
    return compiler.kernel("attention.cu", name)


def _warp_per_row(rows: int) -> tuple[int, int]:
    """The blocks and the threads of a launch."""
    return -(-rows // _ROWS_PER_BLOCK), _ROWS_PER_BLOCK * 32


class _Output:
    """Allocates outputs in a memory order in which merging the heads needs no copy."""

    def __init__(self, ctx: KernelContext, spec: Spec, dtype: Any) -> None:
        last = spec.ndim - 1
        order = [*sorted(range(last), key=lambda dim: -spec.strides[dim]), last]
        self._shape = tuple(local_shape(spec)[dim] for dim in order)
        self._axes = tuple(map(order.index, range(spec.ndim)))
        self._empty, self._dtype = ctx.xp.empty, dtype

    def __call__(self) -> Array:
        return self._empty(self._shape, self._dtype).transpose(self._axes)


class _Products:
    """Attention in float32, with all of its scores in memory."""

    def __init__(self, op: Any, ctx: KernelContext) -> None:
        self._ctx, self._scale, self._is_block = ctx, op.scale, op.is_block
        *batch, queries, _ = local_shape(ctx.operands[0])
        keys, rows = local_shape(ctx.operands[1])[-2], math.prod(batch) * queries
        horizon = keys_seen_by_first_query(op, ctx)
        self._launch = _warp_per_row(rows)
        self._sizes = *map(np.int64, (rows, queries, keys, horizon)), np.float32(op.keep_scale)
        self._outputs = [_Output(ctx, spec, FLOAT32) for spec in ctx.outputs]
        self._scores_shape = *batch, queries, keys

    def _widened(self, *shards: Array) -> list[Array]:
        cast = self._ctx.backend.cast
        return [each if each.dtype == FLOAT32 else cast(each, dtypes.float32) for each in shards]

    def _pairs(self, rows: Array, columns: Array) -> Array:
        out = self._ctx.xp.empty(self._scores_shape, FLOAT32)
        return times_shared(self._ctx, rows, columns.swapaxes(-1, -2), out)

    def _scores(self, scaled_query: Array, key: Array, mask: Array | None) -> Array:
        scores = self._pairs(scaled_query, key)
        if mask is not None and mask.dtype == bool:
            scores += self._ctx.xp.where(mask, np.float32(0), np.float32(-math.inf))
        elif mask is not None:
            scores += self._widened(mask)[0]
        return scores

    def forward(self, query: Array, key: Array, value: Array, mask: Array, keep: Array) -> Any:
        query, key, value = self._widened(query, key, value)
        weights = self._scores(query * self._scale, key, mask)
        logsumexp = self._ctx.xp.empty(weights.shape[:-1], FLOAT32)
        totals = self._ctx.xp.empty(weights.shape[:-1], FLOAT32) if self._is_block else None
        arguments = weights, logsumexp, totals, None if keep is None else dense(keep)
        _launcher("attention_weights")(*self._launch, *arguments, *self._sizes)
        out = times_shared(self._ctx, weights, value, self._outputs[0]())
        return (out, logsumexp, totals)[: len(self._outputs)]

    def backward(self, *operands: Array) -> list[Array]:
        mask, keep, grad, out, logsumexp = operands[3:]
        query, key, value, grad = self._widened(*operands[:3], grad)
        query = query * self._scale
        weights, of_scores = self._scores(query, key, mask), self._pairs(grad, value)
        products = dense((grad * self._widened(out)[0]).sum(axis=-1)) if self._is_block else None
        keep = None if keep is None else dense(keep)
        arguments = weights, of_scores, dense(logsumexp), products, keep
        _launcher("attention_gradients")(*self._launch, *arguments, *self._sizes)

        of_query, of_key, of_value = (make() for make in self._outputs[:3])
        times_shared(self._ctx, of_scores, key, of_query)
        of_query *= self._scale
        sum_over_queries(self._ctx, of_scores, query, of_key)
        sum_over_queries(self._ctx, weights, grad, of_value)
        return [of_query, of_key, of_value, of_scores][: len(self._outputs)]


def _readable(shard: Array) -> Array:
    """`shard`, copied unless each of its rows is dense, aligned and in a place of its own."""
    *steps, last = shard.strides
    if last != shard.itemsize or shard.data.ptr % ALIGNMENT:
        return shard.copy(order="C")
    for size, step in zip(shard.shape, steps, strict=False):
        if size > 1 and (step <= 0 or step % ALIGNMENT):
            return shard.copy(order="C")
    return shard


def _operand(shard: Array) -> Operand:
    """With four dimensions. One of size 1 gets the stride that it would have in C order."""
    added = 4 - shard.ndim
    dims, steps = (1,) * added + shard.shape, (0,) * added + shard.strides
    strides = [
        step // shard.itemsize if size > 1 else math.prod(dims[dim + 1 :])
        for dim, (size, step) in enumerate(zip(dims, steps, strict=True))
    ]
    return Operand(dims, tuple(strides), shard.dtype)


def suits_flash(op: Any, ctx: KernelContext) -> bool:
    """Whether to try cuDNN's flash attention. It cannot give the gradient of a mask."""
    query, _, value, mask, keep = ctx.operands[:5]
    *batch, queries, width = local_shape(query)
    keys, value_width = local_shape(value)[-2:]
    scores = math.prod(batch) * queries * keys
    is_round = queries % _ROUND_LENGTH == 0 and keys % _ROUND_LENGTH == 0
    per_score = [local_shape(spec) for spec in (mask, keep) if spec is not None]
    return (
        ctx.outputs[0].dtype._is_half
        and len(batch) <= 2
        and width % 8 == value_width % 8 == 0
        and min(queries, keys) > 1
        and (is_round or scores >= FLASH_MIN_SCORES)
        and op.scale > 0
        and op.dropout_p < 1
        and keys_seen_by_first_query(op, ctx) > 0
        and not getattr(op, "of_mask", False)
        and all(shape[-1:] == (keys,) and math.prod(shape) < 2**31 for shape in per_score)
        and (not per_score or keys % 8 == 0)
    )


class _Bias:
    """A mask in the form that cuDNN takes, with the dimensions that broadcast left at size 1.

    cuDNN's softmax cannot be trusted with infinite or huge biases, so the bias is shifted and
    clamped, and the two kinds of query for which that matters are corrected here. A query that
    sees no key gives zeros. A query whose mask is huge for every key, as `finfo.min` is, loses its
    scores to rounding and weighs its keys equally. cuDNN gets zeros for such a query, which
    therefore adds nothing to the gradient of the keys.
    """

    def __init__(self, xp: Any, mask: Array, query: Array, horizon: int) -> None:
        mask = dense(mask).reshape((1,) * (4 - mask.ndim) + mask.shape)
        *matrices, own_rows, keys = mask.shape
        samples, _, queries, _ = _operand(query).dims
        # Queries that share a row of the mask differ only if they see different parts of it.
        distinct = queries if horizon < keys else own_rows
        rows = math.prod(matrices) * distinct
        self._xp, self._is_bool = xp, mask.dtype == bool
        self.values = xp.empty(mask.shape, query.dtype if self._is_bool else mask.dtype)
        facts = xp.empty((5, *matrices, distinct, 1), FLOAT32)
        reach = xp.empty((matrices[0], rows // matrices[0], 1, 1), np.int32)
        launch = _launcher(f"attention_bias<{C_TYPES[self.values.dtype]}, {C_TYPES[mask.dtype]}>")
        sizes = *map(np.int64, (rows, distinct, keys, horizon)), np.bool_(own_rows < distinct)
        launch(*_warp_per_row(rows), self.values, facts, reach, mask, *sizes)

        # For each query: its greatest mask, its greatest bias, and that bias again or, if it loses
        # its scores, the logsumexp of its biases. Then ones where it sees a key, and ones where it
        # also keeps its scores.
        shape = facts.shape[1:][4 - query.ndim :]
        self._peak, self._base, self._offset, self._sees, self._keeps_scores = (
            facts[i].reshape(shape) for i in range(5)
        )
        #: cuDNN skips the keys of a sample from `key_counts` on. The mask hides all of those.
        self.key_counts = xp.empty((samples, 1, 1, 1), np.int32)
        self.key_counts[...] = reach.max(axis=1, keepdims=True)
        self.query_counts = xp.full((samples, 1, 1, 1), queries, np.int32)

    def corrected_query(self, query: Array) -> Array:
        return query if self._is_bool else query * self._keeps_scores.astype(query.dtype)

    def correct_results(self, out: Array, stats: Array) -> None:
        """Make cuDNN's output and logsumexp those of the mask."""
        out *= self._sees.astype(out.dtype)
        if not self._is_bool:
            stats -= self._base
            stats += self._peak
        stats *= self._sees

    def totals(self, stats: Array) -> Array:
        """Each query's sum of exp(score - logsumexp), from cuDNN's logsumexp before correction."""
        above_peak = (stats - self._base) * self._sees
        return self._xp.exp(above_peak - ((above_peak + self._peak) - self._peak)) * self._sees

    def stats_for_backward(self, logsumexp: Array, is_block: bool) -> Array:
        """The logsumexp that belongs to the bias, from the one that belongs to the mask."""
        if self._is_bool:
            return logsumexp
        if is_block:
            # The keys of another block can put the logsumexp any distance above this one's mask.
            above_peak = self._xp.minimum(logsumexp - self._peak, np.float32(_FAR_ABOVE))
            return above_peak * self._sees + self._base
        return (logsumexp - self._peak) * self._keeps_scores + self._offset


class _Flash:
    """Attention through cuDNN's flash kernels. Its methods return None if cuDNN declines."""

    def __init__(self, op: Any, ctx: KernelContext) -> None:
        self._op, self._ctx, self._xp = op, ctx, ctx.xp
        self._dtype = ctx.outputs[0].dtype._numpy
        self._outputs = [_Output(ctx, spec, self._dtype) for spec in ctx.outputs]
        self._horizon = keys_seen_by_first_query(op, ctx)
        self._is_causal = self._horizon < local_shape(ctx.operands[1])[-2]
        self._has_replicas = ctx.has_replicas
        self._routines: dict[Any, Routine] = {}
        self._declined: set[Any] = set()

    def _bias(self, mask: Array | None, query: Array) -> _Bias | None:
        return None if mask is None else _Bias(self._xp, mask, query, self._horizon)

    def _dropout_factors(self, keep: Array) -> Array:
        keep = dense(keep)
        keep = keep.copy() if keep.data.ptr % 8 else keep
        factors, packs = self._xp.empty(keep.shape, self._dtype), keep.size // 8
        widen = _launcher(f"widen_mask<{C_TYPES[self._dtype]}>")
        widen(-(-packs // _THREADS), _THREADS, factors, keep.view(np.uint8), np.int64(packs))
        return factors

    def _problem(self, node: str, inputs: dict[str, Array], outputs: Sequence[Array]) -> Problem:
        op, is_forward = self._op, node == "sdpa"
        given: list[tuple[str, Operand | float]] = [(n, _operand(x)) for n, x in inputs.items()]
        if "dropout" in inputs:
            scales = [op.keep_scale] if is_forward else [op.keep_scale, 1 - op.dropout_p]
            given += [("dropout", scale) for scale in scales]
        options = {
            "attn_scale": op.scale,
            "diagonal_band_right_bound": self._horizon - 1 if self._is_causal else None,
            "use_padding_mask": "seq_len_kv" in inputs,
        }
        if is_forward:
            options["generate_stats"] = True
        else:
            deterministic = self._has_replicas or settings.cudnn_deterministic
            options["use_deterministic_algorithm"] = deterministic
        return Problem(node, tuple(given), tuple(map(_operand, outputs)), tuple(options.items()))

    def _run(
        self,
        node: str,
        inputs: dict[str, Array],
        outputs: Sequence[Array],
        bias: _Bias | None,
        keep: Array | None,
    ) -> bool:
        key = settings.cudnn_deterministic, *(shard.strides for shard in inputs.values())
        if key in self._declined:
            return False
        if bias is not None:
            inputs.update(bias=bias.values, seq_len_q=bias.query_counts, seq_len_kv=bias.key_counts)
        if keep is not None:
            inputs["dropout"] = self._dropout_factors(keep)
        if key not in self._routines:
            self._routines[key] = Routine(self._ctx, self._problem(node, inputs, outputs))
        if self._routines[key](*inputs.values(), *outputs):
            return True
        self._declined.add(key)
        return False

    def forward(self, query: Array, key: Array, value: Array, mask: Array, keep: Array) -> Any:
        if bias := self._bias(mask, query):
            query = bias.corrected_query(query)
        inputs = {"q": _readable(query), "k": _readable(key), "v": _readable(value)}
        out, stats = self._outputs[0](), self._xp.empty((*query.shape[:-1], 1), FLOAT32)
        if not self._run("sdpa", inputs, (out, stats), bias, keep):
            return None
        per_query = [stats]
        if self._op.is_block:
            per_query.append(bias.totals(stats) if bias else self._xp.ones_like(stats))
        if bias:
            bias.correct_results(out, stats)
        return out, *(each[..., 0] for each in per_query)

    def backward(self, *operands: Array) -> list[Array] | None:
        query, key, value, mask, keep, grad, out, logsumexp = operands
        grad, out = _readable(grad), _readable(out)
        # Not every engine reads the two in different orders.
        if grad.strides != out.strides and _operand(grad) != _operand(out):
            grad, out = dense(grad), dense(out)
        stats, grads = logsumexp[..., None], [make() for make in self._outputs]
        if bias := self._bias(mask, query):
            query = bias.corrected_query(query)
            stats = bias.stats_for_backward(stats, self._op.is_block)
            # cuDNN need not write the gradients of the keys that it skips.
            grads[1].fill(0)
            grads[2].fill(0)
        inputs = {"q": _readable(query), "k": _readable(key), "v": _readable(value)}
        inputs |= {"o": out, "dO": grad, "stats": packed(stats)}
        return grads if self._run("sdpa_backward", inputs, grads, bias, keep) else None


def _attend(method: str, op: Any, ctx: KernelContext) -> Kernel | None:
    sizes = [math.prod(local_shape(spec)) for spec in ctx.operands[:3]]
    if ctx.outputs[0].dtype is dtypes.float64 or not all(sizes):
        return None
    products: Kernel = getattr(_Products(op, ctx), method)
    if not suits_flash(op, ctx):
        return products
    flash = getattr(_Flash(op, ctx), method)
    return lambda *shards: (settings.cudnn_enabled and flash(*shards)) or products(*shards)


forward = functools.partial(_attend, "forward")
backward = functools.partial(_attend, "backward")


def sample_launchers() -> Iterable[Launcher]:
    biases = [f"attention_bias<{types}>" for types in ("bf16, bool", "f16, f16", "float, float")]
    return map(_launcher, ("attention_weights", "attention_gradients", "widen_mask<bf16>", *biases))
