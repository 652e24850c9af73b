"""The meta back end of a GPU, with enough of a fake driver for `flow.cuda` to work."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from distrt._backends.base import Array, Fusion, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.cuda import tuned
from distrt._backends.cuda.backend import CudaBackend
from distrt._backends.cuda.memory import Usage
from distrt._backends.meta.arrays import MetaArray
from distrt._backends.meta.backend import MetaBackend, meta_host
from distrt._backends.meta.events import note_guess
from distrt._backends.meta.kernels import batched_product
from distrt._backends.meta.memory import usage
from distrt._backends.meta.placeholders import NUMBER, HostArray
from distrt._layout.device import Device
from distrt._layout.dtypes import DType


class Gpu(NamedTuple):
    """The GPU model that every rank has."""

    name: str = "H100"
    #: In bytes.
    memory: int = 80 << 30
    capability: tuple[int, int] = (9, 0)


def _nothing(*arguments: object) -> None:
    pass


class _MemoryTracker:
    def now(self) -> Usage:
        return Usage(usage["cuda"].live, usage["cuda"].live)

    def peaks(self) -> Usage:
        return Usage(usage["cuda"].peak, usage["cuda"].peak)

    def reset_peaks(self) -> None:
        usage["cuda"].peak = usage["cuda"].live

    def empty_cache(self) -> None:
        pass


def _elapsed_time(start: object, end: object) -> float:
    note_guess(f"elapsed_time measures nothing in a plan, and gets {NUMBER} ms.")
    return float(NUMBER)


def _driver(gpu: Gpu, index: int) -> SimpleNamespace:
    """A substitute for `cupy.cuda`. Events are always complete, and no memory is pinned."""
    properties = {
        "name": gpu.name.encode(),
        "major": gpu.capability[0],
        "minor": gpu.capability[1],
        "totalGlobalMem": gpu.memory,
        "multiProcessorCount": 132,
        "maxThreadsPerMultiProcessor": 2048,
        "warpSize": 32,
        "l2CacheSize": 50 << 20,
    }
    runtime = SimpleNamespace(
        getDevice=lambda: index,
        setDevice=_nothing,
        getDeviceProperties=lambda index: properties,
        memGetInfo=lambda: (max(gpu.memory - usage["cuda"].live, 0), gpu.memory),
        eventQuery=lambda event: 0,
        memoryTypeHost=1,
        pointerGetAttributes=lambda address: SimpleNamespace(type=0),
    )
    return SimpleNamespace(
        runtime=runtime,
        Event=lambda **options: SimpleNamespace(record=_nothing, synchronize=_nothing, ptr=0),
        get_current_stream=lambda: SimpleNamespace(wait_event=_nothing),
        get_elapsed_time=_elapsed_time,
    )


class MetaGpu(MetaBackend):
    def __init__(self, gpu: Gpu, index: int) -> None:
        super().__init__(Device("cuda", index))
        self.index = index
        self.memory_tracker = _MemoryTracker()
        self.xp.cuda = _driver(gpu, index)

    def from_host(self, array: HostArray) -> Array:
        return self.copied_here(array, array.dtype)

    def to_host(self, array: Array) -> Array:
        return meta_host.copied_here(array, array.dtype)

    def fusions(self) -> Sequence[Fusion]:
        return [*super().fusions(), *map(self._without_data, tuned.fusions("epilogues"))]

    def batched_product(self, op: Any, ctx: KernelContext, dtype: DType) -> Kernel | None:
        is_offered = tuned.batched_product(op, ctx, dtype) is not None
        return batched_product(self, op, ctx, dtype) if is_offered else None

    def pinned_empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return MetaArray(meta_host, shape, np.dtype(dtype))

    can_fuse, is_worth_fusing = CudaBackend.can_fuse, CudaBackend.is_worth_fusing
