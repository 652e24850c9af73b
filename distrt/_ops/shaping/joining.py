"""`cat`, `stack` and their variants."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from distrt._core.dispatch.dispatcher import apply
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._layout.dtypes import promote_types
from distrt._ops.arguments import normalize_dim, numpy_keywords, tensor_argument
from distrt._ops.shaping.axes import unsqueeze
from distrt._ops.shaping.pieces import Cat


def _listed(
    op: str, tensors: Sequence[Tensor], error: type[Exception] = RuntimeError
) -> list[Tensor]:
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"{op}: expected a list or tuple of tensors, not {type(tensors).__name__}.")
    if not tensors:
        raise error(f"{op}: expected a non-empty list of tensors.")
    return [tensor_argument(op, tensor, "each element") for tensor in tensors]


@numpy_keywords
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`tensors` joined along `dim`, which may also be given as `axis`.

    >>> flow.cat([flow.ones(2), flow.zeros(1)]).tolist()
    [1.0, 1.0, 0.0]
    """
    parts = _listed("cat", tensors, ValueError)
    shapes = [part._spec.shape for part in parts]
    if () in shapes:
        raise RuntimeError(f"cat: tensor {shapes.index(())} has no dimensions. Use stack.")
    if (0,) in shapes:
        # An empty vector joins a tensor of any shape, and counts only for the dtype.
        dtype = functools.reduce(promote_types, [part.dtype for part in parts])
        filled = [convert("cat", part, dtype) for part in parts if part._spec.shape != (0,)]
        if not filled:
            return apply(Cat, *parts, dim=0)
        parts = filled
    dim = normalize_dim("cat", dim, parts[0]._spec.ndim)
    return apply(Cat, *parts, dim=dim)


@numpy_keywords
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`tensors`, which have one shape, joined along a new dimension.

    >>> flow.stack([flow.ones(2), flow.zeros(2)]).tolist()
    [[1.0, 1.0], [0.0, 0.0]]
    """
    parts = _listed("stack", tensors)
    shape = parts[0]._spec.shape
    for number, part in enumerate(parts):
        if part._spec.shape != shape:
            raise RuntimeError(
                f"stack: each tensor must be of equal size, but tensor 0 has the shape {shape} and "
                f"tensor {number} has {part._spec.shape}."
            )
    dim = normalize_dim("stack", dim, len(shape) + 1)
    return apply(Cat, *[unsqueeze(part, dim) for part in parts], dim=dim)


def with_ndim(x: Tensor, ndim: int) -> Tensor:
    """`x` with leading dimensions of size 1 added until it has at least `ndim`."""
    while x.ndim < ndim:
        x = unsqueeze(x, 0)
    return x


def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """`tensors` joined side by side: vectors end to end, and the rest along dimension 1.

    >>> flow.hstack([flow.ones(2, 1), flow.ones(2, 2)]).shape
    distrt.Size([2, 3])
    """
    parts = [with_ndim(part, 1) for part in _listed("hstack", tensors)]
    return cat(parts, min(parts[0].ndim - 1, 1))


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """`tensors` joined along dimension 0, where a vector is a row.

    >>> flow.vstack([flow.ones(3), flow.ones(2, 3)]).shape
    distrt.Size([3, 3])
    """
    return cat([with_ndim(part, 2) for part in _listed("vstack", tensors)])
