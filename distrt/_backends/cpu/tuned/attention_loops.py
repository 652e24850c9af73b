"""The Numba loops of attention. They take one head and one block of queries at a time.

A block's scores are stored with a row for each key and a column for each query. Each query then
has a lane of its own, so the maximum and the sum of the softmax need no work across lanes.

The operands have the dimensions (sample, head, row, column), with any strides but the last. They
are read straight into float32 scratch matrices that stay in the cache.

The first query of a block sees `horizon` keys, and each later query sees one more. Keys that no
query of the block sees are skipped, so a NaN among them spoils fewer queries than in the formula.
"""

# Numba does not annotate its code generation.
# mypy: allow-untyped-calls

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from distrt._backends.base import Array
from distrt._backends.cpu.tuned.compiling import loop, subroutine
from distrt._backends.cpu.tuned.lanes import FLOAT, INT64, LANES, Lanes, vector_of, where
from distrt._backends.cpu.tuned.vectors import (
    element,
    exp,
    first,
    greatest,
    load,
    on_lanes,
    repeated,
    store,
    total,
    transpose_square,
)

#: The queries in a block, which is also the width of a tile of a product.
BLOCK = 2 * LANES
#: The height of a tile. Its sums take half of the processor's vector registers.
_TILE = LANES // 2
#: The most keys in a span. A span is a range of keys that one product handles.
_SPAN = 128
#: A key whose mask is this far below that of another key gets a weight of exactly zero.
_NEGLIGIBLE = -5e8
#: An offset from the diagonal that leaves out no term of a product.
_FAR = np.int64(1 << 40)
# Numba compiles a subroutine once more for each Python constant that it is called with.
_NO, _YES, _ZERO, _BLOCK = np.False_, np.True_, np.int64(0), np.int64(BLOCK)

#: It need not keep a NaN, since a NaN score spoils its query's sum anyway.
_larger = on_lanes(lambda a, b: where(a > b, a, b))
_zero_if_hidden = on_lanes(lambda peak: where(peak > -np.inf, peak, 0.0))
_one_if_zero = on_lanes(lambda sums: where(sums.isnan() | (sums > 0.0), sums, 1.0))
_hidden_if_false = on_lanes(lambda flags: where(flags > 0.0, flags.like(0.0), -np.inf))
#: One in the lanes whose mask is not negligible beside `peak`, and zero in the others.
_matters = on_lanes(lambda mask, peak: where(mask - peak < _NEGLIGIBLE, mask.like(0.0), 1.0))


def scratch_shapes(
    keys: int, width: int, value_width: int, is_backward: bool
) -> list[tuple[int, int]]:
    """Those of the float32 matrices that a loop takes as `scratch`. They need no initial values."""
    shapes = [(keys, width), (keys, value_width), (BLOCK, width), (width, BLOCK)]
    shapes += [(keys + 1, BLOCK), (BLOCK, keys), (keys, BLOCK), (2, BLOCK), (BLOCK, value_width)]
    if is_backward:
        shapes += [(value_width, BLOCK), (keys, BLOCK), (BLOCK, width), *shapes[:2]]
    padded = [(-(-rows // BLOCK) * BLOCK, -(-columns // BLOCK) * BLOCK) for rows, columns in shapes]
    # An odd number of vectors keeps long rows from competing for the same cache lines.
    return [(rows, columns + LANES * (columns > BLOCK)) for rows, columns in padded]


def empty_spans(keys: int) -> Array:
    """What a loop takes as `spans`: room for the start and the stop of each."""
    return np.empty((keys // _TILE + 1, 2), np.int64)


@intrinsic
def _multiply_tile(
    _: Any, out: Any, a: Any, b: Any, bounds: Any, transposes: Any, adds: Any
) -> Any:
    """One tile of `_multiply`. `bounds` has its first row and column, and the range of terms."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        out, a, b = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args[:3], values, strict=_NO)
        )
        top, left, start, stop = cgutils.unpack_tuple(builder, values[3])
        transposes, adds = values[4:]
        rows = [builder.add(top, INT64(row)) for row in range(_TILE)]
        columns = [builder.add(left, INT64(column)) for column in range(0, BLOCK, LANES)]
        a_width = builder.extract_value(a.shape, 1)
        row_step = builder.select(transposes, INT64(1), a_width)
        term_step = builder.select(transposes, a_width, INT64(1))

        def vector_at(matrix: Any, row: Any, column: Any) -> Any:
            offset = builder.add(builder.mul(row, builder.extract_value(matrix.shape, 1)), column)
            address = builder.gep(matrix.data, [offset])
            return builder.bitcast(address, vector_of(FLOAT).as_pointer())

        zero = vector_of(FLOAT)(None)
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in columns] for _ in rows]
        with cgutils.for_range_slice(builder, start, stop, INT64(1)) as (term, _):
            line = [builder.load(vector_at(b, term, column), align=4) for column in columns]
            for row, row_sums in zip(rows, sums, strict=_YES):
                offset = builder.add(builder.mul(row, row_step), builder.mul(term, term_step))
                factor = Lanes.repeating(builder, builder.load(builder.gep(a.data, [offset])))
                for vector, place in zip(line, row_sums, strict=_YES):
                    builder.store(
                        (factor * factor.new(vector) + factor.new(builder.load(place))).value, place
                    )

        places = [
            (vector_at(out, row, column), place)
            for row, row_sums in zip(rows, sums, strict=_YES)
            for column, place in zip(columns, row_sums, strict=_YES)
        ]
        with builder.if_then(adds):
            for target, place in places:
                builder.store(
                    builder.fadd(builder.load(target, align=4), builder.load(place)), place
                )
        for target, place in places:
            builder.store(builder.load(place), target, align=4)
        return context.get_dummy_value()

    return types.none(
        out, a, b, types.UniTuple(types.int64, 4), types.boolean, types.boolean
    ), generate


@subroutine
def _multiply(
    out: Array,
    a: Array,
    b: Array,
    rows: tuple[int, int],
    columns: int,
    terms: tuple[int, int],
    band: tuple[int, int],
    transposes: bool,
    adds: bool,
) -> None:
    """`out[rows, :columns] = a[rows, terms] @ b[terms, :columns]`, rounded up to whole tiles.

    It uses `a.T` if `transposes`, and `+=` if `adds`. The factor for a row and a term must be
    zero unless `band[0] <= term - row < band[1]`, and most such terms are skipped.
    """
    for column in range(0, columns, BLOCK):
        for row in range(rows[0], rows[1], _TILE):
            start, stop = max(terms[0], row + band[0]), min(terms[1], row + _TILE - 1 + band[1])
            _multiply_tile(out, a, b, (row, column, start, stop), transposes, adds)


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
def _causal_spans(spans: Array, seen: int) -> int:
    """Fill `spans` with ranges that make up `range(seen)`, and return their number."""
    count = max(1, -(-seen // _SPAN))
    for span in range(count):
        spans[span, 0], spans[span, 1] = span * _SPAN, min(seen, (span + 1) * _SPAN)
    return count


@subroutine
def _masked_spans(
    spans: Array,
    scores: Array,
    mask: Array,
    columns: int,
    is_bool: bool,
    rows: int,
    seen: int,
    horizon: int,
) -> int:
    """Like `_causal_spans`, but it leaves out each tile of keys that the mask hides.

    `mask` is the block's mask, with `columns` keys or one for all. It is copied to `scores` as
    numbers to add.
    """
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
def _exponentiate(
    scores: Array, spans: Array, count: int, lane: int, horizon: int, shift: Any
) -> Any:
    """Overwrite the scores of `LANES` queries with exp(score - shift), or zero if they are hidden.

    Returns the sum for each query, or one in place of zero.
    """
    sums = repeated(0.0)
    for span in range(count):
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
    return _one_if_zero(sums)


@subroutine
def _seen(keys: int, rows: int, horizon: int) -> int:
    """How many keys the last of `rows` queries sees, rounded up to whole tiles."""
    return max(0, min(keys, -(-(horizon + rows - 1) // _TILE) * _TILE))


@loop
def forward(
    start: int,
    stop: int,
    scratch: tuple[Array, ...],
    spans: Array,
    out: Array,
    logsumexp: Array,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    keep: Array | None,
    mask_samples: Array,
    mask_is_bool: bool,
    scale: float,
    keep_scale: float,
    first_horizon: int,
) -> None:
    """Compute the heads from `start` to `stop`, counted through all samples."""
    _, heads, queries, width = query.shape
    is_masked = _NO if mask is None else _YES
    _, key_heads, keys, value_width = value.shape
    group, everything = heads // key_heads, (-_FAR, _FAR)
    k, v, q, q_columns, scores, flags, flag_columns, stats, mixed = scratch
    for index in range(start, stop):
        sample, head = index // heads, index % heads
        if index == start or head % group == 0:
            _read(k, key, (sample, head // group, _ZERO), keys, 1.0)
            _read(v, value, (sample, head // group, _ZERO), keys, 1.0)
        for top in range(0, queries, BLOCK):
            rows, horizon = min(BLOCK, queries - top), first_horizon + top
            corner, seen = (sample, head, top), _seen(keys, rows, horizon)
            _read(q, query, corner, rows, scale)
            _transpose(q_columns, q)
            if mask is None:
                count = _causal_spans(spans, seen)
            else:
                _read(flags, mask, (mask_samples[sample], head, top), rows, 1.0)
                _transpose(flag_columns, flags)
                count = _masked_spans(
                    spans, scores, flag_columns, mask.shape[3], mask_is_bool, rows, seen, horizon
                )
            for span in range(count):
                part = spans[span, 0], spans[span, 1]
                _multiply(
                    scores,
                    k,
                    q_columns,
                    part,
                    _BLOCK,
                    (_ZERO, width),
                    everything,
                    _NO,
                    is_masked,
                )

            for lane in range(0, BLOCK, LANES):
                peak = repeated(-np.inf)
                for span in range(count):
                    for i in range(spans[span, 0], spans[span, 1]):
                        score = load(scores, (i, lane), LANES)
                        if i >= horizon + lane:
                            score = first(i + 1 - horizon - lane, repeated(-np.inf), score)
                        peak = _larger(score, peak)
                peak = _zero_if_hidden(peak)
                store(stats, (0, lane), LANES, peak)
                store(
                    stats,
                    (1, lane),
                    LANES,
                    _exponentiate(scores, spans, count, lane, horizon, peak),
                )
            if keep is not None:
                _read(flags, keep, corner, rows, 1.0)
                _transpose(flag_columns, flags)
                for i in range(seen):
                    for lane in range(0, BLOCK, LANES):
                        kept = load(flag_columns, (i, lane), LANES)
                        store(scores, (i, lane), LANES, load(scores, (i, lane), LANES) * kept)

            for span in range(count):
                part = spans[span, 0], spans[span, 1]
                _multiply(
                    mixed,
                    scores,
                    v,
                    (_ZERO, rows),
                    value_width,
                    part,
                    (-_FAR, horizon),
                    _YES,
                    span > 0,
                )
            for row in range(rows):
                whole = element(stats, (1, row))
                logsumexp[sample, head, top + row] = element(stats, (0, row)) + np.log(whole)
                for i in range(0, value_width, LANES):
                    result = load(mixed, (row, i), LANES) * (keep_scale / whole)
                    store(out, (sample, head, top + row, i), value_width - i, result)


@loop
def backward(
    start: int,
    stop: int,
    scratch: tuple[Array, ...],
    spans: Array,
    of_query: Array,
    of_key: Array,
    of_value: Array,
    of_mask: Array | None,
    grad: Array,
    out: Array,
    logsumexp: Array,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    keep: Array | None,
    mask_samples: Array,
    mask_is_bool: bool,
    scale: float,
    keep_scale: float,
    first_horizon: int,
) -> None:
    """Compute the heads of `of_key` from `start` to `stop`, and the query heads that add to them.

    `of_key` and `of_value` may have more heads than the key. Each is then the sum over a part of
    a group of query heads. `of_mask` must be zero, and gets the gradient of the scores.
    """
    _, heads, queries, width = query.shape
    is_masked = _NO if mask is None else _YES
    _, key_heads, keys, value_width = value.shape
    parts, everything = of_key.shape[1], (-_FAR, _FAR)
    k, v, q, q_columns, weights, flags, flag_columns, stats, g = scratch[:9]
    g_columns, of_scores, of_q, of_k, of_v = scratch[9:]
    for index in range(start, stop):
        sample, part_index = index // parts, index % parts
        shared = sample, part_index * key_heads // parts, _ZERO
        _read(k, key, shared, keys, 1.0)
        _read(v, value, shared, keys, 1.0)
        _read(of_k, key, shared, _ZERO, 1.0)
        _read(of_v, value, shared, _ZERO, 1.0)
        for head in range(part_index * heads // parts, (part_index + 1) * heads // parts):
            for top in range(0, queries, BLOCK):
                rows, horizon = min(BLOCK, queries - top), first_horizon + top
                corner, seen = (sample, head, top), _seen(keys, rows, horizon)
                _read(q, query, corner, rows, scale)
                _read(g, grad, corner, rows, 1.0)
                _transpose(q_columns, q)
                _transpose(g_columns, g)
                for row in range(rows):
                    products = repeated(0.0)
                    for i in range(0, value_width, LANES):
                        result = load(out, (sample, head, top + row, i), value_width - i)
                        products += result * load(g, (row, i), LANES)
                    store(stats, (0, row), 1, repeated(total(products)))
                if mask is None:
                    count = _causal_spans(spans, seen)
                else:
                    _read(flags, mask, (mask_samples[sample], head, top), rows, 1.0)
                    _transpose(flag_columns, flags)
                    count = _masked_spans(
                        spans,
                        weights,
                        flag_columns,
                        mask.shape[3],
                        mask_is_bool,
                        rows,
                        seen,
                        horizon,
                    )
                if keep is not None:
                    _read(flags, keep, corner, rows, keep_scale)
                    _transpose(flag_columns, flags)
                for span in range(count):
                    part = spans[span, 0], spans[span, 1]
                    _multiply(
                        weights,
                        k,
                        q_columns,
                        part,
                        _BLOCK,
                        (_ZERO, width),
                        everything,
                        _NO,
                        is_masked,
                    )
                    _multiply(
                        of_scores,
                        v,
                        g_columns,
                        part,
                        _BLOCK,
                        (_ZERO, value_width),
                        everything,
                        _NO,
                        _NO,
                    )

                for lane in range(0, BLOCK, LANES):
                    shift = load(logsumexp, (sample, head, top + lane), rows - lane)
                    expected = load(stats, (0, lane), rows - lane)
                    # The sum is not one where huge scores have left the logsumexp rounded.
                    share = 1.0 / _exponentiate(weights, spans, count, lane, horizon, shift)
                    for span in range(count):
                        for i in range(spans[span, 0], spans[span, 1]):
                            weight, kept = load(weights, (i, lane), LANES) * share, repeated(1.0)
                            if keep is not None:
                                kept = load(flag_columns, (i, lane), LANES)
                            of_weight = load(of_scores, (i, lane), LANES) * kept
                            store(of_scores, (i, lane), LANES, weight * (of_weight - expected))
                            store(weights, (i, lane), LANES, weight * kept)

                by_query, by_key = (-_FAR, horizon), (1 - horizon, _FAR)
                for span in range(count):
                    part = spans[span, 0], spans[span, 1]
                    _multiply(
                        of_q, of_scores, k, (_ZERO, rows), width, part, by_query, _YES, span > 0
                    )
                    _multiply(of_k, of_scores, q, part, width, (_ZERO, rows), by_key, _NO, _YES)
                    _multiply(of_v, weights, g, part, value_width, (_ZERO, rows), by_key, _NO, _YES)
                    if of_mask is not None:
                        for row in range(rows):
                            for i in range(*part):
                                of_mask[sample, head, top + row, i] = of_scores[i, row]
                _write(of_query, corner, of_q, rows, scale)
        _write(of_key, (sample, part_index, _ZERO), of_k, keys, 1.0)
        _write(of_value, (sample, part_index, _ZERO), of_v, keys, 1.0)
