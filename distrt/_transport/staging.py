"""How arrays on a device reach MPI: directly, or through host memory."""

import ctypes
import os
from typing import Any

import numpy as np

from distrt._backends import Array, Backend
from distrt._transport.handshake import HOST_ONLY
from distrt._transport.wire import Parcels


def mpi_reads_gpu(mpi: Any) -> bool:
    """Whether the initialised MPI library accepts device pointers, and may be given them."""
    if os.environ.get("DISTRT_CUDA_AWARE_MPI") == "0":
        return False
    try:
        return bool(ctypes.CDLL(mpi.__file__).MPIX_Query_cuda_support())
    except (OSError, AttributeError):
        return False


def must_stage(backend: Backend, bits: int) -> bool:
    """Choose the route for arrays of `backend`, from the bits of the group's handshake."""
    if backend.on_host:
        return False
    # MPI knows nothing of the kernels that are still writing, or reading, these arrays.
    backend.synchronize()
    return bool(bits & HOST_ONLY)


def host_like(array: Array) -> Array:
    return np.empty(array.shape, array.dtype)


def fill(backend: Backend, array: Array, host_array: Array) -> None:
    backend.bind(array.__setitem__)(..., backend.from_host(host_array))


def host_copies(backend: Backend, parcels: Parcels) -> Parcels:
    """`parcels` on the host. An array that goes to many peers is copied once."""
    distinct = {id(array): array for _, array in parcels}
    copies = {key: backend.to_host(array) for key, array in distinct.items()}
    return [(peer, copies[id(array)]) for peer, array in parcels]
