"""Finding the GPUs, and which of them is this rank's. CuPy is imported when one is asked for."""

from __future__ import annotations

import functools
import threading
from typing import Any

from distrt._backends.cuda.backend import CudaBackend
from distrt._backends.plans import forget_plans
from distrt._layout.worker_guard import NO_GPU, worker_state
from distrt._layout.world import world

_NO_CUPY = (
    "CuPy cannot be imported ({}).\nInstall distrt's `cuda12` or `cuda13` extra (cupy-cuda12x or "
    "cupy-cuda13x), whichever matches the CUDA version that nvidia-smi shows."
)
_NO_GPU = (
    "CuPy finds no GPU ({}).\nInstall an NVIDIA driver that suits CuPy's CUDA version, and check "
    "CUDA_VISIBLE_DEVICES."
)


class _Selection(threading.local):
    #: The GPU that "cuda" names for a new local tensor, if it is not this rank's own.
    index: int | None = None


selection = _Selection()
#: The back ends in use, by index. This rank's own is also under None.
in_use: dict[int | None, CudaBackend] = {}
#: How many GPUs a fake rank has. CuPy is then not asked.
_pretended_count: int | None = None


@functools.cache
def _discover() -> tuple[Any, int, str]:
    """CuPy, the number of GPUs, and what to say if there are none."""
    if _pretended_count is not None:
        return None, _pretended_count, "the job is planned for CPUs. Plan it for a GPU instead."
    try:
        import cupy
    except ImportError as error:
        return None, 0, _NO_CUPY.format(error)
    try:
        return cupy, cupy.cuda.runtime.getDeviceCount(), _NO_GPU.format("none is visible")
    except RuntimeError as error:
        return cupy, 0, _NO_GPU.format(error)


def gpu_count() -> int:
    """The number of GPUs that this process can use, which is 0 without CuPy."""
    return 0 if worker_state.is_worker else _discover()[1]


def cuda_backend(index: int | None) -> CudaBackend:
    """The back end of a GPU. None is this rank's own, which becomes CuPy's current one."""
    if worker_state.is_worker:
        raise RuntimeError(f'"cuda" is not available: {NO_GPU}')
    if index in in_use:
        return in_use[index]
    cupy, count, reason = _discover()
    if count == 0:
        raise RuntimeError(f'"cuda" is not available: {reason}')
    if index is None:
        return make_own(cuda_backend(world.local_rank % count))
    if index >= count:
        raise RuntimeError(f"there is no cuda:{index}. The last GPU is cuda:{count - 1}.")
    return in_use.setdefault(index, CudaBackend(cupy, index))


def make_own(backend: CudaBackend) -> CudaBackend:
    """Make it the GPU of this rank's global shards. There must be none on another."""
    backend.xp.cuda.runtime.setDevice(backend.index)
    if in_use.get(None, backend) is not backend:
        forget_plans()
    in_use[None] = backend
    return backend


def replace_gpus(backends: list[CudaBackend]) -> None:
    """Take `backends` for all the GPUs that there are."""
    global _pretended_count
    forget_gpus()
    _pretended_count = len(backends)
    in_use.update(enumerate(backends))


def forget_gpus() -> None:
    """Look for CuPy and the GPUs anew."""
    _discover.cache_clear()
    in_use.clear()
