"""Fused arithmetic on three tensors."""

from __future__ import annotations

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Autocast, Number, Result
from distrt._core.tensor import Tensor
from distrt._core.tensor.mutation import inplace
from distrt._layout.dtypes import DType
from distrt._layout.spec import Spec
from distrt._ops.elementwise.base import FLOATS, NUMBERS, Operand, Pointwise


class Accumulation(Pointwise):
    """`x + value * f(a, b)`, where `value` takes the dtype of the others."""

    autocast = Autocast.WIDEST
    kinds = NUMBERS

    def cast(self, x: Spec, a: Spec, b: Spec, value: Spec | None) -> DType:
        if value is None or value.ndim:
            raise TypeError(f"{self.name}: value must be a number, not {value}.")
        return self.promoted(x, a, b)

    def infer(self, x: Spec, a: Spec, b: Spec, value: Spec) -> Result:
        return super().infer(x, a, b)

    def grad_x(self, grad: Tensor) -> Tensor:
        return grad


class Addcmul(Accumulation):
    linear = ((0, 1), (0, 2))

    def kernel(self, ctx: KernelContext, x: Array, a: Array, b: Array, value: Array) -> Array:
        return x + value * a * b

    def grad_a(self, grad: Tensor, b: Tensor, value: Number) -> Tensor:
        return grad * (b * value)

    def grad_b(self, grad: Tensor, a: Tensor, value: Number) -> Tensor:
        return grad * (a * value)

    def grad_value(self, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return grad * a * b


class Addcdiv(Accumulation):
    def cast(self, x: Spec, a: Spec, b: Spec, value: Spec | None) -> DType:
        dtype = super().cast(x, a, b, value)
        if not (a.dtype.is_floating_point or b.dtype.is_floating_point):
            raise RuntimeError(
                f"addcdiv: {a.dtype} cannot be divided by {b.dtype}. Convert one with .float()."
            )
        return dtype

    def kernel(self, ctx: KernelContext, x: Array, a: Array, b: Array, value: Array) -> Array:
        return x + value * a / b

    def grad_a(self, grad: Tensor, b: Tensor, value: Number) -> Tensor:
        return grad * value / b

    def grad_b(self, grad: Tensor, a: Tensor, b: Tensor, value: Number) -> Tensor:
        return -grad * (value * a / b / b)

    def grad_value(self, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return grad * a / b


class Lerp(Pointwise):
    kinds = FLOATS
    linear = ((0, 1),)

    def cast(self, start: Spec, end: Spec, weight: Spec) -> DType:
        self.promoted(start, end, weight)
        if end.dtype is not start.dtype or (weight.ndim and weight.dtype is not start.dtype):
            raise RuntimeError(
                f"lerp: the tensors must have one dtype, but are {start}, {end} and {weight}. "
                "Convert them with .to(dtype)."
            )
        return self.promoted(start)

    def kernel(self, ctx: KernelContext, start: Array, end: Array, weight: Array) -> Array:
        # Stepping from the nearer end makes the weights 0 and 1 exact.
        span = end - start
        return ctx.xp.where(abs(weight) < 0.5, start + weight * span, end - (1 - weight) * span)

    def grad_start(self, grad: Tensor, weight: Operand) -> Tensor:
        return grad * (1 - weight)

    def grad_end(self, grad: Tensor, weight: Operand) -> Tensor:
        return grad * weight

    def grad_weight(self, grad: Tensor, start: Tensor, end: Tensor) -> Tensor:
        return grad * (end - start)


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """`input + value * tensor1 * tensor2`.

    >>> flow.addcmul(flow.tensor(1.0), flow.tensor(2.0), flow.tensor(4.0), value=3).item()
    25.0
    """
    return apply(Addcmul, input, tensor1, tensor2, value)


def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """`input + value * tensor1 / tensor2`.

    >>> flow.addcdiv(flow.tensor(1.0), flow.tensor(2.0), flow.tensor(4.0), value=3).item()
    2.5
    """
    return apply(Addcdiv, input, tensor1, tensor2, value)


def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """`input + weight * (end - input)`.

    >>> flow.lerp(flow.tensor(1.0), flow.tensor(5.0), 0.25).item()
    2.0
    """
    return apply(Lerp, input, end, weight)


class TernaryMethods:
    addcmul, addcmul_ = addcmul, inplace(addcmul)
    addcdiv, addcdiv_ = addcdiv, inplace(addcdiv)
    lerp, lerp_ = lerp, inplace(lerp)
