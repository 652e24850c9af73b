"""Exporting and importing shards through DLPack. NumPy lacks bfloat16, so that goes as uint16."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from distrt._backends.base import Array, Backend
from distrt._layout.dtypes import bfloat16

#: DLPack's device types for each of ours: the plain one, then pinned or managed memory.
DEVICE_CODES = {"cpu": (1, 3), "cuda": (2, 13)}

_UNSIGNED, _BFLOAT = 1, 4
#: Where the DLTensor starts in each kind of capsule.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _TensorHead(ctypes.Structure):
    """The first fields of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


def _head(capsule: object) -> _TensorHead:
    name = _capsule_name(capsule)
    return _TensorHead.from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name])


def export_array(backend: Backend, array: Array, options: dict[str, Any]) -> Any:
    """A capsule that shares `array`. `options` are the consumer's keywords to `__dlpack__`."""
    if not backend.on_host or array.dtype != bfloat16._numpy:
        return backend.bind(array.__dlpack__)(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _head(capsule).type_code = _BFLOAT
    return capsule


class _Relabelled:
    """An exporter whose bfloat16 is presented as uint16."""

    def __init__(self, exporter: Any) -> None:
        self._exporter = exporter
        self.was_bfloat16 = False

    def __dlpack_device__(self) -> Any:
        return self._exporter.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._exporter.__dlpack__(**options)
        head = _head(capsule)
        self.was_bfloat16 = (head.type_code, head.bits) == (_BFLOAT, 16)
        if self.was_bfloat16:
            head.type_code = _UNSIGNED
        return capsule


def import_array(backend: Backend, exporter: Any) -> Array:
    """An array of `backend` in the memory of `exporter`, which is on that device."""
    if not backend.on_host:
        return backend.bind(backend.xp.from_dlpack)(exporter)
    relabelled = _Relabelled(exporter)
    array = np.from_dlpack(relabelled)
    return array.view(bfloat16._numpy) if relabelled.was_bfloat16 else array
