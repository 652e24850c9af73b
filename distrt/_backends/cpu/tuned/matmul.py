"""Large matrix products on the microkernels of `gemm`. Smaller ones go to BLAS.

With AVX-512 the tiles are as fast as OpenBLAS's best kernels. They also add the bias as they store
the result, and they run on the same threads as the kernels before and after them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from distrt._backends.base import Array, Kernel, Stage
from distrt._backends.context import KernelContext
from distrt._backends.cpu import tuned
from distrt._layout import dtypes

if TYPE_CHECKING:
    from distrt._backends.cpu.tuned.gemm.products import Product

#: The fewest multiplications, and the shortest side, with which the tiles keep up with BLAS.
_LEAST_WORK, _LEAST_SIDE = 1 << 23, 64
#: The float32 elements in a vector of AVX-512.
_LEAST_LANES = 16


def _suits(rows: int, inner: int, columns: int) -> bool:
    if rows * inner * columns < _LEAST_WORK or min(rows, inner, columns) < _LEAST_SIDE:
        return False
    # These imports load Numba, which a program with only small products does not need.
    from distrt._backends.cpu.tuned.simd import LANES

    return LANES >= _LEAST_LANES


@functools.lru_cache(maxsize=256)
def _product(
    sizes: tuple[int, ...], a_strides: tuple[int, int], b_strides: tuple[int, int]
) -> Product:
    from distrt._backends.cpu.tuned.gemm.memory import offsets
    from distrt._backends.cpu.tuned.gemm.products import Left, Out, Product, Right

    rows, inner, columns = sizes
    a = Left(offsets((rows, a_strides[0])), offsets((inner, a_strides[1])), 0)
    b = Right(offsets((inner, b_strides[0])), b_strides[1], 0)
    return Product(Out(offsets((rows, columns)), columns), a, b, groups=1)


def _in_memory(matrix: Array) -> tuple[Array, tuple[int, int]]:
    """The matrix's memory as a flat array, and its strides in elements, of which one is 1.

    A transpose or a slice of a dense matrix is not copied.
    """
    (height, width), flags = matrix.shape, matrix.flags
    if flags.aligned and flags.writeable:
        if flags.c_contiguous:
            return matrix.ravel(), (width, 1)
        if flags.f_contiguous:
            return matrix.T.ravel(), (1, height)
        if min(matrix.strides) == matrix.itemsize:
            down, across = (stride // matrix.itemsize for stride in matrix.strides)
            span = (height - 1) * down + (width - 1) * across + 1
            memory = np.lib.stride_tricks.as_strided(matrix, (span,), (matrix.itemsize,))
            return memory, (down, across)
    return matrix.copy().ravel(), (width, 1)


def multiply(a: Array, b: Array, bias: Array | None) -> Array:
    """`a @ b + bias` for float32 matrices that are not empty. `bias` is a contiguous row."""
    from distrt._backends.cpu.tuned.gemm.memory import empty

    sizes, out = (*a.shape, b.shape[1]), empty(len(a), b.shape[1])
    (a, a_strides), (b, b_strides) = _in_memory(a), _in_memory(b)
    _product(sizes, a_strides, b_strides)(out, a, b, bias)
    return out


def _wide(array: Array) -> Array:
    return array if array.dtype == np.float32 else tuned.cast(array, dtypes.float32)


def product(op: Any, ctx: KernelContext) -> Kernel | None:
    form = op.arrangement(ctx)
    *stack, rows, columns = form.stacked_shape
    if ctx.dtype != np.float32 or math.prod(stack) > 1 or not _suits(rows, form.inner, columns):
        return None

    def kernel(a: Array, b: Array, bias: Array | None) -> Array:
        a, b = form.matrices(_wide(a), _wide(b))
        if stack:
            a, b = a.reshape(rows, -1), b.reshape(-1, columns)
        row = None
        if bias is not None and form.takes_as_row(bias.shape):
            row, bias = bias.astype(np.float32).ravel(), None
        out = multiply(a, b, row).reshape(form.out_shape)
        if form.out_order:
            out = out.transpose(form.out_order)
        if bias is not None:
            out += _wide(bias)
        return out

    return kernel


def weight_gradient(stages: Sequence[Stage]) -> Kernel | None:
    """A weight's half-precision gradient and its cast to float32, as under autocast.

    The float32 product is rounded to half precision in place, which saves two copies. Building
    this kernel does not import Numba, so the planner can ask for it too.
    """
    gradient, widening = stages
    op, ctx, half = gradient.op, gradient.ctx, gradient.ctx.outputs[0].dtype
    if not (half._is_half and widening.ctx.outputs[0].dtype is dtypes.float32):
        return None
    if gradient.is_kept or not op.sums_over_rows(ctx):
        return None

    def kernel(operands: Sequence[Array], _: object) -> list[Array]:
        from distrt._backends.cpu.tuned.casts import round_in_place

        compute = tuned.kernel_for(op, ctx) or functools.partial(op.kernel, ctx)
        out = compute(*(tuned.cast(each, dtypes.float32) for each in operands[:2]), None)
        round_in_place(out, half)
        return [None, out]

    return kernel
