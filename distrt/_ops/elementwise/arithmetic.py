"""Sums, products and powers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from distrt._backends import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply, binary_fast_path
from distrt._core.dispatch.op import Autocast, Number, Result
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._core.tensor.mutation import inplace
from distrt._layout import dtypes
from distrt._layout.dtypes import DType, Kind
from distrt._layout.rule import EITHER, FIRST
from distrt._layout.spec import Spec
from distrt._ops.arguments import tensor_argument
from distrt._ops.elementwise.base import NUMBERS, Operand, Pointwise, operator, reflected


class Add(Pointwise):
    linear = ((0, 1),)

    def kernel(self, ctx: KernelContext, a: Array, b: Array) -> Array:
        return a + b

    def shortcut(self, ctx: KernelContext) -> Kernel:
        return ctx.xp.add

    def grad_a(self, grad: Tensor) -> Tensor:
        return grad

    def grad_b(self, grad: Tensor) -> Tensor:
        return grad


def _refuse_bools(a: Spec, b: Spec) -> None:
    if dtypes.bool_ in (a.dtype, b.dtype):
        raise RuntimeError(
            "sub: bools cannot be subtracted. Invert a mask with ~, compare masks with ^, or "
            "convert them with .to(dtype)."
        )


class Sub(Pointwise):
    linear = ((0, 1),)

    def cast(self, a: Spec, b: Spec) -> DType:
        dtype = self.promoted(a, b)
        _refuse_bools(a, b)
        return dtype

    def kernel(self, ctx: KernelContext, a: Array, b: Array) -> Array:
        return a - b

    def shortcut(self, ctx: KernelContext) -> Kernel:
        return ctx.xp.subtract

    def grad_a(self, grad: Tensor) -> Tensor:
        return grad

    def grad_b(self, grad: Tensor) -> Tensor:
        return -grad


def _check_factor(op: str, name: str, factor: Spec | None, dtype: DType) -> None:
    """Check `alpha`. It takes no part in type promotion, so it must fit the operands' `dtype`."""
    if factor is None or factor.ndim:
        raise TypeError(f"{op}: {name} must be a number, not {factor}.")
    if factor.dtype.is_floating_point and not dtype.is_floating_point:
        raise RuntimeError(f"{op}: {name} must not be a floating point number for {dtype} inputs.")


class AddScaled(Pointwise):
    name = "add"
    linear = ((0, 1),)

    def cast(self, a: Spec, b: Spec, alpha: Spec) -> DType:
        dtype = self.promoted(a, b)
        _check_factor(self.name, "alpha", alpha, dtype)
        return dtype

    def infer(self, a: Spec, b: Spec, alpha: Spec) -> Result:
        return super().infer(a, b)

    def kernel(self, ctx: KernelContext, a: Array, b: Array, alpha: Array) -> Array:
        return a + alpha * b

    def grad_a(self, grad: Tensor) -> Tensor:
        return grad

    def grad_b(self, grad: Tensor, alpha: Operand) -> Tensor:
        return grad * alpha

    def grad_alpha(self, grad: Tensor, b: Operand) -> Tensor:
        return grad * b


class SubScaled(AddScaled):
    name = "sub"

    def cast(self, a: Spec, b: Spec, alpha: Spec) -> DType:
        dtype = super().cast(a, b, alpha)
        _refuse_bools(a, b)
        return dtype

    def kernel(self, ctx: KernelContext, a: Array, b: Array, alpha: Array) -> Array:
        return a - alpha * b

    def grad_b(self, grad: Tensor, alpha: Operand) -> Tensor:
        return grad * -alpha

    def grad_alpha(self, grad: Tensor, b: Operand) -> Tensor:
        return -grad * b


class Scaling(Pointwise):
    """Base class of mul and div, which keep a 0-d factor in float32 beside half precision.

    Otherwise a loss scale of 65536 would overflow float16.
    """

    def cast(self, a: Spec, b: Spec) -> Sequence[DType]:
        dtype = self.promoted(a, b)
        if a.ndim and not b.ndim and b.dtype is not dtype:
            return dtype, dtypes.widened(dtype)
        return dtype, dtype


class Mul(Scaling):
    linear = EITHER

    def kernel(self, ctx: KernelContext, a: Array, b: Array) -> Array:
        return a * b

    def shortcut(self, ctx: KernelContext) -> Kernel:
        return ctx.xp.multiply

    def grad_a(self, grad: Tensor, b: Operand) -> Tensor:
        return grad * b

    def grad_b(self, grad: Tensor, a: Operand) -> Tensor:
        return grad * a


class Neg(Pointwise):
    linear = FIRST
    kinds = NUMBERS

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        return -x

    def grad_x(self, grad: Tensor) -> Tensor:
        return -grad


class Pow(Pointwise):
    autocast = Autocast.FLOAT32
    kinds = NUMBERS
    #: The exponents that have their own formulas, since the general power is many times slower.
    SHORT_CUTS = (2, 3, 0.5, -0.5)

    def kernel(self, ctx: KernelContext, base: Array, exponent: Array) -> Array:
        xp = ctx.xp
        if isinstance(exponent, np.generic):
            if exponent == 2:
                return base * base
            if exponent == 3:
                return base * base * base
            if exponent == 0.5:
                return xp.sqrt(base)
            if exponent == -0.5:
                return 1 / xp.sqrt(base)
        if ctx.dtype.kind != "i":
            return xp.power(base, exponent)
        # A negative power of an integer truncates to 0, unless the base is 1 or -1.
        power = xp.power(base, xp.where(exponent < 0, exponent & 1, exponent))
        return power * ((exponent >= 0) | (xp.abs(base) == 1))

    def grad_base(self, grad: Tensor, base: Tensor, exponent: Operand) -> Tensor:
        if isinstance(exponent, Tensor):
            return (grad * (exponent * base ** (exponent - 1))).masked_fill(exponent == 0, 0)
        if exponent == 0:
            return grad.new_zeros(grad.shape)
        return grad * (exponent * (base if exponent == 2 else base ** (float(exponent) - 1)))

    def grad_exponent(self, grad: Tensor, base: Operand, exponent: Tensor, out: Tensor) -> Tensor:
        if isinstance(base, Tensor):
            return grad * (out * base.log()).masked_fill((base == 0) & (exponent >= 0), 0)
        if base == 0:
            return grad * (out * -math.inf).masked_fill(exponent >= 0, 0)
        return grad * (out * (math.log(base) if base > 0 else math.nan))


def add(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`input + alpha * other`.

    >>> flow.add(flow.ones(2), 2).tolist()
    [3.0, 3.0]
    """
    if alpha.__class__ is int and alpha == 1:
        return apply(Add, input, other)
    return apply(AddScaled, input, other, alpha)


def sub(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`input - alpha * other`.

    >>> flow.sub(flow.ones(2), 2, alpha=3).tolist()
    [-5.0, -5.0]
    """
    if alpha.__class__ is int and alpha == 1:
        return apply(Sub, input, other)
    return apply(SubScaled, input, other, alpha)


def rsub(input: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`other - alpha * input`.

    >>> flow.rsub(flow.ones(2), 3).tolist()
    [2.0, 2.0]
    """
    return sub(other, input, alpha=alpha)


def mul(input: Operand, other: Operand) -> Tensor:
    """`input * other`.

    >>> flow.mul(flow.ones(2), 2).tolist()
    [2.0, 2.0]
    """
    # Reduce a partial sum first. Its addends times infinity could add up to NaN.
    if isinstance(other, float) and math.isinf(other) and isinstance(input, Tensor):
        input = convert("mul", input, layout=input._spec.layout.reduced())
    return apply(Mul, input, other)


def neg(input: Tensor) -> Tensor:
    """`-input`.

    >>> flow.neg(flow.ones(2)).tolist()
    [-1.0, -1.0]
    """
    return apply(Neg, input)


def positive(input: Tensor) -> Tensor:
    """`+input`, which is `input` itself.

    >>> flow.positive(flow.ones(2)).tolist()
    [1.0, 1.0]
    """
    if tensor_argument("positive", input).dtype is dtypes.bool_:
        raise RuntimeError("positive is not defined for bools. Convert them with .to(dtype).")
    return input


def pow(input: Operand, exponent: Operand) -> Tensor:
    """`input ** exponent`.

    >>> flow.pow(flow.tensor([2, 3]), 2).tolist()
    [4, 9]
    """
    is_integer = dtypes.kind_of_number(type(exponent)) is Kind.INTEGER
    if is_integer and exponent < 0 and not tensor_argument("pow", input).dtype.is_floating_point:
        raise RuntimeError(
            f"pow: integers cannot be raised to the negative integer {exponent}. "
            "Convert them with .float()."
        )
    return apply(Pow, input, exponent)


def square(input: Tensor) -> Tensor:
    """`input ** 2`.

    >>> flow.square(flow.tensor([2, -3])).tolist()
    [4, 9]
    """
    return apply(Pow, input, 2)


class ArithmeticMethods:
    add, add_ = add, inplace(add)
    sub, sub_ = sub, inplace(sub)
    mul, mul_ = mul, inplace(mul)
    neg, neg_ = neg, inplace(neg)
    pow, pow_ = pow, inplace(pow)
    square, square_ = square, inplace(square)
    subtract, subtract_ = sub, sub_
    multiply, multiply_ = mul, mul_
    negative, negative_ = neg, neg_
    positive = __pos__ = positive

    __add__ = __radd__ = binary_fast_path(Add, operator(add))
    __mul__ = __rmul__ = binary_fast_path(Mul, operator(mul))
    __sub__, __rsub__ = binary_fast_path(Sub, operator(sub)), reflected(sub)
    __pow__, __rpow__ = operator(pow), reflected(pow)
    __iadd__, __isub__ = operator(add_), operator(sub_)
    __imul__, __ipow__ = operator(mul_), operator(pow_)
    __neg__ = neg
