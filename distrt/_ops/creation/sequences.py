"""Turning nested sequences of numbers into a host array, with the dtype that PyTorch infers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from distrt._backends.meta.placeholders import Uniform
from distrt._core.launch import launch
from distrt._core.tensor import Tensor
from distrt._core.tensor.host import HostArray, whole_value
from distrt._layout import dtypes
from distrt._layout.dtypes import DType, Kind
from distrt._ops.creation.limits import check_fits

_PYTHON_KINDS: dict[type, Kind] = {bool: Kind.BOOL, int: Kind.INTEGER, float: Kind.FLOAT}
_CARRIERS = {Kind.BOOL: np.bool_, Kind.INTEGER: np.int64, Kind.FLOAT: np.float64}


def host_array(op: str, data: Any, dtype: DType | None) -> HostArray:
    """`data` as an array of `dtype`, or of its own. It may share memory with `data`."""
    if isinstance(data, Tensor):
        array = whole_value(op, data)
    elif hasattr(data, "__array__"):
        array = data if isinstance(data, Uniform) else np.asarray(data)
    else:
        return _from_sequence(op, data, dtype)
    if array.dtype.kind in "OSUc":
        dtype_of(op, array)
    return _cast(array, dtype or dtype_of(op, array))


def dtype_of(op: str, array: Any) -> DType:
    try:
        return dtypes.from_numpy(array.dtype)
    except TypeError as error:
        raise TypeError(f"{op}: {error}") from None


def _cast(array: HostArray, dtype: DType) -> HostArray:
    return array if array.dtype == dtype._numpy else launch(array.astype, dtype._numpy)


def _from_sequence(op: str, data: Any, dtype: DType | None) -> HostArray:
    found: set[DType] = set()
    values, shape = _unpack(op, data, found)
    if dtype is None:
        ordered = sorted(found, key=dtypes.ALL.index) or [dtypes.default_float()]
        dtype = functools.reduce(dtypes.promote_types, ordered)
    try:
        with np.errstate(invalid="raise"):
            array: HostArray = np.array(values, _CARRIERS[dtype._kind]).reshape(shape)
    except (ArithmeticError, ValueError) as error:
        raise RuntimeError(
            f"{op}: a value cannot be converted to {dtype} without overflow ({error})."
        ) from None
    if array.size and dtype._kind is Kind.INTEGER and dtype is not dtypes.int64:
        check_fits(op, int(array.min()), dtype)
        check_fits(op, int(array.max()), dtype)
    return _cast(array, dtype)


def _unpack(op: str, data: Any, found: set[DType], dim: int = 0) -> tuple[Any, tuple[int, ...]]:
    """`data` as something that NumPy reads, and its shape. Its dtypes are added to `found`."""
    if isinstance(data, Tensor):
        if data._spec.numel != 1:
            raise ValueError(
                f"{op}: a tensor in a list must have one element, but one has the shape "
                f"{data._spec.shape}. Use flow.stack."
            )
        found.add(data.dtype)
        return data.item(), ()
    if hasattr(data, "__array__"):
        array = np.asarray(data)
        found.add(dtype_of(op, array))
        return array, array.shape
    if (kind := dtypes.kind_of_number(type(data))) is not None:
        found.add(dtypes.DEFAULTS[kind])
        return data, ()
    if not isinstance(data, Sequence) or isinstance(data, str | bytes):
        raise TypeError(
            f"{op}: the data must be numbers, arrays or sequences of them, "
            f"not {type(data).__name__}."
        )
    types = set(map(type, data))
    if types <= _PYTHON_KINDS.keys():
        found.update(dtypes.DEFAULTS[_PYTHON_KINDS[each]] for each in types)
        return data, (len(data),)
    values, shapes = zip(*[_unpack(op, item, found, dim + 1) for item in data], strict=True)
    for position, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise ValueError(
                f"{op}: the data is ragged. Along dimension {dim}, item 0 has the shape "
                f"{shapes[0]} and item {position} has {shape}."
            )
    return values, (len(values), *shapes[0])
