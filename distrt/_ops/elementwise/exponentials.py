"""Exponentials, logarithms and roots."""

from __future__ import annotations

import math

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Autocast
from distrt._core.tensor import Tensor
from distrt._core.tensor.mutation import inplace
from distrt._ops.elementwise.base import Pointwise, unary

_WIDE = Autocast.FLOAT32


def logistic(ctx: KernelContext, x: Array) -> Array:
    """The sigmoid of a shard. An exponential that overflows gives the right limit, zero."""
    return 1 / (1 + ctx.xp.exp(-x))


class SigmoidBackward(Pointwise):
    def kernel(self, ctx: KernelContext, incoming: Array, y: Array) -> Array:
        return incoming * (1 - y) * y

    def grad_incoming(self, grad: Tensor, y: Tensor) -> Tensor:
        return apply(SigmoidBackward, grad, y)

    def grad_y(self, grad: Tensor, incoming: Tensor, y: Tensor) -> Tensor:
        return grad * incoming * (1 - 2 * y)


class TanhBackward(Pointwise):
    def kernel(self, ctx: KernelContext, incoming: Array, y: Array) -> Array:
        return incoming * (1 - y * y)

    def grad_incoming(self, grad: Tensor, y: Tensor) -> Tensor:
        return apply(TanhBackward, grad, y)

    def grad_y(self, grad: Tensor, incoming: Tensor, y: Tensor) -> Tensor:
        return grad * incoming * (-2 * y)


Exp = unary("exp", lambda grad, out: grad * out, autocast=_WIDE)
Exp2 = unary("exp2", lambda grad, out: grad * out * math.log(2))
Expm1 = unary("expm1", lambda grad, out: grad * (out + 1), autocast=_WIDE)
Log = unary("log", lambda grad, x: grad / x, autocast=_WIDE)
Log2 = unary("log2", lambda grad, x: grad / (x * math.log(2)), autocast=_WIDE)
Log10 = unary("log10", lambda grad, x: grad / (x * math.log(10)), autocast=_WIDE)
Log1p = unary("log1p", lambda grad, x: grad / (x + 1), autocast=_WIDE)
Sqrt = unary("sqrt", lambda grad, out: grad / (2 * out))
Rsqrt = unary(
    "rsqrt",
    lambda grad, out: grad * (-0.5 * out**3),
    lambda ctx, x: 1 / ctx.xp.sqrt(x),
    autocast=_WIDE,
)
Reciprocal = unary("reciprocal", lambda grad, out: -grad * (out * out), autocast=_WIDE)
Sigmoid = unary("sigmoid", lambda grad, out: apply(SigmoidBackward, grad, out), logistic)
Tanh = unary("tanh", lambda grad, out: apply(TanhBackward, grad, out))


def exp(input: Tensor) -> Tensor:
    """`e` to the power of each element.

    >>> round(flow.exp(flow.tensor(1.0)).item(), 4)
    2.7183
    """
    return apply(Exp, input)


def exp2(input: Tensor) -> Tensor:
    """2 to the power of each element.

    >>> flow.exp2(flow.tensor(3.0)).item()
    8.0
    """
    return apply(Exp2, input)


def expm1(input: Tensor) -> Tensor:
    """`exp(input) - 1`, accurate near zero.

    >>> round(flow.expm1(flow.tensor(1.0)).item(), 4)
    1.7183
    """
    return apply(Expm1, input)


def log(input: Tensor) -> Tensor:
    """The natural logarithm.

    >>> round(flow.log(flow.tensor(2.0)).item(), 4)
    0.6931
    """
    return apply(Log, input)


def log2(input: Tensor) -> Tensor:
    """The logarithm to base 2.

    >>> flow.log2(flow.tensor(8.0)).item()
    3.0
    """
    return apply(Log2, input)


def log10(input: Tensor) -> Tensor:
    """The logarithm to base 10.

    >>> round(flow.log10(flow.tensor(2.0)).item(), 4)
    0.301
    """
    return apply(Log10, input)


def log1p(input: Tensor) -> Tensor:
    """`log(1 + input)`, accurate near zero.

    >>> round(flow.log1p(flow.tensor(1.0)).item(), 4)
    0.6931
    """
    return apply(Log1p, input)


def sqrt(input: Tensor) -> Tensor:
    """The square root.

    >>> flow.sqrt(flow.tensor(9.0)).item()
    3.0
    """
    return apply(Sqrt, input)


def rsqrt(input: Tensor) -> Tensor:
    """`1 / sqrt(input)`.

    >>> flow.rsqrt(flow.tensor(4.0)).item()
    0.5
    """
    return apply(Rsqrt, input)


def reciprocal(input: Tensor) -> Tensor:
    """`1 / input`.

    >>> flow.reciprocal(flow.tensor(4.0)).item()
    0.25
    """
    return apply(Reciprocal, input)


def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-input))`.

    >>> flow.sigmoid(flow.tensor(0.0)).item()
    0.5
    """
    return apply(Sigmoid, input)


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent.

    >>> round(flow.tanh(flow.tensor(1.0)).item(), 4)
    0.7616
    """
    return apply(Tanh, input)


class ExponentialMethods:
    exp, exp_ = exp, inplace(exp)
    exp2, exp2_ = exp2, inplace(exp2)
    expm1, expm1_ = expm1, inplace(expm1)
    log, log_ = log, inplace(log)
    log2, log2_ = log2, inplace(log2)
    log10, log10_ = log10, inplace(log10)
    log1p, log1p_ = log1p, inplace(log1p)
    sqrt, sqrt_ = sqrt, inplace(sqrt)
    rsqrt, rsqrt_ = rsqrt, inplace(rsqrt)
    reciprocal, reciprocal_ = reciprocal, inplace(reciprocal)
    sigmoid, sigmoid_ = sigmoid, inplace(sigmoid)
    tanh, tanh_ = tanh, inplace(tanh)
