"""The few kinds of work that generated kernels do. `Op.primitive` describes an op as one of them.

Shapes and indices here are those of this rank's shards.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from distrt._backends.fusion.formulas import Formula, conversion
from distrt._layout import dtypes
from distrt._layout.boxes import Box
from distrt._layout.dtypes import DType

Shape: TypeAlias = tuple[int, ...]
#: An affine map from a result's index to an operand's, as an integer matrix. Both indices have an
#: extra 1 at their end, so the last column holds the offsets, and maps are composed with `@`.
IndexMap: TypeAlias = np.ndarray[Any, Any]

#: The longest row that is reduced in a generated kernel. It has to stay in a core's cache.
LONGEST_ROW = 1 << 14


class View(NamedTuple):
    """Reindexes its operand without copying it."""

    source: IndexMap


class Map(NamedTuple):
    """Computes each element from one element of each operand."""

    formula: Formula
    sources: Sequence[IndexMap]


class Join(NamedTuple):
    """Places each operand in one box of the result, and `fill` elsewhere, as `cat` does."""

    boxes: Sequence[Box]
    sources: Sequence[IndexMap]
    fill: float = 0.0


class RowReduction(NamedTuple):
    """Reduces the last dimension of an operand of `shape`, and divides by `divisor`."""

    kind: Literal["sum", "max", "min"]
    shape: Shape
    divisor: int = 1


class ColumnSum(NamedTuple):
    """Sums all but the last dimension of an operand of `shape`, and divides by `divisor`."""

    shape: Shape
    divisor: int = 1


class Repack(NamedTuple):
    """Copies an operand of `shape` in row-major order, and gives the copy another shape."""

    shape: Shape


Primitive: TypeAlias = View | Map | Join | RowReduction | ColumnSum | Repack


def sources_of(primitive: Primitive) -> Sequence[IndexMap]:
    """One index map per operand. A primitive with a `shape` is indexed as its operand is."""
    if isinstance(primitive, Map | Join):
        return primitive.sources
    return [primitive.source if isinstance(primitive, View) else identity(len(primitive.shape))]


def functions_of(primitive: Primitive) -> set[str]:
    """The names of the nodes that a kernel needs for it. Any sum counts as "sum"."""
    if isinstance(primitive, Map):
        return primitive.formula.names
    is_sum = isinstance(primitive, RowReduction) and primitive.kind == "sum"
    return {"sum"} if is_sum or isinstance(primitive, ColumnSum) else set()


def identity(ndim: int) -> IndexMap:
    return np.eye(ndim + 1, dtype=np.int64)


def index_map(ndim: int, dims: Sequence[int | None], starts: Sequence[int] = ()) -> IndexMap:
    """The operand's dimension `i` follows the result's `dims[i]`, if any, from `starts[i]` on."""
    matrix = np.zeros((len(dims) + 1, ndim + 1), np.int64)
    for row, dim in enumerate([*dims, ndim]):
        if dim is not None:
            matrix[row, dim] = 1
    matrix[: len(starts), ndim] = starts
    return matrix


def broadcasting(operand: Shape, result: Shape) -> IndexMap:
    new = len(result) - len(operand)
    return index_map(len(result), [None if n == 1 else new + dim for dim, n in enumerate(operand)])


def regrouping(operand: Shape, result: Shape) -> IndexMap | None:
    """The map of a reshape, unless that merges dimensions, which would take a division."""
    matrix = index_map(len(result), [None] * len(operand))
    dim = len(result)
    for row in reversed(range(len(operand))):
        end = dim
        while (covered := math.prod(result[dim:end])) < operand[row]:
            dim -= 1
            matrix[row, dim] = covered if result[dim] > 1 else 0
        if covered != operand[row]:
            return None
    return matrix


def copy(source: IndexMap, dtype: DType = dtypes.float32) -> Map:
    """A primitive that copies its operand and rounds it to `dtype`."""
    return Map(conversion(dtype), [source])
