"""Casts between float32 and half precision."""

from __future__ import annotations

from distrt._backends.base import Array
from distrt._backends.cpu.tuned import parallel, simd
from distrt._backends.cpu.tuned.arrays import flat, map_elements
from distrt._backends.cpu.tuned.compiler import loop
from distrt._backends.cpu.tuned.intrinsics import LANES, load, store, vectorized
from distrt._layout import dtypes
from distrt._layout.dtypes import DType


@loop
def _copy(start: int, stop: int, out: Array, x: Array) -> None:
    for i in range(start, stop, LANES):
        store(out, i, stop - i, load(x, i, stop - i))


_like_bfloat16 = vectorized(lambda x: simd.from_bfloat16(simd.to_bfloat16(x)))
_like_float16 = vectorized(lambda x: simd.from_float16(simd.to_float16(x)))


@loop
def _round(start: int, stop: int, x: Array, is_bfloat16: bool) -> None:
    for i in range(start, stop, LANES):
        values = load(x, i, stop - i)
        store(x, i, stop - i, _like_bfloat16(values) if is_bfloat16 else _like_float16(values))


def round_in_place(array: Array, dtype: DType) -> None:
    """Gives a C-contiguous float32 array the values that a cast to `dtype` and back would."""
    parallel.run(_round, array.size, array.size, flat(array), dtype is dtypes.bfloat16)


def cast_into(target: Array, source: Array) -> None:
    """Cast `source` into `target`, which must be C-contiguous."""
    parallel.run(_copy, target.size, target.size, flat(target), flat(source))


def cast(array: Array, dtype: DType) -> Array:
    return map_elements(_copy, 1, dtype, [array])
