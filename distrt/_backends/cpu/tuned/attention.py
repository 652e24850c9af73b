"""Flash-style attention on the CPU. This file prepares the operands of `attention_loops`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from distrt._backends.attention import (
    key_gradient_heads,
    keys_seen_by_first_query,
    local_shape,
    suits_cpu_loops,
)
from distrt._backends.base import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.cpu.tuned import attention_loops, parallel
from distrt._backends.cpu.tuned.arrays import empty_in_order, outermost_first, raw
from distrt._layout import dtypes
from distrt._layout.spec import Spec

_CACHE_LINE = 64
# The loops take these in place of None, for which Numba would compile them once more.
_NO_DROPOUT = np.empty((0, 0, 0, 0), np.bool_)
_NO_TOTALS = np.empty((0, 0, 0), np.float32)
_NO_GRADIENT = np.empty((0, 0, 0, 0), np.float32)


def _adjacent(array: Array) -> Array:
    """`array`, copied unless the elements along its last dimension are adjacent."""
    return array if array.strides[-1] == array.itemsize else np.ascontiguousarray(array)


def _heads(array: Array) -> Array:
    """`array` as (sample, head, row, column)."""
    array = _adjacent(array)
    if array.ndim != 4:
        array = array.reshape(-1, array.shape[-3] if array.ndim > 2 else 1, *array.shape[-2:])
    return raw(array)


def _empty(spec: Spec) -> Array:
    """A new output that `_heads` can view, laid out so that merging the heads needs no copy."""
    if spec.ndim != 4:
        return np.empty(local_shape(spec), spec.dtype._numpy)
    return empty_in_order(local_shape(spec), spec.dtype, [*outermost_first(spec.strides[:3]), 3])


def _aligned_matrices(shapes: list[tuple[int, int]]) -> tuple[Array, ...]:
    sizes = [rows * columns * 4 for rows, columns in shapes]
    memory = np.empty(sum(sizes) + _CACHE_LINE, np.uint8)
    offsets = itertools.accumulate(sizes, initial=-memory.ctypes.data % _CACHE_LINE)
    return tuple([np.ndarray(shape, np.float32, memory, next(offsets)) for shape in shapes])


def _for_any_strides(loop: Any, arguments: tuple[Any, ...]) -> Callable[..., None]:
    """`loop`, compiled for the dtypes of `arguments`.

    Called directly, it would be compiled again for each mix of contiguous and strided arrays.
    """
    kinds = tuple(
        kind.copy(layout="A", readonly=False) if isinstance(kind, numba.types.Array) else kind
        for kind in map(numba.typeof, arguments)
    )
    if kinds not in loop.overloads:
        loop.compile(kinds)
    compiled: Callable[..., None] = loop.get_overload(kinds)
    return compiled


class _Runner:
    """Runs a loop for one kernel context, so its dtypes never change."""

    def __init__(self, loop: Any, op: Any, ctx: KernelContext, heads: int) -> None:
        query, _, value, mask = ctx.operands[:4]
        *batch, queries, width = (1, 1, *local_shape(query))
        keys, value_width = local_shape(value)[-2:]
        is_backward = loop is attention_loops.backward
        self._loop, self._keys = loop, keys
        self._compiled: Callable[..., None] | None = None
        self._workspace_shapes = attention_loops.workspace_shapes(
            keys, width, value_width, is_backward
        )
        self._count = math.prod(batch[:-1]) * heads
        self._work = math.prod(batch) * queries * keys * (2 + width // 16)
        self._rows = batch[-1], queries
        # A mask's batch dimensions may have the size 1, so each sample is told which is its mask.
        mask_batch = () if mask is None else local_shape(mask)[:-3]
        numbers = np.arange(math.prod(mask_batch)).reshape(mask_batch)
        self._settings = (
            np.broadcast_to(numbers, batch[:-1]).flatten(),
            mask is not None and mask.dtype is dtypes.bool_,
            op.scale,
            op.keep_scale,
            keys_seen_by_first_query(op, ctx),
        )

    def __call__(self, others: tuple[Array, ...], *operands: Array | None) -> None:
        """`operands` are the op's first five, and `others` are the arrays that precede them."""
        query, key, value, mask, keep = operands
        if mask is not None:
            mask = _heads(np.atleast_2d(mask))
            mask = np.broadcast_to(mask, (len(mask), *self._rows, mask.shape[-1]))
        keep = _NO_DROPOUT if keep is None else _heads(keep)
        arguments = *others, *map(_heads, (query, key, value)), mask, keep, *self._settings
        if self._compiled is None:
            self._compiled = _for_any_strides(self._loop, (0, 0, *self._workspace(), *arguments))
        parallel.run(self._run_range, self._count, self._work, self._compiled, *arguments)

    def _workspace(self) -> tuple[tuple[Array, ...], Array]:
        return _aligned_matrices(self._workspace_shapes), attention_loops.empty_spans(self._keys)

    def _run_range(self, start: int, stop: int, loop: Callable[..., None], *arguments: Any) -> None:
        loop(start, stop, *self._workspace(), *arguments)


def forward(op: Any, ctx: KernelContext) -> Kernel | None:
    if not suits_cpu_loops(ctx):
        return None
    run = _Runner(attention_loops.forward, op, ctx, (1, *ctx.shape)[-3])

    def kernel(*operands: Array | None) -> tuple[Array, ...]:
        out = _empty(ctx.outputs[0])
        per_query = [np.empty(ctx.shape[:-1], np.float32) for _ in ctx.outputs[1:]]
        heads = _heads(out)
        logsumexp, *totals = (each.reshape(heads.shape[:-1]) for each in per_query)
        run((heads, logsumexp, totals[0] if op.is_block else _NO_TOTALS), *operands)
        return out, *per_query

    return kernel


def backward(op: Any, ctx: KernelContext) -> Kernel | None:
    if not suits_cpu_loops(ctx):
        return None
    shapes = [(1, *local_shape(spec)) for spec in ctx.outputs[1:3]]
    heads = key_gradient_heads(ctx)
    parts = heads // shapes[0][-3]
    run = _Runner(attention_loops.backward, op, ctx, heads)

    def kernel(*operands: Any) -> list[Array]:
        grad, out, logsumexp = operands[5:]
        grads = [_empty(spec) for spec in ctx.outputs[:3]]
        of_mask = np.zeros(local_shape(ctx.outputs[3]), np.float32) if op.of_mask else _NO_GRADIENT
        shared = grads[1:]
        if parts > 1:
            shared = [np.empty((*each[:-3], heads, *each[-2:]), np.float32) for each in shapes]
        arrays = tuple(map(_heads, (grads[0], *shared, of_mask, grad, out)))
        logsumexp = _adjacent(logsumexp).reshape(arrays[0].shape[:-1])
        run((*arrays, logsumexp, op.is_block), *operands[:5])
        if parts > 1:
            for whole, addends in zip(grads[1:], shared, strict=True):
                whole[...] = addends.reshape(*whole.shape[:-2], parts, *whole.shape[-2:]).sum(-3)
        return [*grads, of_mask] if op.of_mask else grads

    return kernel
