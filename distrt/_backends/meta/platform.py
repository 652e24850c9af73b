"""The devices of a fake rank, none of which holds data."""

from distrt._backends.base import Array, Backend
from distrt._backends.meta.backend import meta_host
from distrt._backends.meta.gpu import Gpu, MetaGpu
from distrt._backends.platform import Platform
from distrt._layout.device import Device


class MetaPlatform(Platform):
    """A meta host and `count` meta GPUs of the model `gpu`. With no `gpu`, only the host."""

    host = meta_host

    def __init__(self, gpu: Gpu | None, count: int) -> None:
        self._gpus = [] if gpu is None else [MetaGpu(gpu, index) for index in range(count)]

    def find_gpus(self) -> tuple[int, str]:
        return len(self._gpus), "the job is planned for CPUs. Plan it for a GPU instead."

    def open_gpu(self, index: int) -> Backend:
        return self._gpus[index]

    def device_of(self, array: Array) -> Device:
        return array.backend.device
