"""C type names, memory layout tests, and struct arguments for CUDA kernels."""

from __future__ import annotations

import functools
from typing import Any

import ml_dtypes
import numpy as np

from distrt._backends.base import Array

#: The name in kernels/common.cuh of each NumPy dtype.
C_TYPES: dict[np.dtype[Any], str] = {
    np.dtype(dtype): name
    for dtype, name in (
        (np.bool_, "bool"),
        (np.uint8, "u8"),
        (np.int8, "i8"),
        (np.int16, "i16"),
        (np.int32, "int"),
        (np.uint32, "u32"),
        (np.int64, "i64"),
        (np.uint64, "u64"),
        (np.float16, "f16"),
        (ml_dtypes.bfloat16, "bf16"),
        (np.float32, "float"),
        (np.float64, "double"),
    )
}
#: By size in bytes, the type as which a kernel moves elements that it does not compute with.
WORDS = {1: "u8", 2: "u16", 4: "u32", 8: "u64"}
#: The size and alignment of a pack: the adjacent elements that one vectorised access moves.
PACK_BYTES = 16


def is_channels_last(array: Array) -> bool:
    """Whether an (N, C, ...) array is dense with its channels innermost."""
    return array.transpose(0, *range(2, array.ndim), 1).flags.c_contiguous


def empty_channels_last(shape: tuple[int, ...], dtype: Any) -> Array:
    """A new array of shape (N, C, ...) on the current device, with its channels innermost."""
    import cupy

    return channels_second(cupy.empty((shape[0], *shape[2:], shape[1]), dtype))


def channels_second(array: Array) -> Array:
    """An (N, ..., C) array, viewed as (N, C, ...)."""
    last = array.ndim - 1
    return array.transpose(0, last, *range(1, last))


def is_aligned(array: Array, nbytes: int) -> bool:
    """Whether the first element's address is a multiple of `nbytes`. Strides are not looked at."""
    return array.data.ptr % nbytes == 0


def by_value(fields: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """The kernel argument for a struct with the bytes of a one-dimensional array.

    CuPy asks for its array interface on every launch, which takes microseconds if it has fields.
    """
    return fields.view(_opaque(fields.nbytes))


@functools.cache
def _opaque(nbytes: int) -> np.dtype[Any]:
    return np.dtype((np.void, nbytes))


def struct(*words: int) -> np.ndarray[Any, Any]:
    """The kernel argument for a struct of 64-bit integers."""
    return by_value(np.array(words, np.int64))


class _Holding(np.ndarray[Any, Any]):
    """A struct argument that keeps the array which it points to alive until the launch."""

    target: Array


@functools.cache
def _scalar_struct(dtype: Any) -> np.dtype[Any]:
    return np.dtype([("pointer", np.uint64), ("value", dtype)], align=True)


def scalar(value: Any, dtype: Any) -> np.ndarray[Any, Any]:
    """The argument `Scalar<dtype>` for a number, or for a one-element array on the device.

    The array is read when the kernel runs, so a CUDA graph sees its latest value.
    """
    if isinstance(value, int | float | np.generic):
        return by_value(np.array([(0, value)], _scalar_struct(dtype)))
    target = value if value.dtype == dtype else value.astype(dtype)
    argument = by_value(np.array([(target.data.ptr, 0)], _scalar_struct(dtype)))
    if target is value:
        return argument
    holding = argument.view(_Holding)
    holding.target = target
    return holding
