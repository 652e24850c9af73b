"""The cross product of vectors with three elements."""

from __future__ import annotations

from distrt._core.tensor import Tensor
from distrt._ops.arguments import tensor_argument
from distrt._ops.shaping.joining import stack


def linalg_cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross products along `dim`. The other dimensions broadcast.

    >>> flow.linalg.cross(flow.tensor([1, 0, 0]), flow.tensor([0, 1, 0])).tolist()
    [0, 0, 1]
    """
    a, b = tensor_argument("cross", input), tensor_argument("cross", other, "other")
    if a.ndim != b.ndim or not a.size(dim) == b.size(dim) == 3:
        raise RuntimeError(
            f"cross: the shapes {a._spec.shape} and {b._spec.shape} need as many dimensions, and "
            f"size 3 in dimension {dim}."
        )
    (ax, ay, az), (bx, by, bz) = a.unbind(dim), b.unbind(dim)
    return stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx], dim)


def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """`flow.linalg.cross`, by default along the first dimension that has size 3."""
    if dim is None:
        shape = tensor_argument("cross", input)._spec.shape
        dim = shape.index(3) if 3 in shape else -1
    return linalg_cross(input, other, dim=dim)


class CrossMethods:
    cross = cross
