"""`MetaArray`, which has the NumPy methods that distrt uses on shards outside the ops' kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from distrt._backends.meta.events import note_copy
from distrt._backends.meta.memory import Block
from distrt._backends.meta.placeholders import HostArray, placeholder

if TYPE_CHECKING:
    from distrt._backends.meta.backend import MetaBackend

Shape = tuple[int, ...]


class Flags(NamedTuple):
    c_contiguous: bool
    writeable: bool = True


_FLAGS = (Flags(False), Flags(True))


class MetaArray:
    """An array without data.

    It tracks no strides, only whether it is contiguous, which decides whether a transfer packs it.
    """

    __slots__ = ("__weakref__", "backend", "block", "dtype", "is_contiguous", "shape")

    def __init__(
        self,
        backend: MetaBackend,
        shape: Shape,
        dtype: np.dtype[Any],
        is_contiguous: bool = True,
        block: Block | None = None,
    ) -> None:
        """Make a view of `block`, or allocate a new block if that is None."""
        self.backend, self.shape, self.dtype = backend, shape, dtype
        self.is_contiguous = is_contiguous
        self.block = block or Block(math.prod(shape) * dtype.itemsize, backend.device_type, shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def flags(self) -> Flags:
        return _FLAGS[self.is_contiguous]

    @property
    def data(self) -> SimpleNamespace:
        """A fake address that identifies the allocation, as `.data` and `.ctypes` do elsewhere."""
        return SimpleNamespace(ptr=id(self.block), data=id(self.block))

    ctypes = data

    # Views

    def _viewed(self, shape: Shape, is_contiguous: bool) -> MetaArray:
        return MetaArray(self.backend, shape, self.dtype, is_contiguous, self.block)

    def __getitem__(self, index: Any) -> MetaArray:
        """Supports integers and slices, optionally followed by an ellipsis."""
        shape = self.shape
        kept: list[int] = []
        is_contiguous, is_inside, dim = self.is_contiguous, False, 0
        for entry in index if type(index) is tuple else (index,):
            if entry is ...:
                break
            chosen: int | range = range(shape[dim])[entry]
            length = 1
            if isinstance(chosen, range):
                kept.append(length := len(chosen))
            if is_inside and length != shape[dim]:
                is_contiguous = False
            is_inside = is_inside or length > 1
            dim += 1
        return self._viewed((*kept, *shape[dim:]), is_contiguous)

    def __iter__(self) -> Iterator[MetaArray]:
        return (self[row] for row in range(self.shape[0]))

    def reshape(self, *sizes: Any) -> MetaArray:
        shape = tuple(sizes[0]) if isinstance(sizes[0], tuple | list) else sizes
        if -1 in shape:
            rest = self.size // -math.prod(shape)
            shape = tuple([rest if size == -1 else size for size in shape])
        return self._viewed(shape, self.is_contiguous)

    def transpose(self, axes: Sequence[int]) -> MetaArray:
        is_same = list(axes) == sorted(axes)
        return self._viewed(tuple([self.shape[a] for a in axes]), self.is_contiguous and is_same)

    def view(self, dtype: np.dtype[Any]) -> MetaArray:
        shape = (*self.shape[:-1], self.shape[-1] * self.itemsize // dtype.itemsize)
        return MetaArray(self.backend, shape, dtype, self.is_contiguous, self.block)

    # Copies and writes

    def copy_on(self, backend: MetaBackend, dtype: np.dtype[Any], order: str) -> MetaArray:
        result = MetaArray(backend, self.shape, dtype, self.is_contiguous or order == "C")
        result.block.bool_guess = self.block.bool_guess
        note_copy(result.nbytes, self.backend.device_type, backend.device_type)
        return result

    def copy(self, order: str = "C") -> MetaArray:
        return self.copy_on(self.backend, self.dtype, order)

    def take(self, positions: Any, axis: int) -> MetaArray:
        shape = (*self.shape[:axis], positions.size, *self.shape[axis + 1 :])
        return self._viewed(shape, True).copy()

    def __setitem__(self, index: Any, values: Any) -> None:
        self.block.bool_guess = isinstance(values, MetaArray) and values.block.bool_guess

    def fill(self, value: object) -> None:
        self.block.bool_guess = bool(value)

    # Reads

    def any(self) -> MetaArray:
        return MetaArray(self.backend, (), np.dtype(bool))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return placeholder(
            "numpy", self.shape, np.dtype(dtype or self.dtype), self.block.bool_guess
        )

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} without data on {self.backend.device}>"
