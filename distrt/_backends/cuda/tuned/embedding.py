"""The lookup of an embedding table's rows, and the table's gradient."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from distrt._backends.base import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.cuda.arrays import C_TYPES, WORDS, is_aligned
from distrt._backends.cuda.compiler import Launcher, divided_up, kernel, power_of_two
from distrt._backends.cuda.copies import dense

_THREADS, _SORTING_THREADS = 256, 1024
#: As in embedding.cu.
_TILE, _PIECE = 4096, 32


def _kernel(name: str) -> Launcher:
    return kernel("embedding.cu", name)


def forward(op: Any, ctx: KernelContext) -> Kernel | None:
    xp, dtype, held = ctx.xp, ctx.outputs[0].dtype._numpy, ctx.held(0, 0)
    tokens, width, size = math.prod(ctx.shape[:-1]), ctx.shape[-1], dtype.itemsize
    if tokens >= 2**31:
        return None
    # A row that another rank holds gives -0.0, which leaves the partial sum unchanged.
    absent = np.full(1, -0.0, dtype).view(f"u{size}")[0]
    rows = np.int64(held.start), np.int64(len(held))

    def run(table: Array, ids: Array) -> Array:
        row_step, column_step = table.strides
        is_packed = column_step == size and not (row_step % 16 or width * size % 16)
        pack = 16 // size if is_packed and is_aligned(table, 16) else 1
        across = min(_THREADS, power_of_two(width // pack))
        down = _THREADS // across
        out = xp.empty(ctx.shape, dtype)
        sizes = np.int64(tokens), np.int64(width // pack)
        steps = np.int64(row_step // size), np.int64(column_step // size)
        launch = _kernel(f"look_up<{WORDS[size]}, {pack}, {C_TYPES[ids.dtype]}>")
        grid = divided_up(tokens, down)
        launch(grid, (across, down), out, table, dense(ids), *sizes, *rows, *steps, absent)
        return out

    return run


def _sorted_keys(xp: Any, ids: Array, held: range, padding: int) -> Array:
    """The sorted keys (row << 32 | position) of all ids, padded to a whole number of pieces."""
    count = power_of_two(max(ids.size, _PIECE))
    keys, tile = xp.empty(count, np.uint64), min(count, _TILE)
    threads = min(_SORTING_THREADS, max(32, tile // 2))
    limits = np.int64(held.start), np.int64(len(held)), np.int64(padding)
    sort = _kernel(f"sort_tiles<{C_TYPES[ids.dtype]}>")
    sort(count // tile, threads, keys, np.uint32(tile), dense(ids), np.uint32(ids.size), *limits)
    across, within = _kernel("merge_across_tiles<u64>"), _kernel("merge_tiles<u64>")
    for stage in range(_TILE.bit_length(), count.bit_length()):
        length = np.uint32(1 << stage)
        for step in reversed(range(_TILE.bit_length() - 1, stage)):
            across(count // 2 // _THREADS, _THREADS, keys, np.uint32(1 << step), length)
        within(count // _TILE, _SORTING_THREADS, keys, length)
    return keys


def backward(op: Any, ctx: KernelContext) -> Kernel | None:
    grad_spec, ids_spec = ctx.operands
    assert grad_spec and ids_spec and ids_spec.local_shape is not None
    tokens, (rows, width) = math.prod(ids_spec.local_shape), ctx.shape
    if not grad_spec.dtype.is_floating_point or max(tokens, rows) > 2**30:
        return None
    xp, padding = ctx.xp, -1 if op.padding_idx is None else op.padding_idx
    pieces = divided_up(tokens, _PIECE)
    blocks, sizes = divided_up(pieces * width, _THREADS), (np.int64(pieces), np.int64(width))
    sum_pieces = _kernel(f"sum_pieces<{C_TYPES[grad_spec.dtype._numpy]}>")
    add_carries = _kernel(f"add_carries<{C_TYPES[ctx.dtype]}>")

    def run(grad: Array, ids: Array) -> Array:
        table = xp.zeros(ctx.shape, ctx.dtype)
        if tokens:
            keys = _sorted_keys(xp, ids, ctx.box[0], padding)
            carries = xp.empty((pieces, width), ctx.dtype)
            sum_pieces(blocks, _THREADS, table, carries, dense(grad), keys, *sizes)
            add_carries(blocks, _THREADS, table, carries, keys, *sizes)
        return table

    return run


def sample_launchers() -> Iterable[Launcher]:
    names = (
        "look_up<u16, 8, i64>",
        "sort_tiles<int>",
        "merge_across_tiles<u64>",
        "merge_tiles<u64>",
        "sum_pieces<bf16>",
        "add_carries<float>",
    )
    return map(_kernel, names)
