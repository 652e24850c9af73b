"""Logical and bitwise ops."""

from __future__ import annotations

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.tensor import Tensor
from distrt._core.tensor.mutation import inplace
from distrt._layout.dtypes import Kind
from distrt._ops.elementwise.base import (
    BITS,
    Operand,
    Pointwise,
    Predicate,
    binary,
    operator,
    reflected,
)

LogicalAnd = binary("logical_and", "logical_and", Predicate, computes=True)
LogicalOr = binary("logical_or", "logical_or", Predicate, computes=True)
LogicalXor = binary("logical_xor", "logical_xor", Predicate, computes=True)
BitwiseAnd = binary("bitwise_and", "bitwise_and", Pointwise, kinds=BITS)
BitwiseOr = binary("bitwise_or", "bitwise_or", Pointwise, kinds=BITS)
BitwiseXor = binary("bitwise_xor", "bitwise_xor", Pointwise, kinds=BITS)


class LogicalNot(Predicate):
    numpy_name = "logical_not"
    computes = True

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        return ctx.xp.logical_not(x)


class BitwiseNot(Pointwise):
    numpy_name = "logical_not"
    kinds = BITS

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        return ~x


def _fits_width(ctx: KernelContext, count: Array) -> Array:
    """Whether a shift count is in range. Others must shift all bits out, which a GPU may not do."""
    return (count >= 0) & (count < 8 * ctx.dtype.itemsize)


class BitwiseLeftShift(Pointwise):
    kinds = (Kind.INTEGER,)

    def kernel(self, ctx: KernelContext, x: Array, count: Array) -> Array:
        return ctx.xp.left_shift(x, count) * _fits_width(ctx, count)


class BitwiseRightShift(Pointwise):
    kinds = (Kind.INTEGER,)

    def kernel(self, ctx: KernelContext, x: Array, count: Array) -> Array:
        xp = ctx.xp
        sign_bits = -xp.less(x, 0).astype(ctx.dtype)
        return xp.where(_fits_width(ctx, count), xp.right_shift(x, count), sign_bits)


def logical_and(input: Tensor, other: Tensor) -> Tensor:
    """Whether both elements are nonzero.

    >>> flow.logical_and(flow.tensor([0, 0, 2]), flow.tensor([0, 1, 1])).tolist()
    [False, False, True]
    """
    return apply(LogicalAnd, input, other)


def logical_or(input: Tensor, other: Tensor) -> Tensor:
    """Whether either element is nonzero.

    >>> flow.logical_or(flow.tensor([0, 0, 2]), flow.tensor([0, 1, 1])).tolist()
    [False, True, True]
    """
    return apply(LogicalOr, input, other)


def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    """Whether exactly one of the elements is nonzero.

    >>> flow.logical_xor(flow.tensor([0, 0, 2]), flow.tensor([0, 1, 1])).tolist()
    [False, True, False]
    """
    return apply(LogicalXor, input, other)


def logical_not(input: Tensor) -> Tensor:
    """Whether each element is zero.

    >>> flow.logical_not(flow.tensor([0, 2])).tolist()
    [True, False]
    """
    return apply(LogicalNot, input)


def bitwise_and(input: Operand, other: Operand) -> Tensor:
    """`input & other`, for integers and bools.

    >>> flow.bitwise_and(flow.tensor([5, 6]), 3).tolist()
    [1, 2]
    """
    return apply(BitwiseAnd, input, other)


def bitwise_or(input: Operand, other: Operand) -> Tensor:
    """`input | other`, for integers and bools.

    >>> flow.bitwise_or(flow.tensor([5, 6]), 3).tolist()
    [7, 7]
    """
    return apply(BitwiseOr, input, other)


def bitwise_xor(input: Operand, other: Operand) -> Tensor:
    """`input ^ other`, for integers and bools.

    >>> flow.bitwise_xor(flow.tensor([5, 6]), 3).tolist()
    [6, 5]
    """
    return apply(BitwiseXor, input, other)


def bitwise_left_shift(input: Operand, other: Operand) -> Tensor:
    """`input << other`, for integers.

    >>> flow.bitwise_left_shift(flow.tensor([5, 6]), 1).tolist()
    [10, 12]
    """
    return apply(BitwiseLeftShift, input, other)


def bitwise_right_shift(input: Operand, other: Operand) -> Tensor:
    """`input >> other`, for integers.

    >>> flow.bitwise_right_shift(flow.tensor([5, 6]), 1).tolist()
    [2, 3]
    """
    return apply(BitwiseRightShift, input, other)


def bitwise_not(input: Tensor) -> Tensor:
    """`~input`, for integers and bools.

    >>> flow.bitwise_not(flow.tensor([True, False])).tolist()
    [False, True]
    """
    return apply(BitwiseNot, input)


def _invert(input: Tensor) -> Tensor:
    if input.dtype.is_floating_point:
        raise TypeError(f"~ takes a bool or integer tensor, not {input.dtype}.")
    return apply(BitwiseNot, input)


class LogicMethods:
    logical_and, logical_and_ = logical_and, inplace(logical_and)
    logical_or, logical_or_ = logical_or, inplace(logical_or)
    logical_xor, logical_xor_ = logical_xor, inplace(logical_xor)
    logical_not, logical_not_ = logical_not, inplace(logical_not)
    bitwise_and, bitwise_and_ = bitwise_and, inplace(bitwise_and)
    bitwise_or, bitwise_or_ = bitwise_or, inplace(bitwise_or)
    bitwise_xor, bitwise_xor_ = bitwise_xor, inplace(bitwise_xor)
    bitwise_not, bitwise_not_ = bitwise_not, inplace(bitwise_not)
    bitwise_left_shift, bitwise_left_shift_ = bitwise_left_shift, inplace(bitwise_left_shift)
    bitwise_right_shift, bitwise_right_shift_ = bitwise_right_shift, inplace(bitwise_right_shift)

    __and__ = __rand__ = operator(bitwise_and)
    __or__ = __ror__ = operator(bitwise_or)
    __xor__ = __rxor__ = operator(bitwise_xor)
    __lshift__, __rlshift__ = operator(bitwise_left_shift), reflected(bitwise_left_shift)
    __rshift__, __rrshift__ = operator(bitwise_right_shift), reflected(bitwise_right_shift)
    __iand__ = operator(bitwise_and_)
    __ior__ = operator(bitwise_or_)
    __ixor__ = operator(bitwise_xor_)
    __ilshift__ = operator(bitwise_left_shift_)
    __irshift__ = operator(bitwise_right_shift_)
    __invert__ = _invert
