"""The microkernels of a matrix product: multiplying one register tile, and packing its operands."""

# Numba does not annotate its code generation.
# mypy: allow-untyped-calls

from __future__ import annotations

from llvmlite import ir
from numba.core import cgutils

from distrt._backends.cpu.tuned.compiler import subroutine
from distrt._backends.cpu.tuned.gemm.pointers import (
    ZEROS,
    Pointer,
    cases,
    counting,
    emitted,
    transposed,
)
from distrt._backends.cpu.tuned.simd import INT64, LANES, Vector

#: A tile's rows and vectors. It fills three quarters of the registers of AVX-512, AVX2 and Neon.
HEIGHT = 6
_VECTORS = 4 if LANES == 16 else 2
#: A tile's columns. A panel is a matrix whose rows are this far apart.
PANEL = _VECTORS * LANES
#: With narrower vectors, a step is too short to hide two more instructions.
_PREFETCHES = LANES == 16


@subroutine
def tile_height(rows: int, tiles: int) -> int:
    """The height of the next tile. The last two split their rows evenly: a short tile is slow."""
    return HEIGHT if tiles > 2 else -(-rows // tiles)


@emitted
def multiply(
    builder: ir.IRBuilder,
    height: ir.Value,
    width: ir.Value,
    depth: ir.Value,
    a: Pointer,
    rows: Pointer,
    steps: Pointer,
    panel: Pointer,
    out: Pointer,
    targets: Pointer,
    bias: Pointer,
    accumulates: ir.Value,
    ahead: Pointer,
    ahead_steps: Pointer,
) -> None:
    """`out[targets[i] + j] = bias[j] + sum(a[rows[i] + steps[k]] * panel[k, j] for k in depth)`.

    If it `accumulates`, what was in `out` takes the place of the bias. Step k prefetches
    `ahead[ahead_steps[k]]`, so that what a later call needs arrives while this one computes.
    """
    used = builder.sdiv(builder.add(width, INT64(LANES - 1)), INT64(LANES))
    for vectors in cases(builder, used, range(1, _VECTORS + 1)):
        counts = [LANES] * (vectors - 1) + [builder.sub(width, INT64((vectors - 1) * LANES))]
        for lines in cases(builder, height, range(1, HEIGHT + 1)):
            sources = [a + row.element() for row in rows.every(1, lines)]
            results = [out + target.element() for target in targets.every(1, lines)]
            sums = [[cgutils.alloca_once_value(builder, ZEROS) for _ in counts] for _ in sources]
            for result in results:
                for part in result.every(LANES, vectors):
                    part.prefetch()
            with counting(builder, depth) as k:
                if _PREFETCHES:
                    (ahead + (ahead_steps + k).element()).prefetch()
                step = (steps + k).element()
                panel_row = panel + builder.mul(k, INT64(PANEL))
                factors = [part.load() for part in panel_row.every(LANES, vectors)]
                for source, row_sums in zip(sources, sums, strict=True):
                    value = Vector.repeating(builder, (source + step).element())
                    for factor, total in zip(factors, row_sums, strict=True):
                        more = value * factor + Vector(builder, builder.load(total))
                        builder.store(more.value, total)
            for result, row_sums in zip(results, sums, strict=True):
                addend = bias.unless(accumulates, result)
                for index, (total, count) in enumerate(zip(row_sums, counts, strict=True)):
                    value = Vector(builder, builder.load(total))
                    value += (addend + index * LANES).load(count)
                    (result + index * LANES).store(value, count)


@emitted
def transpose(
    builder: ir.IRBuilder,
    height: ir.Value,
    width: ir.Value,
    source: Pointer,
    source_stride: ir.Value,
    out: Pointer,
    out_stride: ir.Value,
) -> None:
    """`out[j, i] = source[i, j]`, for a source of at most `LANES` rows."""
    zeros = Pointer.to_zeros(builder)
    with counting(builder, width, LANES) as column:
        rest = builder.sub(width, column)
        rows = (source + column).every(source_stride, LANES)
        results = (out + builder.mul(column, out_stride)).every(out_stride, LANES)
        is_whole = [builder.icmp_signed(">=", size, INT64(LANES)) for size in (height, rest)]
        with builder.if_else(builder.and_(*is_whole), likely=True) as (whole, part):
            with whole:
                columns = transposed([row.load() for row in rows])
                for result, values in zip(results, columns, strict=True):
                    result.store(values)
            with part:
                present = [
                    row.unless(builder.icmp_signed("<=", height, INT64(index)), zeros)
                    for index, row in enumerate(rows)
                ]
                for index, values in enumerate(transposed([row.load(rest) for row in present])):
                    with builder.if_then(builder.icmp_signed(">", rest, INT64(index))):
                        results[index].store(values, height)


@emitted
def copy(builder: ir.IRBuilder, count: ir.Value, source: Pointer, out: Pointer) -> None:
    """Fill a panel's row with `count` elements, and zeros after them."""
    for start in range(0, PANEL, LANES):
        (out + start).store((source + start).load(builder.sub(count, INT64(start))))
