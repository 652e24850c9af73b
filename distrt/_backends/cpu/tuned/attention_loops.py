"""The Numba loops of attention. They take one head and one block of queries at a time.

A block's scores are stored with a row for each key and a column for each query. Each query then
has a lane of its own, so the maximum and the sum of the softmax need no work across lanes.

The operands have the dimensions (sample, head, row, column), with any strides but the last. They
are read straight into float32 workspace matrices that stay in the cache.

The first query of a block sees `horizon` keys, and each later query sees one more. Keys that no
query of the block sees are skipped, so a NaN among them spoils fewer queries than in the formula.
"""

# Numba does not annotate its code generation.
# mypy: allow-untyped-calls

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from distrt._backends.base import Array
from distrt._backends.cpu.tuned.compiler import loop, subroutine
from distrt._backends.cpu.tuned.intrinsics import (
    element,
    exp,
    first,
    greatest,
    load,
    repeated,
    store,
    total,
    transpose_square,
    vectorized,
)
from distrt._backends.cpu.tuned.simd import FLOAT, INT64, LANES, Vector, vector_of, where

#: The queries in a block, which is also the width of a tile of a product.
BLOCK = 2 * LANES
#: The height of a tile. Its sums take half of the processor's vector registers.
_TILE = LANES // 2
#: The most keys in a span. A span is a range of keys that one product handles.
_SPAN = 128
#: A key whose mask is this far below that of another key gets a weight of exactly zero.
_NEGLIGIBLE = -5e8
# Numba compiles a subroutine once more for each Python constant that it is called with.
_ZERO = np.int64(0)

#: This maximum need not propagate NaN, since a NaN score spoils its query's sum anyway.
_larger = vectorized(lambda a, b: where(a > b, a, b))
_zero_if_hidden = vectorized(lambda peak: where(peak > -np.inf, peak, 0.0))
_one_if_zero = vectorized(lambda sums: where(sums.isnan() | (sums > 0.0), sums, 1.0))
_hidden_if_false = vectorized(lambda flags: where(flags > 0.0, flags.like(0.0), -np.inf))
#: One in the lanes whose mask is not negligible beside `peak`, and zero in the others.
_matters = vectorized(lambda mask, peak: where(mask - peak < _NEGLIGIBLE, mask.like(0.0), 1.0))


def workspace_shapes(
    keys: int, width: int, value_width: int, is_backward: bool
) -> list[tuple[int, int]]:
    """The shapes of the float32 matrices in a loop's `workspace`, which need no initial values."""
    shapes = [
        *[(keys, width), (keys, value_width)],  # k, v
        *[(BLOCK, width), (width, BLOCK)],  # q, q_columns
        *[(BLOCK, keys), (keys, BLOCK)],  # flags, flag_columns: a block of the mask or of `keep`
        *[(keys + 1, BLOCK), (2, BLOCK)],  # weights, stats
        (BLOCK, value_width),  # the output or its gradient
    ]
    if is_backward:
        shapes += [(value_width, BLOCK), (keys, BLOCK)]  # g_columns, of_scores
        shapes += [(BLOCK, width), (keys, width), (keys, value_width)]  # of_q, of_k, of_v
    padded = [(-(-rows // BLOCK) * BLOCK, -(-columns // BLOCK) * BLOCK) for rows, columns in shapes]
    # An odd number of vectors keeps long rows from competing for the same cache lines.
    return [(rows, columns + LANES * (columns > BLOCK)) for rows, columns in padded]


def empty_spans(keys: int) -> Array:
    """A loop's `span_buffer`, which has a row for the start and the stop of each span."""
    return np.empty((keys // _TILE + 1, 2), np.int64)


def _tile_product(transposes: bool) -> Any:
    """Makes `multiply(out, a, b, (top, left, start, stop), adds)` for workspace matrices.

    It sets the tile at `out[top, left]` to that of `a[:, start:stop] @ b[start:stop]`, or with
    `adds` adds that to it. If `transposes`, it takes `a.T` in place of `a`.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        out, a, b = (context.make_array(signature.args[0])(context, builder, x) for x in values[:3])
        top, left, start, stop = cgutils.unpack_tuple(builder, values[3])
        rows = [builder.add(top, INT64(row)) for row in range(_TILE)]
        columns = [builder.add(left, INT64(column)) for column in range(0, BLOCK, LANES)]

        def address(matrix: Any, row: Any, column: Any, width: Any = None) -> Any:
            width = builder.extract_value(matrix.shape, 1) if width is None else width
            return builder.gep(matrix.data, [builder.add(builder.mul(row, width), column)])

        def vector_at(matrix: Any, row: Any, column: Any) -> Any:
            return builder.bitcast(address(matrix, row, column), vector_of(FLOAT).as_pointer())

        def read(place: Any) -> Vector:
            return Vector(builder, builder.load(place, align=4))

        zero = vector_of(FLOAT)(None)
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in columns] for _ in rows]
        with cgutils.for_range_slice(builder, start, stop, INT64(1)) as (term, _):
            line = [read(vector_at(b, term, column)) for column in columns]
            for row, row_sums in zip(rows, sums, strict=True):
                # Only scores are transposed, and a constant width saves address arithmetic.
                at = address(a, term, row, INT64(BLOCK)) if transposes else address(a, row, term)
                factor = Vector.repeating(builder, builder.load(at))
                for vector, place in zip(line, row_sums, strict=True):
                    builder.store((factor * vector + read(place)).value, place)

        targets = [vector_at(out, row, column) for row in rows for column in columns]
        pairs = list(zip(targets, itertools.chain(*sums), strict=True))
        with builder.if_then(values[4]):
            for target, place in pairs:
                builder.store((read(target) + read(place)).value, place)
        for target, place in pairs:
            builder.store(read(place).value, target, align=4)
        return context.get_dummy_value()

    def multiply(_: Any, out: Any, a: Any, b: Any, bounds: Any, adds: Any) -> Any:
        return types.none(out, a, b, types.UniTuple(types.int64, 4), types.boolean), generate

    return intrinsic(multiply)


_multiply, _multiply_transposed = _tile_product(False), _tile_product(True)


@subroutine
def _pair(
    scores: Array, by_key: Array, columns: Array, spans: Array, width: int, adds: bool
) -> None:
    """`scores = by_key @ columns`, or `+=`, for the keys in `spans`."""
    for span in range(len(spans)):
        for key in range(spans[span, 0], spans[span, 1], _TILE):
            _multiply(scores, by_key, columns, (key, 0, 0, width), adds)


@subroutine
def _sum_over_keys(
    out: Array, scores: Array, by_key: Array, spans: Array, rows: int, horizon: int
) -> None:
    """`out = scores.T @ by_key`. The scores must be zero beyond each query's horizon."""
    for span in range(len(spans)):
        for left in range(0, out.shape[1] // BLOCK * BLOCK, BLOCK):
            for top in range(0, rows, _TILE):
                stop = min(spans[span, 1], horizon + top + _TILE - 1)
                _multiply_transposed(
                    out, scores, by_key, (top, left, spans[span, 0], stop), span > 0
                )


@subroutine
def _add_over_queries(
    out: Array, scores: Array, by_query: Array, spans: Array, rows: int, horizon: int
) -> None:
    """`out += scores @ by_query`. The scores must be zero beyond each query's horizon."""
    for span in range(len(spans)):
        for key in range(spans[span, 0], spans[span, 1], _TILE):
            for left in range(0, out.shape[1] // BLOCK * BLOCK, BLOCK):
                _multiply(out, scores, by_query, (key, left, max(0, key + 1 - horizon), rows), True)


@subroutine
def _read(
    target: Array, source: Array, corner: tuple[int, int, int], rows: int, factor: float
) -> None:
    """Copy `rows` rows from `source[corner]` on, times `factor`. The rest of `target` is zeroed."""
    sample, head, top = corner
    for row in range(target.shape[0]):
        columns = source.shape[3] if row < rows else 0
        for i in range(0, target.shape[1] // BLOCK * BLOCK, LANES):
            values = load(source, (sample, head, top + row, i), columns - i)
            store(target, (row, i), LANES, values * factor)


@subroutine
def _write(
    target: Array, corner: tuple[int, int, int], source: Array, rows: int, factor: float
) -> None:
    sample, head, top = corner
    for row in range(rows):
        for i in range(0, target.shape[3], LANES):
            values = load(source, (row, i), LANES) * factor
            store(target, (sample, head, top + row, i), target.shape[3] - i, values)


@subroutine
def _transpose(target: Array, block: Array) -> None:
    for column in range(0, target.shape[0], LANES):
        for row in range(0, BLOCK, LANES):
            transpose_square(target, (column, row), block, (row, column))


@subroutine
def _seen(keys: int, rows: int, horizon: int) -> int:
    """How many keys the last of `rows` queries sees, rounded up to whole tiles."""
    return max(0, min(keys, -(-(horizon + rows - 1) // _TILE) * _TILE))


@subroutine
def _causal_spans(spans: Array, keys: int, rows: int, horizon: int) -> int:
    """Fill `spans` with the keys that a block sees, and return their number: at least one."""
    seen = _seen(keys, rows, horizon)
    count = max(1, -(-seen // _SPAN))
    for span in range(count):
        spans[span, 0], spans[span, 1] = span * _SPAN, min(seen, (span + 1) * _SPAN)
    return count


@subroutine
def _masked_spans(
    spans: Array,
    keys: int,
    rows: int,
    horizon: int,
    mask: Array,
    form: tuple[int, bool],
    scores: Array,
) -> int:
    """Like `_causal_spans`, but it leaves out each tile of keys that the block's `mask` hides.

    `form` says how many keys the mask has, which may be one for all, and whether it was bool. The
    mask is copied to `scores`, as numbers to add.
    """
    seen, (columns, is_bool) = _seen(keys, rows, horizon), form
    # The row after the last key has the greatest mask of each query.
    peaks = scores.shape[0] - 1
    for lane in range(0, BLOCK, LANES):
        peak = repeated(-np.inf)
        for key in range(seen):
            bias = load(mask, (min(key, columns - 1), lane), LANES)
            bias = first(rows - lane, _hidden_if_false(bias) if is_bool else bias, -np.inf)
            bias = first(key + 1 - horizon - lane, repeated(-np.inf), bias)
            store(scores, (key, lane), LANES, bias)
            peak = _larger(bias, peak)
        store(scores, (peaks, lane), LANES, _zero_if_hidden(peak))

    count = spans[0, 0] = spans[0, 1] = 0
    for start in range(0, seen, _TILE):
        stop, matters = min(seen, start + _TILE), repeated(0.0)
        for lane in range(0, BLOCK, LANES):
            peak = load(scores, (peaks, lane), LANES)
            for key in range(start, stop):
                matters = _larger(matters, _matters(load(scores, (key, lane), LANES), peak))
        if greatest(matters) > 0:
            if not count or spans[count - 1, 1] < start or stop - spans[count - 1, 0] > _SPAN:
                spans[count, 0] = start
                count += 1
            spans[count - 1, 1] = stop
    return max(1, count)


@subroutine
def _peak(scores: Array, spans: Array, lane: int, horizon: int) -> Any:
    """The greatest visible score of each of `LANES` queries, or zero if it has none."""
    peak = repeated(-np.inf)
    for span in range(len(spans)):
        for key in range(spans[span, 0], spans[span, 1]):
            hidden, score = key + 1 - horizon - lane, load(scores, (key, lane), LANES)
            if hidden > 0:
                score = first(hidden, repeated(-np.inf), score)
            peak = _larger(score, peak)
    return _zero_if_hidden(peak)


@subroutine
def _exponentiate(scores: Array, spans: Array, lane: int, horizon: int, shift: Any) -> Any:
    """Overwrite the scores of `LANES` queries with exp(score - shift), or zero if they are hidden.

    Returns the sum for each query.
    """
    sums = repeated(0.0)
    for span in range(len(spans)):
        part = repeated(0.0)
        for key in range(spans[span, 0], spans[span, 1]):
            hidden, power = key + 1 - horizon - lane, repeated(0.0)
            if hidden < LANES:
                power = exp(load(scores, (key, lane), LANES) - shift)
            if hidden > 0:
                power = first(hidden, repeated(0.0), power)
            store(scores, (key, lane), LANES, power)
            part += power
        sums += part
    return sums


@subroutine
def _drop(scores: Array, factors: Array, spans: Array) -> None:
    for span in range(len(spans)):
        for key in range(spans[span, 0], spans[span, 1]):
            for lane in range(0, BLOCK, LANES):
                at = key, lane
                store(scores, at, LANES, load(scores, at, LANES) * load(factors, at, LANES))


@loop
def forward(
    start: int,
    stop: int,
    workspace: tuple[Array, ...],
    span_buffer: Array,
    out: Array,
    logsumexp: Array,
    totals: Array,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    keep: Array,
    mask_samples: Array,
    mask_is_bool: bool,
    scale: float,
    keep_scale: float,
    first_horizon: int,
) -> None:
    """Compute the heads from `start` to `stop`, counted through all samples.

    A sample's mask is `mask[mask_samples[sample]]`. `keep` is empty without dropout. `totals` is
    empty, or gets each query's sum of exp(score - logsumexp).
    """
    _, heads, queries, width = query.shape
    _, key_heads, keys, value_width = value.shape
    k, v, q, q_columns, flags, flag_columns, weights, stats, mixed = workspace
    for index in range(start, stop):
        sample, head = index // heads, index % heads
        if index == start or head % (heads // key_heads) == 0:
            shared = sample, head * key_heads // heads, _ZERO
            _read(k, key, shared, keys, 1.0)
            _read(v, value, shared, keys, 1.0)
        for top in range(0, queries, BLOCK):
            rows, horizon = min(BLOCK, queries - top), first_horizon + top
            _read(q, query, (sample, head, top), rows, scale)
            _transpose(q_columns, q)
            if mask is None:
                count = _causal_spans(span_buffer, keys, rows, horizon)
            else:
                _read(flags, mask, (mask_samples[sample], head, top), rows, 1.0)
                _transpose(flag_columns, flags)
                form = mask.shape[3], mask_is_bool
                count = _masked_spans(span_buffer, keys, rows, horizon, flag_columns, form, weights)
            spans = span_buffer[:count]
            _pair(weights, k, q_columns, spans, width, np.bool_(mask is not None))

            for lane in range(0, BLOCK, LANES):
                peak = _peak(weights, spans, lane, horizon)
                store(stats, (0, lane), LANES, peak)
                store(stats, (1, lane), LANES, _exponentiate(weights, spans, lane, horizon, peak))
            if keep.size:
                _read(flags, keep, (sample, head, top), rows, 1.0)
                _transpose(flag_columns, flags)
                _drop(weights, flag_columns, spans)

            _sum_over_keys(mixed, weights, v, spans, rows, horizon)
            for row in range(rows):
                at = sample, head, top + row
                highest, powers = element(stats, (0, row)), element(stats, (1, row))
                whole = np.float32(1) if powers == 0 else powers
                logsumexp[at] = highest + np.log(whole)
                if totals.size:
                    totals[at] = powers * np.exp(highest - logsumexp[at])
                for i in range(0, value_width, LANES):
                    result = load(mixed, (row, i), LANES) * (keep_scale / whole)
                    store(out, (sample, head, top + row, i), value_width - i, result)


@loop
def backward(
    start: int,
    stop: int,
    workspace: tuple[Array, ...],
    span_buffer: Array,
    of_query: Array,
    of_key: Array,
    of_value: Array,
    of_mask: Array,
    grad: Array,
    out: Array,
    logsumexp: Array,
    is_block: bool,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    keep: Array,
    mask_samples: Array,
    mask_is_bool: bool,
    scale: float,
    keep_scale: float,
    first_horizon: int,
) -> None:
    """Compute the heads of `of_key` from `start` to `stop`, and the query heads that add to them.

    `of_key` and `of_value` may have more heads than the key. Each is then the sum over a part of
    a group of query heads. `of_mask` is empty, or is zero and gets the gradient of the scores.
    With `is_block` there are further keys, so the weights of these do not add up to one.
    """
    _, heads, queries, width = query.shape
    _, key_heads, keys, value_width = value.shape
    k, v, q, q_columns, flags, flag_columns, weights, stats, g = workspace[:9]
    g_columns, of_scores, of_q, of_k, of_v = workspace[9:]
    parts = of_key.shape[1]
    for index in range(start, stop):
        sample, part = index // parts, index % parts
        shared = sample, part * key_heads // parts, _ZERO
        _read(k, key, shared, keys, 1.0)
        _read(v, value, shared, keys, 1.0)
        # Reading no rows leaves zeros.
        _read(of_k, key, shared, _ZERO, 1.0)
        _read(of_v, value, shared, _ZERO, 1.0)
        for head in range(part * heads // parts, (part + 1) * heads // parts):
            for top in range(0, queries, BLOCK):
                rows, horizon = min(BLOCK, queries - top), first_horizon + top
                corner = sample, head, top
                _read(q, query, corner, rows, scale)
                _read(g, grad, corner, rows, 1.0)
                _transpose(q_columns, q)
                _transpose(g_columns, g)
                for row in range(rows):
                    products = repeated(0.0)
                    for i in range(0, value_width, LANES):
                        result = load(out, (sample, head, top + row, i), value_width - i)
                        products += result * load(g, (row, i), LANES)
                    stats[0, row] = total(products)
                if mask is None:
                    count = _causal_spans(span_buffer, keys, rows, horizon)
                else:
                    _read(flags, mask, (mask_samples[sample], head, top), rows, 1.0)
                    _transpose(flag_columns, flags)
                    form = mask.shape[3], mask_is_bool
                    count = _masked_spans(
                        span_buffer, keys, rows, horizon, flag_columns, form, weights
                    )
                spans = span_buffer[:count]
                _pair(weights, k, q_columns, spans, width, np.bool_(mask is not None))
                _pair(of_scores, v, g_columns, spans, value_width, np.False_)

                if keep.size:
                    _read(flags, keep, corner, rows, keep_scale)
                    _transpose(flag_columns, flags)
                    _drop(of_scores, flag_columns, spans)
                for lane in range(0, BLOCK, LANES):
                    shift = load(logsumexp, (sample, head, top + lane), rows - lane)
                    expected = load(stats, (0, lane), rows - lane)
                    sums = _exponentiate(weights, spans, lane, horizon, shift)
                    # The sum is not one where huge scores have left the logsumexp rounded.
                    normalizer = repeated(1.0) if is_block else 1.0 / _one_if_zero(sums)
                    for span in range(count):
                        for i in range(spans[span, 0], spans[span, 1]):
                            weight = load(weights, (i, lane), LANES) * normalizer
                            of_weight = load(of_scores, (i, lane), LANES)
                            store(weights, (i, lane), LANES, weight)
                            store(of_scores, (i, lane), LANES, weight * (of_weight - expected))
                if keep.size:
                    _drop(weights, flag_columns, spans)

                _add_over_queries(of_v, weights, g, spans, rows, horizon)
                _add_over_queries(of_k, of_scores, q, spans, rows, horizon)
                _sum_over_keys(of_q, of_scores, k, spans, rows, horizon)
                _write(of_query, corner, of_q, rows, scale)
                if mask is not None and of_mask.size:
                    for span in range(count):
                        for row in range(rows):
                            for i in range(spans[span, 0], spans[span, 1]):
                                of_mask[sample, head, top + row, i] = of_scores[i, row]
        _write(of_key, (sample, part, _ZERO), of_k, keys, 1.0)
        _write(of_value, (sample, part, _ZERO), of_v, keys, 1.0)
