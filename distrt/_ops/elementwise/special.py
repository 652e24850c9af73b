"""The error function and its relatives, and logarithms that need care at their limits."""

from __future__ import annotations

import math

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Autocast
from distrt._core.tensor import Tensor
from distrt._core.tensor.mutation import inplace
from distrt._ops.arguments import tensor_argument
from distrt._ops.elementwise.base import FLOATS, Operand, Pointwise, unary

#: The slope of erf at zero.
_ERF_SLOPE = 2 / math.sqrt(math.pi)


def _erfc(ctx: KernelContext, x: Array) -> Array:
    """erfc in float64. Above 2, where `1 - erf` loses digits, use Laplace's continued fraction."""
    xp, x = ctx.xp, x.astype("float64")
    far = xp.clip(x, 2, 30)
    square, tail = far * far, 0.0
    for n in range(24, 0, -1):
        tail = n * (n - 0.5) / (square + (2 * n + 0.5) - tail)
    fraction = _ERF_SLOPE / 2 * far * xp.exp(-square) / (square + 0.5 - tail)
    return xp.where(x > 2, fraction, 1 - ctx.backend.erf(x))


def _erfinv(ctx: KernelContext, x: Array) -> Array:
    """Winitzki's estimate, which has three digits, refined in float64 by Halley's method."""
    xp, target = ctx.xp, ctx.xp.abs(x).astype("float64")
    log = xp.log1p(-target * target)
    middle = 2 / (math.pi * 0.147) + log / 2
    root = xp.sqrt(-log / 0.147 / (xp.sqrt(middle * middle - log / 0.147) + middle))
    is_double = x.dtype.itemsize == 8
    for _ in range(3 if is_double else 2):
        excess = ctx.backend.erf(root) - target
        if is_double:
            excess = xp.where(target > 0.5, (1 - target) - _erfc(ctx, root), excess)
        root = root - excess / (_ERF_SLOPE * xp.exp(-root * root) + root * excess)
    return xp.copysign(xp.where(target == 1, math.inf, root), x)


Erf = unary(
    "erf", lambda grad, x: grad * (_ERF_SLOPE * (-x * x).exp()), lambda ctx, x: ctx.backend.erf(x)
)
Erfc = unary("erfc", lambda grad, x: grad * (-_ERF_SLOPE * (-x * x).exp()), _erfc)
Erfinv = unary(
    "erfinv",
    lambda grad, out: grad * ((out * out).exp() / _ERF_SLOPE),
    _erfinv,
    autocast=Autocast.FLOAT32,
)
Logit = unary(
    "logit",
    lambda grad, x: (grad / (x.abs() * (1 - x))).masked_fill((x < 0) | (x > 1), math.nan),
    lambda ctx, x: ctx.xp.log(x / (1 - x)),
)
Sinc = unary(
    "sinc",
    lambda grad, x: grad * ((x * math.pi).cos() - sinc(x)) / x.masked_fill(x == 0, 1),
    lambda ctx, x: ctx.xp.where(x == 0, ctx.dtype.type(1), ctx.xp.sin(x * math.pi) / (x * math.pi)),
)


class Logaddexp(Pointwise):
    kinds = FLOATS

    def kernel(self, ctx: KernelContext, a: Array, b: Array) -> Array:
        return ctx.xp.logaddexp(a, b)

    def grad_a(self, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return grad * (a - b).sigmoid()

    def grad_b(self, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return grad * (b - a).sigmoid()


class Xlogy(Pointwise):
    needs_floats = True

    def kernel(self, ctx: KernelContext, x: Array, y: Array) -> Array:
        return ctx.xp.where((x == 0) & (y == y), ctx.dtype.type(0), x * ctx.xp.log(y))

    def grad_x(self, grad: Tensor, x: Tensor, y: Operand) -> Tensor:
        return xlogy(grad, y).masked_fill((x == 0) & (y <= 0), 0)

    def grad_y(self, grad: Tensor, x: Operand, y: Tensor) -> Tensor:
        return grad * x / y


def erf(input: Tensor) -> Tensor:
    """The error function.

    >>> round(flow.erf(flow.tensor(1.0)).item(), 4)
    0.8427
    """
    return apply(Erf, input)


def erfc(input: Tensor) -> Tensor:
    """`1 - erf(input)`, accurate where that is small.

    >>> f"{flow.erfc(flow.tensor(5.0)):.3e}"
    '1.537e-12'
    """
    return apply(Erfc, input)


def erfinv(input: Tensor) -> Tensor:
    """The inverse of `erf`.

    >>> round(flow.erfinv(flow.tensor(0.5)).item(), 4)
    0.4769
    """
    return apply(Erfinv, input)


def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """`log(input / (1 - input))`. With `eps`, the input is first kept that far from 0 and 1.

    >>> flow.logit(flow.tensor([0.5, 1.0])).tolist()
    [0.0, inf]
    """
    if eps is not None and eps >= 0:
        input = tensor_argument("logit", input).clamp(float(eps), 1.0 - eps)
    return apply(Logit, input)


def sinc(input: Tensor) -> Tensor:
    """`sin(pi * input) / (pi * input)`, which is 1 at 0.

    >>> flow.sinc(flow.tensor(0.0)).item()
    1.0
    """
    return apply(Sinc, input)


def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """`log(exp(input) + exp(other))`, without overflow.

    >>> flow.logaddexp(flow.tensor(1000.0), flow.tensor(0.0)).item()
    1000.0
    """
    tensor_argument("logaddexp", input)
    return apply(Logaddexp, input, tensor_argument("logaddexp", other, "other"))


def xlogy(input: Operand, other: Operand) -> Tensor:
    """`input * log(other)`, which is 0 where `input` is 0, unless `other` is NaN.

    >>> flow.xlogy(flow.zeros(1), flow.zeros(1)).tolist()
    [0.0]
    """
    return apply(Xlogy, input, other)


class SpecialMethods:
    erf, erf_ = erf, inplace(erf)
    erfc, erfc_ = erfc, inplace(erfc)
    erfinv, erfinv_ = erfinv, inplace(erfinv)
    logit, logit_ = logit, inplace(logit)
    sinc, sinc_ = sinc, inplace(sinc)
    xlogy, xlogy_ = xlogy, inplace(xlogy)
    logaddexp = logaddexp
