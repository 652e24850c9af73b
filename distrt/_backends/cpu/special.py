"""Special functions that NumPy lacks."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from distrt._backends.base import Array

#: Elements per pass, so that the temporaries stay in the cache.
_BLOCK = 1 << 14


class _Grid(NamedTuple):
    """The points and the degree of the Taylor expansions that give erf to a dtype's precision."""

    #: Points per unit. A power of two, which makes the distance to a point exact.
    density: int
    #: From here on erf rounds to 1.
    end: int
    degree: int


_GRIDS = {4: _Grid(density=1024, end=4, degree=2), 8: _Grid(density=128, end=6, degree=6)}


@functools.cache
def _taylor_table(dtype: np.dtype[Any]) -> list[Array]:
    """For each power, erf's Taylor coefficient at each grid point, with the step as the unit."""
    grid = _GRIDS[dtype.itemsize]
    points = np.arange(grid.end * grid.density + 1) / grid.density
    table = [np.array([math.erf(point) for point in points.tolist()])]
    # The derivatives are a Gaussian times Hermite polynomials, and follow their recurrence.
    previous, derivative = np.zeros_like(points), 2 / math.sqrt(math.pi) * np.exp(-points * points)
    for order in range(1, grid.degree + 1):
        table.append(derivative / (math.factorial(order) * grid.density**order))
        previous, derivative = derivative, -2 * (points * derivative + (order - 1) * previous)
    return [row.astype(dtype) for row in table]


def erf(array: Array) -> Array:
    """The error function of a float32 or float64 array, to about two units in the last place."""
    grid, table = _GRIDS[array.dtype.itemsize], _taylor_table(array.dtype)
    values = np.ravel(array)
    result = np.empty_like(values)
    for start in range(0, values.size, _BLOCK):
        block = values[start : start + _BLOCK]
        offset = np.minimum(np.abs(block), grid.end)
        offset *= grid.density
        nearest = np.rint(offset)
        offset -= nearest
        # A NaN gives some index, which is clipped, and reaches the result through the offset.
        index = nearest.astype(np.intp)
        total = table[-1].take(index, mode="clip")
        for coefficients in table[-2::-1]:
            total *= offset
            total += coefficients.take(index, mode="clip")
        np.copysign(total, block, out=result[start : start + _BLOCK])
    return result.reshape(array.shape)
