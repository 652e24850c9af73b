"""Dropout masks, from the Philox stream that distrt/_ops/creation/philox.py defines."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from distrt._backends.base import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.cpu.tuned import parallel
from distrt._backends.cpu.tuned.arrays import flat
from distrt._backends.cpu.tuned.compiler import loop
from distrt._backends.cpu.tuned.intrinsics import load, store, vectorized
from distrt._backends.cpu.tuned.simd import INT32, LANES, Vector

_LOW = 0xFFFFFFFF
#: The elements whose choices are drawn at a time.
_CHUNK = 2048


@vectorized
def _choices(first_block: Vector, seed: Vector, draw: Vector, least_kept: Vector) -> Vector:
    """A vector whose bytes are the bools of the four elements of each of `LANES` blocks."""
    block = first_block + first_block.positions()
    c0, c1, c2, c3 = block, block >> 32, draw, draw >> 32
    k0, k1 = seed, seed >> 32
    # A word is the low half of a lane. The high half is ignored.
    for _ in range(10):
        first, second = (c0 & _LOW) * 0xD2511F53, (c2 & _LOW) * 0xCD9E8D57
        c0, c1, c2, c3 = (second >> 32) ^ c1 ^ k0, second, (first >> 32) ^ c3 ^ k1, first
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    kept = [((word & _LOW) >= least_kept).resized(INT32) for word in (c0, c1, c2, c3)]
    a, b, c, d = kept if sys.byteorder == "little" else reversed(kept)
    return (a | b << 8 | c << 16 | d << 24).from_bits()


@loop
def _draw(
    start: int, stop: int, keep: Array, origins: Array, seed: int, draw: int, least_kept: int
) -> None:
    """`keep` is a series of equally long runs, whose first global indices are `origins`."""
    length = len(keep) // len(origins)
    vectors = np.empty(_CHUNK // 4 + LANES, np.float32)
    chosen = vectors.view(np.uint8)
    while start < stop:
        run, column = divmod(start, length)
        count = min(_CHUNK, length - column, stop - start)
        block, skipped = divmod(origins[run] + column, 4)
        for i in range(0, (skipped + count + 3) // 4, LANES):
            store(vectors, i, LANES, _choices(block + i, seed, draw, least_kept))
        source, target = chosen[skipped:], keep[start:]
        for i in range(count):
            target[i] = source[i]
        start += count


@loop
def _apply(start: int, stop: int, out: Array, x: Array, keep: Array, scale: float) -> None:
    for i in range(start, stop, LANES):
        store(out, i, stop - i, load(keep, i, stop - i) * scale * load(x, i, stop - i))


def attention_mask(op: Any, ctx: KernelContext) -> Callable[[int, int, float], Array] | None:
    shape, box = ctx.outputs[0].shape, ctx.box
    outer = max((dim for dim, held in enumerate(box) if len(held) < shape[dim]), default=0)
    if math.prod(ctx.shape[outer:]) < LANES:
        return None
    corners = np.ix_(*box[:outer], *([held.start] for held in box[outer:]))
    steps = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    origins = np.ravel(sum(index * step for index, step in zip(corners, steps, strict=True)))

    def kernel(seed: int, draw: int, p: float) -> Array:
        keep = np.empty(ctx.shape, bool)
        key = np.uint64(seed), np.uint64(draw)
        arguments = keep.view(np.uint8).ravel(), origins, *key, math.ceil(p * 2**32)
        parallel.run(_draw, keep.size, 2 * keep.size, *arguments)
        return keep

    return kernel


def dropout(op: Any, ctx: KernelContext) -> Kernel | None:
    choose = attention_mask(op, ctx)
    if choose is None:
        return None

    def kernel(x: Array, seed: int, draw: int, p: float) -> Array:
        out = np.empty(ctx.shape, x.dtype)
        arrays = flat(out), flat(x), flat(choose(seed, draw, p))
        parallel.run(_apply, out.size, out.size, *arrays, 1 / (1 - p) if p < 1 else 0.0)
        return out

    return kernel
