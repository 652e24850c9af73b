"""Dropout and random tensors, from the same Philox stream as on the host."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from distrt._backends.base import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.cuda.arrays import C_TYPES, scalar, struct
from distrt._backends.cuda.compiler import Launcher, divided_up, kernel
from distrt._backends.cuda.copies import FLOATS, dense

_THREADS = 256
#: As in kernels/random.cu.
_OUTER_DIMS = 8
_WORDS = 2**32


def _launcher(name: str, dtype: Any) -> Launcher:
    return kernel("random.cu", f"{name}<{C_TYPES[np.dtype(dtype)]}>")


def _drawer(name: str, ctx: KernelContext) -> Callable[..., Array] | None:
    """A function of the seed, the draw and the kernel's own arguments, which gives the shard."""
    xp, shape, box, local_shape = ctx.xp, ctx.outputs[0].shape, ctx.box, ctx.shape
    dtype = ctx.outputs[0].dtype._numpy
    outer = max((dim for dim, held in enumerate(box) if len(held) < shape[dim]), default=0)
    steps = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    counting = [dim for dim in reversed(range(outer)) if local_shape[dim] > 1]
    is_covered = dtype in FLOATS or (name == "within" and dtype == np.bool_)
    if not is_covered or len(counting) > _OUTER_DIMS:
        return None

    runs, length = math.prod(local_shape[:outer]), math.prod(local_shape[outer:])
    origin = sum(held.start * step for held, step in zip(box, steps, strict=True))
    most_skipped = 3 if any(steps[dim] % 4 for dim in counting) else origin % 4
    blocks = (most_skipped + length + 3) // 4
    unused = [0] * (_OUTER_DIMS - len(counting))
    geometry = struct(
        *(runs, length, blocks, origin, len(counting)),
        *(*(local_shape[dim] for dim in counting), *unused),
        *(*(steps[dim] for dim in counting), *unused),
    )
    launcher, grid = _launcher(name, dtype), divided_up(runs * blocks, _THREADS)

    def draw_shard(seed: Any, draw: Any, *arguments: Any) -> Array:
        out = xp.empty(local_shape, dtype)
        key = scalar(seed, np.uint64), scalar(draw, np.uint64)
        launcher(grid, _THREADS, out, geometry, *key, *arguments)
        return out

    return draw_shard


def _words_below(p: float) -> np.uint64:
    """How many of the words, as fractions, are less than `p`."""
    return np.uint64(math.ceil(p * _WORDS))


def dropout(op: Any, ctx: KernelContext) -> Kernel | None:
    if (draw_shard := _drawer("dropout", ctx)) is None:
        return None

    def run(x: Array, seed: Any, draw: Any, p: float) -> Array:
        scale = np.float32(1 / (1 - p) if p < 1 else 0)
        return draw_shard(seed, draw, dense(x), _words_below(p), scale)

    return run


def attention_mask(op: Any, ctx: KernelContext) -> Kernel | None:
    if (draw_shard := _drawer("within", ctx)) is None:
        return None
    return lambda seed, draw, p: draw_shard(seed, draw, _words_below(p), np.uint64(_WORDS))


def bernoulli_scalar(op: Any, ctx: KernelContext) -> Kernel | None:
    if (draw_shard := _drawer("within", ctx)) is None:
        return None
    return lambda seed, draw, p: draw_shard(seed, draw, np.uint64(0), _words_below(p))


def bernoulli(op: Any, ctx: KernelContext) -> Kernel | None:
    if (draw_shard := _drawer("bernoulli", ctx)) is None:
        return None
    return lambda p, invalid, seed, draw: draw_shard(seed, draw, dense(p))


def uniform(op: Any, ctx: KernelContext) -> Kernel | None:
    if (draw_shard := _drawer("uniform", ctx)) is None:
        return None
    rounded = ctx.outputs[0].dtype._numpy.type

    def run(seed: Any, draw: Any, low: float, high: float) -> Array:
        # Rounding must not reach the open end of the interval.
        top = max(float(np.nextafter(rounded(high), rounded(-math.inf))), float(rounded(low)))
        return draw_shard(seed, draw, np.float64(low), np.float64(high - low), np.float64(top))

    return run


def normal(op: Any, ctx: KernelContext) -> Kernel | None:
    if (draw_shard := _drawer("normal", ctx)) is None:
        return None
    return lambda seed, draw, mean, std: draw_shard(seed, draw, np.float64(mean), np.float64(std))


def sample_launchers() -> Iterable[Launcher]:
    yield _launcher("dropout", np.float16)
    yield _launcher("within", np.bool_)
    yield _launcher("bernoulli", np.float32)
    yield _launcher("uniform", np.float16)
    yield _launcher("normal", np.float32)
