"""A strict stand-in for CuPy, for testing the CUDA path on a machine that has no GPU.

It computes with NumPy, so it shows that a call is one that CuPy accepts, on the right device and
after the right synchronisation. It shows nothing about CuPy's own kernels, rounding or speed.
"""

import importlib
import types

import numpy as np

from distrt._backends import cpu_backend
from distrt._backends.dlpack import import_array
from tests.cupy_standin import arrays, devices, memory, runtime, streams
from tests.cupy_standin.arrays import SURFACE, call, ndarray, ufunc

#: The functions whose first argument need not be a device array, or a list of them.
_CREATORS = {"arange", "einsum", "eye", "full", "indices", "linspace", "ones", "tri", "zeros"}
_FROM_STREAMS = ("Event", "Graph", "Stream", "get_current_stream", "get_elapsed_time")
_FROM_MEMORY = (
    *("Memory", "MemoryPointer", "MemoryPool", "PinnedMemoryPool", "UnownedMemory", "alloc"),
    *("alloc_pinned_memory", "get_allocator", "set_allocator", "set_pinned_memory_allocator"),
    "using_allocator",
)


def _function(name, parameters):
    def function(*args, **kwargs):
        arrays.check_call(name, parameters, args, kwargs)
        if name not in _CREATORS:
            first = args[0][0] if isinstance(args[0], list | tuple) else args[0]
            # `where` only casts its condition, which a NumPy scalar can do too.
            if not isinstance(first, (ndarray, np.generic) if name == "where" else ndarray):
                raise TypeError(f"{name}: unsupported type {type(first)}")
            arrays.refuse_bfloat16(name, first)
        result = call(name, getattr(np, name), *args, **kwargs)
        # CuPy's `where` has no loop for bfloat16, and takes the next one that is safe.
        is_widened = name == "where" and len(args) == 3 and result.dtype == arrays.BFLOAT16
        return result.astype(np.float32) if is_widened else result

    return function


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def empty_like(prototype, dtype=None, order="K", subok=None, shape=None):
    like = np.empty_like(prototype._values, dtype, order, shape=shape)
    flat = empty(like.size, like.dtype)
    return ndarray(like.shape, like.dtype, flat.data, like.strides)


def array(obj, dtype=None, copy=True, order="K", subok=False, ndmin=0, *, blocking=False):
    if isinstance(obj, ndarray):
        if obj.device.id != devices.get_device():
            obj = arrays.upload(obj.get())
        return call("asarray", np.array, obj, dtype, copy=copy or None, order=order, ndmin=ndmin)
    uploaded = arrays.upload(np.array(obj, dtype, copy=None, order=order, ndmin=ndmin))
    if blocking and uploaded.ndim:
        streams.get_current_stream().synchronize()
    return uploaded


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    return array(a, dtype, bool(copy), order or "K", blocking=blocking)


def ix_(*args):
    return call("ix_", np.ix_, *map(asarray, args))


def from_dlpack(array):
    kind, index = array.__dlpack_device__()
    if kind != 2:
        raise BufferError("The data is not in CUDA memory.")
    return arrays.borrow(import_array(cpu_backend, array), index)


def _erf(x):
    return call("erf", lambda values: cpu_backend.erf(values), x)


def as_strided(x, shape=None, strides=None):
    return call("as_strided", np.lib.stride_tricks.as_strided, x, shape, strides)


def _on_first_need(name):
    if name not in ("RawKernel", "RawModule"):
        raise AttributeError(f"module 'cupy' has no attribute {name!r}")
    return getattr(importlib.import_module("tests.cuda_emulator"), name)


def _module(name, **members):
    module = types.ModuleType(name)
    vars(module).update(members)
    return module


def _build():
    members = {name: getattr(np, name) for name in SURFACE["from_numpy"] if name in np.__all__}
    members |= {name: ufunc(name) for name in SURFACE["ufuncs"] if name in np.__all__}
    members |= {name: _function(name, each) for name, each in SURFACE["functions"].items()}
    for special in (array, asarray, empty, empty_like, from_dlpack, ix_, arrays.matmul, ndarray):
        members[special.__name__] = special
    members["get_default_memory_pool"] = lambda: memory.default_pool
    members["get_default_pinned_memory_pool"] = lambda: memory.default_pinned_pool
    cuda = _module(
        "cupy.cuda",
        Device=devices.Device,
        get_device_id=devices.get_device,
        runtime=_module("cupy.cuda.runtime", **runtime.MEMBERS),
        memory=_module("cupy.cuda.memory", OutOfMemoryError=memory.OutOfMemoryError),
        **{name: getattr(streams, name) for name in _FROM_STREAMS},
        **{name: getattr(memory, name) for name in _FROM_MEMORY},
    )
    scipy = _module("cupyx.scipy", special=_module("cupyx.scipy.special", erf=_erf))
    lib = _module("cupy.lib", stride_tricks=_module("stride_tricks", as_strided=as_strided))
    members["lib"] = lib
    return {
        "cupy": _module("cupy", cuda=cuda, __getattr__=_on_first_need, **members),
        "cupy.cuda": cuda,
        "cupy.cuda.memory": cuda.memory,
        "cupy.cuda.runtime": cuda.runtime,
        "cupyx.scipy.special": scipy.special,
        "cupyx": _module("cupyx", scipy=scipy),
        "cupyx.scipy": scipy,
    }


#: What to put in `sys.modules`.
MODULES = _build()
