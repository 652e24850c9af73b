"""Casts, copies and assignment on the current GPU. The switch "pointwise" turns these kernels off.

CuPy's own move one element per thread, and read or write with gaps when the memory order changes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

from distrt._backends.base import Array
from distrt._backends.cuda import elementwise
from distrt._backends.cuda.arrays import C_TYPES, PACK_BYTES, channels_second, struct
from distrt._backends.cuda.compiler import Extent, Launcher, divided_up, kernel
from distrt._backends.cuda.elementwise import THREADS, ArrayLayout, Formula, layout_of
from distrt._backends.cuda.switches import is_tuned
from distrt._backends.orders import memory_order
from distrt._backends.plans import plan_cache

#: The dtypes that kernels compute with as float.
FLOATS = frozenset(map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32)))
_FLAGS = frozenset(map(np.dtype, (np.bool_, np.uint8)))
#: Copies move bits, so one kernel serves all dtypes of a size.
_BITS = {np.dtype(each).itemsize: np.dtype(each) for each in ("uint8", "int16", "uint32", "uint64")}
#: As in kernels/transpose.cu.
_TILE, _TILE_ROWS = 32, 8


@plan_cache(1)
def _is_on() -> bool:
    return is_tuned("pointwise")


def _can_cast(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    """Whether C's conversion by way of float is the cast. The others are left to CuPy."""
    return target in FLOATS and (source in FLOATS or source in _FLAGS)


@functools.cache
def _conversion(source: np.dtype[Any], target: np.dtype[Any]) -> Formula | None:
    if source == target:
        source = target = _BITS[source.itemsize]
    elif not _can_cast(source, target):
        return None
    return Formula((source,), target, "x0")


def cast(xp: Any, array: Array, dtype: np.dtype[Any]) -> Array:
    """A copy with elements of `dtype`, in the same memory order."""
    source = array.dtype
    formula, is_copy = _conversion(source, dtype), source == dtype
    # CuPy leaves a copy in C order to the driver.
    if formula is None or (is_copy and array.flags.c_contiguous) or not (array.size and _is_on()):
        return array.astype(dtype)
    result = elementwise.evaluate(xp, formula, array.shape, array)
    return result.view(dtype) if is_copy else result


def contiguous(array: Array, dtype: Any = None) -> Array:
    """A copy in C order. On a transposed view, this converts between NCHW and NHWC."""
    import cupy

    if not _is_on():
        return array.copy(order="C") if dtype is None else array.astype(dtype, order="C")
    target = cupy.empty(array.shape, array.dtype if dtype is None else dtype)
    _copy(target, array)
    return target


def dense(array: Array) -> Array:
    """`array` in C order, copied only if it is not. It may still have any alignment."""
    return array if array.flags.c_contiguous else contiguous(array)


def packed(array: Array | None) -> Array:
    """`array` in C order and aligned for packs, copied only if it is not. None stays None."""
    if array is None or (array.flags.c_contiguous and not array.data.ptr % PACK_BYTES):
        return array
    return contiguous(array)


def channels_last(array: Array) -> Array:
    """An (N, C, ...) array with its channels innermost in memory, copied only if they are not."""
    moved = array.transpose(0, *range(2, array.ndim), 1)
    return array if moved.flags.c_contiguous else channels_second(contiguous(moved))


def assign(xp: Any, target: Array, source: Array) -> None:
    """`target[...] = source`, for arrays of one shape."""
    if _is_on() and not xp.may_share_memory(target, source):
        _copy(target, source)
    else:
        target[...] = source


def _copy(target: Array, source: Array) -> None:
    found = _plan(target.dtype, source.dtype, layout_of(target), layout_of(source))
    if found is None:
        target[...] = source
    else:
        launcher, grid, block, geometry = found
        launcher(grid, block, geometry, target, source)


@functools.lru_cache(maxsize=4096)
def _plan(
    to_dtype: np.dtype[Any], from_dtype: np.dtype[Any], target: ArrayLayout, source: ArrayLayout
) -> tuple[Launcher, int, Extent, np.ndarray[Any, Any]] | None:
    shape, formula = target[0], _conversion(from_dtype, to_dtype)
    if formula is None or 0 in shape:
        return None
    strides = [
        elementwise.broadcast_strides(shape, target, to_dtype),
        elementwise.broadcast_strides(shape, source, from_dtype),
    ]
    order = memory_order(shape, strides[:1])
    sizes, (to, of) = elementwise.collapsed(shape, order, strides)
    if len(sizes) in (2, 3) and to[-1] == of[-2] == 1 != of[-1] and min(sizes[-2:]) >= _TILE // 2:
        batches, rows, columns = (1, *sizes)[-3:]
        grid = batches * divided_up(rows, _TILE) * divided_up(columns, _TILE)
        geometry = struct(rows, columns, to[0], to[-2], of[0], of[-1])
        return _transposer(formula), grid, (_TILE, _TILE_ROWS), geometry
    launch = elementwise.plan_launch(formula, sizes, (to, of), (target[2], source[2]))
    return launch.launcher, launch.grid, THREADS, launch.geometry


def _transposer(formula: Formula) -> Launcher:
    types = f"{C_TYPES[formula.dtype]}, {C_TYPES[formula.arrays[0]]}"
    return kernel("transpose.cu", f"transpose<{types}>", "pointwise")


def sample_launchers() -> Iterable[Launcher]:
    half, single = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32)
    for source, target in ((single, half), (half, half)):
        formula = _conversion(source, target)
        assert formula is not None
        yield _transposer(formula)
        yield elementwise.plan_launch(formula, (64,), ((1,), (1,)), (0, 0)).launcher
        yield elementwise.plan_launch(formula, (2, 2049), ((2049, 1), (2056, 1)), (0, 0)).launcher
