"""The dtypes, and PyTorch's rules of type promotion."""

from __future__ import annotations

import enum
from typing import Any

import ml_dtypes
import numpy as np


class Kind(enum.IntEnum):
    """Categories of dtypes. A value may be stored in its own category or a higher one."""

    BOOL = 0
    INTEGER = 1
    FLOAT = 2


class DType:
    """The type of a tensor's elements. There is one instance per type.

    >>> flow.ones(2).dtype
    distrt.float32
    """

    __slots__ = ("_is_half", "_kind", "_name", "_numpy", "is_floating_point", "itemsize")

    def __init__(self, scalar_type: Any, kind: Kind) -> None:
        self._numpy: np.dtype[Any] = np.dtype(scalar_type)
        self._name: str = self._numpy.name
        self._kind = kind
        self.itemsize: int = self._numpy.itemsize
        self.is_floating_point = kind is Kind.FLOAT
        self._is_half = self.is_floating_point and self.itemsize == 2

    @property
    def is_signed(self) -> bool:
        return self._numpy.kind not in "bu"

    def __repr__(self) -> str:
        return f"distrt.{self._name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return from_name, (self._name,)


bool_ = DType(np.bool_, Kind.BOOL)
uint8 = DType(np.uint8, Kind.INTEGER)
int8 = DType(np.int8, Kind.INTEGER)
int16 = DType(np.int16, Kind.INTEGER)
int32 = DType(np.int32, Kind.INTEGER)
int64 = DType(np.int64, Kind.INTEGER)
float16 = DType(np.float16, Kind.FLOAT)
bfloat16 = DType(ml_dtypes.bfloat16, Kind.FLOAT)
float32 = DType(np.float32, Kind.FLOAT)
float64 = DType(np.float64, Kind.FLOAT)

ALL = (bool_, uint8, int8, int16, int32, int64, float16, bfloat16, float32, float64)
#: The dtype that a Python number of each kind becomes. `set_default_dtype` changes the last.
DEFAULTS = {Kind.BOOL: bool_, Kind.INTEGER: int64, Kind.FLOAT: float32}

_OF_PYTHON_TYPES: dict[type, DType] = {bool: bool_, int: int64, float: float64}
_BY_NAME = {dtype._name: dtype for dtype in ALL}
_BY_NUMPY = {dtype._numpy: dtype for dtype in ALL}


def default_float() -> DType:
    return DEFAULTS[Kind.FLOAT]


def from_name(name: str) -> DType:
    """The dtype called `name`. Pickles refer to this function, so it must keep its path."""
    if name not in _BY_NAME:
        raise TypeError(f"the dtype {name} is not supported. Use one of: {', '.join(_BY_NAME)}.")
    return _BY_NAME[name]


def from_numpy(dtype: np.dtype[Any]) -> DType:
    return _BY_NUMPY.get(dtype) or from_name(dtype.name)


def checked(op: str, dtype: object) -> DType:
    """Validate a user's `dtype=` argument. Python's bool, int and float are accepted too."""
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, type) and dtype in _OF_PYTHON_TYPES:
        return _OF_PYTHON_TYPES[dtype]
    raise TypeError(f"{op}: dtype must be a distrt dtype such as flow.float32, not {dtype!r}.")


def kind_of_number(number_type: type) -> Kind | None:
    """The category of a Python or NumPy scalar type, or None for any other type."""
    if issubclass(number_type, bool | np.bool_):
        return Kind.BOOL
    if issubclass(number_type, int | np.integer):
        return Kind.INTEGER
    if issubclass(number_type, float | np.floating | ml_dtypes.bfloat16):
        return Kind.FLOAT
    return None


def promote_types(type1: DType, type2: DType) -> DType:
    """The smallest dtype that holds values of both types.

    >>> flow.promote_types(flow.int64, flow.float16)
    distrt.float16
    """
    if type1._kind != type2._kind:
        return type1 if type1._kind > type2._kind else type2
    if type1.itemsize != type2.itemsize:
        return type1 if type1.itemsize > type2.itemsize else type2
    if type1 is type2:
        return type1
    return float32 if type1.is_floating_point else int16


def widened(dtype: DType) -> DType:
    """The dtype to compute in: float32 for half precision, and otherwise `dtype` itself."""
    return float32 if dtype._is_half else dtype


def keeps_sums(source: DType, target: DType) -> bool:
    """Whether a partial sum can be cast addend by addend, with no more than rounding error."""
    return source is target or (
        source.is_floating_point and target.is_floating_point and target.itemsize > source.itemsize
    )
