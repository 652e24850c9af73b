"""The default dtype, `finfo`, `iinfo`, the constants, and checks that a number fits a dtype."""

from __future__ import annotations

import functools
import math
from typing import Any

import ml_dtypes
import numpy as np

from distrt._backends.plans import forget_plans
from distrt._core.dispatch.op import Number
from distrt._core.tensor import Tensor
from distrt._layout import dtypes
from distrt._layout.dtypes import DType, Kind
from distrt._layout.formatting import type_name

pi, e, inf, nan = math.pi, math.e, math.inf, math.nan


def get_default_dtype() -> DType:
    """The dtype that Python floats become.

    >>> flow.get_default_dtype()
    distrt.float32
    """
    return dtypes.default_float()


def set_default_dtype(d: DType, /) -> None:
    """Set the dtype of new floating point tensors, and that to which integers are promoted.

    It holds for all threads of this rank. A change makes each op plan its next call again.

    >>> flow.set_default_dtype(flow.float64)
    >>> flow.ones(2).dtype, (flow.arange(2) / 2).dtype
    (distrt.float64, distrt.float64)
    >>> flow.set_default_dtype(flow.float32)
    """
    if not (isinstance(d, DType) and d.is_floating_point):
        raise TypeError(
            f"set_default_dtype: expected a floating point dtype such as flow.float64, not {d!r}."
        )
    if d is not dtypes.default_float():
        dtypes.DEFAULTS[Kind.FLOAT] = d
        forget_plans()


class finfo:
    """The limits of a floating point dtype.

    >>> flow.finfo(flow.float16).max
    65504.0
    """

    def __init__(self, type: DType = dtypes.float32) -> None:
        type = dtypes.checked("finfo", type)
        if not type.is_floating_point:
            raise TypeError(f"finfo: {type} is not a floating point dtype. Use flow.iinfo.")
        info = ml_dtypes.finfo(type._numpy)  # type: ignore[no-untyped-call]
        self.dtype = type._name
        self.bits = 8 * type.itemsize
        self.eps, self.min, self.max = float(info.eps), float(info.min), float(info.max)
        self.tiny = self.smallest_normal = float(info.smallest_normal)
        self.resolution = 10.0 ** -int(info.precision)

    def __repr__(self) -> str:
        return f"finfo(min={self.min:g}, max={self.max:g}, eps={self.eps:g}, dtype={self.dtype})"


class iinfo:
    """The limits of an integer dtype.

    >>> flow.iinfo(flow.int8).min
    -128
    """

    def __init__(self, type: DType) -> None:
        type = dtypes.checked("iinfo", type)
        if type._kind is not Kind.INTEGER:
            raise TypeError(f"iinfo: {type} is not an integer dtype. For floats use flow.finfo.")
        info = np.iinfo(type._numpy)
        self.dtype = type._name
        self.bits = 8 * type.itemsize
        self.min, self.max = int(info.min), int(info.max)

    def __repr__(self) -> str:
        return f"iinfo(min={self.min}, max={self.max}, dtype={self.dtype})"


@functools.cache
def extremes(dtype: DType) -> tuple[float, float]:
    """The least and the greatest finite value."""
    if dtype is dtypes.bool_:
        return 0, 1
    info = finfo(dtype) if dtype.is_floating_point else iinfo(dtype)
    return info.min, info.max


def number_argument(op: str, name: str, value: Any) -> Number:
    """Convert a Python number, a NumPy scalar or a one-element tensor to a Python number."""
    if type(value) in (bool, int, float):
        return value
    if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) == 1:
        value = value.item()
    kind = dtypes.kind_of_number(type(value))
    if kind is None:
        raise TypeError(f"{op}: {name} must be a number, not {type_name(type(value))}")
    return (bool, int, float)[kind](value)


def check_fits(op: str, value: Number, dtype: DType) -> None:
    """Raises if `value` overflows `dtype`. As in PyTorch, uint8 wraps small negative integers."""
    least, greatest = extremes(dtype)
    if least <= value <= greatest or dtype is dtypes.bool_:
        return
    if dtype.is_floating_point and isinstance(value, float) and not math.isfinite(value):
        return
    if dtype is dtypes.uint8 and isinstance(value, int) and -greatest <= value < 0:
        return
    raise RuntimeError(
        f"{op}: the value {value} cannot be converted to {dtype} without overflow. "
        f"That dtype holds {least} to {greatest}."
    )
