"""Matrix products whose left operand is read where it lies, through tables of offsets.

The patches of an image are such a matrix: a patch's offset plus a tap's is that of an element.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from distrt._backends.base import Array
from distrt._backends.cpu.tuned import parallel
from distrt._backends.cpu.tuned.compiling import subroutine
from distrt._backends.cpu.tuned.convolution.memory import empty
from distrt._backends.cpu.tuned.convolution.pointers import at, loop
from distrt._backends.cpu.tuned.convolution.tiles import HEIGHT, PANEL, copy, multiply, transpose
from distrt._backends.cpu.tuned.lanes import LANES

#: The most terms that are summed in registers, and the most elements of packed panels, which
#: must stay in the second-level cache.
_DEPTH = 256
_BLOCK = 1 << 16
#: This many multiplications take as long as copying an element.
MULTIPLICATIONS_PER_COPY = 8


class Left(NamedTuple):
    """Element (i, k) of group g is `memory[g * group_stride + rows[i] + steps[k]]`."""

    memory: Array
    rows: Array
    steps: Array
    group_stride: int


class Right(NamedTuple):
    """Element (k, j) of group g is `memory[g * group_stride + steps[k] + j * column_stride]`.

    Either the columns or the steps are adjacent in memory.
    """

    memory: Array
    steps: Array
    column_stride: int
    group_stride: int


class Out(NamedTuple):
    """Element (i, j) of group g is `memory[g * width + rows[i] + j]`."""

    memory: Array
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


@loop
def _multiply_parts(
    start: int,
    stop: int,
    scratch: Array,
    row_parts: int,
    column_parts: int,
    groups: int,
    depth: int,
    block_width: int,
    a: Array,
    rows: Array,
    a_steps: Array,
    a_group_stride: int,
    b: Array,
    b_steps: Array,
    column_stride: int,
    b_group_stride: int,
    out: Array,
    targets: Array,
    width: int,
    bias: Array,
) -> None:
    panel_count = -(-width // PANEL)
    group_parts = len(scratch) // (row_parts * column_parts)
    for part in range(start, stop):
        panels = at(scratch, part * scratch.shape[1])
        group_part, place = divmod(part, row_parts * column_parts)
        row_part, column_part = divmod(place, column_parts)
        top, bottom = len(rows) * row_part // row_parts, len(rows) * (row_part + 1) // row_parts
        left = panel_count * column_part // column_parts * PANEL
        right = min(panel_count * (column_part + 1) // column_parts * PANEL, width)
        tiles = -(-(bottom - top) // HEIGHT)
        for group in range(
            groups * group_part // group_parts, groups * (group_part + 1) // group_parts
        ):
            a_group = at(a, group * a_group_stride)
            for first in range(left, right, block_width):
                columns = min(block_width, right - first)
                b_block = at(b, group * b_group_stride + first * column_stride)
                for k in range(0, max(len(a_steps), 1), depth):
                    terms = min(depth, len(a_steps) - k)
                    if terms:
                        _pack(panels, terms, columns, b_block, at(b_steps, k), column_stride)
                    i = top
                    for tile in range(tiles):
                        # The last tiles share what is left, because a low one is slow.
                        height = HEIGHT if tiles - tile > 2 else -((i - bottom) // (tiles - tile))
                        for j in range(0, columns, PANEL):
                            column = group * width + first + j
                            multiply(
                                height,
                                min(PANEL, columns - j),
                                terms,
                                a_group,
                                at(rows, i),
                                at(a_steps, k),
                                at(panels, j * terms),
                                at(out, column),
                                at(targets, i),
                                at(bias, column),
                                k > 0,
                                panels,
                                0,
                            )
                        i += height


def thread_count(multiplications: int) -> int:
    work = multiplications // MULTIPLICATIONS_PER_COPY
    return max(1, min(parallel.get_num_threads(), work // parallel.GRAIN))


def product(out: Out, a: Left, b: Right, groups: int, bias: Array | None = None) -> None:
    """`out = a @ b + bias` in each group. All memory is contiguous float32."""
    height, terms = len(a.rows), len(a.steps)
    multiplications = groups * height * terms * out.width
    threads = thread_count(multiplications)
    panel_count = -(-out.width // PANEL)
    group_parts = math.gcd(threads, groups)
    # Threads that share the rows each pack all of b, which costs more than reading all of a.
    column_parts = math.gcd(threads // group_parts, panel_count) if height < 4 * out.width else 1
    row_parts = threads // group_parts // column_parts
    depth = min(max(terms, 1), _DEPTH)
    block_width = min(_BLOCK // depth // PANEL, panel_count) * PANEL
    parallel.run(
        _multiply_parts,
        threads,
        multiplications // MULTIPLICATIONS_PER_COPY,
        empty(threads, depth * block_width),
        *(row_parts, column_parts, groups, depth, block_width),
        *(a.memory.ravel(), *a[1:]),
        *(b.memory.ravel(), *b[1:]),
        *(out.memory.ravel(), *out[1:]),
        np.zeros(groups * out.width, np.float32) if bias is None else bias,
    )
