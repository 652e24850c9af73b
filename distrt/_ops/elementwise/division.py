"""Quotients and remainders."""

from __future__ import annotations

from collections.abc import Sequence

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Autocast, Bounds
from distrt._core.tensor import Tensor
from distrt._core.tensor.mutation import inplace
from distrt._layout.rule import FIRST
from distrt._layout.spec import Spec
from distrt._ops.elementwise.arithmetic import Scaling
from distrt._ops.elementwise.base import NUMBERS, Operand, Pointwise, operator, reflected


class Div(Scaling):
    needs_floats = True

    def kernel(self, ctx: KernelContext, a: Array, b: Array) -> Array:
        return a / b

    def grad_a(self, grad: Tensor, b: Operand) -> Tensor:
        return grad / b

    def grad_b(self, grad: Tensor, a: Operand, b: Tensor) -> Tensor:
        return -grad * (a / b / b)


class DivByNumber(Div):
    """Division by a nonzero number. It is linear, so a partial sum stays partial."""

    name = "div"
    linear = FIRST


class DivIntoNumber(Div):
    """`number / tensor`, which autocast treats as a reciprocal."""

    name = "div"
    autocast = Autocast.FLOAT32


_BY_ZERO = "ZeroDivisionError: integers cannot be divided by {}. Convert them with .float()."


class WholeDivision(Pointwise):
    """A division that keeps integers as integers, and so cannot divide them by zero."""

    kinds = NUMBERS

    def bounds(self, a: Spec, b: Spec) -> Sequence[Bounds]:
        if b.is_number or b.dtype.is_floating_point:
            return ()
        return [Bounds(1, range(-(2**63), 2**63), _BY_ZERO, forbidden=0, error=RuntimeError)]


def _overshoots(rest: Array, divisor: Array) -> Array:
    """True where truncating division, which left the remainder `rest`, rounded the quotient up."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


class FloorDivide(WholeDivision):
    def kernel(self, ctx: KernelContext, a: Array, b: Array) -> Array:
        if ctx.dtype.kind != "f":
            return a // b
        # `floor(a / b)` would be wrong: it gives 10 for 1 // 0.1, where Python gives 9.
        xp, ratio = ctx.xp, a / b
        rest = xp.fmod(a, b)
        whole = xp.rint((a - rest) / b) - _overshoots(rest, b)
        return xp.where(b == 0, ratio, xp.copysign(whole, ratio))

    def grad_a(self, grad: Tensor) -> Tensor:
        return grad.new_zeros(grad.shape)

    grad_b = grad_a


class TruncDivide(FloorDivide):
    name = "div"

    def kernel(self, ctx: KernelContext, a: Array, b: Array) -> Array:
        if ctx.dtype.kind == "f":
            return ctx.xp.trunc(a / b)
        return (a - ctx.xp.fmod(a, b)) // b


class Remainder(WholeDivision):
    def kernel(self, ctx: KernelContext, a: Array, b: Array) -> Array:
        rest = ctx.xp.fmod(a, b)
        return ctx.xp.where(_overshoots(rest, b), rest + b, rest)

    def grad_a(self, grad: Tensor) -> Tensor:
        return grad

    def grad_b(self, grad: Tensor, a: Operand, b: Tensor) -> Tensor:
        return -grad * apply(FloorDivide, a, b)


class Fmod(WholeDivision):
    def kernel(self, ctx: KernelContext, a: Array, b: Array) -> Array:
        return ctx.xp.fmod(a, b)

    def grad_a(self, grad: Tensor) -> Tensor:
        return grad

    def grad_b(self, grad: Tensor, a: Operand, b: Tensor) -> Tensor:
        return -grad * apply(TruncDivide, a, b)


def _divide_whole(op_type: type[WholeDivision], a: Operand, b: Operand) -> Tensor:
    """Divide, and check a divisor that is a number for zero. A cached plan never sees its value."""
    result: Tensor = apply(op_type, a, b)
    dtype = result.dtype
    is_integer_number = not isinstance(b, Tensor) and not dtype.is_floating_point
    if is_integer_number and int(b) % 256**dtype.itemsize == 0:
        divisor = f"{b}, which is 0 in {dtype}" if b else 0
        raise RuntimeError(f"{op_type.name}: {_BY_ZERO.format(divisor)}")
    return result


def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """`input / other`, rounded towards zero with "trunc" or down with "floor".

    >>> flow.div(flow.tensor([7, -7]), 2).tolist()
    [3.5, -3.5]
    >>> flow.div(flow.tensor([7, -7]), 2, rounding_mode="trunc").tolist()
    [3, -3]
    """
    if rounding_mode is None:
        return true_divide(input, other)
    if rounding_mode not in ("trunc", "floor"):
        raise RuntimeError(
            f'div: rounding_mode must be None, "trunc" or "floor", not {rounding_mode!r}.'
        )
    return _divide_whole(TruncDivide if rounding_mode == "trunc" else FloorDivide, input, other)


def true_divide(input: Operand, other: Operand) -> Tensor:
    """`input / other`. Integers give the default floating point dtype.

    >>> flow.true_divide(flow.tensor([7, -7]), 2).tolist()
    [3.5, -3.5]
    """
    is_scaling = isinstance(other, (float, int)) and other != 0
    return apply(DivByNumber if is_scaling else Div, input, other)


def floor_divide(input: Operand, other: Operand) -> Tensor:
    """`input // other`: the quotient, rounded down.

    >>> flow.floor_divide(flow.tensor([7, -7]), 2).tolist()
    [3, -4]
    """
    return _divide_whole(FloorDivide, input, other)


def remainder(input: Operand, other: Operand) -> Tensor:
    """`input % other`, which has the sign of `other`.

    >>> flow.remainder(flow.tensor([7, -7]), 3).tolist()
    [1, 2]
    """
    return _divide_whole(Remainder, input, other)


def fmod(input: Tensor, other: Operand) -> Tensor:
    """The remainder that has the sign of `input`.

    >>> flow.fmod(flow.tensor([7, -7]), 3).tolist()
    [1, -1]
    """
    return _divide_whole(Fmod, input, other)


def _divide_number(number: Operand, tensor: Tensor) -> Tensor:
    return apply(DivIntoNumber, number, tensor)


class DivisionMethods:
    div, div_ = div, inplace(div)
    true_divide, true_divide_ = true_divide, inplace(true_divide)
    floor_divide, floor_divide_ = floor_divide, inplace(floor_divide)
    remainder, remainder_ = remainder, inplace(remainder)
    fmod, fmod_ = fmod, inplace(fmod)
    divide, divide_ = div, div_

    __truediv__, __rtruediv__ = operator(true_divide), reflected(_divide_number)
    __floordiv__, __rfloordiv__ = operator(floor_divide), reflected(floor_divide)
    __mod__, __rmod__ = operator(remainder), reflected(remainder)
    __itruediv__ = operator(true_divide_)
    __ifloordiv__ = operator(floor_divide_)
    __imod__ = operator(remainder_)
