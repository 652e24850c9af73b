"""Packs pointers to many arrays into tables, which kernels/tables.cuh reads.

A table has one row per tensor, such as a parameter with its gradient and state. It is passed by
value, so it needs no upload and a CUDA graph can capture it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from distrt._backends.base import Array
from distrt._backends.cuda.compiler import divided_up

CELLS, HEADER, THREADS, CHUNK = 480, 3, 256, 8192
TABLE = np.dtype((np.void, 8 * CELLS))

Shape = tuple[int, ...]
Cells = np.ndarray[Any, Any]
#: The shape and the dtype of a row's arrays. None leaves the row out.
RowType = tuple[Shape, np.dtype[Any]] | None


class Signature(NamedTuple):
    """What a kernel takes in each row."""

    #: The number of arrays with the row's shape, and how many of the first of them are written.
    arrays: int
    written: int
    #: The number of pointers, the arrays' included. Those that are not given are null.
    pointers: int
    #: Whether the result depends on the order in which the elements are visited.
    is_ordered: bool = False
    #: The size of the elements of the arrays that it only reads, if that is not the row's.
    read_itemsize: int = 0


class Launch(NamedTuple):
    dtype: np.dtype[Any]
    blocks: int
    rows: np.int32


class Tables:
    """The tables for `shards`, which are given one column after another.

    `launches` has each launch with its table. Call `finish` after them, to write back any arrays
    that had to be copied.
    """

    def __init__(
        self, signature: Signature, kinds: tuple[RowType, ...], shards: Sequence[Array]
    ) -> None:
        count = len(kinds)
        self._originals, self._written = shards, signature.written * count
        arrangement = _arrange(
            signature, kinds, len(shards), _strides(shards[: signature.arrays * count])
        )
        #: Stand-ins for the arrays whose memory order the kernels cannot follow, by position.
        self._copies = {index: shards[index].copy(order="C") for index in arrangement.to_copy}
        if self._copies:
            shards = [self._copies.get(index, shard) for index, shard in enumerate(shards)]
            strides = _strides(shards[: signature.arrays * count])
            arrangement = _arrange(signature, kinds, len(shards), strides)
        pointers = [shard.data.ptr for shard in shards]
        live = arrangement.live
        #: Whether two rows begin with the same memory, so that writing them at once would race.
        self.has_repeats = len({pointers[row] for row in live}) < len(live)
        cells = arrangement.blank.copy()
        cells[arrangement.places] = np.array(pointers, np.uint64)[arrangement.sources]
        tables = cells.view(TABLE)
        self.launches = [(each, tables[i : i + 1]) for i, each in enumerate(arrangement.launches)]

    def finish(self) -> None:
        for index, copy in self._copies.items():
            if index < self._written:
                self._originals[index][...] = copy


def _strides(arrays: Sequence[Array]) -> tuple[Shape, ...]:
    return tuple([array.strides for array in arrays])


class _Arrangement:
    """Everything in the tables except the pointers, which is what can be cached."""

    def __init__(
        self, signature: Signature, kinds: Sequence[RowType], shards: int, strides: Sequence[Shape]
    ) -> None:
        count, width = len(kinds), HEADER + signature.pointers
        by_dtype: dict[np.dtype[Any], list[tuple[int, Shape]]] = {}
        for row, kind in enumerate(kinds):
            if kind is not None and 0 not in kind[0]:
                by_dtype.setdefault(kind[1], []).append((row, kind[0]))
        most = CELLS // width
        parts = [
            (dtype, rows[first : first + most])
            for dtype, rows in by_dtype.items()
            for first in range(0, len(rows), most)
        ]
        self.live = [row for _, rows in parts for row, _ in rows]
        self.to_copy: list[int] = []
        self.launches: list[Launch] = []
        self.blank: Cells = np.zeros(len(parts) * CELLS, np.uint64)
        places: list[int] = []
        sources: list[int] = []
        for number, (dtype, rows) in enumerate(parts):
            blocks = 0
            sizes = [dtype.itemsize] * signature.written
            sizes += [signature.read_itemsize or dtype.itemsize] * (
                signature.arrays - signature.written
            )
            for index, (row, shape) in enumerate(rows):
                own = list(map(functools.partial(_order, shape), strides[row::count], sizes))
                swapped, (middle, inner), to_copy = _swaps(shape, own, signature.is_ordered)
                self.to_copy += [row + column * count for column in to_copy]
                at, size = number * CELLS + index * width, math.prod(shape)
                self.blank[at : at + HEADER] = swapped << 32 | blocks, size, middle << 32 | inner
                places += range(at + HEADER, at + HEADER + shards // count)
                sources += range(row, shards, count)
                blocks += divided_up(size, CHUNK)
            self.launches.append(Launch(dtype, blocks, np.int32(len(rows))))
        self.places, self.sources = np.array(places, np.intp), np.array(sources, np.intp)


_arrange = functools.lru_cache(maxsize=256)(_Arrangement)


def _order(shape: Shape, strides: Shape, itemsize: int) -> list[int] | None:
    """A dense array's dimensions from the outermost in, without those of size 1. Else None."""
    dims = sorted((dim for dim, size in enumerate(shape) if size > 1), key=strides.__getitem__)
    expected = itemsize
    for dim in dims:
        if strides[dim] != expected:
            return None
        expected *= shape[dim]
    return dims[::-1]


def _swaps(
    shape: Shape, orders: Sequence[list[int] | None], is_ordered: bool
) -> tuple[int, tuple[int, int], list[int]]:
    """A bit for each swapped array, the two sizes that are swapped, and the arrays to be copied."""
    swapped, sizes = 0, (1, 1)
    to_copy: list[int] = []
    if not is_ordered and orders[0] is not None and orders.count(orders[0]) == len(orders):
        return swapped, sizes, to_copy
    for column, order in enumerate(orders):
        if order is not None and order == sorted(order):
            continue
        own = None if order is None else _swapped_sizes(shape, order)
        if own is None or (swapped and own != sizes):
            to_copy.append(column)
        else:
            swapped, sizes = swapped | 1 << column, own
    return swapped, sizes, to_copy


def _swapped_sizes(shape: Shape, order: list[int]) -> tuple[int, int] | None:
    """(middle, inner), if `order` is row-major with the last two runs of dimensions exchanged."""
    dims = sorted(order)
    first = next(index for index, dim in enumerate(order) if dim != dims[index])
    second = dims.index(order[first])
    middle, inner = dims[first:second], dims[second:]
    # The kernels find a swapped element with 32-bit arithmetic.
    if order[first:] != inner + middle or math.prod(shape) >= 2**31:
        return None
    return math.prod(shape[dim] for dim in middle), math.prod(shape[dim] for dim in inner)
