"""Layer norm and RMS norm, and their gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from distrt._backends.base import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.cuda.arrays import C_TYPES
from distrt._backends.cuda.compiler import Launcher, boolean, divided_up, kernel
from distrt._backends.cuda.copies import dense, packed
from distrt._backends.cuda.tuned.rows import DTYPES, WARP, RowLayout, row_count, row_layout
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.spec import Spec

#: About as many threads as a large GPU keeps busy in the backward kernel. More would only add
#: partial sums of the parameters' gradients to write and reduce.
_BACKWARD_THREADS = 65536
#: The block of `add_norm_partials`.
_PARTIAL_BLOCK = (16, 32)


def _forward_launcher(width: int, dtype: DType, parameters: DType) -> tuple[Launcher, RowLayout]:
    layout = row_layout(width, dtype, 32, ragged=False)
    types = f"{C_TYPES[dtype._numpy]}, {C_TYPES[parameters._numpy]}"
    return kernel("norms.cu", f"normalize<{types}, {layout.row}>"), layout


def _backward_launcher(
    width: int, dtype: DType, parameters: DType, affine: bool
) -> tuple[Launcher, RowLayout]:
    layout = row_layout(width, dtype, 16, ragged=False, fewest=WARP)
    types = f"{C_TYPES[dtype._numpy]}, {C_TYPES[parameters._numpy]}"
    name = f"normalize_backward<{types}, {layout.row}, {boolean(affine)}>"
    return kernel("norms.cu", name), layout


def _parameter_dtype(x: Spec, parameters: Sequence[Spec | None]) -> DType | None:
    """The one dtype that the parameters have, if the kernels take it."""
    found = {spec.dtype for spec in parameters if spec is not None} or {x.dtype}
    return found.pop() if len(found) == 1 and found <= set(DTYPES) else None


def _forward(op: Any, ctx: KernelContext, centers: bool) -> Kernel | None:
    spec, width = ctx.outputs[0], math.prod(op.features)
    rows, parameters = row_count(spec, width), _parameter_dtype(spec, ctx.operands[1:])
    if not rows or parameters is None:
        return None
    launch, layout = _forward_launcher(width, spec.dtype, parameters)
    grid, block = layout.grid(rows), layout.block
    eps = np.float32(op.eps if centers else op.eps_for(ctx.dtype))
    numbers = eps, np.int64(rows), np.int32(width)
    empty, shape, dtype = ctx.xp.empty, ctx.shape, spec.dtype._numpy
    samples = shape[: -len(op.features)]

    def run(x: Array, weight: Array | None, bias: Array | None = None) -> tuple[Array, ...]:
        out, rstd = empty(shape, dtype), empty(samples, np.float32)
        mean = empty(samples, np.float32) if centers else None
        launch(grid, block, out, mean, rstd, packed(x), packed(weight), packed(bias), *numbers)
        return (out, mean, rstd) if centers else (out, rstd)

    return run


layer_norm = functools.partial(_forward, centers=True)
rms_norm = functools.partial(_forward, centers=False)


def backward(op: Any, ctx: KernelContext) -> Kernel | None:
    spec, width, incoming = ctx.outputs[0], math.prod(op.features), ctx.operands[0]
    rows, parameters = row_count(spec, width), _parameter_dtype(spec, ctx.operands[2:3])
    assert incoming is not None
    if not rows or parameters is None or incoming.dtype is not spec.dtype:
        return None
    launch, layout = _backward_launcher(width, spec.dtype, parameters, op.affine)
    add_partials = kernel("norms.cu", "add_norm_partials")
    groups = rows
    if op.affine:
        groups = min(divided_up(rows, 4), _BACKWARD_THREADS // layout.block[0])
    grid, block = layout.grid(groups), layout.block
    numbers = np.int64(groups), np.int64(rows), np.int32(width)
    partial_grid = divided_up(2 * width, _PARTIAL_BLOCK[0])
    partial_numbers = np.int32(groups), np.int32(width)
    empty, shape, dtype = ctx.xp.empty, ctx.shape, spec.dtype._numpy

    def run(grad: Array, x: Array, weight: Array | None, mean: Array | None, rstd: Array) -> Any:
        out = empty(shape, dtype)
        partials = empty((groups, 2, width), np.float32) if op.affine else None
        inputs = packed(grad), packed(x), packed(weight), packed(mean), dense(rstd)
        launch(grid, block, out, partials, *inputs, *numbers)
        if partials is None:
            return out
        of_weight, of_bias = empty(op.features, np.float32), empty(op.features, np.float32)
        add_partials(partial_grid, _PARTIAL_BLOCK, of_weight, of_bias, partials, *partial_numbers)
        return out, of_weight, of_bias

    return run


def sample_launchers() -> Iterator[Launcher]:
    """The instantiations that need the most registers."""
    for width, dtype in ((8192, dtypes.float32), (8192, dtypes.bfloat16), (4095, dtypes.float16)):
        yield _forward_launcher(width, dtype, dtypes.float32)[0]
        yield _backward_launcher(width, dtype, dtypes.float32, affine=True)[0]
    yield kernel("norms.cu", "add_norm_partials")
