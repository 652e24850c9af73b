"""The CPU back end: NumPy arrays, with hand-written (`tuned`) and `generated` kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distrt._backends.base import Array, Backend, Fusion, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.cpu import generated, special, tuned
from distrt._backends.fusion.groups import Group
from distrt._backends.fusion.primitives import Primitive
from distrt._layout.device import CPU
from distrt._layout.dtypes import DType


class CpuBackend(Backend):
    xp = np
    device = CPU
    on_host = True

    def from_host(self, array: np.ndarray[Any, Any]) -> Array:
        return array

    def to_host(self, array: Array) -> np.ndarray[Any, Any]:
        return array

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return np.empty(shape, dtype._numpy)

    def add_at(self, target: Array, index: Any, values: Array) -> None:
        np.add.at(target, index, values)

    def erf(self, array: Array) -> Array:
        return special.erf(array)

    def synchronize(self) -> None:
        pass

    def cast(self, array: Array, dtype: DType) -> Array:
        return tuned.cast(array, dtype)

    def copy_each(self, destinations: Sequence[Array], sources: Sequence[Array]) -> None:
        for destination, source in zip(destinations, sources, strict=True):
            tuned.copy(destination, source)

    def tuned_kernel(self, op: Any, ctx: KernelContext) -> Kernel | None:
        return tuned.kernel_for(op, ctx) or generated.kernel_for(op, ctx)

    def fusions(self) -> Sequence[Fusion]:
        return tuned.fusions()

    def can_fuse(self, primitive: Primitive, elements: int) -> bool:
        return generated.can_fuse(primitive, elements)

    def is_worth_fusing(self, primitives: Sequence[Primitive], elements: int) -> bool:
        return elements >= tuned.MIN_ELEMENTS

    def fused_kernel(self, group: Group, reused: Mapping[int, int]) -> Kernel:
        return generated.fused_kernel(group, reused)


cpu_backend = CpuBackend()
