"""The name, compute capability and other properties of a GPU."""

from __future__ import annotations

from dataclasses import dataclass

from distrt._backends.cuda import gpu_count
from distrt.cuda._devices import GpuLike, backend_named


@dataclass(frozen=True, slots=True)
class _DeviceProperties:
    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    max_threads_per_multi_processor: int
    warp_size: int
    L2_cache_size: int


def get_device_properties(device: GpuLike = None) -> _DeviceProperties:
    """A GPU's `name`, `major`, `minor`, `total_memory` in bytes, `multi_processor_count` and more.

    >>> if flow.cuda.is_available():
    ...     gibibytes = flow.cuda.get_device_properties().total_memory / 2**30
    """
    backend = backend_named("get_device_properties", device)
    found = backend.xp.cuda.runtime.getDeviceProperties(backend.index)
    return _DeviceProperties(
        found["name"].decode(),
        found["major"],
        found["minor"],
        found["totalGlobalMem"],
        found["multiProcessorCount"],
        found["maxThreadsPerMultiProcessor"],
        found["warpSize"],
        found["l2CacheSize"],
    )


def get_device_name(device: GpuLike = None) -> str:
    """A GPU's model.

    >>> name = flow.cuda.get_device_name() if flow.cuda.is_available() else "CPU"
    """
    return get_device_properties(device).name


def get_device_capability(device: GpuLike = None) -> tuple[int, int]:
    """A GPU's compute capability, such as (9, 0).

    >>> has_tf32 = flow.cuda.is_available() and flow.cuda.get_device_capability() >= (8, 0)
    """
    properties = get_device_properties(device)
    return properties.major, properties.minor


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Whether the current GPU takes bfloat16. Below compute capability 8 it is emulated.

    >>> dtype = flow.bfloat16 if flow.cuda.is_bf16_supported() else flow.float16
    """
    return gpu_count() > 0 and (including_emulation or get_device_capability() >= (8, 0))
