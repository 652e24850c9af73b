"""The gradient of an embedding table."""

from __future__ import annotations

from typing import Any

import numpy as np

from distrt._backends.base import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.cpu.tuned import parallel
from distrt._backends.cpu.tuned.arrays import flat, rows
from distrt._backends.cpu.tuned.compiler import loop
from distrt._backends.cpu.tuned.intrinsics import LANES, load, store


@loop
def _add_rows(
    start: int, stop: int, table: Array, grad: Array, ids: Array, origin: int, padding: int
) -> None:
    """Each thread owns some rows of the table, so every sum is taken in the order of `ids`."""
    width = table.shape[1]
    for position in range(len(ids)):
        row = ids[position] - origin
        if start <= row < stop and ids[position] != padding:
            for i in range(0, width, LANES):
                added = load(table, (row, i), width - i) + load(grad, (position, i), width - i)
                store(table, (row, i), width - i, added)


def backward(op: Any, ctx: KernelContext) -> Kernel:
    count, width = ctx.shape
    origin, padding = ctx.box[0].start, -1 if op.padding_idx is None else op.padding_idx

    def kernel(grad: Array, ids: Array) -> Array:
        table = np.zeros(ctx.shape, np.float32)
        inputs = rows(grad, width), flat(ids.astype(np.int64, copy=False))
        parallel.run(_add_rows, count, grad.size, table, *inputs, origin, padding)
        return table

    return kernel
