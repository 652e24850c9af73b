"""Numba kernels that replace plain formulas on large shards.

`distrt/_ops/tuned_kernels.py` says which op gets which kernel. A kernel's module is imported when
it is first needed, and Numba with it.

Replicas must get the same bits. A factory therefore decides from the op and the specs alone, and a
kernel's arithmetic depends neither on the number of threads nor on how a shard lies in memory.
"""

from __future__ import annotations

import functools
import importlib
import math
import os
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from distrt._backends.base import Array, Fusion, Kernel, Stage
from distrt._backends.registry import Factory, registry
from distrt._layout import dtypes
from distrt._layout.dtypes import DType

if TYPE_CHECKING:
    from distrt._backends.context import KernelContext

#: With fewer elements than this, an op gains too little to pay for importing Numba.
MIN_ELEMENTS = 1 << 14
ENABLED = os.environ.get("DISTRT_TUNED_KERNELS", "1") != "0"

_CASTS = {
    (source._numpy, target)
    for half in (dtypes.float16, dtypes.bfloat16)
    for source, target in ((half, dtypes.float32), (dtypes.float32, half))
}


def factory_for(op: Any, ctx: KernelContext) -> Factory | None:
    """The factory that would be asked for this op's kernel. Finding it imports nothing."""
    factory = registry.kernel("cpu", op)
    return factory if factory is not None and _qualifies(ctx) else None


def kernel_for(op: Any, ctx: KernelContext) -> Kernel | None:
    factory = factory_for(op, ctx)
    return None if factory is None else factory(op, ctx)


def fusions(family: str | None = None) -> list[Fusion]:
    """The registered fusions: all, or those of one module."""
    return [
        Fusion(ops, functools.partial(_fused_kernel, factory), siblings, may_delay)
        for ops, factory, siblings, may_delay in registry.patterns("cpu")
        if family in (None, factory.family)
    ]


def _fused_kernel(factory: Factory, stages: Sequence[Stage]) -> Kernel | None:
    qualifies = all(stage.op is None or _qualifies(stage.ctx) for stage in stages)
    return factory(stages) if qualifies else None


def _qualifies(ctx: KernelContext) -> bool:
    """No factory sees a float64 operand, an empty shard, or shards that are all small."""
    operands = [spec for spec in ctx.operands if spec and not spec.is_number]
    sizes = [math.prod(spec.local_shape or ()) for spec in (*operands, *ctx.outputs)]
    if not ENABLED or max(sizes) < MIN_ELEMENTS or not min(sizes):
        return False
    return all(spec.dtype is not dtypes.float64 for spec in operands)


def _has_tuned_cast(array: Array, dtype: DType) -> bool:
    return array.size >= MIN_ELEMENTS and ENABLED and (array.dtype, dtype) in _CASTS


def cast(array: Array, dtype: DType) -> Array:
    if _has_tuned_cast(array, dtype):
        return _casts().cast(array, dtype)
    return array.astype(dtype._numpy)


def copy(target: Array, source: Array) -> None:
    """`target[...] = source`, for arrays of one shape that do not overlap."""
    casts = target.dtype != source.dtype and target.flags.c_contiguous
    if casts and _has_tuned_cast(source, dtypes.from_numpy(target.dtype)):
        _casts().cast_into(target, source)
    else:
        target[...] = source


@functools.cache
def _casts() -> ModuleType:
    return importlib.import_module(f"{__name__}.casts")
