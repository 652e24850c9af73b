"""The meta back end of the host, and the base class that it shares with meta GPUs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from distrt._backends.base import Array, Backend, Fusion, Kernel, Stage
from distrt._backends.context import KernelContext
from distrt._backends.cpu import CpuBackend, tuned
from distrt._backends.fusion.groups import Group
from distrt._backends.meta import kernels
from distrt._backends.meta.allocation_trace import with_allocation_replay
from distrt._backends.meta.arrays import MetaArray
from distrt._backends.meta.events import note_copy
from distrt._backends.meta.memory import Block, track
from distrt._backends.meta.placeholders import HostArray, Uniform, placeholder
from distrt._backends.meta.values import (
    block_of,
    bool_guess_of,
    is_known,
    is_worth_computing,
    mark_unknown,
)
from distrt._layout import dtypes
from distrt._layout.device import CPU, Device
from distrt._layout.dtypes import DType


class _Plain(CpuBackend):
    """Computes the few real values with NumPy alone. They are not worth loading Numba for."""

    def cast(self, array: Array, dtype: DType) -> Array:
        return array.astype(dtype._numpy)

    def tuned_kernel(self, op: Any, ctx: KernelContext) -> Kernel | None:
        return None


_PLAIN = _Plain()


class MetaNamespace:
    """The part of `xp` that the runtime uses outside the ops' kernels."""

    #: On a GPU, the substitute for `cupy.cuda`.
    cuda: Any

    def __init__(self, backend: MetaBackend) -> None:
        self._backend = backend

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return MetaArray(self._backend, shape, np.dtype(dtype))

    def add(self, *operands: Any, out: Array) -> Array:
        return out

    divide = add

    def may_share_memory(self, first: Array, second: Array) -> bool:
        if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
            return bool(np.may_share_memory(first, second))
        return block_of(first) is block_of(second)


class MetaBackend(Backend):
    """A device whose kernels allocate their results and compute nothing."""

    def __init__(self, device: Device) -> None:
        self.device, self.device_type = device, device.type
        self.on_host = device.type == "cpu"
        self.xp = MetaNamespace(self)

    def kernel_override(
        self, op: Any, ctx: KernelContext, build: Callable[[KernelContext], Kernel]
    ) -> Kernel:
        return kernels.build_kernel(
            self, op, ctx, lambda: build(KernelContext(_PLAIN, ctx.operands, ctx.outputs))
        )

    def fusions(self) -> Sequence[Fusion]:
        """The fusions that the real CPU and CUDA back ends have in common."""
        build = functools.partial(kernels.fused, self)
        return [fusion._replace(build=build) for fusion in tuned.fusions("batch_norm")]

    def _without_data(self, fusion: Fusion) -> Fusion:
        """A meta fusion that accepts the same ops as a real back end's `fusion`."""

        def build(stages: Sequence[Stage]) -> Kernel | None:
            return None if fusion.build(stages) is None else kernels.fused(self, stages)

        return fusion._replace(build=build)

    def fused_kernel(self, group: Group, reused: Mapping[int, int]) -> Kernel:
        return kernels.generated(self, group, reused if self.on_host else {})

    def repeatable(self, transfer: Kernel) -> Kernel:
        return with_allocation_replay(transfer, self.device_type)

    def has_values(self, array: Array) -> bool:
        return is_known(array)

    def readable(self, op: str, array: Array) -> HostArray:
        if is_known(array):
            return array
        return placeholder(op, array.shape, array.dtype, bool_guess_of(array))

    def from_bytes(self, data: bytes | None, shape: tuple[int, ...], dtype: DType) -> Array:
        return self.empty(shape, dtype) if data is None else super().from_bytes(data, shape, dtype)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return MetaArray(self, shape, dtype._numpy)

    def copied_here(self, array: Array, dtype: np.dtype[Any]) -> MetaArray:
        """A copy of any array on this device, without its values."""
        if isinstance(array, MetaArray):
            return array.copy_on(self, dtype, "K" if array.backend is self else "C")
        result = MetaArray(self, array.shape, dtype)
        result.block.bool_guess = bool_guess_of(array)
        note_copy(result.nbytes, "cpu", self.device_type)
        return result

    def cast(self, array: Array, dtype: DType) -> Array:
        if is_known(array) and is_worth_computing(array.size, dtype._numpy, array.size):
            return self.from_host(array.astype(dtype._numpy))
        return self.copied_here(array, dtype._numpy)

    def assign(self, target: Array, source: Array) -> None:
        if isinstance(target, np.ndarray) and is_known(source):
            target[...] = source
        else:
            mark_unknown(target, bool_guess_of(source))
        note_copy(target.nbytes, self.device_type, self.device_type)

    def add_up(self, addends: Sequence[Array], out: Array) -> None:
        if len(addends) > 1 and dtypes.from_numpy(out.dtype)._is_half:
            # The total and one addend, in float32.
            Block(4 * out.nbytes, self.device_type)
        mark_unknown(out, bool_guess_of(addends[0]))

    def add_at(self, target: Array, index: Any, values: Array) -> None:
        mark_unknown(target)

    def erf(self, array: Array) -> Array:
        return self.copied_here(array, array.dtype)

    def synchronize(self) -> None:
        pass


class MetaHost(MetaBackend):
    """The meta CPU. Small arrays that are computed from real values stay real; see values.py."""

    def __init__(self) -> None:
        super().__init__(CPU)

    def from_host(self, array: HostArray) -> Array:
        if isinstance(array, Uniform) and array.is_uniform:
            return MetaArray(self, array.shape, array.dtype)
        if isinstance(array, np.ndarray):
            track(array)
        return array

    def to_host(self, array: Array) -> Array:
        return array

    def fusions(self) -> Sequence[Fusion]:
        return [*super().fusions(), *map(self._without_data, tuned.fusions("matmul"))]

    can_fuse, is_worth_fusing = CpuBackend.can_fuse, CpuBackend.is_worth_fusing


meta_host = MetaHost()
