"""ReLU, the one activation besides sigmoid and tanh that is also a method of tensors."""

from __future__ import annotations

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.tensor import Tensor
from distrt._core.tensor.mutation import inplace
from distrt._ops.elementwise.base import NUMBERS, Pointwise


class Relu(Pointwise):
    kinds = NUMBERS

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        return ctx.xp.maximum(x, 0)

    def grad_x(self, grad: Tensor, out: Tensor) -> Tensor:
        return apply(ReluBackward, grad, out)


class ReluBackward(Pointwise):
    def kernel(self, ctx: KernelContext, incoming: Array, y: Array) -> Array:
        return ctx.xp.where(y <= 0, ctx.dtype.type(0), incoming)

    def grad_incoming(self, grad: Tensor, y: Tensor) -> Tensor:
        return apply(ReluBackward, grad, y)

    def grad_y(self, grad: Tensor) -> Tensor:
        return grad.new_zeros(grad.shape)


def relu(input: Tensor) -> Tensor:
    """`max(input, 0)`, for each element.

    >>> flow.relu(flow.tensor([-1.0, 2.0])).tolist()
    [0.0, 2.0]
    """
    return apply(Relu, input)


relu_ = inplace(relu)


class RectifierMethods:
    relu, relu_ = relu, relu_
