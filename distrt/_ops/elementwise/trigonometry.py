"""Circular and hyperbolic functions."""

from __future__ import annotations

import math

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Autocast
from distrt._core.tensor import Tensor
from distrt._core.tensor.mutation import inplace
from distrt._ops.arguments import tensor_argument
from distrt._ops.elementwise.base import FLOATS, Pointwise, unary

_WIDE = Autocast.FLOAT32

Sin = unary("sin", lambda grad, x: grad * x.cos())
Cos = unary("cos", lambda grad, x: grad * -x.sin())
Tan = unary("tan", lambda grad, out: grad * (1 + out * out), autocast=_WIDE)
Asin = unary("asin", lambda grad, x: grad * (1 - x * x).rsqrt(), "arcsin", autocast=_WIDE)
Acos = unary("acos", lambda grad, x: grad * -(1 - x * x).rsqrt(), "arccos", autocast=_WIDE)
Atan = unary("atan", lambda grad, x: grad / (1 + x * x), "arctan")
Sinh = unary("sinh", lambda grad, x: grad * x.cosh(), autocast=_WIDE)
Cosh = unary("cosh", lambda grad, x: grad * x.sinh(), autocast=_WIDE)
Asinh = unary("asinh", lambda grad, x: grad * (x * x + 1).rsqrt(), "arcsinh")
Acosh = unary("acosh", lambda grad, x: grad * (x * x - 1).rsqrt(), "arccosh")
Atanh = unary("atanh", lambda grad, x: grad / (1 - x * x), "arctanh")


class Atan2(Pointwise):
    autocast = Autocast.WIDEST
    needs_floats = True

    def kernel(self, ctx: KernelContext, y: Array, x: Array) -> Array:
        return ctx.xp.arctan2(y, x)

    def grad_y(self, grad: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return grad * x * _inverse_square_distance(y, x)

    def grad_x(self, grad: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return grad * -y * _inverse_square_distance(y, x)


def _inverse_square_distance(y: Tensor, x: Tensor) -> Tensor:
    """`1 / (x**2 + y**2)`, or zero at the origin, where the angle has no gradient."""
    square = y * y + x * x
    return square.reciprocal().masked_fill(square == 0, 0)


class Hypot(Pointwise):
    kinds = FLOATS

    def kernel(self, ctx: KernelContext, a: Array, b: Array) -> Array:
        return ctx.xp.hypot(a, b)

    def grad_a(self, grad: Tensor, a: Tensor, out: Tensor) -> Tensor:
        return grad * (a / out)

    def grad_b(self, grad: Tensor, b: Tensor, out: Tensor) -> Tensor:
        return grad * (b / out)


def sin(input: Tensor) -> Tensor:
    """The sine of angles in radians.

    >>> round(flow.sin(flow.tensor(1.0)).item(), 4)
    0.8415
    """
    return apply(Sin, input)


def cos(input: Tensor) -> Tensor:
    """The cosine of angles in radians.

    >>> round(flow.cos(flow.tensor(1.0)).item(), 4)
    0.5403
    """
    return apply(Cos, input)


def tan(input: Tensor) -> Tensor:
    """The tangent of angles in radians.

    >>> round(flow.tan(flow.tensor(1.0)).item(), 4)
    1.5574
    """
    return apply(Tan, input)


def asin(input: Tensor) -> Tensor:
    """The inverse sine, in radians.

    >>> round(flow.asin(flow.tensor(1.0)).item(), 4)
    1.5708
    """
    return apply(Asin, input)


def acos(input: Tensor) -> Tensor:
    """The inverse cosine, in radians.

    >>> round(flow.acos(flow.tensor(-1.0)).item(), 4)
    3.1416
    """
    return apply(Acos, input)


def atan(input: Tensor) -> Tensor:
    """The inverse tangent, in radians.

    >>> round(flow.atan(flow.tensor(1.0)).item(), 4)
    0.7854
    """
    return apply(Atan, input)


def sinh(input: Tensor) -> Tensor:
    """The hyperbolic sine.

    >>> round(flow.sinh(flow.tensor(1.0)).item(), 4)
    1.1752
    """
    return apply(Sinh, input)


def cosh(input: Tensor) -> Tensor:
    """The hyperbolic cosine.

    >>> round(flow.cosh(flow.tensor(1.0)).item(), 4)
    1.5431
    """
    return apply(Cosh, input)


def asinh(input: Tensor) -> Tensor:
    """The inverse hyperbolic sine.

    >>> round(flow.asinh(flow.tensor(1.0)).item(), 4)
    0.8814
    """
    return apply(Asinh, input)


def acosh(input: Tensor) -> Tensor:
    """The inverse hyperbolic cosine.

    >>> round(flow.acosh(flow.tensor(2.0)).item(), 4)
    1.317
    """
    return apply(Acosh, input)


def atanh(input: Tensor) -> Tensor:
    """The inverse hyperbolic tangent.

    >>> round(flow.atanh(flow.tensor(0.5)).item(), 4)
    0.5493
    """
    return apply(Atanh, input)


def deg2rad(input: Tensor) -> Tensor:
    """Degrees as radians.

    >>> round(flow.deg2rad(flow.tensor(180.0)).item(), 4)
    3.1416
    """
    return tensor_argument("deg2rad", input) * (math.pi / 180)


def rad2deg(input: Tensor) -> Tensor:
    """Radians as degrees.

    >>> round(flow.rad2deg(flow.tensor(1.0)).item(), 4)
    57.2958
    """
    return tensor_argument("rad2deg", input) * (180 / math.pi)


def atan2(input: Tensor, other: Tensor) -> Tensor:
    """The angle, in radians, of the point with y = `input` and x = `other`.

    >>> round(flow.atan2(flow.tensor(1.0), flow.tensor(-1.0)).item(), 4)
    2.3562
    """
    return apply(Atan2, tensor_argument("atan2", input), tensor_argument("atan2", other, "other"))


def hypot(input: Tensor, other: Tensor) -> Tensor:
    """`sqrt(input ** 2 + other ** 2)`, without overflow in the squares.

    >>> flow.hypot(flow.tensor(3.0), flow.tensor(4.0)).item()
    5.0
    """
    return apply(Hypot, tensor_argument("hypot", input), tensor_argument("hypot", other, "other"))


class TrigonometryMethods:
    sin, sin_ = sin, inplace(sin)
    cos, cos_ = cos, inplace(cos)
    tan, tan_ = tan, inplace(tan)
    asin, asin_ = asin, inplace(asin)
    acos, acos_ = acos, inplace(acos)
    atan, atan_ = atan, inplace(atan)
    sinh, sinh_ = sinh, inplace(sinh)
    cosh, cosh_ = cosh, inplace(cosh)
    asinh, asinh_ = asinh, inplace(asinh)
    acosh, acosh_ = acosh, inplace(acosh)
    atanh, atanh_ = atanh, inplace(atanh)
    deg2rad, deg2rad_ = deg2rad, inplace(deg2rad)
    rad2deg, rad2deg_ = rad2deg, inplace(rad2deg)
    atan2, atan2_ = atan2, inplace(atan2)
    hypot, hypot_ = hypot, inplace(hypot)
    arcsin, arccos, arctan, arctan2 = asin, acos, atan, atan2
    arcsinh, arccosh, arctanh = asinh, acosh, atanh
