"""The back ends: the array libraries and kernels that hold and compute shards.

`base.Backend` is the interface, which `cpu`, `cuda` and `meta` (arrays without data) implement.
`registry` finds an op's tuned kernel, and `fusion` is the device-independent half of the kernel
generator.
"""

import numpy as np

from distrt._backends import platform
from distrt._backends.base import Array, Backend, Kernel
from distrt._backends.cpu import cpu_backend
from distrt._backends.native import NativePlatform
from distrt._layout.device import Device

__all__ = ["Array", "Backend", "Kernel", "backend_for", "backend_of", "cpu_backend", "named_device"]

platform.use(NativePlatform())


def backend_for(device: Device) -> Backend:
    """The back end of `device`. "cuda" without an index is this rank's GPU."""
    if device.type == "cpu":
        return platform.current.host
    from distrt._backends.cuda import cuda_backend

    return cuda_backend(device.index)


def backend_of(array: Array) -> Backend:
    """The back end of the device that holds `array`."""
    if isinstance(array, np.ndarray | np.generic):
        return platform.current.host
    return backend_for(platform.current.device_of(array))


def named_device(device: Device) -> Device:
    """The device that `device` means for a new local tensor, given any `flow.cuda.device` scope."""
    if device.type == "cuda" and device.index is None:
        from distrt._backends.cuda.gpus import selection

        device = Device("cuda", selection.index)
    return backend_for(device).device
