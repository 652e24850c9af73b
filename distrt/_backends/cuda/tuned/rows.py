"""How the rows of a matrix are divided among threads, for the kernels that use kernels/rows.cuh.

The order of a sum follows from the shape and the dtype alone, never from an address or the GPU.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from distrt._backends.cuda.arrays import PACK_BYTES
from distrt._backends.cuda.compiler import boolean, divided_up, power_of_two
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.spec import Spec

WARP = 32
_MAX_THREADS = 512
#: The size of a block that holds several rows.
_SMALL_BLOCK = 128
_MAX_ITEMS = 8
DTYPES = (dtypes.float32, dtypes.float16, dtypes.bfloat16)


class RowLayout(NamedTuple):
    #: The C++ type `Row<...>`.
    row: str
    #: The threads of a row, and the rows of a block.
    block: tuple[int, int]

    def grid(self, rows: int) -> tuple[int]:
        return (divided_up(rows, self.block[1]),)


def row_layout(width: int, dtype: DType, held: int, *, ragged: bool, fewest: int = 1) -> RowLayout:
    """A layout in which each thread holds up to `held` values, with at least `fewest` per row.

    A width that is not a whole number of packs is read one element at a time, unless the kernel
    supports `ragged` rows.
    """
    size = PACK_BYTES // dtype.itemsize
    if width < WARP or (width % size and not ragged):
        size = 1
    packs, most = width // size, min(held // size, _MAX_ITEMS)
    # Chunks of one size leave the fewest threads idle.
    packs = divided_up(packs, divided_up(packs, _MAX_THREADS * most))
    if width < WARP:
        threads = max(fewest, power_of_two(width))
    else:
        threads = WARP * divided_up(packs, WARP * most)
    row = f"Row<{size}, {divided_up(packs, threads)}, {boolean(width % size != 0)}>"
    return RowLayout(row, (threads, _SMALL_BLOCK // threads if threads <= WARP else 1))


def row_count(x: Spec, width: int) -> int:
    """The number of rows in this rank's shard, or 0 if these kernels do not take it."""
    assert x.local_shape is not None
    if x.dtype not in DTYPES or not 0 < width < 2**29:
        return 0
    rows = math.prod(x.local_shape) // width
    return rows if rows < 2**31 else 0
