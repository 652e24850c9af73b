"""Which back ends serve this process's devices: the real ones, or the meta ones for planning."""

import abc

from distrt._backends.base import Array, Backend
from distrt._backends.plans import forget_plans
from distrt._layout.device import Device


class Platform(abc.ABC):
    """Provides the back end of each device. native.py and meta/platform.py implement it."""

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


#: The platform in use, at first the native one. Write `platform.current` at each use, since `use`
#: rebinds it.
current: Platform


def use(platform: Platform) -> None:
    """Switch to `platform`. No tensor may exist yet, and no GPU may have been opened."""
    global current
    current = platform
    forget_plans()
