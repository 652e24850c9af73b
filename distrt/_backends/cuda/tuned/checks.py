"""The bounds check of indices and labels, in one kernel launch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from distrt._backends.base import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.cuda.arrays import C_TYPES, struct
from distrt._backends.cuda.compiler import Launcher, divided_up, kernel
from distrt._backends.cuda.copies import dense

#: Beyond this, the plain formula's many launches beat one block.
_MOST_VALUES = 1 << 18


def check_bounds(op: Any, ctx: KernelContext) -> Kernel | None:
    count, dtype = math.prod(ctx.shape), ctx.outputs[0].dtype
    if count > _MOST_VALUES:
        return None
    launch = kernel("checks.cu", f"screen<{C_TYPES[dtype._numpy]}>")
    threads, length = min(1024, divided_up(count, 32) * 32), np.int32(count)
    limits = struct(
        *(op.code, op.first, op.last, op.harmless),
        *(op.ignored is not None, op.ignored or 0),
        *(op.forbidden is not None, op.forbidden or 0),
    )

    def run(row: Array, shard: Array) -> Array:
        out = ctx.xp.empty(ctx.shape, dtype._numpy)
        launch(1, threads, row, dense(shard), out, length, limits)
        return out

    return run


def sample_launchers() -> Iterator[Launcher]:
    return (kernel("checks.cu", f"screen<{name}>") for name in ("i64", "int", "bool"))
