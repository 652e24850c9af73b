"""Attention without a mask, one head and a few queries at a time, so the scores stay in the cache.

With `is_causal`, most keys and values that a query cannot see are never read. A NaN among them
therefore spoils fewer queries than in the plain formula.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from distrt._backends.base import Array, Kernel
from distrt._backends.cpu.tuned import parallel
from distrt._backends.cpu.tuned.arrays import empty_in_order, outermost_first, raw
from distrt._backends.cpu.tuned.compiling import loop, subroutine
from distrt._backends.cpu.tuned.vectors import (
    LANES,
    element,
    exp,
    first,
    greatest,
    load,
    maximum,
    repeated,
    store,
    total,
    transpose_square,
)
from distrt._backends.site import Site
from distrt._layout.spec import Spec

#: The rows of a product that are computed together, in as many registers. It divides `LANES`.
_TILE = 8


@subroutine
def _scratch(rows: int, columns: int) -> Array:
    """A matrix with room for whole squares of `LANES`. What lies in that margin has no effect."""
    height = (rows + LANES - 1) // LANES * LANES
    # An odd number of vectors keeps the rows from competing for the same cache lines.
    width = ((columns + LANES - 1) // LANES | 1) * LANES
    memory = np.zeros(height * width + LANES, np.float32)
    skipped = -(np.int64(memory.ctypes.data) // 4) % LANES
    return memory[skipped : skipped + height * width].reshape(height, width)


@subroutine
def _copy(target: Array, source: Array, rows: int, columns: int, factor: float) -> None:
    for row in range(rows):
        for i in range(0, columns, LANES):
            store(target, (row, i), columns - i, load(source, (row, i), columns - i) * factor)


@subroutine
def _transpose(target: Array, source: Array, rows: int, columns: int) -> None:
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            transpose_square(target, (column, row), source, (row, column))


@subroutine
def _multiply(
    out: Array, a: Array, b: Array, rows: int, columns: int, depth: int, adds: bool
) -> None:
    """`out[:rows, :columns] = a[:rows, :depth] @ b[:depth, :columns]`, or `+=`, on scratch."""
    for column in range(0, columns, LANES):
        for row in range(0, rows, _TILE):
            s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = repeated(0.0)
            for k in range(depth):
                line = load(b, (k, column), LANES)
                s0 += line * element(a, (row, k))
                s1 += line * element(a, (row + 1, k))
                s2 += line * element(a, (row + 2, k))
                s3 += line * element(a, (row + 3, k))
                s4 += line * element(a, (row + 4, k))
                s5 += line * element(a, (row + 5, k))
                s6 += line * element(a, (row + 6, k))
                s7 += line * element(a, (row + 7, k))
            sums = s0, s1, s2, s3, s4, s5, s6, s7
            for i in range(_TILE):
                place = row + i, column
                store(out, place, LANES, sums[i] + load(out, place, LANES) if adds else sums[i])


@subroutine
def _exponentiate(scores: Array, row: int, visible: int, seen: int, shift: float) -> Any:
    """exp(score - shift), then zeros from `visible` to `seen`. Gives the sum, or one for zero."""
    sums = repeated(0.0)
    for i in range(0, seen, LANES):
        power = exp(first(visible - i, load(scores, (row, i), LANES) - shift, -np.inf))
        store(scores, (row, i), LANES, power)
        sums += power
    whole = total(sums)
    return np.float32(1) if whole == 0 else whole


@loop
def _forward(
    start: int,
    stop: int,
    out: Array,
    logsumexp: Array,
    query: Array,
    key: Array,
    value: Array,
    keep: Array | None,
    scale: float,
    keep_scale: float,
    horizon: int,
    block: int,
) -> None:
    """The first query sees `horizon` keys, and each later one a key more."""
    _, heads, queries, width = query.shape
    _, _, keys, value_width = value.shape
    q, k, k_columns = _scratch(queries, width), _scratch(keys, width), _scratch(width, keys)
    v, mixed = _scratch(keys, value_width), _scratch(block, value_width)
    scores, peaks, totals = _scratch(block, keys), np.empty(block, "f4"), np.empty(block, "f4")
    for index in range(start, stop):
        sample, head = divmod(index, heads)
        _copy(q, query[sample, head], queries, width, scale)
        _copy(k, key[sample, head], keys, width, 1.0)
        _copy(v, value[sample, head], keys, value_width, 1.0)
        _transpose(k_columns, k, keys, width)
        for top in range(0, queries, block):
            rows = min(block, queries - top)
            seen = min(keys, horizon + top + rows - 1)
            _multiply(scores, q[top:], k_columns, rows, seen, width, np.False_)
            for row in range(rows):
                visible, best = min(keys, horizon + top + row), repeated(-np.inf)
                for i in range(0, visible, LANES):
                    best = maximum(best, first(visible - i, load(scores, (row, i), LANES), -np.inf))
                peak = greatest(best)
                peaks[row] = 0 if peak == -np.inf else peak
            for row in range(rows):
                visible = min(keys, horizon + top + row)
                totals[row] = _exponentiate(scores, row, visible, seen, peaks[row])
                if keep is not None:
                    for i in range(0, visible, LANES):
                        kept = load(keep, (sample, head, top + row, i), keys - i)
                        store(scores, (row, i), LANES, load(scores, (row, i), LANES) * kept)
            _multiply(mixed, scores, v, rows, value_width, seen, np.False_)
            for row in range(rows):
                logsumexp[sample, head, top + row, 0] = peaks[row] + np.log(totals[row])
                for i in range(0, value_width, LANES):
                    result = load(mixed, (row, i), LANES) * (keep_scale / totals[row])
                    store(out, (sample, head, top + row, i), value_width - i, result)


@loop
def _backward(
    start: int,
    stop: int,
    of_query: Array,
    of_key: Array,
    of_value: Array,
    query: Array,
    key: Array,
    value: Array,
    keep: Array | None,
    grad: Array,
    out: Array,
    logsumexp: Array,
    scale: float,
    keep_scale: float,
    horizon: int,
    block: int,
) -> None:
    _, heads, queries, width = query.shape
    _, _, keys, value_width = value.shape
    q, k, k_columns = _scratch(queries, width), _scratch(keys, width), _scratch(width, keys)
    v, v_columns = _scratch(keys, value_width), _scratch(value_width, keys)
    incoming, of_q = _scratch(queries, value_width), _scratch(queries, width)
    of_k, of_v = _scratch(keys, width), _scratch(keys, value_width)
    weights, of_scores, totals = _scratch(block, keys), _scratch(block, keys), np.empty(block, "f4")
    for index in range(start, stop):
        sample, head = divmod(index, heads)
        _copy(q, query[sample, head], queries, width, scale)
        _copy(k, key[sample, head], keys, width, 1.0)
        _copy(v, value[sample, head], keys, value_width, 1.0)
        _copy(incoming, grad[sample, head], queries, value_width, 1.0)
        _transpose(k_columns, k, keys, width)
        _transpose(v_columns, v, keys, value_width)
        of_k.fill(0)
        of_v.fill(0)
        for top in range(0, queries, block):
            rows = min(block, queries - top)
            seen = min(keys, horizon + top + rows - 1)
            _multiply(weights, q[top:], k_columns, rows, seen, width, np.False_)
            _multiply(of_scores, incoming[top:], v_columns, rows, seen, value_width, np.False_)
            for row in range(rows):
                # The sum is not one where huge scores have left the logsumexp rounded.
                visible, shift = (
                    min(keys, horizon + top + row),
                    logsumexp[sample, head, top + row, 0],
                )
                totals[row] = _exponentiate(weights, row, visible, seen, shift)
            for row in range(rows):
                products = repeated(0.0)
                for i in range(0, value_width, LANES):
                    result = load(out, (sample, head, top + row, i), value_width - i)
                    products += result * load(incoming, (top + row, i), value_width - i)
                expected, share = total(products), 1 / totals[row]
                for i in range(0, seen, LANES):
                    weight, kept = load(weights, (row, i), LANES) * share, repeated(1.0)
                    if keep is not None:
                        kept = load(keep, (sample, head, top + row, i), keys - i) * keep_scale
                    of_weight = load(of_scores, (row, i), LANES) * kept
                    store(of_scores, (row, i), LANES, weight * (of_weight - expected))
                    store(weights, (row, i), LANES, weight * kept)
            _multiply(of_q[top:], of_scores, k, rows, width, seen, np.False_)
            _multiply(of_k, of_scores.T, q[top:], seen, width, rows, np.True_)
            _multiply(of_v, weights.T, incoming[top:], seen, value_width, rows, np.True_)
        _copy(of_query[sample, head], of_q, queries, width, scale)
        _copy(of_key[sample, head], of_k, keys, width, 1.0)
        _copy(of_value[sample, head], of_v, keys, value_width, 1.0)


def _heads(array: Array | None) -> Array | None:
    """`array` with two batch dimensions, and adjacent elements along its last."""
    if array is None:
        return None
    if array.strides[-1] != array.itemsize:
        array = np.ascontiguousarray(array)
    if array.ndim != 4:
        array = array.reshape(-1, array.shape[-3] if array.ndim > 2 else 1, *array.shape[-2:])
    return raw(array)


def _empty(spec: Spec) -> Array:
    """An output that `_heads` can view, in the order that makes joining the heads free."""
    assert spec.local_shape is not None
    if spec.ndim != 4:
        return np.empty(spec.local_shape, spec.dtype._numpy)
    return empty_in_order(spec.local_shape, spec.dtype, [*outermost_first(spec.strides[:3]), 3])


def _runner(compiled: Any, op: Any, site: Site) -> Kernel | None:
    query, key, _, mask = site.operands[:4]
    assert query and query.local_shape and key
    held, keys = site.held(0, -2), key.shape[-2]
    # A few queries do not repay the copying of the keys.
    if mask is not None or len(held) < _TILE:
        return None
    heads = math.prod(query.local_shape[:-2])
    work = heads * len(held) * keys * (2 + query.shape[-1] // 16)
    # Small blocks skip more of the hidden scores, and large ones reuse more of the keys.
    block = 16 if keys <= 256 else 64
    settings = op.scale, op.keep_scale, held.start + 1 if op.is_causal else keys, block
    return lambda *arrays: parallel.run(compiled, heads, work, *map(_heads, arrays), *settings)


def forward(op: Any, site: Site) -> Kernel | None:
    run = _runner(_forward, op, site)
    if run is None:
        return None

    def kernel(query: Array, key: Array, value: Array, mask: None, keep: Array | None) -> Any:
        out, logsumexp = _empty(site.outputs[0]), np.empty((*site.shape[:-1], 1), np.float32)
        run(out, logsumexp, query, key, value, keep)
        return out, logsumexp[..., 0]

    return kernel


def backward(op: Any, site: Site) -> Kernel | None:
    run = _runner(_backward, op, site)
    if run is None or op.of_mask:
        return None

    def kernel(*operands: Any) -> list[Array]:
        query, key, value, _, keep, grad, out, logsumexp = operands
        grads = [_empty(spec) for spec in site.outputs]
        run(*grads, query, key, value, keep, grad, out, logsumexp.reshape(*logsumexp.shape, 1))
        return grads

    return kernel
