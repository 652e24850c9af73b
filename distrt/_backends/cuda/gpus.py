"""Finding the GPUs, and which of them is this rank's. CuPy is imported when one is asked for."""

from __future__ import annotations

import threading
from typing import cast

from distrt._backends import platform
from distrt._backends.cuda.backend import CudaBackend
from distrt._backends.cuda.discovery import discover
from distrt._backends.plans import forget_plans
from distrt._layout.worker_guard import NO_GPU, worker_state
from distrt._layout.world import world


class _Selection(threading.local):
    #: The GPU that "cuda" names for a new local tensor, if it is not this rank's own.
    index: int | None = None


selection = _Selection()
#: The back ends in use, by index. This rank's own is also under None.
in_use: dict[int | None, CudaBackend] = {}


def gpu_count() -> int:
    """The number of GPUs that this process can use, which is 0 without CuPy."""
    return 0 if worker_state.is_worker else platform.current.find_gpus()[0]


def cuda_backend(index: int | None) -> CudaBackend:
    """The back end of a GPU. None is this rank's own, which becomes CuPy's current one."""
    if worker_state.is_worker:
        raise RuntimeError(f'"cuda" is not available: {NO_GPU}')
    if index in in_use:
        return in_use[index]
    count, reason = platform.current.find_gpus()
    if count == 0:
        raise RuntimeError(f'"cuda" is not available: {reason}')
    if index is None:
        return set_rank_gpu(cuda_backend(world.local_rank % count))
    if index >= count:
        raise RuntimeError(f"there is no cuda:{index}. The last GPU is cuda:{count - 1}.")
    # A meta GPU has the attributes of a CudaBackend without being one.
    return in_use.setdefault(index, cast(CudaBackend, platform.current.open_gpu(index)))


def set_rank_gpu(backend: CudaBackend) -> CudaBackend:
    """Make `backend` this rank's GPU. No global tensor may have a shard on another one."""
    backend.xp.cuda.runtime.setDevice(backend.index)
    if in_use.get(None, backend) is not backend:
        forget_plans()
    in_use[None] = backend
    return backend


def forget_gpus() -> None:
    """Look for CuPy and the GPUs anew."""
    discover.cache_clear()
    in_use.clear()
