"""`flow.tensor`, `as_tensor` and the constructors, which make tensors from the user's data."""

from __future__ import annotations

from typing import Any, Unpack

import numpy as np

from distrt import _transport as transport
from distrt._core.state import state
from distrt._core.tensor import Tensor, alias, become
from distrt._core.tensor.conversion import convert
from distrt._core.tensor.host import HostArray, agreed_digest, from_whole
from distrt._core.trace.origins import explicit_transfers
from distrt._layout import dtypes
from distrt._layout.dtypes import DType, Kind
from distrt._layout.spec import Size, Spec
from distrt._ops.creation.filled import empty
from distrt._ops.creation.options import (
    DeviceLike,
    Options,
    document_options,
    finish,
    new_spec,
    spec_like,
)
from distrt._ops.creation.sequences import host_array
from distrt._ops.interop import can_share, from_numpy

_READ = transport.CollectiveDescriptor("tensor: checking that every rank could read its data")
_explicit = explicit_transfers("a tensor is copied into another layout")


@_explicit
def _from_data(op: str, data: Any, like: Tensor | None, options: Options) -> Tensor:
    dtype = options.get("dtype")
    dtype = (None if like is None else like.dtype) if dtype is None else dtypes.checked(op, dtype)
    default = state.default_layout if like is None else like._spec.layout
    is_global = options.get("placement") is not None or (
        default is not None and default.placement is not None
    )
    if isinstance(data, Tensor) and data.is_global and like is None:
        return _copy(op, data, spec_like(op, data, options), options)
    if isinstance(data, Tensor) and data.is_global == is_global:
        spec = new_spec(
            op, data.shape, dtype or data.dtype, data if like is None else like, **options
        )
        return _copy(op, data, spec, options)

    array = _read_together(op, data, dtype) if is_global else host_array(op, data, dtype)
    # The ranks compare their data before anything is checked against its shape.
    lineage = agreed_digest(op, array) if is_global else 0
    spec = new_spec(op, array.shape, dtypes.from_numpy(array.dtype), like, **options)
    return finish(from_whole(array, spec.layout, lineage), options)


def _copy(op: str, data: Tensor, spec: Spec, options: Options) -> Tensor:
    return finish(convert(op, alias(data), spec.dtype, spec.layout, copy=True), options)


def _read_together(op: str, data: Any, dtype: DType | None) -> HostArray:
    """Call `host_array` on all ranks. If it fails on one rank, raise its error on all of them."""
    failure = None
    try:
        array = host_array(op, data, dtype)
    except transport.DivergenceError:
        raise
    except Exception as error:
        known = (kind for kind in (TypeError, ValueError) if isinstance(error, kind))
        failure = (next(known, RuntimeError), str(error))
    for rank, report in enumerate(
        transport.current.gather_objects(transport.world_group(), _READ, failure)
    ):
        if report is not None:
            raise report[0](f"{report[1]}\nThis is the data of rank {rank}.")
    return array


@document_options
def tensor(data: Any, **options: Unpack[Options]) -> Tensor:
    """A copy of `data`. With a placement, `data` is the whole tensor and the same on every rank.

    >>> flow.tensor([1.0, 2.0]).dtype
    distrt.float32
    >>> everywhere = flow.placement.all("cpu")
    >>> flow.tensor([1, 2, 3], placement=everywhere, sbp=flow.sbp.split(0)).tolist()
    [1, 2, 3]
    """
    return _from_data("tensor", data, None, options)


@document_options
def new_tensor(input: Tensor, data: Any, **options: Unpack[Options]) -> Tensor:
    """`flow.tensor` with the dtype and the layout of `input`.

    >>> flow.ones(3).new_tensor([1, 2]).tolist()
    [1.0, 2.0]
    """
    return _from_data("new_tensor", data, input, options)


@_explicit
def as_tensor(data: Any, dtype: DType | None = None, device: DeviceLike | None = None) -> Tensor:
    """`data` as a tensor. It shares the memory of a tensor or a NumPy array where it can.

    >>> array = np.zeros(2)
    >>> _ = flow.as_tensor(array).fill_(1)
    >>> array
    array([1., 1.])
    """
    if isinstance(data, np.ndarray) and state.default_layout is None and can_share(data):
        data = from_numpy(data)
    if isinstance(data, Tensor):
        return data.to(device=device, dtype=dtype)
    return _from_data("as_tensor", data, None, {"dtype": dtype, "device": device})


def _construct(
    op: str,
    default: DType,
    arguments: tuple[Any, ...],
    options: Options,
    like: Tensor | None = None,
) -> Tensor:
    """A tensor from either sizes or data."""
    options["dtype"] = options.get("dtype") or default
    if len(arguments) == 1 and not isinstance(arguments[0], Size):
        data = arguments[0]
        kind = dtypes.kind_of_number(type(data))
        if kind is None:
            # As in OneFlow, `Tensor(x, device=...)` copies this rank's shard of a global tensor.
            is_local = like is None and options.get("device") and state.default_layout is None
            if is_local and isinstance(data, Tensor) and data.is_global:
                data = alias(data).to_local()
            return _from_data(op, data, like, options)
        if kind is not Kind.INTEGER:
            raise TypeError(f"{op}: expected sizes or a sequence, not {data!r}. Use flow.tensor.")
    sizes = arguments or (0,)
    return empty(*sizes, **options) if like is None else like.new_empty(*sizes, **options)


@document_options
def new(input: Tensor, *arguments: Any, **options: Unpack[Options]) -> Tensor:
    """`new_empty` for sizes, and `new_tensor` for data.

    >>> flow.ones(3).new(2, 1).shape, flow.ones(3).new([2, 1]).tolist()
    (distrt.Size([2, 1]), [2.0, 1.0])
    """
    return _construct("new", input.dtype, arguments, options, input)


def _initialize(self: Tensor, *arguments: Any, **options: Unpack[Options]) -> None:
    become(self, _construct("Tensor", dtypes.default_float(), arguments, options))


class TypedConstructor(type):
    """The metaclass of `flow.FloatTensor` and its relatives, which construct plain tensors."""

    _dtype: DType

    def __call__(cls, *arguments: Any, **options: Unpack[Options]) -> Tensor:
        if "dtype" in options:
            raise TypeError(f"{cls.__name__}: the dtype is always {cls._dtype}. Use flow.tensor.")
        return _construct(cls.__name__, cls._dtype, arguments, options)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and instance.dtype is cls._dtype and instance.is_cpu


def _typed(name: str, dtype: DType) -> TypedConstructor:
    doc = f"""`flow.Tensor` for {dtype}.

    >>> flow.{name}([1, 0]).dtype
    {dtype}
    """
    return TypedConstructor(name, (), {"_dtype": dtype, "__doc__": doc, "__module__": __name__})


BoolTensor = _typed("BoolTensor", dtypes.bool_)
ByteTensor = _typed("ByteTensor", dtypes.uint8)
CharTensor = _typed("CharTensor", dtypes.int8)
ShortTensor = _typed("ShortTensor", dtypes.int16)
IntTensor = _typed("IntTensor", dtypes.int32)
LongTensor = _typed("LongTensor", dtypes.int64)
HalfTensor = _typed("HalfTensor", dtypes.float16)
BFloat16Tensor = _typed("BFloat16Tensor", dtypes.bfloat16)
FloatTensor = _typed("FloatTensor", dtypes.float32)
DoubleTensor = _typed("DoubleTensor", dtypes.float64)


class DataMethods:
    __init__ = _initialize
    new_tensor = new_tensor
    new = new
