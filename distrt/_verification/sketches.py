"""Sketches: a few numbers that stand for a tensor, whatever its layout.

A sketch holds some sums of the tensor's elements, each with pseudo-random signs that depend on the
elements' global indices. So the sketches of the shards, or of the addends of a partial sum, add up
to that of the whole. The difference of two sketches estimates the norm of the tensors' difference.

>>> x = np.arange(12.0).reshape(3, 4)
>>> top, bottom = sketch(x[:1], (range(1), range(4))), sketch(x[1:], (range(1, 3), range(4)))
>>> combined([top, bottom]).distance(sketch(x, (range(3), range(4))))
0.0
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distrt._backends import Array, backend_of
from distrt._core.tensor.host import HostArray
from distrt._layout.boxes import Box

_PROJECTIONS = 16
#: A shard is converted to float64 in pieces of at most this many elements.
_PIECE = 1 << 17
#: No piece is longer than this along any dimension, which bounds the tables of signs.
_LONGEST = 1 << 12


class Sketch(NamedTuple):
    """Elements that are not finite count as zeros in the projections and in the squares."""

    projections: tuple[float, ...]
    #: The sum of the squares of the elements. For a partial sum, of those of all its addends.
    squares: float
    non_finite: int

    @property
    def norm(self) -> float:
        return math.sqrt(self.squares)

    def distance(self, other: Sketch) -> float:
        """An estimate of the norm of the difference of the two tensors."""
        return math.dist(self.projections, other.projections) / math.sqrt(_PROJECTIONS)


def combined(parts: Sequence[Sketch]) -> Sketch:
    """The sketch of the tensor whose shards or addends have the sketches `parts`."""
    if len(parts) == 1:
        return parts[0]
    projections, squares, non_finite = zip(*parts, strict=True)
    return Sketch(tuple(map(sum, zip(*projections, strict=True))), sum(squares), sum(non_finite))


@np.errstate(all="ignore")
def sketch(shard: Array, box: Box) -> Sketch:
    """The sketch of `shard`, whose elements have the global indices `box`."""
    shape = [len(indices) for indices in box]
    if math.prod(shape) > _PIECE or max(shape, default=0) > _LONGEST:
        dim = shape.index(max(shape))
        halves = slice(shape[dim] // 2), slice(shape[dim] // 2, None)
        return combined(
            [
                sketch(
                    shard[(slice(None),) * dim + (h,)], (*box[:dim], box[dim][h], *box[dim + 1 :])
                )
                for h in halves
            ]
        )
    values = np.asarray(backend_of(shard).to_host(shard)).astype(np.float64, order="C")
    squares, non_finite = float(np.vdot(values, values)), 0
    if not math.isfinite(squares):
        is_finite = np.isfinite(values)
        values = np.where(is_finite, values, 0)
        squares, non_finite = float(np.vdot(values, values)), int(values.size - is_finite.sum())
    return Sketch(tuple(_project(values, box).tolist()), squares, non_finite)


def _project(values: HostArray, box: Box) -> HostArray:
    """An element's sign has one factor for each dimension, so the sums take one pass."""
    if not box or not values.size:
        return np.full(_PROJECTIONS, values.sum())
    sums: HostArray = values.reshape(-1, len(box[-1])) @ _signs(len(box) - 1, box[-1])
    for dim in reversed(range(len(box) - 1)):
        rows = sums.reshape(-1, len(box[dim]), _PROJECTIONS)
        sums = np.einsum("rip,ip->rp", rows, _signs(dim, box[dim]))
    return sums.reshape(_PROJECTIONS)


@functools.lru_cache(maxsize=256)
def _signs(dim: int, indices: range) -> HostArray:
    """For each of `indices` along `dim`, 1 or -1 for each projection."""
    generator = np.random.PCG64(dim).advance(indices.start)
    bits = generator.random_raw(len(indices))[:, None] >> np.arange(_PROJECTIONS, dtype=np.uint64)
    signs: HostArray = 1.0 - 2.0 * (bits & 1)
    return signs
