"""Casts between float32 and half precision."""

from __future__ import annotations

from distrt._backends.base import Array
from distrt._backends.cpu.tuned.arrays import map_elements
from distrt._backends.cpu.tuned.compiling import loop
from distrt._backends.cpu.tuned.vectors import LANES, load, store
from distrt._layout.dtypes import DType


@loop
def _copy(start: int, stop: int, out: Array, x: Array) -> None:
    for i in range(start, stop, LANES):
        store(out, i, stop - i, load(x, i, stop - i))


def cast(array: Array, dtype: DType) -> Array:
    return map_elements(_copy, 1, dtype, [array])
