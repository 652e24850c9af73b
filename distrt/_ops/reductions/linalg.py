"""The norms of `flow.linalg`."""

from __future__ import annotations

import math

from distrt._core.tensor import Tensor
from distrt._layout.dtypes import DType
from distrt._ops.arguments import Dims, integers, numpy_keywords
from distrt._ops.reductions import norms
from distrt._ops.reductions.base import reduced_dims


@numpy_keywords
def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The vector norm of order `ord` over `dim`, or over everything.

    >>> flow.linalg.vector_norm(flow.tensor([3.0, -4.0]), 1).item()
    7.0
    """
    if isinstance(ord, str):
        raise TypeError(f"vector_norm: ord must be a number, not {ord!r}.")
    return norms.norm(x, ord, reduced_dims("vector_norm", x, dim), keepdim, dtype=dtype)


@numpy_keywords
def norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """A vector norm over one dimension, or a matrix norm over two. By default, Euclid's over all.

    >>> flow.linalg.norm(flow.tensor([[3.0, 0.0], [0.0, -4.0]])).item()
    5.0
    """
    op = "linalg.norm"
    dims = reduced_dims(op, input, dim)
    is_vector = len(dims) == 1 or ord is dim is None
    if (is_vector and not isinstance(ord, str)) or (len(dims) == 2 and ord in (None, "fro")):
        return norms.norm(input, ord, dims, keepdim, dtype=dtype)
    if len(dims) == 2 and ord in (2, -2, "nuc"):
        raise NotImplementedError(f"{op}: the matrix norm ord={ord!r} is not supported.")
    if len(dims) != 2 or ord not in (1, -1, math.inf, -math.inf):
        raise RuntimeError(f"{op}: there is no norm ord={ord!r} over the dimensions {dims}.")
    assert isinstance(ord, int | float)
    rows, columns = dims if dim is None else integers(op, [dim])
    summed, compared = (columns, rows) if math.isinf(ord) else (rows, columns)
    sums = norms.norm(input, 1, summed, keepdim=True, dtype=dtype)
    result = sums.amax(compared, True) if ord > 0 else sums.amin(compared, True)
    return result if keepdim else result.squeeze(dims)
