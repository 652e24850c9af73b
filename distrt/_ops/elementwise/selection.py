"""Ops that choose, for each element, one of their operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import overload

import numpy as np

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Result
from distrt._core.tensor import Tensor
from distrt._core.tensor.mutation import inplace
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.spec import Spec, common_dtype
from distrt._ops.arguments import tensor_argument
from distrt._ops.creation.limits import check_fits, extremes, number_argument
from distrt._ops.elementwise.base import Operand, Pointwise, pointwise_result


class Where(Pointwise):
    computes = False
    linear = ((1, 2),)

    def cast(self, condition: Spec, a: Spec, b: Spec) -> Sequence[DType | None]:
        self.check_condition(condition)
        dtype = self.promoted(a, b)
        return None, dtype, dtype

    def check_condition(self, condition: Spec | None) -> None:
        if condition is None or condition.is_number:
            raise TypeError(f"{self.name}: the mask must be a tensor, not {condition}.")
        if condition.dtype is not dtypes.bool_:
            raise RuntimeError(
                f"{self.name}: the mask must be a bool tensor, not {condition.dtype}. "
                "Convert it with .bool()."
            )

    def infer(self, condition: Spec, a: Spec, b: Spec) -> Result:
        return pointwise_result(self.name, (condition, a, b), common_dtype((a, b)))

    def kernel(self, ctx: KernelContext, condition: Array, a: Array, b: Array) -> Array:
        return ctx.xp.where(condition, a, b)

    def grad_a(self, grad: Tensor, condition: Tensor) -> Tensor:
        return apply(Where, condition, grad, 0)

    def grad_b(self, grad: Tensor, condition: Tensor) -> Tensor:
        return apply(Where, condition, 0, grad)


class MaskedFill(Where):
    """The value takes the dtype of the tensor, instead of promoting it."""

    def cast(self, condition: Spec, value: Spec, x: Spec) -> Sequence[DType | None]:
        self.check_condition(condition)
        self.promoted(value, x)
        if value.ndim:
            raise RuntimeError(
                f"masked_fill: the value must be a number or a 0-d tensor, but has the shape "
                f"{value.shape}. Use flow.where."
            )
        return None, x.dtype, None

    def infer(self, condition: Spec, value: Spec, x: Spec) -> Result:
        return Result(pointwise_result(self.name, (condition, x), x.dtype).shape, x.dtype)


class Maximum(Pointwise):
    def kernel(self, ctx: KernelContext, a: Array, b: Array) -> Array:
        return ctx.xp.maximum(a, b)

    def grad_a(self, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return _share(grad, tied=a == b, beaten=a < b)

    def grad_b(self, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return _share(grad, tied=a == b, beaten=a > b)


class Minimum(Pointwise):
    def kernel(self, ctx: KernelContext, a: Array, b: Array) -> Array:
        return ctx.xp.minimum(a, b)

    def grad_a(self, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return _share(grad, tied=a == b, beaten=a > b)

    def grad_b(self, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return _share(grad, tied=a == b, beaten=a < b)


def _share(grad: Tensor, tied: Tensor, beaten: Tensor) -> Tensor:
    return where(tied, grad / 2, grad).masked_fill(beaten, 0)


class Clamp(Pointwise):
    """One bound may be None. Where the bounds cross, the upper one wins."""

    def cast(self, x: Spec, low: Spec | None, high: Spec | None) -> DType:
        if low is None and high is None:
            raise RuntimeError("clamp: at least one of min and max must be given.")
        return self.promoted(x, *filter(None, (low, high)))

    def kernel(self, ctx: KernelContext, x: Array, low: Array, high: Array) -> Array:
        if low is not None:
            x = ctx.xp.maximum(x, low)
        return x if high is None else ctx.xp.minimum(x, high)

    def grad_x(self, grad: Tensor, x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
        if low is not None:
            grad = where(x >= low, grad, 0)
        return grad if high is None else where(x <= high, grad, 0)

    def grad_low(self, grad: Tensor, x: Tensor, low: Tensor, high: Operand | None) -> Tensor:
        return where(x < low if high is None else (x < low) & (low < high), grad, 0)

    def grad_high(self, grad: Tensor, x: Tensor, low: Operand | None, high: Tensor) -> Tensor:
        return where(x > high if low is None else (x > high) | (high < low), grad, 0)


class NanToNum(Pointwise):
    def cast(self, x: Spec, nan: Spec, posinf: Spec, neginf: Spec) -> DType:
        return x.dtype

    def kernel(
        self, ctx: KernelContext, x: Array, nan: Array, posinf: Array, neginf: Array
    ) -> Array:
        xp = ctx.xp
        return xp.where(xp.isfinite(x), x, xp.where(x > 0, posinf, xp.where(x < 0, neginf, nan)))

    def grad_x(self, grad: Tensor, x: Tensor) -> Tensor:
        return grad * x.isfinite()


def _fitting(op: str, result: Tensor, *values: Operand | None) -> Tensor:
    """Return `result`, after checking that each number among `values` fits its dtype."""
    for value in values:
        if isinstance(value, (float, int, np.number)):
            check_fits(op, number_argument(op, "value", value), result.dtype)
    return result


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor: ...
def where(
    condition: Tensor, input: Operand | None = None, other: Operand | None = None
) -> Tensor | tuple[Tensor, ...]:
    """`input` where `condition` holds and `other` elsewhere; with neither, the indices that hold.

    >>> flow.where(flow.tensor([True, False]), 1.0, flow.zeros(2)).tolist()
    [1.0, 0.0]
    """
    if input is None and other is None:
        return tensor_argument("where", condition, "condition").nonzero(as_tuple=True)
    result: Tensor = apply(Where, condition, input, other)
    return result if result.dtype.is_floating_point else _fitting("where", result, input, other)


def _where_method(input: Tensor, condition: Tensor, other: Operand) -> Tensor:
    """`flow.where(condition, input, other)`."""
    return where(condition, input, other)


def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """`input` with `value` wherever the bool tensor `mask` is true.

    >>> flow.masked_fill(flow.ones(2), flow.tensor([True, False]), 5).tolist()
    [5.0, 1.0]
    """
    dtype = tensor_argument("masked_fill", input)._spec.dtype
    if isinstance(value, float) and not dtype.is_floating_point:
        check_fits("masked_fill", value, dtype)
    result: Tensor = apply(MaskedFill, mask, value, input)
    return _fitting("masked_fill", result, value)


def maximum(input: Tensor, other: Tensor) -> Tensor:
    """The greater of each pair, or NaN if either is. A tie shares the gradient equally.

    >>> flow.maximum(flow.tensor([1, 4]), flow.tensor([3, 2])).tolist()
    [3, 4]
    """
    return apply(Maximum, input, other)


def minimum(input: Tensor, other: Tensor) -> Tensor:
    """The lesser of each pair, or NaN if either is. A tie shares the gradient equally.

    >>> flow.minimum(flow.tensor([1, 4]), flow.tensor([3, 2])).tolist()
    [1, 2]
    """
    return apply(Minimum, input, other)


def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`input` limited to the range from `min` to `max`, which are numbers or tensors.

    >>> flow.clamp(flow.tensor([1, 5, 9]), 2, 6).tolist()
    [2, 5, 6]
    """
    result: Tensor = apply(Clamp, tensor_argument("clamp", input), min, max)
    return _fitting("clamp", result, min, max)


def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """`clamp(input, min=min)`.

    >>> flow.clamp_min(flow.tensor([1, 5]), 2).tolist()
    [2, 5]
    """
    return clamp(input, min=min)


def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """`clamp(input, max=max)`.

    >>> flow.clamp_max(flow.tensor([1, 5]), 2).tolist()
    [1, 2]
    """
    return clamp(input, max=max)


def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replaces NaN and the infinities, the latter by default with the dtype's extremes.

    >>> flow.nan_to_num(flow.tensor([np.nan, np.inf, 2]), posinf=9).tolist()
    [0.0, 9.0, 2.0]
    """
    if not tensor_argument("nan_to_num", input).dtype.is_floating_point:
        return input.clone()
    least, greatest = extremes(input.dtype)
    return apply(
        NanToNum,
        input,
        0.0 if nan is None else float(nan),
        greatest if posinf is None else float(posinf),
        least if neginf is None else float(neginf),
    )


class SelectionMethods:
    nan_to_num, nan_to_num_ = nan_to_num, inplace(nan_to_num)
    where = _where_method
    maximum, minimum = maximum, minimum
    masked_fill, masked_fill_ = masked_fill, inplace(masked_fill)
    clamp, clamp_ = clamp, inplace(clamp)
    clamp_min, clamp_min_ = clamp_min, inplace(clamp_min)
    clamp_max, clamp_max_ = clamp_max, inplace(clamp_max)
    clip, clip_ = clamp, clamp_
