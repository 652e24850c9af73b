"""Single elementwise ops, as kernels that are generated from their formulas, and copies."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from distrt._backends.base import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.cuda import copies, elementwise, expressions
from distrt._backends.cuda.arrays import empty_channels_last, is_channels_last
from distrt._backends.cuda.compiler import Launcher
from distrt._backends.cuda.elementwise import Formula, evaluate
from distrt._backends.fusion.formulas import DTYPES

#: The average size from which the parts of a `cat` are worth a launch each.
_LARGE_PART = 4096


def from_formula(
    op: Any, ctx: KernelContext, fixed: Mapping[int, Any] | None = None
) -> Kernel | None:
    """An elementwise op's kernel. Numbers that are not `fixed` are arguments, not compiled in."""
    fixed = fixed or {}
    given = {n: spec for n, spec in enumerate(ctx.operands) if spec and n not in fixed}
    arrays = [n for n, spec in given.items() if not spec.is_number]
    numbers = [n for n, spec in given.items() if spec.is_number]
    dtypes = [ctx.outputs[0].dtype, *(given[n].dtype for n in arrays)]
    # With one float32 element there is nothing to gain, and a kernel to compile.
    is_trivial = not ctx.shape and not any(dtype._is_half for dtype in dtypes)
    if is_trivial or not arrays or not all(dtype in DTYPES for dtype in dtypes):
        return None
    primitive = op.primitive(ctx, fixed)
    if primitive is None or not primitive.formula.names <= expressions.NAMES:
        return None
    nodes, result = primitive.formula
    inputs = [f"x{(arrays + numbers).index(n)}" for n in given]
    statements = tuple(
        expressions.definition(n, node, inputs[node.attribute] if node.name == "input" else None)
        for n, node in enumerate(nodes)
    )
    dtype, *kinds = (each._numpy for each in dtypes)
    formula = Formula(tuple(kinds), dtype, f"v{result}", statements, len(numbers))
    xp, shape = ctx.xp, ctx.shape
    if len(arrays) == len(ctx.operands):
        return lambda *shards: evaluate(xp, formula, shape, *shards)

    def kernel(*operands: Any) -> Array:
        inputs = [operands[n] for n in arrays] + [np.float32(operands[n]) for n in numbers]
        return evaluate(xp, formula, shape, *inputs)

    return kernel


def power(op: Any, ctx: KernelContext) -> Kernel | None:
    """Each exponent for which the formula has a short cut gets a kernel of its own."""
    general, spec = from_formula(op, ctx), ctx.operands[1]
    if general is None or spec is None or not spec.is_number:
        return general

    @functools.cache
    def special(exponent: Any) -> Kernel:
        return from_formula(op, ctx, {1: exponent}) or general

    return lambda base, n: (special(n) if n in op.SHORT_CUTS else general)(base, n)


def contiguous(op: Any, ctx: KernelContext) -> Kernel:
    return copies.contiguous


def reshape(op: Any, ctx: KernelContext) -> Kernel | None:
    """The kernel of a reshape that has to copy."""
    spec, shape = ctx.operands[0], ctx.shape
    assert spec is not None
    if spec.is_contiguous or not ctx.outputs[0].is_contiguous:
        return None
    return lambda x: copies.contiguous(x).reshape(shape)


def cat(op: Any, ctx: KernelContext) -> Kernel | None:
    """Concatenate. The result is channels-last if any of the images is."""
    xp, shape, dtype = ctx.xp, ctx.shape, ctx.outputs[0].dtype._numpy
    if math.prod(shape) < _LARGE_PART * len(ctx.operands):
        return None
    sizes = [spec.shape[op.dim] for spec in ctx.operands if spec is not None]
    before, ends = (slice(None),) * op.dim, itertools.accumulate(sizes, initial=0)
    places = [(*before, slice(*bounds)) for bounds in itertools.pairwise(ends)]

    def run(*parts: Array) -> Array:
        follows_images = len(shape) == 4 and any(
            not part.flags.c_contiguous and is_channels_last(part) for part in parts
        )
        out = empty_channels_last(shape, dtype) if follows_images else xp.empty(shape, dtype)
        for place, part in zip(places, parts, strict=True):
            copies.assign(xp, out[place], part)
        return out

    return run


def sample_launchers() -> Iterable[Launcher]:
    """A formula with each way of reading an operand. fused.py has an example of every function."""
    single, half = np.dtype(np.float32), np.dtype(np.float16)
    formula = Formula((half, single, half), half, "x0 > x3 ? x1 : x2", numbers=1)
    strides = [(8, 1), (8, 1), (1, 0), (1, 8)]
    yield elementwise.plan_launch(formula, (8, 8), strides, [0] * 4).launcher
