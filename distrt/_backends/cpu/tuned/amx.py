"""Float32 matrix products on AMX, the matrix unit of recent Intel server processors.

The unit multiplies only bfloat16 values, but 16 times as fast as the vector units multiply float32
ones, and it sums in float32. A float32 value is exactly the sum of three bfloat16 values, which are
called its pieces here. Of the nine products of two values' pieces, three are no larger than
float32's rounding error. The other six give a result that is as accurate as BLAS's.

The operands are split block by block, into buffers that stay in the second-level cache. The order
of the sums depends on the shapes alone, not on the threads or on the operands' memory order.
"""

# Numba does not annotate its code generation.
# mypy: allow-untyped-calls

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils

from distrt._backends.base import Array
from distrt._backends.cpu.tuned import parallel
from distrt._backends.cpu.tuned.compiling import subroutine
from distrt._backends.cpu.tuned.convolution.memory import empty, scratch
from distrt._backends.cpu.tuned.convolution.pointers import (
    ZEROS,
    Pointer,
    at,
    cases,
    counting,
    emitted,
    loop,
    transposed,
)
from distrt._backends.cpu.tuned.convolution.products import shares, thread_count
from distrt._backends.cpu.tuned.lanes import INT64, LANES, Lanes, where

#: A tile register holds 16 rows of 16 words. A word is a float32, or two bfloat16 values.
_TILE = 16
_TILE_WORDS = _TILE * _TILE
#: One step adds this many terms to a square of the result with this side, which is four tiles.
_STEP = 2 * _TILE
#: The operand of `ldtilecfg` that gives all eight registers their full size.
_CONFIGURATION = np.array([1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8], np.uint8)
#: By the number of pieces: which piece of `a` and of `b` each product takes. Neighbours share one,
#: which stays in its registers.
_PRODUCTS = {1: [(0, 0)], 3: [(2, 0), (1, 0), (1, 1), (0, 1), (0, 2), (0, 0)]}

#: The most terms in a block, and the most elements in a block of `a` and in a block of `b`.
_DEPTH, _A_BLOCK, _B_BLOCK = 256, 1 << 14, 1 << 17
#: A thread's words of scratch memory: the pieces of both blocks, and a square of sums.
_SCRATCH = (_A_BLOCK + _B_BLOCK) * 3 // 2 + _STEP * _STEP
#: This many multiplications take as long as copying an element.
_MULTIPLICATIONS_PER_COPY = 16
#: Splitting one row or column of an operand takes as long as computing this many results.
_SPLITTING_COST = 64
#: The unit treats subnormal numbers as zero, and an infinity has no pieces. So the largest
#: magnitude in each operand must be zero or lie between these.
_LEAST_PEAK, _MOST_PEAK = 2.0**-40, 2.0**50
_NO_BIAS = np.empty(0, np.float32)

binding.initialize_native_asmparser()


def _instruction(builder: ir.IRBuilder, text: str, *operands: ir.Value) -> None:
    """Inline assembly, because LLVM's own support for tile registers varies between releases."""
    signature = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    builder.asm(signature, text, "r," * len(operands) + "~{memory}", operands, side_effect=True)


@emitted
def _claim_tiles(builder: ir.IRBuilder, configuration: Pointer) -> None:
    _instruction(builder, "ldtilecfg ($0)", configuration.value)


@emitted
def _release_tiles(builder: ir.IRBuilder) -> None:
    _instruction(builder, "tilerelease")


def _pieces(x: Lanes, count: int) -> list[Lanes]:
    """The bits of `count` bfloat16 values that add up to `x`, each in the upper half of a word."""
    pieces = []
    for _ in range(count - 1):
        pieces.append((x.bits() + 0x8000) & -0x10000)
        x -= pieces[-1].from_bits()
    return [*pieces, x.bits() & -0x10000]


@emitted
def _split_tile(
    builder: ir.IRBuilder,
    first: Pointer,
    second: Pointer,
    stride: ir.Value,
    transposes: ir.Value,
    pieces: ir.Value,
    out: Pointer,
    peak: Pointer,
) -> None:
    """Writes one tile per piece. Each word gets an element of the `first` and `second` square.

    The squares' rows are `stride` apart. `peak` is a vector of the largest magnitudes so far.
    """
    squares = [first, second]
    memory = cgutils.alloca_once(builder, ZEROS.type, 2 * _TILE)
    turned = Pointer(builder, builder.bitcast(memory, first.value.type)).every(_TILE_WORDS, 2)
    with builder.if_then(transposes):
        for square, copy in zip(squares, turned, strict=True):
            columns = transposed([row.load() for row in square.every(stride, _TILE)])
            for row, column in zip(copy.every(_TILE, _TILE), columns, strict=True):
                row.store(column)
    squares = [each.unless(transposes, copy) for each, copy in zip(squares, turned, strict=True)]
    stride = builder.select(transposes, INT64(_TILE), stride)

    for count in cases(builder, pieces, list(_PRODUCTS)):
        # Compared as integers, NaN is larger than any number.
        largest = peak.load().bits()
        rows = zip(*(square.every(stride, _TILE) for square in squares), strict=True)
        for index, pair in enumerate(rows):
            values = [row.load() for row in pair]
            for size in (abs(value).bits() for value in values):
                largest = where(size > largest, size, largest)
            lower, upper = (_pieces(value, count) for value in values)
            for piece in range(count):
                words = lower[piece] >> 16 | upper[piece]
                (out + (2 * piece * _TILE + index) * _TILE).store(words.from_bits())
        peak.store(largest.from_bits())


@subroutine
def _split_block(
    source: Any,
    lines: int,
    depth: int,
    line_stride: int,
    term_stride: int,
    is_left: bool,
    pieces: int,
    out: Any,
    peak: Any,
    edge: Any,
) -> None:
    """Splits `depth` terms of some lines, which are rows of `a` or columns of `b`.

    `out` is indexed by (32 lines, 32 terms, piece, 16 lines), and each entry is a tile. The source
    is read in the order of its memory. At its edges it is copied to `edge`, to pad it with zeros.
    """
    steps, strips = -(-depth // _STEP), 2 * -(-lines // _STEP)
    terms_are_adjacent = term_stride == 1
    # The rows of a tile are lines for the left operand, and terms for the right one.
    transposes = terms_are_adjacent != is_left
    outer_count, inner_count = (strips, steps) if terms_are_adjacent else (steps, strips)
    stride = line_stride if terms_are_adjacent else term_stride
    for outer in range(outer_count):
        for inner in range(inner_count):
            strip, step = (outer, inner) if terms_are_adjacent else (inner, outer)
            line, term = strip * _TILE, step * _STEP
            first = at(source, line * line_stride + term * term_stride)
            tile = at(out, ((strip // 2 * steps + step) * pieces * 2 + strip % 2) * _TILE_WORDS)
            second, rows_apart = at(first, _TILE * term_stride), stride
            if line + _TILE > lines or term + _STEP > depth:
                across, down = (_STEP, 1) if terms_are_adjacent else (1, _TILE)
                for i in range(_TILE * _STEP):
                    edge[i] = 0
                for i in range(min(_TILE, lines - line)):
                    for k in range(min(_STEP, depth - term)):
                        edge[i * across + k * down] = first[i * line_stride + k * term_stride]
                first, second, rows_apart = edge, at(edge, _TILE * down), max(across, down)
            _split_tile(first, second, rows_apart, transposes, pieces, tile, peak)


@emitted
def _multiply_square(
    builder: ir.IRBuilder, a: Pointer, b: Pointer, steps: ir.Value, pieces: ir.Value, sums: Pointer
) -> None:
    """Writes 32 by 32 sums. Registers 0 to 3 hold them, 4 and 5 hold `a`, and 6 and 7 hold `b`."""
    corners = list(itertools.product(range(2), repeat=2))
    for register in range(4):
        _instruction(builder, f"tilezero %tmm{register}")
    for count in cases(builder, pieces, list(_PRODUCTS)):
        with counting(builder, steps) as step:
            offset = builder.mul(step, INT64(count * 2 * _TILE_WORDS))
            loaded: dict[int, int] = {}
            for pair in _PRODUCTS[count]:
                for register, operand, piece in zip((4, 6), (a, b), pair, strict=True):
                    for half in range(2) if loaded.get(register) != piece else ():
                        tile = operand + offset + (2 * piece + half) * _TILE_WORDS
                        text = f"tileloadd ($0,$1), %tmm{register + half}"
                        _instruction(builder, text, tile.value, INT64(4 * _TILE))
                    loaded[register] = piece
                for i, j in corners:
                    _instruction(builder, f"tdpbf16ps %tmm{6 + j}, %tmm{4 + i}, %tmm{2 * i + j}")
    for i, j in corners:
        corner = sums + (i * _STEP + j) * _TILE
        text = f"tilestored %tmm{2 * i + j}, ($0,$1)"
        _instruction(builder, text, corner.value, INT64(4 * _STEP))


@emitted
def _store_square(
    builder: ir.IRBuilder,
    sums: Pointer,
    height: ir.Value,
    width: ir.Value,
    out: Pointer,
    stride: ir.Value,
    accumulates: ir.Value,
    has_bias: ir.Value,
    bias: Pointer,
) -> None:
    """`out = sums`, plus what was in `out` if it `accumulates`, and then plus a row of biases."""
    with counting(builder, width, LANES) as column:
        count = builder.sub(width, column)
        added = (bias + column).load(builder.select(has_bias, count, INT64(0)))
        earlier_count = builder.select(accumulates, count, INT64(0))
        with counting(builder, height) as row:
            target = out + builder.mul(row, stride) + column
            total = (sums + builder.mul(row, INT64(_STEP)) + column).load()
            target.store(total + target.load(earlier_count) + added, count)


@loop
def _multiply_parts(
    start: int,
    stop: int,
    out: Array,
    a: Array,
    b: Array,
    bias: Array,
    parts: Array,
    memory: Array,
    peaks: Array,
    configuration: Array,
    pieces: int,
    terms: int,
    a_down: int,
    a_across: int,
    b_down: int,
    b_across: int,
) -> None:
    width = out.shape[1]
    # The blocks are equally deep, since a shallow one at the end would be slow.
    depth = -(-terms // (-(-terms // _DEPTH) * _STEP)) * _STEP
    block_height = _A_BLOCK // depth // _STEP * _STEP
    block_width = _B_BLOCK // depth // _STEP * _STEP
    _claim_tiles(at(configuration, 0))
    for part in range(start, stop):
        top, bottom, left, right = parts[part]
        of_a = at(memory, part * _SCRATCH)
        of_b = at(of_a, _A_BLOCK * 3 // 2)
        square = at(of_b, _B_BLOCK * 3 // 2)
        a_peak, b_peak = at(peaks, 2 * part * LANES), at(peaks, (2 * part + 1) * LANES)
        for column in range(left, right, block_width):
            columns = min(block_width, right - column)
            for term in range(0, terms, depth):
                count = min(depth, terms - term)
                steps = -(-count // _STEP)
                line_words = steps * pieces * _TILE
                has_bias = len(bias) > 0 and term + count == terms
                block = at(b, term * b_down + column * b_across)
                _split_block(
                    block, columns, count, b_across, b_down, False, pieces, of_b, b_peak, square
                )
                for row in range(top, bottom, block_height):
                    rows = min(block_height, bottom - row)
                    block = at(a, row * a_down + term * a_across)
                    _split_block(
                        block, rows, count, a_down, a_across, True, pieces, of_a, a_peak, square
                    )
                    for i in range(0, rows, _STEP):
                        for j in range(0, columns, _STEP):
                            strips = at(of_a, i * line_words), at(of_b, j * line_words)
                            _multiply_square(strips[0], strips[1], steps, pieces, square)
                            _store_square(
                                square,
                                min(_STEP, rows - i),
                                min(_STEP, columns - j),
                                at(out, (row + i) * width + column + j),
                                width,
                                term > 0,
                                has_bias,
                                at(bias, column + j),
                            )
    _release_tiles()


@functools.lru_cache(maxsize=1024)
def _partition(threads: int, height: int, width: int) -> Array:
    """The bounds of each thread's rows and columns, in the grid that finishes first."""

    def grid(column_parts: int) -> tuple[list[tuple[int, int]], ...]:
        row_parts = min(threads // column_parts, -(-height // _STEP))
        return shares(height, row_parts, _STEP), shares(width, column_parts, _STEP)

    def duration(cuts: tuple[list[tuple[int, int]], ...]) -> int:
        rows, columns = (max(stop - start for start, stop in bounds) for bounds in cuts)
        return rows * columns + (rows + columns) * _SPLITTING_COST

    best = min(map(grid, range(1, min(threads, -(-width // _STEP)) + 1)), key=duration)
    return np.array(list(itertools.product(*best))).reshape(-1, 4)


def _in_memory(matrix: Array) -> tuple[Array, int, int]:
    """A vector that begins with the matrix, and the matrix's strides in elements. One is 1.

    A transpose or a slice of a dense matrix is not copied.
    """
    (height, width), flags = matrix.shape, matrix.flags
    if flags.aligned and flags.writeable:
        if flags.c_contiguous:
            return matrix.ravel(), width, 1
        if flags.f_contiguous:
            return matrix.T.ravel(), 1, height
        if min(matrix.strides) == matrix.itemsize:
            down, across = (stride // matrix.itemsize for stride in matrix.strides)
            span = (height - 1) * down + (width - 1) * across + 1
            memory = np.lib.stride_tricks.as_strided(matrix, (span,), (matrix.itemsize,))
            return memory, down, across
    return matrix.copy().ravel(), width, 1


def multiply(a: Array, b: Array, bias: Array | None, pieces: int) -> Array | None:
    """`a @ b + bias` for float32 matrices that are not empty. `bias` is a contiguous row.

    One piece is enough if the values are those of bfloat16 arrays. Returns None if an operand's
    values are too large or too small for the unit.
    """
    (height, terms), width = a.shape, b.shape[1]
    out = empty(height, width)
    (a, *a_strides), (b, *b_strides) = _in_memory(a), _in_memory(b)
    work = height * width * terms // _MULTIPLICATIONS_PER_COPY
    parts = _partition(thread_count(work), height, width)
    peaks = np.zeros((len(parts), 2, LANES), np.float32)
    operands = out, a, b, _NO_BIAS if bias is None else bias
    layout = _CONFIGURATION, pieces, terms, *a_strides, *b_strides
    memory = scratch(len(parts) * _SCRATCH)
    parallel.run(_multiply_parts, len(parts), work, *operands, parts, memory, peaks, *layout)
    fits = all(x == 0 or _LEAST_PEAK <= x <= _MOST_PEAK for x in peaks.max(axis=(0, 2)).tolist())
    return out if fits else None
