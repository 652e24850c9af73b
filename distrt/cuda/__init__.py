"""The GPUs of this rank."""

from distrt.cuda import amp
from distrt.cuda._devices import (
    current_device,
    device_count,
    is_available,
    manual_seed,
    manual_seed_all,
    synchronize,
)

__all__ = [
    "amp",
    "current_device",
    "device_count",
    "is_available",
    "manual_seed",
    "manual_seed_all",
    "synchronize",
]
