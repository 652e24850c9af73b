"""Which back ends serve this process's devices: the real ones, or the meta ones for planning."""

import abc

from distrt._backends.base import Array, Backend
from distrt._backends.cpu import cpu_backend
from distrt._backends.plans import forget_plans
from distrt._layout.device import Device


class Platform(abc.ABC):
    """Provides the back end of each device. The other implementation is meta/platform.py."""

    #: The back end of "cpu".
    host: Backend

    @abc.abstractmethod
    def find_gpus(self) -> tuple[int, str]:
        """Return the number of GPUs, and the reason to show the user if there are none."""

    @abc.abstractmethod
    def open_gpu(self, index: int) -> Backend:
        """Make the back end of a GPU. `cuda.gpus` checks the index and keeps the result."""

    @abc.abstractmethod
    def device_of(self, array: Array) -> Device:
        """Return the device of an array that is not a NumPy array."""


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


#: The platform in use. Write `platform.current` at each use, since `use` rebinds it.
current: Platform = NativePlatform()


def use(platform: Platform) -> None:
    """Switch to `platform`. No tensor may exist yet, and no GPU may have been opened."""
    global current
    current = platform
    forget_plans()
