"""`cat`, `stack` and their variants."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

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


def _each(op: str, widen: Callable[[Tensor], Tensor], tensors: Sequence[Any]) -> Any:
    """`widen` of the only tensor, or a tuple for several tensors or a sequence of them."""
    if len(tensors) == 1 and isinstance(tensors[0], Tensor):
        return widen(tensors[0])
    if len(tensors) == 1 and isinstance(tensors[0], list | tuple):
        tensors = tensors[0]
    return tuple(widen(tensor_argument(op, tensor, "each element")) for tensor in tensors)


def atleast_1d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    """Each tensor with at least one dimension.

    >>> flow.atleast_1d(flow.tensor(2)).tolist()
    [2]
    """
    return _each("atleast_1d", lambda x: with_ndim(x, 1), tensors)


def atleast_2d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    """Each tensor with at least two dimensions. A vector becomes a row.

    >>> flow.atleast_2d(flow.ones(3)).shape
    distrt.Size([1, 3])
    """
    return _each("atleast_2d", lambda x: with_ndim(x, 2), tensors)


def atleast_3d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    """Each tensor with at least three dimensions. The third is added at the end.

    >>> flow.atleast_3d(flow.ones(3)).shape
    distrt.Size([1, 3, 1])
    """
    return _each("atleast_3d", lambda x: x if x.ndim > 2 else with_ndim(x, 2)[..., None], tensors)


def block_diag(*tensors: Tensor) -> Tensor:
    """A matrix with `tensors` along its diagonal, and zeros elsewhere. A vector is a row.

    >>> flow.block_diag(flow.ones(2), flow.ones(1)).tolist()
    [[1.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """
    blocks = [with_ndim(block, 2) for block in _listed("block_diag", tensors)]
    if (ndim := max(block.ndim for block in blocks)) > 2:
        raise RuntimeError(f"block_diag: a block can have at most 2 dimensions, not {ndim}.")
    rows, before, after = [], 0, sum(block.shape[1] for block in blocks)
    for block in blocks:
        height, width = block.shape
        after -= width
        rows.append(
            cat([block.new_zeros(height, before), block, block.new_zeros(height, after)], 1)
        )
        before += width
    return cat(rows)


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
