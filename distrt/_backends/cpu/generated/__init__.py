"""CPU kernels generated from formulas, for a graph's fused groups and for single large ops.

Both come from one generator, so a fused group gives the bits that its ops give one by one. This
module decides what gets a kernel, and imports Numba only when something does.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from distrt._backends.base import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.cpu import tuned
from distrt._backends.fusion.formulas import DTYPES, EXACT
from distrt._backends.fusion.groups import Group, Member, Operand, compose
from distrt._backends.fusion.primitives import (
    ColumnSum,
    Map,
    Primitive,
    RowReduction,
    Shape,
    functions_of,
    sources_of,
)
from distrt._layout import dtypes
from distrt._layout.dtypes import DType

#: The inexact operations that the generator supports: sums, and those of functions.py.
_ROUNDED = frozenset({"sum", "exp", "expm1", "log", "log1p", "tanh", "erf", "ndtr", "sin", "cos"})
#: NumPy does one exact float32 operation as fast as one thread can. So such an op needs this many
#: times more elements than others to gain from a kernel.
_SIMPLE_FACTOR = 16


def can_fuse(primitive: Primitive, elements: int) -> bool:
    """A small op runs in NumPy when it is alone, so it is fused only if that changes no bit."""
    allowed = EXACT | _ROUNDED if elements >= tuned.MIN_ELEMENTS else EXACT
    return tuned.ENABLED and functions_of(primitive) <= allowed


def fused_kernel(group: Group, reused: Mapping[int, int]) -> Kernel:
    from distrt._backends.cpu.generated.kernels import CpuKernel

    return CpuKernel(group, reused)


def primitive_for(op: Any, ctx: KernelContext) -> Primitive | None:
    """The primitive of an op that gains from a kernel of its own."""
    arrays = [spec for spec in ctx.operands if spec is not None and not spec.is_number]
    elements = max([math.prod(spec.local_shape or ()) for spec in arrays], default=0)
    if elements < tuned.MIN_ELEMENTS or not math.prod(ctx.shape):
        return None
    if not (op.is_elementwise or op.computes):  # NumPy copies as fast as a kernel would
        return None
    specs = [*arrays, *ctx.outputs]
    primitive = op.primitive(ctx, {}) if all(spec.dtype in DTYPES for spec in specs) else None
    if primitive is None or not can_fuse(primitive, elements):
        return None
    if isinstance(primitive, Map) and not any(spec.dtype._is_half for spec in specs):
        work = functions_of(primitive) - {"input", "constant", "to_bool", "to_float"}
        if (
            len(work) <= 1
            and work <= EXACT - {"where"}
            and elements < _SIMPLE_FACTOR * tuned.MIN_ELEMENTS
        ):
            return None
    return primitive


@dataclass(eq=False)
class _Operand:
    shape: Shape
    dtype: DType
    order: None = None


def kernel_for(op: Any, ctx: KernelContext) -> Kernel | None:
    """Numbers are inputs of the kernel, so that a new value or size compiles nothing."""
    primitive, divisor = primitive_for(op, ctx), 1
    if primitive is None:
        return None
    if isinstance(primitive, RowReduction | ColumnSum):
        primitive, divisor = primitive._replace(divisor=1), primitive.divisor
    given = {position: spec for position, spec in enumerate(ctx.operands) if spec is not None}
    operands: dict[Operand, int] = {
        _Operand(spec.local_shape or (), dtypes.float32 if spec.is_number else spec.dtype): position
        for position, spec in given.items()
    }
    result = _Operand(ctx.shape, ctx.outputs[0].dtype)
    reads = list(zip(operands, sources_of(primitive), strict=True))
    group = compose({result: Member(primitive, reads, ctx.outputs[0])}, [result])
    kernel, asarray = fused_kernel(group, {}), ctx.xp.asarray
    inputs = [(operands[each], each.dtype._numpy) for each in group.inputs]

    def run(*shards: Any) -> Array:
        (found,) = kernel(*[asarray(shards[position], dtype) for position, dtype in inputs])
        return found if divisor == 1 else found / divisor

    return run
