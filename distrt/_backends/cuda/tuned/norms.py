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
from distrt._backends.cuda.tuned.rows import DTYPES, WARP, Sharing, row_count, sharing
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.spec import Spec

#: About as many threads as a large GPU keeps at work in the backward kernel. More would only make
#: more shares of the parameters' gradients to write and add up.
_BACKWARD_THREADS = 65536
#: The block of `add_norm_shares`.
_SHARE_BLOCK = (16, 32)


def _forward_launcher(width: int, dtype: DType, parameters: DType) -> tuple[Launcher, Sharing]:
    shared = sharing(width, dtype, 32, ragged=False)
    types = f"{C_TYPES[dtype._numpy]}, {C_TYPES[parameters._numpy]}"
    return kernel("norms.cu", f"normalize<{types}, {shared.row}>"), shared


def _backward_launcher(
    width: int, dtype: DType, parameters: DType, affine: bool
) -> tuple[Launcher, Sharing]:
    shared = sharing(width, dtype, 16, ragged=False, fewest=WARP)
    types = f"{C_TYPES[dtype._numpy]}, {C_TYPES[parameters._numpy]}"
    name = f"normalize_backward<{types}, {shared.row}, {boolean(affine)}>"
    return kernel("norms.cu", name), shared


def _parameter_dtype(x: Spec, parameters: Sequence[Spec | None]) -> DType | None:
    """The one dtype that the parameters have, if the kernels take it."""
    found = {spec.dtype for spec in parameters if spec is not None} or {x.dtype}
    return found.pop() if len(found) == 1 and found <= set(DTYPES) else None


def _forward(op: Any, ctx: KernelContext, centers: bool) -> Kernel | None:
    spec, width = ctx.outputs[0], math.prod(op.features)
    rows, parameters = row_count(spec, width), _parameter_dtype(spec, ctx.operands[1:])
    if not rows or parameters is None:
        return None
    launch, shared = _forward_launcher(width, spec.dtype, parameters)
    grid, block = shared.grid(rows), shared.block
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
    launch, shared = _backward_launcher(width, spec.dtype, parameters, op.affine)
    add_shares = kernel("norms.cu", "add_norm_shares")
    groups = rows
    if op.affine:
        groups = min(divided_up(rows, 4), _BACKWARD_THREADS // shared.block[0])
    grid, block = shared.grid(groups), shared.block
    numbers = np.int64(groups), np.int64(rows), np.int32(width)
    share_grid = divided_up(2 * width, _SHARE_BLOCK[0])
    share_numbers = np.int32(groups), np.int32(width)
    empty, shape, dtype = ctx.xp.empty, ctx.shape, spec.dtype._numpy

    def run(grad: Array, x: Array, weight: Array | None, mean: Array | None, rstd: Array) -> Any:
        out = empty(shape, dtype)
        shares = empty((groups, 2, width), np.float32) if op.affine else None
        inputs = packed(grad), packed(x), packed(weight), packed(mean), dense(rstd)
        launch(grid, block, out, shares, *inputs, *numbers)
        if shares is None:
            return out
        of_weight, of_bias = empty(op.features, np.float32), empty(op.features, np.float32)
        add_shares(share_grid, _SHARE_BLOCK, of_weight, of_bias, shares, *share_numbers)
        return out, of_weight, of_bias

    return run


def examples() -> Iterator[Launcher]:
    """Those that need the most registers."""
    for width, dtype in ((8192, dtypes.float32), (8192, dtypes.bfloat16), (4095, dtypes.float16)):
        yield _forward_launcher(width, dtype, dtypes.float32)[0]
        yield _backward_launcher(width, dtype, dtypes.float32, affine=True)[0]
    yield kernel("norms.cu", "add_norm_shares")
