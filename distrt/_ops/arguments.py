"""Checking and normalising the arguments that many ops share."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from distrt._core.tensor import Tensor

Dims = int | Sequence[int] | None


def tensor_argument(op: str, value: object, name: str = "input") -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, not {type(value).__name__}.")
    return value


def normalize_dim(op: str, dim: int, ndim: int) -> int:
    """`dim` counted from the front. As in PyTorch, a 0-d tensor accepts 0 and -1."""
    span = max(ndim, 1)
    try:
        dim = operator.index(dim)
    except TypeError:
        raise TypeError(f"{op}: a dimension must be an integer, not {dim!r}.") from None
    if not -span <= dim < span:
        raise IndexError(
            f"{op}: dimension {dim} is out of range. It must be from {-span} to {span - 1}."
        )
    return dim % span


def normalize_dims(op: str, dims: Dims, ndim: int) -> tuple[int, ...]:
    """The sorted dimensions that `dims` names. None or an empty sequence names them all."""
    if dims is None:
        return tuple(range(ndim))
    given = dims if isinstance(dims, list | tuple) else [dims]
    found = sorted(normalize_dim(op, dim, ndim) for dim in given)  # type: ignore[arg-type]
    if len(set(found)) < len(found):
        raise RuntimeError(f"{op}: a dimension appears more than once in {dims}.")
    return tuple(found) if found and ndim else tuple(range(ndim))


def integers(op: str, values: Sequence[Any]) -> tuple[int, ...]:
    """The integers of a call that may be written `f(2, 3)` or `f((2, 3))`."""
    if len(values) == 1 and isinstance(values[0], list | tuple):
        values = values[0]
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{op}: expected integers, but got {tuple(values)!r}.") from None


def broadcast_shape(op: str, *shapes: Sequence[int]) -> tuple[int, ...]:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim in range(-len(shape), 0):
            if result[dim] == 1:
                result[dim] = shape[dim]
            elif shape[dim] not in (1, result[dim]):
                listed = " and ".join(str(tuple(each)) for each in shapes)
                raise RuntimeError(
                    f"{op}: the shapes {listed} do not broadcast: {result[dim]} and {shape[dim]} "
                    f"differ at dimension {dim}."
                )
    return tuple(result)
