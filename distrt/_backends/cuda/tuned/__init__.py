"""Library calls and CUDA kernels that replace plain formulas.

Each family is a module named after its switch. Its `FACTORIES` go from an op's name to a function
`(op, ctx) -> kernel | None`, and its `FUSIONS`, if it has any, are offered to graphs. Replicas
must get the same bits, so a factory decides from the op and the specs alone.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from distrt._backends.base import Array, Backend, Fusion, Kernel
from distrt._backends.cuda.switches import is_on, is_tuned
from distrt._backends.plans import plan_cache

if TYPE_CHECKING:
    from distrt._backends.context import KernelContext
    from distrt._layout.dtypes import DType

#: In the order in which they are asked.
FAMILIES = (
    "matmul",
    "convolution",
    "batch_norm",
    "attention",
    "norms",
    "softmax",
    "random",
    "embedding",
    "pools",
    "checks",
    "multi_tensor",
    "reductions",
    "pointwise",
    "epilogues",
)
#: In a family's `FACTORIES`, the key for any elementwise op that has no entry of its own.
ELEMENTWISE = "*"


def _families() -> Iterator[ModuleType]:
    return (importlib.import_module(f"{__name__}.{name}") for name in FAMILIES if is_tuned(name))


def kernel_for(op: Any, ctx: KernelContext) -> Kernel | None:
    """No factory sees a site whose only output is empty: there would be nothing to launch."""
    if not math.prod(ctx.shape) and len(ctx.outputs) == 1:
        return None
    for family in _families():
        general = family.FACTORIES.get(ELEMENTWISE) if op.is_elementwise else None
        factory = family.FACTORIES.get(op.name, general)
        if factory is not None and (kernel := factory(op, ctx)) is not None:
            return kernel
    return None


def product(backend: Backend, a: Array, b: Array, out: Array | None) -> Array:
    """`Backend.matmul`. That family is the first, so no other is imported to look for it."""
    family = next(_families(), None) if is_on("matmul") else None
    if family is None:
        return backend.xp.matmul(a, b, out=out)
    return family.matmul(backend, a, b, out)


def batched_product(op: Any, ctx: KernelContext, dtype: DType) -> Kernel | None:
    """`Backend.batched_product`."""
    if not (is_tuned("matmul") and is_on("fusion")):
        return None
    return next(_families()).batched(op, ctx, dtype)


def batched_kernel_for(op: Any, contexts: Sequence[KernelContext], columns: int) -> Kernel | None:
    family = _multi_tensor()
    factory = None if family is None else family.BATCH_FACTORIES.get(op.name)
    return None if factory is None else factory(op, contexts, columns)


@plan_cache(1)
def _multi_tensor() -> ModuleType | None:
    if not is_tuned("multi_tensor"):
        return None
    return importlib.import_module(f"{__name__}.multi_tensor")


def copier() -> Kernel | None:
    """What replaces `Backend.copy_each`, unless that is turned off."""
    family = _multi_tensor()
    return None if family is None else family.copy_each


def fusions() -> list[Fusion]:
    if not is_on("fusion"):
        return []
    return [fusion for family in _families() for fusion in getattr(family, "FUSIONS", ())]
