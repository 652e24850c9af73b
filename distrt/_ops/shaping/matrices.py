"""Triangles and diagonals."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Number, Op, Result, ViewOp
from distrt._core.tensor import Tensor
from distrt._core.tensor.mutation import inplace
from distrt._layout.rule import FIRST, Rule
from distrt._layout.spec import Spec
from distrt._ops.arguments import integer, normalize_dim, tensor_argument
from distrt._ops.shaping.axes import movedim
from distrt._ops.shaping.parts import replicated_constant


class Tril(Op):
    computes = False

    def infer(self, x: Spec, diagonal: Spec) -> Result:
        if x.ndim < 2:
            raise RuntimeError(f"{self.name}: the shape {x.shape} has fewer than 2 dimensions.")
        return Result(x.shape, x.dtype)

    def rule(self, x: Spec, diagonal: Spec) -> Rule:
        return Rule.elementwise(x.ndim, linear=FIRST)

    def keeps(self, offsets: Array, diagonal: int) -> Array:
        return offsets <= diagonal

    def kernel(self, ctx: KernelContext, x: Array, diagonal: int) -> Array:
        offsets = ctx.indices(x.ndim - 1) - ctx.indices(x.ndim - 2)
        return ctx.xp.where(self.keeps(offsets, diagonal), x, ctx.xp.zeros((), x.dtype))

    def grad_x(self, grad: Tensor, diagonal: int) -> Tensor:
        return apply(type(self), grad, diagonal)


class Triu(Tril):
    def keeps(self, offsets: Array, diagonal: int) -> Array:
        return offsets >= diagonal


class Diagonal(ViewOp):
    """A view of a diagonal of the last two dimensions."""

    offset: int

    def _length(self, shape: Sequence[int]) -> int:
        rows, columns = shape[-2:]
        return max(0, min(rows + min(self.offset, 0), columns - max(self.offset, 0)))

    def infer(self, x: Spec) -> Result:
        steps = (*x.strides[:-2], sum(x.strides[-2:]))
        return Result((*x.shape[:-2], self._length(x.shape)), x.dtype, steps, is_view=True)

    def rule(self, x: Spec) -> Rule:
        return Rule.parse("...__->..._", x.ndim, linear=FIRST)

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        view = x.diagonal(self.offset, x.ndim - 2, x.ndim - 1)
        # NumPy's diagonal is a view too, but a read-only one.
        if ctx.backend.on_host and x.flags.writeable:
            view.flags.writeable = True
        return view

    def grad_x(self, grad: Tensor, specs: Sequence[Spec]) -> Tensor:
        return self.embedded(grad, specs[0].shape)

    def offset_in(self, parent: Spec) -> int:
        return abs(self.offset) * parent.strides[-1 if self.offset > 0 else -2]

    def embedded(self, values: Tensor, shape: Sequence[int]) -> Tensor:
        """Zeros of `shape`, with `values` on this diagonal."""
        return self.put_back(values.new_zeros(shape), values)

    def put_back(self, parent: Tensor, view: Tensor) -> Tensor:
        steps = np.arange(self._length(parent.shape), dtype=np.int64)
        rows, columns = steps - min(self.offset, 0), steps + max(self.offset, 0)
        result = parent.clone()
        result[..., replicated_constant(parent, rows), replicated_constant(parent, columns)] = view
        return result


def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """A copy of each matrix with zeros above a diagonal. Positive ones lie above the main one.

    >>> flow.ones(2, 2).tril().tolist()
    [[1.0, 0.0], [1.0, 1.0]]
    """
    return apply(Tril, input, integer("tril", "diagonal", diagonal))


def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """A copy of each matrix with zeros below a diagonal. Positive ones lie above the main one.

    >>> flow.ones(2, 2).triu(1).tolist()
    [[0.0, 1.0], [0.0, 0.0]]
    """
    return apply(Triu, input, integer("triu", "diagonal", diagonal))


def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view of a diagonal of two dimensions, which becomes the last dimension.

    >>> flow.tensor([[1, 2], [3, 4]]).diagonal().tolist()
    [1, 4]
    """
    ndim = tensor_argument("diagonal", input).ndim
    dims = [normalize_dim("diagonal", dim, ndim) for dim in (dim1, dim2)]
    if dims[0] == dims[1]:
        raise RuntimeError(f"diagonal: the dimensions {dim1} and {dim2} are the same one.")
    return apply(
        Diagonal, movedim(input, dims, (-2, -1)), offset=integer("diagonal", "offset", offset)
    )


def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Square matrices in `dim1` and `dim2`, with the last dimension of `input` as a diagonal.

    >>> flow.diag_embed(flow.tensor([[1, 2]])).tolist()
    [[[1, 0], [0, 2]]]
    """
    size = tensor_argument("diag_embed", input).size(-1) + abs(
        integer("diag_embed", "offset", offset)
    )
    matrices = Diagonal(offset=offset).embedded(input, (*input.shape[:-1], size, size))
    return movedim(matrices, (-2, -1), (dim1, dim2)).contiguous()


def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """A copy of a matrix's diagonal, or the matrix that has a vector as that diagonal.

    >>> flow.diag(flow.tensor([1, 2])).tolist()
    [[1, 0], [0, 2]]
    """
    if tensor_argument("diag", input).ndim not in (1, 2):
        raise RuntimeError(f"diag: expected a vector or a matrix, not {input._spec.shape}.")
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal.

    >>> flow.eye(3).trace().item()
    3.0
    """
    if tensor_argument("trace", input).ndim != 2:
        raise RuntimeError(f"trace: expected a matrix, not the shape {input._spec.shape}.")
    positions = replicated_constant(input, np.arange(min(input.shape), dtype=np.int64))
    return input[positions, positions].sum()


def fill_diagonal_(input: Tensor, fill_value: Number, wrap: bool = False) -> Tensor:
    """Write `fill_value` where all indices are equal. With `wrap`, a tall matrix starts over.

    >>> flow.ones(2, 2).fill_diagonal_(0).tolist()
    [[0.0, 1.0], [1.0, 0.0]]
    """
    shape = input._spec.shape
    if len(shape) < 2 or (len(shape) > 2 and len(set(shape)) > 1):
        raise RuntimeError(
            f"fill_diagonal_: expected a matrix, or more dimensions of one size, not {shape}."
        )
    rows = np.arange(shape[0] if wrap else min(shape), dtype=np.int64)
    rows = rows[rows % (shape[1] + 1) < shape[1]]
    input[rows, *[rows % (shape[1] + 1)] * (len(shape) - 1)] = fill_value
    return input


class MatrixMethods:
    trace = trace
    fill_diagonal_ = fill_diagonal_
    tril = tril
    triu = triu
    tril_ = inplace(tril)
    triu_ = inplace(triu)
    diagonal = diagonal
    diag = diag
    diag_embed = diag_embed
