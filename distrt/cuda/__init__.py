"""GPU selection, memory statistics and events, under the names of `torch.cuda`."""

from distrt._backends.cuda.memory import OutOfMemoryError
from distrt.cuda import amp
from distrt.cuda._devices import (
    current_device,
    device,
    device_count,
    is_available,
    manual_seed,
    manual_seed_all,
    set_device,
    synchronize,
)
from distrt.cuda._events import Event
from distrt.cuda._memory import (
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    reset_peak_memory_stats,
)
from distrt.cuda._properties import (
    get_device_capability,
    get_device_name,
    get_device_properties,
    is_bf16_supported,
)

__all__ = [
    "Event",
    "OutOfMemoryError",
    "amp",
    "current_device",
    "device",
    "device_count",
    "empty_cache",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "is_available",
    "is_bf16_supported",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "reset_peak_memory_stats",
    "set_device",
    "synchronize",
]
