"""Comparisons, and tests for special values."""

from __future__ import annotations

import math

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.tensor import Tensor
from distrt._core.tensor.mutation import inplace
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.formatting import type_name
from distrt._layout.spec import NUMBER_SPECS, Spec, common_dtype
from distrt._ops.arguments import tensor_argument
from distrt._ops.elementwise.base import Operand, Predicate, binary, operator

Eq = binary("eq", "equal", Predicate)
Ne = binary("ne", "not_equal", Predicate)
Lt = binary("lt", "less", Predicate)
Le = binary("le", "less_equal", Predicate)
Gt = binary("gt", "greater", Predicate)
Ge = binary("ge", "greater_equal", Predicate)


class Isnan(Predicate):
    numpy_name = "isnan"
    computes = True

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        return ctx.xp.isnan(x)


class Isinf(Predicate):
    numpy_name = "isinf"
    computes = True

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        return ctx.xp.isinf(x)


class Isfinite(Predicate):
    numpy_name = "isfinite"
    computes = True

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        return ctx.xp.isfinite(x)


class Isclose(Predicate):
    numpy_name = "isclose"
    computes = True

    equal_nan: bool

    def cast(self, a: Spec, b: Spec, rtol: Spec, atol: Spec) -> tuple[DType, ...]:
        if a.dtype is not b.dtype:
            raise RuntimeError(
                f"isclose: the dtypes {a.dtype} and {b.dtype} differ. Convert one with .to(dtype)."
            )
        tolerance = a.dtype if a.dtype.is_floating_point else dtypes.float32
        return a.dtype, a.dtype, tolerance, tolerance

    def kernel(self, ctx: KernelContext, a: Array, b: Array, rtol: Array, atol: Array) -> Array:
        xp = ctx.xp
        same = a == b
        if self.equal_nan:
            same = same | (xp.isnan(a) & xp.isnan(b))
        a, b = a.astype(rtol.dtype, copy=False), b.astype(rtol.dtype, copy=False)
        error = xp.abs(a - b)
        return same | (xp.isfinite(error) & (error <= atol + rtol * xp.abs(b)))


def eq(input: Tensor, other: Operand) -> Tensor:
    """`input == other`, for each element.

    >>> flow.eq(flow.tensor([1, 2, 3]), 2).tolist()
    [False, True, False]
    """
    return apply(Eq, input, other)


def ne(input: Tensor, other: Operand) -> Tensor:
    """`input != other`, for each element.

    >>> flow.ne(flow.tensor([1, 2, 3]), 2).tolist()
    [True, False, True]
    """
    return apply(Ne, input, other)


def lt(input: Tensor, other: Operand) -> Tensor:
    """`input < other`, for each element.

    >>> flow.lt(flow.tensor([1, 2, 3]), 2).tolist()
    [True, False, False]
    """
    return apply(Lt, input, other)


def le(input: Tensor, other: Operand) -> Tensor:
    """`input <= other`, for each element.

    >>> flow.le(flow.tensor([1, 2, 3]), 2).tolist()
    [True, True, False]
    """
    return apply(Le, input, other)


def gt(input: Tensor, other: Operand) -> Tensor:
    """`input > other`, for each element.

    >>> flow.gt(flow.tensor([1, 2, 3]), 2).tolist()
    [False, False, True]
    """
    return apply(Gt, input, other)


def ge(input: Tensor, other: Operand) -> Tensor:
    """`input >= other`, for each element.

    >>> flow.ge(flow.tensor([1, 2, 3]), 2).tolist()
    [False, True, True]
    """
    return apply(Ge, input, other)


def isnan(input: Tensor) -> Tensor:
    """Whether each element is NaN.

    >>> flow.isnan(flow.tensor([1, np.inf, -np.inf, np.nan])).tolist()
    [False, False, False, True]
    """
    return apply(Isnan, input)


def isinf(input: Tensor) -> Tensor:
    """Whether each element is infinite.

    >>> flow.isinf(flow.tensor([1, np.inf, -np.inf, np.nan])).tolist()
    [False, True, True, False]
    """
    return apply(Isinf, input)


def isfinite(input: Tensor) -> Tensor:
    """Whether each element is neither infinite nor NaN.

    >>> flow.isfinite(flow.tensor([1, np.inf, -np.inf, np.nan])).tolist()
    [True, False, False, False]
    """
    return apply(Isfinite, input)


def isposinf(input: Tensor) -> Tensor:
    """Whether each element is positive infinity.

    >>> flow.isposinf(flow.tensor([1, np.inf, -np.inf, np.nan])).tolist()
    [False, True, False, False]
    """
    return eq(input, math.inf)


def isneginf(input: Tensor) -> Tensor:
    """Whether each element is negative infinity.

    >>> flow.isneginf(flow.tensor([1, np.inf, -np.inf, np.nan])).tolist()
    [False, False, True, False]
    """
    return eq(input, -math.inf)


def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `abs(input - other) <= atol + rtol * abs(other)`, for each element.

    >>> flow.isclose(flow.tensor([1.0, 1.1]), flow.ones(2)).tolist()
    [True, False]
    """
    tensor_argument("isclose", input)
    tensor_argument("isclose", other, "other")
    if not (rtol >= 0 and atol >= 0):
        raise RuntimeError(f"isclose: rtol and atol must not be negative, but are {rtol}, {atol}.")
    return apply(Isclose, input, other, float(rtol), float(atol), equal_nan=bool(equal_nan))


def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere. For global tensors, all ranks call it and agree.

    >>> flow.allclose(flow.ones(2), flow.ones(2) + 1e-6)
    True
    """
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether the shapes and all values are equal. For global tensors, all ranks call it and agree.

    >>> flow.equal(flow.ones(2), flow.ones(1, 2))
    False
    """
    if tensor_argument("equal", input).shape != tensor_argument("equal", other, "other").shape:
        return False
    return bool(eq(input, other).all())


def result_type(tensor: Operand, other: Operand) -> DType:
    """The dtype of `tensor + other`.

    >>> flow.result_type(flow.tensor([1, 2]), 0.5)
    distrt.float32
    """
    return common_dtype([_spec_of(tensor), _spec_of(other)])


def _spec_of(operand: Operand) -> Spec:
    if isinstance(operand, Tensor):
        return operand._spec
    kind = dtypes.kind_of_number(type(operand))
    if kind is None:
        raise TypeError(
            f"result_type: expected a tensor or a number, not {type_name(type(operand))}"
        )
    return NUMBER_SPECS[kind]


class ComparisonMethods:
    eq, eq_ = eq, inplace(eq)
    ne, ne_ = ne, inplace(ne)
    lt, lt_ = lt, inplace(lt)
    le, le_ = le, inplace(le)
    gt, gt_ = gt, inplace(gt)
    ge, ge_ = ge, inplace(ge)
    not_equal, less, less_equal, greater, greater_equal = ne, lt, le, gt, ge
    isnan, isinf, isfinite, isposinf, isneginf = isnan, isinf, isfinite, isposinf, isneginf
    isclose, allclose, equal = isclose, allclose, equal

    __eq__ = operator(eq)  # type: ignore[assignment]
    __ne__ = operator(ne)  # type: ignore[assignment]
    __lt__, __le__ = operator(lt), operator(le)
    __gt__, __ge__ = operator(gt), operator(ge)
