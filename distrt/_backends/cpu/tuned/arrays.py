"""Converts shards into the flat or two-dimensional views that the compiled loops take."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distrt._backends.base import Array
from distrt._backends.cpu.tuned import parallel
from distrt._layout import dtypes
from distrt._layout.dtypes import DType

#: The integers that `intrinsics.load` and `intrinsics.store` take for each half precision.
_STORAGE_DTYPES = {dtypes.bfloat16._numpy: np.uint16, dtypes.float16._numpy: np.int16}

#: Each lane sums its elements of a row sequentially, which would lose digits in a longer row.
LONGEST_ROW = 1 << 18


def raw(array: Array) -> Array:
    """A view that Numba accepts: half precision is shown as 16-bit integers."""
    storage = _STORAGE_DTYPES.get(array.dtype)
    return array if storage is None else array.view(storage)


def flat(array: Array) -> Array:
    """The elements in row-major order. For a C-contiguous array this is a view."""
    return raw(array.ravel())


def rows(array: Array, width: int) -> Array:
    """`flat`, as a matrix."""
    return flat(array).reshape(-1, width)


def outermost_first(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda dim: -abs(strides[dim]))


def empty_in_order(shape: Sequence[int], dtype: DType, order: list[int]) -> Array:
    """An array that is C-contiguous once it is transposed by `order`."""
    memory = np.empty([shape[dim] for dim in order], dtype._numpy)
    return memory.transpose([order.index(dim) for dim in range(len(order))])


def map_elements(
    loop: Callable[..., None], cost: int, dtype: DType, inputs: Sequence[Array], *settings: Any
) -> Array:
    """Run `loop(start, stop, out, *inputs, *settings)` on arrays of one shape, flattened alike.

    The result has the memory order of the last input. `cost` is the work per element.
    """
    model = inputs[-1]
    if model.flags.c_contiguous:
        out = np.empty(model.shape, dtype._numpy)
        arrays = [out, *inputs]
    else:
        order = outermost_first(model.strides)
        out = empty_in_order(model.shape, dtype, order)
        arrays = [array.transpose(order) for array in (out, *inputs)]
    parallel.run(loop, out.size, cost * out.size, *map(flat, arrays), *settings)
    return out
