"""The memory that a real kernel takes while it runs, beyond its operands and results."""

from __future__ import annotations

import math
from typing import Any

from distrt._backends.attention import key_gradient_heads, local_shape, suits_cpu_loops
from distrt._backends.context import KernelContext
from distrt._backends.cpu import generated, tuned
from distrt._backends.cpu.threads import get_num_threads
from distrt._backends.cuda.tuned.attention import suits_flash
from distrt._backends.registry import registry
from distrt._layout import dtypes
from distrt._layout.spec import Spec

_FLOAT32_BYTES = 4
#: The scratch of attention's CPU loops has about this many values per key, beside keys and values.
_CPU_BLOCK_VALUES = 128


def temporary_bytes(op: Any, ctx: KernelContext) -> int:
    factory = registry.kernel("cpu", op)
    if factory is not None and factory.family == "attention":
        return _attention_bytes(op, ctx, is_backward=factory.path == "attention.backward")
    if hasattr(op, "scratch_bytes"):
        return int(op.scratch_bytes(ctx))
    # A product widens its operands with or without its tuned kernel.
    is_tuned = factory is not None and factory.family != "matmul" and tuned.factory_for(op, ctx)
    is_plain = ctx.backend.on_host and not (is_tuned or generated.primitive_for(op, ctx))
    return _widened(ctx) if is_plain and op.computes else 0


def _count(spec: Spec | None) -> int:
    return 0 if spec is None else math.prod(local_shape(spec))


def _widened(ctx: KernelContext) -> int:
    """A plain formula works on float32 copies of what is in half precision."""
    specs = [spec for spec in (*ctx.operands, *ctx.outputs) if spec and spec.dtype._is_half]
    return sum(math.prod(spec.local_shape or ()) for spec in specs) * _FLOAT32_BYTES


def _attention_bytes(op: Any, ctx: KernelContext, is_backward: bool) -> int:
    if ctx.backend.on_host and tuned.factory_for(op, ctx) and suits_cpu_loops(ctx):
        return _cpu_attention_bytes(ctx, is_backward)
    if not ctx.backend.on_host and suits_flash(op, ctx):
        return _flash_attention_bytes(ctx, is_backward)
    query, key, _, mask = ctx.operands[:4]
    scores = math.prod(local_shape(query)[:-1]) * local_shape(key)[-2]
    values = (scores + _count(query)) * (2 if is_backward else 1)
    if is_backward and op.of_mask:
        values -= scores  # the gradient of the scores is a result
    elif not is_backward and mask is not None and mask.dtype is dtypes.bool_:
        values += _count(mask)
    return values * _FLOAT32_BYTES + _widened(ctx)


def _cpu_attention_bytes(ctx: KernelContext, is_backward: bool) -> int:
    """Each thread holds one head's keys and values, and in backward also their gradients."""
    query, key, value = ctx.operands[:3]
    *batch, keys, width = (1, *local_shape(key))
    per_key = (width + local_shape(value)[-1]) * (2 if is_backward else 1) + _CPU_BLOCK_VALUES
    values = min(get_num_threads(), math.prod(local_shape(query)[:-2])) * keys * per_key
    if is_backward and (parts := key_gradient_heads(ctx) // batch[-1]) > 1:
        values += parts * (_count(key) + _count(value))
    return values * _FLOAT32_BYTES


def _flash_attention_bytes(ctx: KernelContext, is_backward: bool) -> int:
    """What cuDNN is given in place of the masks, and the large parts of its workspace."""
    query, key, value, mask, keep = ctx.operands[:5]
    itemsize = ctx.outputs[0].dtype.itemsize
    nbytes = _count(keep) * itemsize
    if mask is not None and mask.dtype is dtypes.bool_:
        nbytes += _count(mask) * itemsize
    elif mask is not None:
        nbytes += _count(mask) * mask.dtype.itemsize + _count(query) * itemsize
    if is_backward:
        # cuDNN adds up the query's gradient in float32, and the others for each query head first.
        nbytes += _count(query) * _FLOAT32_BYTES
        group = math.prod(local_shape(query)[:-2]) // max(math.prod(local_shape(key)[:-2]), 1)
        nbytes += group * (_count(key) + _count(value)) * itemsize if group > 1 else 0
    return nbytes
