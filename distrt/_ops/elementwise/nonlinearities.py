"""The ops behind the activation functions of `_ops/activations.py`."""

from __future__ import annotations

import math
from typing import Any

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Autocast, Result
from distrt._core.tensor import Tensor
from distrt._layout.dtypes import DType
from distrt._layout.spec import Spec
from distrt._ops.elementwise.base import FLOATS, NUMBERS, Operand, Pointwise
from distrt._ops.elementwise.exponentials import logistic

_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)
_TANH_SCALE = math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715


class Activation(Pointwise):
    """A function of one tensor. Its further operands are numbers, which take the tensor's dtype."""

    kinds = FLOATS

    def cast(self, x: Spec, *parameters: Spec | None) -> DType:
        for spec in parameters:
            if spec is None or not spec.is_number:
                raise TypeError(f"{self.name}: expected a number after the input, not {spec}.")
        return self.promoted(x)

    def infer(self, x: Spec, *parameters: Spec) -> Result:
        return super().infer(x)


class LeakyRelu(Activation):
    def kernel(self, ctx: KernelContext, x: Array, slope: Array) -> Array:
        return ctx.xp.where(x > 0, x, x * slope)

    def grad_x(self, grad: Tensor, x: Tensor, slope: Operand) -> Tensor:
        return grad.where(x > 0, grad * slope)


class Prelu(LeakyRelu):
    """The slope is a tensor that broadcasts to the input."""

    autocast = Autocast.LOW

    def cast(self, x: Spec, *parameters: Any) -> DType:
        (slope,) = parameters
        if slope.dtype is not x.dtype:
            raise RuntimeError(
                f"prelu: the input is {x.dtype} and the weight {slope.dtype}. "
                "Convert one with .to(dtype)."
            )
        return self.promoted(x)

    def grad_slope(self, grad: Tensor, x: Tensor) -> Tensor:
        return (grad * x).masked_fill(x > 0, 0)


class Hardtanh(Activation):
    """Unlike clamp, it passes no gradient at its limits."""

    kinds = NUMBERS

    def kernel(self, ctx: KernelContext, x: Array, low: Array, high: Array) -> Array:
        return ctx.xp.minimum(ctx.xp.maximum(x, low), high)

    def grad_x(self, grad: Tensor, x: Tensor, low: float, high: float) -> Tensor:
        return grad.masked_fill((x <= low) | (x >= high), 0)


def _ramp(ctx: KernelContext, x: Array) -> Array:
    return ctx.xp.minimum(ctx.xp.maximum(x + 3, 0), 6) / 6


class Hardsigmoid(Activation):
    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        return _ramp(ctx, x)

    def grad_x(self, grad: Tensor, x: Tensor) -> Tensor:
        return (grad / 6).where(x.abs() < 3, 0)


class Hardswish(Activation):
    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        return x * _ramp(ctx, x)

    def grad_x(self, grad: Tensor, x: Tensor) -> Tensor:
        return (grad * (x / 3 + 0.5)).where(x < 3, grad).masked_fill(x <= -3, 0)


class Elu(Activation):
    """`gain * x` above zero, and `depth * (exp(rate * x) - 1)` below."""

    def kernel(self, ctx: KernelContext, x: Array, gain: Array, depth: Array, rate: Array) -> Array:
        return ctx.xp.where(x > 0, gain * x, depth * ctx.xp.expm1(rate * x))

    def grad_x(self, grad: Tensor, x: Tensor, gain: float, depth: float, rate: float) -> Tensor:
        above = x > 0
        # An exponential that overflowed on the unused side would spoil the second derivative.
        slope = (rate * x.masked_fill(above, 0)).exp() * (depth * rate)
        return grad * slope.masked_fill(above, gain)


class Softplus(Activation):
    autocast = Autocast.FLOAT32

    def kernel(self, ctx: KernelContext, x: Array, beta: Array, threshold: Array) -> Array:
        scaled = beta * x
        return ctx.xp.where(scaled > threshold, x, ctx.xp.log1p(ctx.xp.exp(scaled)) / beta)

    def grad_x(self, grad: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
        scaled = beta * x
        return grad.where(scaled > threshold, grad * scaled.sigmoid())


class Logsigmoid(Activation):
    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        xp = ctx.xp
        return xp.minimum(x, 0) - xp.log1p(xp.exp(-xp.abs(x)))

    def grad_x(self, grad: Tensor, x: Tensor) -> Tensor:
        return grad * (-x).sigmoid()


class Mish(Activation):
    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        return x * ctx.xp.tanh(ctx.xp.log1p(ctx.xp.exp(x)))

    def grad_x(self, grad: Tensor, x: Tensor) -> Tensor:
        gate: Tensor = apply(Softplus, x, 1, 20).tanh()
        return grad * (gate + x * x.sigmoid() * (1 - gate * gate))


class Silu(Activation):
    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        return x / (1 + ctx.xp.exp(-x))

    def grad_x(self, grad: Tensor, x: Tensor) -> Tensor:
        return apply(SiluBackward, grad, x)


class SiluBackward(Pointwise):
    def kernel(self, ctx: KernelContext, incoming: Array, x: Array) -> Array:
        gate = logistic(ctx, x)
        return incoming * gate * (1 + x * (1 - gate))

    def grad_incoming(self, grad: Tensor, x: Tensor) -> Tensor:
        return apply(SiluBackward, grad, x)

    def grad_x(self, grad: Tensor, incoming: Tensor, x: Tensor) -> Tensor:
        gate = x.sigmoid()
        return grad * incoming * gate * (1 - gate) * (2 + x * (1 - 2 * gate))


def _tanh_gate(ctx: KernelContext, x: Array) -> Array:
    """GELU's `(1 + tanh(u)) / 2`, computed as `sigmoid(2 * u)`, which is accurate in the tail."""
    return logistic(ctx, x * (2 * _TANH_SCALE + 2 * _TANH_SCALE * _TANH_CUBIC * (x * x)))


class Gelu(Activation):
    #: "none" or "tanh".
    approximate: str

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        if self.approximate == "tanh":
            return x * _tanh_gate(ctx, x)
        return x * ctx.backend.ndtr(x)

    def grad_x(self, grad: Tensor, x: Tensor) -> Tensor:
        return apply(GeluBackward, grad, x, approximate=self.approximate)


class GeluBackward(Pointwise):
    approximate: str

    def kernel(self, ctx: KernelContext, incoming: Array, x: Array) -> Array:
        square = x * x
        if self.approximate == "tanh":
            gate = _tanh_gate(ctx, x)
            inner_slope = 2 * _TANH_SCALE + 6 * _TANH_SCALE * _TANH_CUBIC * square
            return incoming * (gate + x * (gate * (1 - gate)) * inner_slope)
        return incoming * (ctx.backend.ndtr(x) + _NORMAL_PEAK * x * ctx.xp.exp(-0.5 * square))

    def grad_incoming(self, grad: Tensor, x: Tensor) -> Tensor:
        return apply(GeluBackward, grad, x, approximate=self.approximate)

    def grad_x(self, grad: Tensor, incoming: Tensor, x: Tensor) -> Tensor:
        square = x * x
        if self.approximate == "tanh":
            t = (_TANH_SCALE * x * (1 + _TANH_CUBIC * square)).tanh()
            inner_slope = _TANH_SCALE * (1 + 3 * _TANH_CUBIC * square)
            bend = 3 * _TANH_SCALE * _TANH_CUBIC * square - x * t * inner_slope * inner_slope
            return grad * incoming * (1 - t * t) * (inner_slope + bend)
        return grad * incoming * _NORMAL_PEAK * (-0.5 * square).exp() * (2 - square)
