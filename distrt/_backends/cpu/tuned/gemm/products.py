"""Blocked, threaded matrix products that read the left operand in place, through offset tables.

This lets convolution skip im2col: an element of the matrix of patches lies at a patch's offset plus
a filter tap's.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from distrt._backends.base import Array
from distrt._backends.cpu.tuned import parallel
from distrt._backends.cpu.tuned.compiler import subroutine
from distrt._backends.cpu.tuned.gemm.memory import LINE, offsets, workspace
from distrt._backends.cpu.tuned.gemm.pointers import at, loop
from distrt._backends.cpu.tuned.gemm.tiles import (
    HEIGHT,
    PANEL,
    copy,
    multiply,
    tile_height,
    transpose,
)
from distrt._backends.cpu.tuned.simd import LANES

#: The most terms that are summed in registers, and the most elements of packed panels, which
#: must stay in the second-level cache.
_DEPTH = 256
_BLOCK = 1 << 15
_ROWS_AHEAD = 3 * HEIGHT
#: This many multiplications take as long as copying an element.
MULTIPLICATIONS_PER_COPY = 8


class Left(NamedTuple):
    """Element (i, k) of group g is at `g * group_stride + rows[i] + steps[k]`."""

    rows: Array
    steps: Array
    group_stride: int


class Right(NamedTuple):
    """Element (k, j) of group g is at `g * group_stride + steps[k] + j * column_stride`.

    Either the columns or the steps are adjacent in memory.
    """

    steps: Array
    column_stride: int
    group_stride: int


class Out(NamedTuple):
    """Element (i, j) of group g is at `g * width + rows[i] + j`."""

    rows: Array
    width: int


@subroutine
def _pack(panels: Any, depth: int, width: int, b: Any, steps: Any, column_stride: int) -> None:
    if column_stride == 1:
        for k in range(depth):
            for j in range(0, width, PANEL):
                copy(width - j, at(b, steps[k] + j), at(panels, j * depth + k * PANEL))
    else:
        for j in range(0, width, LANES):
            target = at(panels, (j - j % PANEL) * depth + j % PANEL)
            source = at(b, steps[0] + j * column_stride)
            transpose(width - j, depth, source, column_stride, target, PANEL)


@subroutine
def _multiply_block(
    height: int,
    width: int,
    depth: int,
    a: Any,
    rows: Any,
    steps: Any,
    a_ahead: Any,
    panels: Any,
    out: Any,
    targets: Any,
    bias: Any,
    accumulates: bool,
    next_b: Any,
    b_ahead: Any,
    column_stride: int,
) -> None:
    """The last tiles prefetch the next block of b, and the others the rows of a that follow."""
    i = 0
    for remaining in range(-(-height // HEIGHT), 0, -1):
        lines = tile_height(height - i, remaining)
        for j in range(0, width, PANEL):
            ahead, ahead_steps = at(a, rows[min(i + _ROWS_AHEAD, height - 1)]), a_ahead
            if remaining <= PANEL // LINE:
                ahead = at(next_b, (j + PANEL - remaining * LINE) * column_stride)
                ahead_steps = b_ahead
            multiply(
                lines,
                min(PANEL, width - j),
                depth,
                a,
                at(rows, i),
                steps,
                at(panels, j * depth),
                at(out, j),
                at(targets, i),
                at(bias, j),
                accumulates,
                ahead,
                ahead_steps,
            )
        i += lines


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
    depth: int,
    block_width: int,
    a_lines: Array,
    b_lines: Array,
    targets: Array,
    width: int,
    rows: Array,
    a_steps: Array,
    a_group_stride: int,
    b_steps: Array,
    column_stride: int,
    b_group_stride: int,
) -> None:
    terms = len(a_steps)
    for part in range(start, stop):
        first_group, last_group, top, bottom, left, right = parts[part]
        panels = at(memory, part * depth * block_width)
        for group in range(first_group, last_group):
            for column in range(left, right, block_width):
                columns = min(block_width, right - column)
                b_block = at(b, group * b_group_stride + column * column_stride)
                for k in range(0, max(terms, 1), depth):
                    count = min(depth, terms - k)
                    if count:
                        _pack(panels, count, columns, b_block, at(b_steps, k), column_stride)
                    next_b, next_k = b_block, min(k + depth, terms - count)
                    if k + depth >= terms:
                        next_b, next_k = at(b_block, block_width * column_stride), 0
                    b_ahead = at(b_steps, next_k)
                    if column_stride != 1:
                        next_b, b_ahead = at(next_b, next_k), at(b_lines, 0)
                    _multiply_block(
                        bottom - top,
                        columns,
                        count,
                        at(a, group * a_group_stride),
                        at(rows, top),
                        at(a_steps, k),
                        at(a_lines, k),
                        panels,
                        at(out, group * width + column),
                        at(targets, top),
                        at(bias, group * width + column),
                        k > 0,
                        next_b,
                        b_ahead,
                        column_stride,
                    )


def thread_count(work: int) -> int:
    return max(1, min(parallel.get_num_threads(), work // parallel.GRAIN))


def split_evenly(size: int, count: int, unit: int = 1) -> list[tuple[int, int]]:
    """The bounds of `count` nearly equal parts of `range(size)`, cut at multiples of `unit`."""
    units = -(-size // unit)
    return list(itertools.pairwise(min(units * i // count * unit, size) for i in range(count + 1)))


@functools.lru_cache(maxsize=1024)
def partition(threads: int, groups: int, height: int, width: int, by_columns: bool) -> Array:
    """A row for each thread, with the bounds of its groups, its rows and its columns."""
    group_parts = math.gcd(threads, groups)
    column_parts = math.gcd(threads // group_parts, -(-width // PANEL)) if by_columns else 1
    row_parts = min(threads // group_parts // column_parts, height)
    cuts = (
        split_evenly(groups, group_parts),
        split_evenly(height, row_parts),
        split_evenly(width, column_parts, PANEL),
    )
    return np.array(list(itertools.product(*cuts))).reshape(-1, 6)


class Product:
    """`out = a @ b + bias` in each group, for any contiguous float32 arrays in these layouts."""

    def __init__(self, out: Out, a: Left, b: Right, groups: int) -> None:
        height, terms = len(a.rows), len(a.steps)
        self._work = groups * height * out.width * (1 + terms // MULTIPLICATIONS_PER_COPY)
        # Threads that share the rows each pack all of b, which costs more than reading all of a.
        self._extent = groups, height, out.width, height < 4 * out.width
        depth = min(max(terms, 1), _DEPTH)
        block_width = min(_BLOCK // depth // PANEL, -(-out.width // PANEL)) * PANEL
        self._block = depth * block_width
        # What a tile's steps prefetch: its rows in turn, or the lines in a few columns of b.
        a_lines = a.steps + np.resize(a.rows[:HEIGHT] - a.rows[0], terms)
        b_lines = offsets((LINE, b.column_stride), (-(-depth // LINE), LINE))
        self._layout = depth, block_width, a_lines, b_lines, *out, *a, *b
        self._zeros = np.zeros(groups * out.width, np.float32)

    def __call__(self, out: Array, a: Array, b: Array, bias: Array | None = None) -> None:
        parts = partition(thread_count(self._work), *self._extent)
        arrays = out.ravel(), a.ravel(), b.ravel(), self._zeros if bias is None else bias
        memory = workspace(len(parts) * self._block)
        parallel.run(_multiply_parts, len(parts), self._work, *arrays, parts, memory, *self._layout)
