"""`CudaBackend`, the `Backend` of one GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distrt._backends.base import Array, Backend, Fusion, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.cuda import copies, expressions, pinned, tuned, uploads
from distrt._backends.cuda.capture import CudaGraphPool
from distrt._backends.cuda.fused import CudaKernel
from distrt._backends.cuda.memory import tracker_for
from distrt._backends.cuda.switches import is_on, is_tuned
from distrt._backends.fusion.groups import Group
from distrt._backends.fusion.primitives import Map, Primitive, Repack, functions_of
from distrt._backends.graph_pool import GraphPool
from distrt._layout import dtypes
from distrt._layout.device import Device
from distrt._layout.dtypes import DType

#: Maps each dtype whose atomic addition CuPy lacks, or does imprecisely, to a wider one.
_ATOMIC_DTYPES = {
    dtype._numpy: dtypes.float32 if dtype.is_floating_point else dtypes.int32
    for dtype in dtypes.ALL
    if dtype.itemsize < 4
}


class CudaBackend(Backend):
    on_host = False

    def __init__(self, cupy: Any, index: int) -> None:
        self.xp = cupy
        self.index = index
        self.device = Device("cuda", index)
        self.memory_tracker = tracker_for(cupy)
        self._is_only_gpu = cupy.cuda.runtime.getDeviceCount() == 1
        self._may_stage = is_on("pinned")
        self._empty = self.bind(cupy.empty)
        self._upload = self.bind(uploads.upload)
        self._cast = self.bind(copies.cast)
        self._assign = self.bind(copies.assign)

    def bind(self, kernel: Kernel) -> Kernel:
        if self._is_only_gpu:
            return kernel
        index, runtime = self.index, self.xp.cuda.runtime
        get_device = runtime.getDevice

        def run(*arguments: Any, **keywords: Any) -> Any:
            previous = get_device()
            if previous == index:
                return kernel(*arguments, **keywords)
            runtime.setDevice(index)
            try:
                return kernel(*arguments, **keywords)
            finally:
                runtime.setDevice(previous)

        return run

    def _current(self) -> Any:
        """A context in which this is the thread's current GPU."""
        return self.xp.cuda.Device(self.index)

    def from_host(self, array: np.ndarray[Any, Any]) -> Array:
        return self._upload(self.xp, array, self._may_stage)

    def pinned_empty(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray[Any, Any]:
        """A host array of a NumPy dtype, which any GPU can copy to and from without the host."""
        with self._current():
            return pinned.pinned_empty(self.xp, shape, dtype)

    def to_host(self, array: Array) -> np.ndarray[Any, Any]:
        if self.before_host_read is not None:
            self.before_host_read()
        with self._current():
            return array.get()

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self._empty(shape, dtype._numpy)

    def cast(self, array: Array, dtype: DType) -> Array:
        return self._cast(self.xp, array, dtype._numpy)

    def assign(self, target: Array, source: Array) -> None:
        self._assign(self.xp, target, source)

    def add_up(self, addends: Sequence[Array], out: Array) -> None:
        with self._current():
            super().add_up(addends, out)

    def add_at(self, target: Array, index: Any, values: Array) -> None:
        wider = _ATOMIC_DTYPES.get(target.dtype)
        with self._current():
            if wider is None:
                self.xp.add.at(target, index, values)
                return
            sums = self.cast(target, wider)
            self.xp.add.at(sums, index, self.cast(self.xp.asarray(values), wider))
            target[...] = sums.astype(target.dtype)

    def erf(self, array: Array) -> Array:
        from cupyx.scipy import special

        with self._current():
            return special.erf(array)

    def synchronize(self) -> None:
        if self.before_host_read is not None:
            self.before_host_read()
        self._current().synchronize()

    def matmul(self, a: Array, b: Array, out: Array | None = None) -> Array:
        return tuned.product(self, a, b, out)

    def tuned_kernel(self, op: Any, ctx: KernelContext) -> Kernel | None:
        return tuned.kernel_for(op, ctx)

    def foreach_kernel(
        self, op: Any, contexts: Sequence[KernelContext], columns: int
    ) -> Kernel | None:
        return tuned.foreach_kernel_for(op, contexts, columns)

    def batched_product(self, op: Any, ctx: KernelContext, dtype: DType) -> Kernel | None:
        return tuned.batched_product(op, ctx, dtype)

    def copy_each(self, destinations: Sequence[Array], sources: Sequence[Array]) -> None:
        self.bind(tuned.copier() or super().copy_each)(destinations, sources)

    def graph_pool(self) -> GraphPool | None:
        with self._current():
            return CudaGraphPool(self) if is_on("graphs") else None

    def fusions(self) -> Sequence[Fusion]:
        return tuned.fusions()

    def can_fuse(self, primitive: Primitive, elements: int) -> bool:
        is_allowed = is_tuned("fusion") and is_on("pointwise")
        return is_allowed and functions_of(primitive) <= {"sum", *expressions.NAMES}

    def is_worth_fusing(self, primitives: Sequence[Primitive], elements: int) -> bool:
        """A single elementwise op or copy has a kernel of its own, which gives the same bits."""
        return len(primitives) > 1 or not isinstance(primitives[0], Map | Repack)

    def fused_kernel(self, group: Group, reused: Mapping[int, int]) -> Kernel:
        return CudaKernel(self.xp, group)
