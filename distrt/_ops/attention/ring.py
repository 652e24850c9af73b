"""Ring attention (Liu, Zaharia and Abbeel, 2023): the ops for a sequence that is split.

They run the ordinary kernels on one block of queries and keys at a time. The blocks' outputs are
merged by their logsumexp, and their gradients are added up. Dropout is drawn for each block from
the global indices, forward and again backward, so its mask is never stored.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from distrt._backends import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.plans import plan_cache
from distrt._core.autograd.tape import Gradients
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.kernels import build_kernel
from distrt._core.dispatch.op import Autocast, Op, Result, RingOp
from distrt._core.state import state
from distrt._core.tensor import Tensor
from distrt._layout import dtypes
from distrt._layout.ring import COLUMNS, ROWS
from distrt._layout.rule import Factors, Rule
from distrt._layout.sbp import B
from distrt._layout.spec import Spec, make_spec
from distrt._ops.attention.primitives import (
    NAME,
    Attention,
    AttentionBackward,
    AttentionDropoutMask,
    AttentionOp,
    dropout_mask_spec,
)


@plan_cache(1024)
def ring_axes(query: Spec, key: Spec, value: Spec) -> tuple[int, ...]:
    """The mesh axes that form a ring, or none if the keys and the values can stay where they are.

    An axis along which the queries are split by batch or by head is left to the solver.
    """
    layouts = [spec.computed.layout for spec in (query, key, value)]
    if any(layout.placement != layouts[0].placement for layout in layouts):
        return ()
    axes, is_needed, position = [], False, query.ndim - 2
    for axis, (own, *others) in enumerate(zip(*(each.sbp for each in layouts), strict=True)):
        if own._dim == position:
            axes.append(axis)
            is_needed |= any(entry is not B for entry in others)
        elif own._dim is None and any(entry._dim == position for entry in others):
            axes.append(axis)
            is_needed = True
    return tuple(axes) if is_needed else ()


class _RingAttentionOp(RingOp, AttentionOp):
    """Base class of ring attention and its backward.

    The first operands are the query, the key, the value, the mask, and the seed and the draw of
    dropout's random key, which are None without dropout.
    """

    axes: tuple[int, ...]

    def last_diagonal(self) -> int | None:
        return self.diagonal if self.is_causal else None

    def _for_block(self) -> dict[str, Any]:
        """The attributes of the op that computes a block."""
        return {name: x for name, x in vars(self).items() if name != "axes"} | {"is_block": True}

    def _ring_factors(self, query: Spec, key: Spec, mask: Spec | None) -> list[Factors]:
        """The factors of the query, the key, the value, the mask and the scores."""
        rows, whole = self._factors(query, key, mask)[:2]
        keys, scores = [*whole[:-2], COLUMNS, None], [*rows[:-2], ROWS, COLUMNS]
        of_mask = scores[query.ndim - (mask.ndim if mask else 0) :]
        return [[*rows[:-2], ROWS, None], keys, keys, of_mask, scores]

    def _kernel_of(self, op: Op, ctx: KernelContext) -> Kernel:
        """The kernel of `op`, which takes a dropout mask in place of the random key."""
        query, key, _, _, seed, draw = ctx.operands[:6]
        assert query is not None and key is not None and query.box is not None
        spec = None
        if self.dropout_p:
            spec = dropout_mask_spec(query, key).holding((*query.box[:-1], ctx.held(1, -2)))
            mask_ctx = KernelContext(ctx.backend, [seed, draw, None], [spec])
            draw_mask = build_kernel(AttentionDropoutMask(spec), mask_ctx, [None] * 3)
        operands = [*ctx.operands[:4], spec, *ctx.operands[6:]]
        block_ctx = KernelContext(ctx.backend, operands, ctx.outputs)
        kernel = build_kernel(op, block_ctx, [None] * len(operands))

        def run(*blocks: Any) -> Any:
            keep = None if spec is None else draw_mask(*blocks[4:6], self.dropout_p)
            return kernel(*blocks[:4], keep, *blocks[6:])

        return run


class RingAttention(_RingAttentionOp):
    """Gives the three outputs of `Attention` with `is_block`, but for all keys."""

    name = NAME
    autocast = Autocast.LOW

    def infer(self, query: Spec, key: Spec, value: Spec, mask: Any, *_: Any) -> Sequence[Result]:
        return Attention(**self._for_block()).infer(query, key, value, mask, None)

    def rule(self, query: Spec, key: Spec, value: Spec, mask: Spec | None, *_: Any) -> Rule:
        factors = self._ring_factors(query, key, mask)
        rows = factors[0]
        return Rule([*factors[:4], (), ()], [rows, rows[:-1], rows[:-1]])

    def block_kernel(self, ctx: KernelContext) -> Kernel:
        return self._kernel_of(Attention(**self._for_block()), ctx)

    def combiner(self, ctx: KernelContext) -> Kernel:
        wide = [
            make_spec(spec.local_shape or (), dtypes.widened(spec.dtype), spec.layout.replicated())
            for spec in ctx.outputs
        ]
        merge_ctx = KernelContext(ctx.backend, wide * 2, wide)
        merge = build_kernel(MergeAttention(), merge_ctx, [None] * 6)
        return lambda earlier, new: new if earlier[0] is None else merge(*earlier, *new)

    def grads(
        self, grad: Tensor, operands: Sequence[Any], out: Any, needs: Sequence[bool]
    ) -> Gradients:
        query, key, value, mask, *random_key = operands
        if state.grad_enabled:
            keep = None
            if self.dropout_p:
                spec = dropout_mask_spec(query._spec, key._spec)
                keep = apply(AttentionDropoutMask, *random_key, self.dropout_p, spec=spec)
            return (*self._composed_gradients(grad, query, key, value, mask, keep), None)
        out, logsumexp, total = out
        # A block cannot see whether the weights of all keys add up to one, so that is done here.
        grad = (grad / total.where(total > 0, 1).unsqueeze(-1)).to(out.dtype)
        operands = (*operands, grad, out, logsumexp)
        grads = apply(RingAttentionBackward, *operands, **vars(self), of_mask=needs[3])
        return (*grads[:3], grads[3] if needs[3] else None, None, None)


class RingAttentionBackward(_RingAttentionOp):
    """`AttentionBackward` in a ring."""

    name = "attention_backward"
    of_mask: bool

    def infer(self, query: Spec, key: Spec, value: Spec, *_: Any) -> Sequence[Result]:
        return AttentionBackward(**self._for_block()).infer(query, key, value)

    def rule(self, query: Spec, key: Spec, value: Spec, mask: Spec | None, *_: Any) -> Rule:
        *factors, scores = self._ring_factors(query, key, mask)
        rows = factors[0]
        outputs = [*factors[:3], scores] if self.of_mask else factors[:3]
        return Rule([*factors, (), (), rows, rows, rows[:-1]], outputs)

    def block_kernel(self, ctx: KernelContext) -> Kernel:
        return self._kernel_of(AttentionBackward(**self._for_block()), ctx)


class MergeAttention(Op):
    """The outputs of attention over two sets of keys, from the three outputs for each set."""

    def kernel(self, ctx: KernelContext, *parts: Array) -> Sequence[Array]:
        xp, outs, totals = ctx.xp, parts[0::3], parts[2::3]
        logs = [xp.where(t == 0, -math.inf, x) for x, t in zip(parts[1::3], totals, strict=True)]
        peak = xp.maximum(*logs)
        peak = xp.where(peak == -math.inf, 0, peak)
        first, second = (t * xp.exp(x - peak) for x, t in zip(logs, totals, strict=True))
        total = first + second
        divisor = xp.where(total == 0, 1, total)
        out = outs[0] * (first / divisor)[..., None]
        out += outs[1] * (second / divisor)[..., None]
        logsumexp = peak + xp.log(divisor)
        return out, logsumexp, total * xp.exp(peak - logsumexp)
