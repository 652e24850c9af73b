"""Sends large matrix products to `amx` where the processor has that unit, and the rest to BLAS."""

from __future__ import annotations

import ctypes
import functools
import math
import platform
from typing import Any

import numpy as np

from distrt._backends.base import Array, Kernel
from distrt._backends.cpu import tuned
from distrt._backends.site import Site
from distrt._layout import dtypes

#: The fewest multiplications, and the shortest side, with which AMX is faster than BLAS.
_LEAST_WORK, _LEAST_SIDE = 1 << 24, 128
#: Linux lets a process use the tile registers once it has made this system call.
_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


@functools.cache
def has_amx() -> bool:
    """Whether the processor has the unit, and the system lets this process use it."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return False
    from llvmlite import binding

    try:
        features = binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot tell on every system
        return False
    if not (features.get("amx-bf16") and features.get("avx512f")):
        return False
    request = map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return bool(ctypes.CDLL(None).syscall(*request) == 0)


def _suits(rows: int, inner: int, columns: int) -> bool:
    is_large = rows * inner * columns >= _LEAST_WORK and min(rows, inner, columns) >= _LEAST_SIDE
    return is_large and has_amx()


def _multiply(a: Array, b: Array, bias: Array | None, pieces: int) -> Array:
    # Importing it loads Numba, which a program with only small products does not need.
    from distrt._backends.cpu.tuned import amx

    out = amx.multiply(a, b, bias, pieces)
    if out is None:
        out = a @ b
        if bias is not None:
            out += bias
    return out


def _wide(array: Array) -> Array:
    return array if array.dtype == np.float32 else tuned.cast(array, dtypes.float32)


def product(op: Any, site: Site) -> Kernel | None:
    form = op.arrangement(site)
    *stack, rows, columns = form.stacked_shape
    if site.dtype != np.float32 or math.prod(stack) > 1 or not _suits(rows, form.inner, columns):
        return None
    pieces = 1 if site.outputs[0].dtype is dtypes.bfloat16 else 3

    def kernel(a: Array, b: Array, bias: Array | None) -> Array:
        a, b = form.matrices(_wide(a), _wide(b))
        if stack:
            a, b = a.reshape(rows, -1), b.reshape(-1, columns)
        row = None
        if bias is not None and form.takes_as_row(bias.shape):
            row, bias = bias.astype(np.float32).ravel(), None
        out = _multiply(a, b, row, pieces).reshape(form.out_shape)
        if form.out_order:
            out = out.transpose(form.out_order)
        if bias is not None:
            out += _wide(bias)
        return out

    return kernel
