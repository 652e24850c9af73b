"""The order of an array's dimensions in memory. An order lists them from outermost to innermost."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]


class Allocation(NamedTuple):
    """A new array is `empty(sizes, dtype)`, transposed by `axes` unless that is None."""

    sizes: Shape
    dtype: np.dtype[Any]
    axes: Shape | None = None

    @classmethod
    def ordered(cls, shape: Shape, dtype: np.dtype[Any], order: Shape) -> Allocation:
        axes = tuple(map(order.index, range(len(shape))))
        sizes = tuple(shape[dim] for dim in order)
        return cls(sizes, dtype, None if list(order) == sorted(order) else axes)

    def new(self, xp: Any) -> Any:
        array = xp.empty(self.sizes, self.dtype)
        return array if self.axes is None else array.transpose(self.axes)


def element_strides(shape: Shape, strides: Shape, itemsize: int) -> Shape:
    """Strides in elements instead of bytes. A dimension of size 1 gets 0, so it broadcasts."""
    return tuple(0 if n == 1 else step // itemsize for n, step in zip(shape, strides, strict=True))


def memory_order(shape: Shape, operands: Sequence[Shape]) -> Shape:
    """The order of the first of some operands' strides that is not broadcast, or else row-major.

    A channels-last operand goes before the others, since the next convolution will want that.
    """
    dims = range(len(shape))
    long = [dim for dim in dims if shape[dim] > 1]
    found = [
        sorted(long, key=[-abs(step) for step in strides].__getitem__)
        for strides in operands
        if all(strides[dim] for dim in long)
    ]
    channels_last = sorted(long, key=lambda dim: dim == 1)
    if len(shape) > 3 and channels_last in found:
        found = [channels_last]
    moved = iter(found[0] if found else long)
    return tuple(next(moved) if shape[dim] > 1 else dim for dim in dims)
