"""Imports CuPy and counts the GPUs, once."""

import functools
from typing import Any

_NO_CUPY = (
    "CuPy cannot be imported ({}).\nInstall distrt's `cuda12` or `cuda13` extra (cupy-cuda12x or "
    "cupy-cuda13x), whichever matches the CUDA version that nvidia-smi shows."
)
_NO_GPU = (
    "CuPy finds no GPU ({}).\nInstall an NVIDIA driver that suits CuPy's CUDA version, and check "
    "CUDA_VISIBLE_DEVICES."
)


@functools.cache
def discover() -> tuple[Any, int, str]:
    """CuPy, the number of GPUs, and what to say if there are none."""
    try:
        import cupy
    except ImportError as error:
        return None, 0, _NO_CUPY.format(error)
    try:
        return cupy, cupy.cuda.runtime.getDeviceCount(), _NO_GPU.format("none is visible")
    except RuntimeError as error:
        return cupy, 0, _NO_GPU.format(error)
