"""Sharing memory with other array libraries."""

from __future__ import annotations

from typing import Any

import numpy as np

from distrt._backends import Array, Backend, backend_for, cpu_backend
from distrt._backends.dlpack import DEVICE_CODES, export_array, import_array
from distrt._core.state import state
from distrt._core.tasks import refuse_while_recording
from distrt._core.tensor import Tensor, storage_of, wrap
from distrt._core.tensor.host import HostArray, numpy
from distrt._core.tensor.views import refresh
from distrt._layout import dtypes
from distrt._layout.device import Device
from distrt._layout.layout import local_layout
from distrt._layout.spec import make_spec

__all__ = ["from_dlpack", "from_numpy"]


def _why_not_shareable(array: Array) -> str | None:
    """Why a tensor cannot be a view of `array`, if it cannot."""
    if not array.dtype.isnative:
        return "its byte order is not this machine's"
    steps = [step for step, size in zip(array.strides, array.shape, strict=True) if size > 1]
    if any(step < 0 or step % array.itemsize for step in steps):
        return f"its strides {array.strides} are negative or not whole elements"
    return None


def can_share(array: HostArray) -> bool:
    """Whether a tensor can read and write the memory of `array`."""
    is_supported = any(array.dtype == dtype._numpy for dtype in dtypes.ALL)
    return is_supported and array.flags.writeable and _why_not_shareable(array) is None


def _share(op: str, array: Array, backend: Backend) -> Tensor:
    try:
        dtype = dtypes.from_numpy(array.dtype)
    except TypeError as error:
        raise TypeError(f"{op}: {error}") from None
    if obstacle := _why_not_shareable(array):
        raise ValueError(f"{op}: the array cannot be shared, since {obstacle}. Pass a copy.")
    steps = tuple(abs(step) // array.itemsize for step in array.strides)
    tensor = wrap(array, make_spec(array.shape, dtype, local_layout(backend.device), steps))
    storage_of(tensor).memory.is_foreign = True
    return tensor


def from_numpy(ndarray: HostArray) -> Tensor:
    """A local tensor in the memory of a NumPy array.

    >>> array = np.zeros(2)
    >>> tensor = flow.from_numpy(array)
    >>> array[0] = 5
    >>> tensor.tolist()
    [5.0, 0.0]
    """
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"from_numpy: expected a NumPy array, not {type(ndarray).__name__}.")
    # A view of its own, so that reshaping the user's array object in place leaves the shard alone.
    return _share("from_numpy", ndarray.view(np.ndarray), cpu_backend)


def from_dlpack(ext_tensor: Any) -> Tensor:
    """A local tensor in the memory of an array of NumPy, CuPy, PyTorch or another DLPack library.

    >>> flow.from_dlpack(np.arange(3)).tolist()
    [0, 1, 2]
    """
    if isinstance(ext_tensor, np.ndarray):
        return from_numpy(ext_tensor)
    if not hasattr(ext_tensor, "__dlpack__"):
        raise TypeError(
            f"from_dlpack: expected an array that has __dlpack__, not {type(ext_tensor).__name__}. "
            "Pass the array itself."
        )
    code, index = ext_tensor.__dlpack_device__()
    kind = next((kind for kind, codes in DEVICE_CODES.items() if code in codes), None)
    if kind is None:
        raise BufferError(f"from_dlpack: the DLPack device type {code} is neither CPU nor CUDA.")
    backend = backend_for(Device(kind, index))
    return _share("from_dlpack", import_array(backend, ext_tensor), backend)


def _own_shard(op: str, input: Tensor) -> Array:
    refuse_while_recording(op, "hands out a tensor's memory")
    state.executor.will_read([input])
    if input.is_global:
        raise BufferError(
            f"{op}: a global tensor is not in one piece of memory. Use .to_local() for this "
            "rank's part."
        )
    return refresh(input)._data


def _to_dlpack(input: Tensor, **options: Any) -> Any:
    shard = _own_shard("__dlpack__", input)
    if input.requires_grad:
        raise BufferError("__dlpack__: the tensor requires grad. Use .detach().")
    capsule = export_array(backend_for(input.device), shard, options)
    storage_of(input).memory.is_foreign = True
    return capsule


def _dlpack_device(input: Tensor) -> tuple[int, int]:
    _own_shard("__dlpack_device__", input)
    return DEVICE_CODES[input.device.type][0], input.device.index or 0


def _to_array(input: Tensor, dtype: Any = None, copy: bool | None = None) -> HostArray:
    if copy is False and (input.is_global or input.is_cuda or input.dtype is dtypes.bfloat16):
        raise ValueError(f"__array__: a tensor that is {input._spec} cannot be shared with NumPy.")
    return np.array(numpy(input), dtype, copy=copy)


def data_ptr(input: Tensor) -> int:
    """The address of the first element that this rank holds, or 0 if it holds none.

    >>> x = flow.ones(2)
    >>> x.data_ptr() == x.detach().data_ptr()
    True
    """
    refuse_while_recording("data_ptr", "hands out a tensor's memory")
    shard = refresh(input)._data
    # Pin the address. Otherwise an in-place op may swap in new memory for an unshared tensor.
    storage_of(input).memory.is_shared = True
    if shard is None or shard.size == 0:
        return 0
    return shard.ctypes.data if input.is_cpu else shard.data.ptr


class InteropMethods:
    data_ptr = data_ptr
    __array__ = _to_array
    __dlpack__ = _to_dlpack
    __dlpack_device__ = _dlpack_device
