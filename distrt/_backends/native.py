"""The platform of a real run, as opposed to the meta one that planning uses."""

from distrt._backends.base import Array, Backend
from distrt._backends.cpu import cpu_backend
from distrt._backends.platform import Platform
from distrt._layout.device import Device


class NativePlatform(Platform):
    """NumPy on the host and CuPy on GPUs. CuPy is imported when a GPU is first asked for."""

    host = cpu_backend

    def find_gpus(self) -> tuple[int, str]:
        from distrt._backends.cuda.discovery import discover

        return discover()[1:]

    def open_gpu(self, index: int) -> Backend:
        from distrt._backends.cuda.backend import CudaBackend
        from distrt._backends.cuda.discovery import discover

        return CudaBackend(discover()[0], index)

    def device_of(self, array: Array) -> Device:
        return Device("cuda", array.device.id)
