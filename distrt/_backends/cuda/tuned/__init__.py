"""Library calls and CUDA kernels that replace plain formulas.

A family of kernels is a module, named after the switch that turns it off.
`distrt/_ops/tuned_kernels.py` says which op gets which kernel. Replicas must get the same bits, so
a factory decides from the op and the specs alone.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from distrt._backends.base import Array, Backend, Fusion, Kernel
from distrt._backends.cuda.switches import is_on, is_tuned
from distrt._backends.plans import plan_cache
from distrt._backends.registry import Factory, registry

if TYPE_CHECKING:
    from distrt._backends.context import KernelContext
    from distrt._layout.dtypes import DType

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
#: For any elementwise op that has no kernel of its own.
_ELEMENTWISE = Factory("cuda", "pointwise.from_formula")


def _family(name: str) -> ModuleType | None:
    """A family's module, unless it is switched off."""
    return importlib.import_module(f"{__name__}.{name}") if is_tuned(name) else None


def _build(factory: Factory | None, *arguments: Any) -> Kernel | None:
    return factory(*arguments) if factory is not None and is_tuned(factory.family) else None


def kernel_for(op: Any, ctx: KernelContext) -> Kernel | None:
    """`Backend.tuned_kernel`. An op whose only output is empty gets none: it launches nothing."""
    if not math.prod(ctx.shape) and len(ctx.outputs) == 1:
        return None
    kernel = _build(registry.kernel("cuda", op), op, ctx)
    if kernel is None and op.is_elementwise:
        return _build(_ELEMENTWISE, op, ctx)
    return kernel


def product(backend: Backend, a: Array, b: Array, out: Array | None) -> Array:
    """`Backend.matmul`."""
    family = _family("matmul")
    if family is None:
        return backend.xp.matmul(a, b, out=out)
    return family.matmul(backend, a, b, out)


def batched_product(op: Any, ctx: KernelContext, dtype: DType) -> Kernel | None:
    """`Backend.batched_product`."""
    family = _family("matmul") if is_on("fusion") else None
    return None if family is None else family.batched(op, ctx, dtype)


def foreach_kernel_for(op: Any, contexts: Sequence[KernelContext], columns: int) -> Kernel | None:
    """`Backend.foreach_kernel`."""
    return _build(registry.foreach_kernel("cuda", op), op, contexts, columns)


@plan_cache(1)
def copier() -> Kernel | None:
    """The replacement for `Backend.copy_each`, unless it is switched off."""
    family = _family("multi_tensor")
    return None if family is None else family.copy_each


def fusions(family: str | None = None) -> list[Fusion]:
    """The registered fusions that are switched on: all, or those of one family."""
    if not is_on("fusion"):
        return []
    families = set(filter(is_tuned, FAMILIES if family is None else [family]))
    return [Fusion(*each) for each in registry.patterns("cuda") if each.build.family in families]
