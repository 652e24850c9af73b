"""Quotients and remainders."""

from __future__ import annotations

from distrt._backends import Array
from distrt._backends.site import Site
from distrt._core.dispatch import apply
from distrt._core.mutation import inplace
from distrt._core.op import Autocast
from distrt._core.tensor import Tensor
from distrt._layout.rule import FIRST
from distrt._ops.elementwise.arithmetic import Scaling
from distrt._ops.elementwise.base import Operand, operator, reflected


class Div(Scaling):
    needs_floats = True

    def kernel(self, site: Site, a: Array, b: Array) -> Array:
        return a / b

    def grad_a(self, grad: Tensor, b: Operand) -> Tensor:
        return grad / b

    def grad_b(self, grad: Tensor, a: Operand, b: Tensor) -> Tensor:
        return -grad * (a / b / b)


class DivByNumber(Div):
    """The number is not zero, so that addends can be divided one by one."""

    name = "div"
    linear = FIRST


class DivIntoNumber(Div):
    """`number / tensor`, which autocast treats as a reciprocal."""

    name = "div"
    autocast = Autocast.FLOAT32


def div(input: Operand, other: Operand) -> Tensor:
    """`input / other`.

    >>> flow.div(flow.tensor([7, -7]), 2).tolist()
    [3.5, -3.5]
    """
    is_scaling = isinstance(other, (float, int)) and other != 0
    return apply(DivByNumber if is_scaling else Div, input, other)


def _divide_number(number: Operand, tensor: Tensor) -> Tensor:
    return apply(DivIntoNumber, number, tensor)


class DivisionMethods:
    div, div_ = div, inplace(div)

    __truediv__, __rtruediv__ = operator(div), reflected(_divide_number)
    __itruediv__ = operator(div_)
