"""Arithmetic."""

from __future__ import annotations

from distrt._backends import Array
from distrt._backends.site import Site
from distrt._core.dispatch import apply
from distrt._core.mutation import inplace
from distrt._core.op import Number
from distrt._core.tensor import Tensor
from distrt._layout.rule import EITHER
from distrt._ops.elementwise.base import Pointwise


class Add(Pointwise):
    linear = ((0, 1),)

    def kernel(self, site: Site, a: Array, b: Array) -> Array:
        return a + b

    def grad_a(self, grad: Tensor) -> Tensor:
        return grad

    def grad_b(self, grad: Tensor) -> Tensor:
        return grad


class Mul(Pointwise):
    linear = EITHER

    def kernel(self, site: Site, a: Array, b: Array) -> Array:
        return a * b

    def grad_a(self, grad: Tensor, b: Tensor) -> Tensor:
        return grad * b

    def grad_b(self, grad: Tensor, a: Tensor) -> Tensor:
        return grad * a


def add(input: Tensor, other: Tensor | Number, *, alpha: Number = 1) -> Tensor:
    """`input + alpha * other`.

    >>> flow.add(flow.ones(2), 2).tolist()
    [3.0, 3.0]
    """
    return apply(Add, input, other if alpha == 1 else other * alpha)


def mul(input: Tensor, other: Tensor | Number) -> Tensor:
    """`input * other`.

    >>> flow.mul(flow.ones(2), 2).tolist()
    [2.0, 2.0]
    """
    return apply(Mul, input, other)


class ArithmeticMethods:
    add = __add__ = __radd__ = add
    add_ = __iadd__ = inplace(add)
    mul = __mul__ = __rmul__ = mul
    mul_ = __imul__ = inplace(mul)
