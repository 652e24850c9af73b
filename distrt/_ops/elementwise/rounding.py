"""Absolute values, signs and rounding."""

from __future__ import annotations

from typing import ClassVar

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.tensor import Tensor
from distrt._core.tensor.mutation import inplace
from distrt._ops.arguments import integer
from distrt._ops.elementwise.base import FLOATS, NUMBERS, Operand, Pointwise, Predicate


class Abs(Pointwise):
    kinds = NUMBERS

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        return ctx.xp.abs(x)

    def grad_x(self, grad: Tensor, x: Tensor) -> Tensor:
        return grad * x.sign()


class Stepwise(Pointwise):
    """A piecewise constant function, whose gradient is zero."""

    def grad_x(self, grad: Tensor) -> Tensor:
        return grad.new_zeros(grad.shape)


class Sign(Stepwise):
    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        # The array library's own function keeps a NaN, and refuses bools.
        return (x > 0).astype("int8") - (x < 0).astype("int8")


class Signbit(Predicate):
    computes = True

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        return ctx.xp.signbit(x)


class Copysign(Pointwise):
    needs_floats = True

    def kernel(self, ctx: KernelContext, x: Array, sign: Array) -> Array:
        return ctx.xp.copysign(x, sign)

    def grad_x(self, grad: Tensor, x: Tensor, out: Tensor) -> Tensor:
        return grad * (out / x).masked_fill(x == 0, 0)

    def grad_sign(self, grad: Tensor) -> Tensor:
        return grad.new_zeros(grad.shape)


class ToWhole(Stepwise):
    """Rounding by the array library's function `formula`, which leaves integers as they are."""

    kinds = NUMBERS
    formula: ClassVar[str]

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        return getattr(ctx.xp, self.formula)(x) if x.dtype.kind == "f" else x.copy()


class Floor(ToWhole):
    formula = "floor"


class Ceil(ToWhole):
    formula = "ceil"


class Trunc(ToWhole):
    formula = "trunc"


class Round(ToWhole):
    formula = "rint"


class RoundToDecimals(Stepwise):
    name = "round"
    kinds = FLOATS

    decimals: int

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        if self.decimals < 0:
            scale = 10.0**-self.decimals
            return ctx.xp.rint(x / scale) * scale
        scale = 10.0**self.decimals
        return ctx.xp.rint(x * scale) / scale


class Frac(Pointwise):
    kinds = FLOATS

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        return x - ctx.xp.trunc(x)

    def grad_x(self, grad: Tensor) -> Tensor:
        return grad


def abs(input: Tensor) -> Tensor:
    """The absolute value.

    >>> flow.abs(flow.tensor([-1.5, 2.5])).tolist()
    [1.5, 2.5]
    """
    return apply(Abs, input)


def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1, by the sign of each element. NaN gives 0.

    >>> flow.sign(flow.tensor([-1.5, 2.5])).tolist()
    [-1.0, 1.0]
    """
    return apply(Sign, input)


def signbit(input: Tensor) -> Tensor:
    """Whether each element has its sign bit set, as -0.0 does.

    >>> flow.signbit(flow.tensor([-1.5, 2.5])).tolist()
    [True, False]
    """
    return apply(Signbit, input)


def floor(input: Tensor) -> Tensor:
    """Rounds down.

    >>> flow.floor(flow.tensor([-1.5, 2.5])).tolist()
    [-2.0, 2.0]
    """
    return apply(Floor, input)


def ceil(input: Tensor) -> Tensor:
    """Rounds up.

    >>> flow.ceil(flow.tensor([-1.5, 2.5])).tolist()
    [-1.0, 3.0]
    """
    return apply(Ceil, input)


def trunc(input: Tensor) -> Tensor:
    """Rounds towards zero.

    >>> flow.trunc(flow.tensor([-1.5, 2.5])).tolist()
    [-1.0, 2.0]
    """
    return apply(Trunc, input)


def frac(input: Tensor) -> Tensor:
    """`input - trunc(input)`.

    >>> flow.frac(flow.tensor([-1.5, 2.5])).tolist()
    [-0.5, 0.5]
    """
    return apply(Frac, input)


def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Rounds to `decimals` places. A tie goes to the even neighbour.

    >>> flow.round(flow.tensor([-1.5, 2.5])).tolist()
    [-2.0, 2.0]
    """
    if decimals == 0:
        return apply(Round, input)
    if not -308 <= integer("round", "decimals", decimals) <= 308:
        raise ValueError(f"round: no dtype has {decimals} decimals. Pass from -308 to 308.")
    return apply(RoundToDecimals, input, decimals=int(decimals))


def copysign(input: Tensor, other: Operand) -> Tensor:
    """The magnitude of `input` with the sign of `other`.

    >>> flow.copysign(flow.tensor([-1.5, 2.5]), -1).tolist()
    [-1.5, -2.5]
    """
    return apply(Copysign, input, other)


class RoundingMethods:
    abs, abs_ = abs, inplace(abs)
    sign, sign_ = sign, inplace(sign)
    floor, floor_ = floor, inplace(floor)
    ceil, ceil_ = ceil, inplace(ceil)
    trunc, trunc_ = trunc, inplace(trunc)
    frac, frac_ = frac, inplace(frac)
    round, round_ = round, inplace(round)
    copysign, copysign_ = copysign, inplace(copysign)
    absolute = __abs__ = abs
    sgn, fix, signbit = sign, trunc, signbit
