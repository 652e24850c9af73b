"""Helpers that attention's plain formula and its tuned kernels have in common.

A key or value shard may have fewer heads (dimension -3) than the query shard. Each of its heads
then serves a group of adjacent query heads. The products here treat a group's queries as the rows
of one matrix, so keys and values are never repeated.
"""

from __future__ import annotations

import math
from typing import Any

from distrt._backends.base import Array
from distrt._backends.context import KernelContext
from distrt._layout.spec import Spec

#: With fewer queries than this, BLAS is faster than the CPU loops, which first copy the keys.
_MIN_CPU_QUERIES = 8
#: The CPU's backward loop is cut into at least this many jobs for threads, if it has the heads.
_MIN_CPU_JOBS = 8


def local_shape(spec: Spec | None) -> tuple[int, ...]:
    assert spec is not None and spec.local_shape is not None
    return spec.local_shape


def keys_seen_by_first_query(op: Any, ctx: KernelContext) -> int:
    """How many of this rank's keys its first query may see. Each later query may see one more.

    It is zero or negative if the first queries see none, and at most the number of keys.
    """
    queries, keys = ctx.held(0, -2), ctx.held(1, -2)
    if not op.is_causal:
        return len(keys)
    return int(min(queries.start + op.diagonal + 1 - keys.start, len(keys)))


def suits_cpu_loops(ctx: KernelContext) -> bool:
    return len(ctx.held(0, -2)) >= _MIN_CPU_QUERIES


def key_gradient_heads(ctx: KernelContext) -> int:
    """The number of heads into which the CPU's backward loop accumulates key and value gradients.

    Each such head is one thread's job. With few key heads, each group of query heads is therefore
    divided into parts, whose sums are added afterwards.
    """
    *batch, heads, _, _ = (1, *local_shape(ctx.operands[0]))
    key_heads = (1, *local_shape(ctx.operands[1]))[-3]
    counts = (count for count in range(key_heads, heads, key_heads) if heads % count == 0)
    return next((count for count in counts if math.prod(batch) * count >= _MIN_CPU_JOBS), heads)


def times_shared(ctx: KernelContext, rows: Array, shared: Array, out: Array) -> Array:
    """`out = rows @ shared`, where `rows` has the query's heads and `shared` has the key's."""
    if rows.shape[:-2] == shared.shape[:-2]:
        return ctx.backend.matmul(rows, shared, out=out)
    batch = shared.shape[:-2]
    if out.flags.c_contiguous:
        ctx.backend.matmul(_by_group(rows, batch), shared, out=_by_group(out, batch))
    else:
        out[...] = ctx.backend.matmul(_by_group(rows, batch), shared).reshape(out.shape)
    return out


def sum_over_queries(ctx: KernelContext, weights: Array, rows: Array, out: Array) -> Array:
    """`out = weights.mT @ rows`, summed over each group of heads. `out` has the key's heads."""
    weights, rows = (_by_group(each, out.shape[:-2]) for each in (weights, rows))
    return ctx.backend.matmul(weights.swapaxes(-1, -2), rows, out=out)


def _by_group(x: Array, batch: tuple[int, ...]) -> Array:
    """`x` with the batch dimensions of the key, and the rows of a group's heads stacked."""
    return x.reshape(*batch, math.prod(x.shape[:-1]) // max(math.prod(batch), 1), x.shape[-1])
