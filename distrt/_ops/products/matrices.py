"""`matmul` and `@`, and the variants for fixed numbers of dimensions: `mm`, `bmm`, `addmm`, ..."""

from __future__ import annotations

from typing import Any, ClassVar

from distrt._core.dispatch.dispatcher import apply, binary_fast_path
from distrt._core.dispatch.op import Autocast, Number
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import autocast_as
from distrt._core.tensor.mutation import inplace
from distrt._layout.dtypes import bool_
from distrt._layout.spec import Spec
from distrt._ops.arguments import broadcast_shape, tensor_argument
from distrt._ops.products.contraction import (
    LABELS,
    UNIT,
    Product,
    Terms,
    check_addend,
    mismatched_dtypes,
)


class Matmul(Product):
    """`a @ b`. The labels are "<" for rows, "=" for the summed dimension and ">" for columns."""

    def terms(self, a: Spec, b: Spec) -> Terms:
        if not a.ndim or not b.ndim:
            raise RuntimeError(
                f"{self.name}: both operands need at least one dimension, but the shapes are "
                f"{a.shape} and {b.shape}. Use * to multiply by a scalar."
            )
        inner = b.shape[-min(b.ndim, 2)]
        if a.shape[-1] != inner:
            raise RuntimeError(
                f"{self.name}: the shapes {a.shape} and {b.shape} cannot be multiplied: the inner "
                f"sizes {a.shape[-1]} and {inner} differ."
            )
        batch = broadcast_shape(self.name, a.shape[:-2], b.shape[:-2])

        def stacked(shape: tuple[int, ...]) -> str:
            dims = enumerate(shape, start=len(batch) - len(shape))
            return "".join(LABELS[dim] if size == batch[dim] else UNIT for dim, size in dims)

        rows = "<" if a.ndim > 1 else ""
        columns = ">" if b.ndim > 1 else ""
        return Terms(
            stacked(a.shape[:-2]) + rows + "=",
            stacked(b.shape[:-2]) + "=" + columns,
            stacked(batch) + rows + columns,
        )


class FixedMatmul(Matmul):
    """A product of operands with given numbers of dimensions, which does not broadcast."""

    ndims: ClassVar[tuple[int, int]]

    def terms(self, a: Spec, b: Spec) -> Terms:
        if (a.ndim, b.ndim) != self.ndims or a.shape[:-2] != b.shape[:-2]:
            batches = " with equal batch sizes" if 3 in self.ndims else ""
            raise RuntimeError(
                f"{self.name}: expected a {self.ndims[0]}-D and a {self.ndims[1]}-D tensor{batches}"
                f", but the shapes are {a.shape} and {b.shape}. matmul takes other shapes."
            )
        return super().terms(a, b)


class Mm(FixedMatmul):
    ndims = (2, 2)


class Bmm(FixedMatmul):
    ndims = (3, 3)


class Mv(FixedMatmul):
    ndims = (2, 1)


class Dot(FixedMatmul):
    ndims = (1, 1)
    autocast = Autocast.WIDEST


class Addmm(Mm):
    pass


class Baddbmm(Bmm):
    pass


class Addmv(Mv):
    pass


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """The matrix product `input @ other`. Dimensions before the last two broadcast.

    >>> (flow.ones(2, 3) @ flow.ones(3)).tolist()
    [3.0, 3.0]
    """
    return _multiply(tensor_argument("matmul", input), other)


def _any_matmul(input: Tensor, other: Tensor) -> Tensor:
    return apply(Matmul, input, other, None)  # without a bias


_multiply = binary_fast_path(Matmul, _any_matmul, with_none=True)


def _reflected_matmul(input: Tensor, other: Any) -> Tensor:
    return apply(Matmul, other, input, None)


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices.

    >>> flow.mm(flow.ones(1, 3), flow.ones(3, 2)).tolist()
    [[3.0, 3.0]]
    """
    return apply(Mm, input, mat2, None)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """The products of two equally long batches of matrices.

    >>> flow.bmm(flow.ones(5, 1, 3), flow.ones(5, 3, 2)).shape
    distrt.Size([5, 1, 2])
    """
    return apply(Bmm, input, mat2, None)


def mv(input: Tensor, vec: Tensor) -> Tensor:
    """The product of a matrix and a vector.

    >>> flow.mv(flow.ones(2, 3), flow.ones(3)).tolist()
    [3.0, 3.0]
    """
    return apply(Mv, input, vec, None)


def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """The inner product of two vectors.

    >>> flow.dot(flow.ones(3), flow.ones(3)).item()
    3.0
    """
    return apply(Dot, input, tensor, None)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The matrix of all products of an element of `input` and one of `vec2`.

    >>> flow.outer(flow.tensor([1, 2]), flow.tensor([3, 4])).tolist()
    [[3, 4], [6, 8]]
    """
    shapes = [tensor_argument("outer", each, "each operand")._spec.shape for each in (input, vec2)]
    if any(len(shape) != 1 for shape in shapes):
        raise RuntimeError(
            f"outer: expected two 1-D tensors, but the shapes are {shapes[0]} and {shapes[1]}."
        )
    return input.unsqueeze(1) * vec2


def _scaled_sum(
    op: type[Product], input: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number
) -> Tensor:
    tensor_argument(op.name, input)
    if not input.dtype.is_floating_point:
        beta, alpha = int(beta), int(alpha)
    if beta == 0:
        # NaN in `input` must not reach the result.
        input = input.masked_fill(input.new_ones((), dtype=bool_), 0)
    elif beta != 1:
        input = input * beta
    if alpha == 1:
        return apply(op, a, b, input)
    product: Tensor = apply(op, a, b, None)
    if input.dtype is not product.dtype:
        raise mismatched_dtypes(op.name, input.dtype, product.dtype)
    check_addend(op.name, input._spec.shape, product._spec.shape)
    return product * alpha + input


@autocast_as(Autocast.LOW)
def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * (mat1 @ mat2)`. If `beta` is 0, `input`'s values do not count.

    >>> flow.addmm(flow.ones(2), flow.ones(1, 3), flow.ones(3, 2)).tolist()
    [[4.0, 4.0]]
    """
    return _scaled_sum(Addmm, input, mat1, mat2, beta, alpha)


@autocast_as(Autocast.LOW)
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`addmm` for batches of matrices.

    >>> flow.baddbmm(flow.ones(2), flow.ones(1, 1, 3), flow.ones(1, 3, 2), alpha=2).tolist()
    [[[7.0, 7.0]]]
    """
    return _scaled_sum(Baddbmm, input, batch1, batch2, beta, alpha)


@autocast_as(Autocast.LOW)
def addmv(
    input: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`addmm` for a matrix and a vector.

    >>> flow.addmv(flow.ones(2), flow.ones(2, 3), flow.ones(3)).tolist()
    [4.0, 4.0]
    """
    return _scaled_sum(Addmv, input, mat, vec, beta, alpha)


class MatrixMethods:
    matmul = matmul
    __matmul__ = _multiply
    __rmatmul__ = _reflected_matmul
    mm = mm
    bmm = bmm
    mv = mv
    dot = dot
    outer = outer
    addmm = addmm
    addmm_ = inplace(addmm)
    baddbmm = baddbmm
    baddbmm_ = inplace(baddbmm)
    addmv = addmv
    addmv_ = inplace(addmv)
