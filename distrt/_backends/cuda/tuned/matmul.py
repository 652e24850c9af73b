"""Matrix products on cuBLASLt.

A row-major matrix is the transpose of a column-major one, so `a @ b` is asked for as `b.T @ a.T`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from distrt._backends.base import Array, Backend, Kernel
from distrt._backends.cuda import copies, cublaslt
from distrt._backends.cuda.copies import packed
from distrt._backends.cuda.cublaslt import ALIGNMENT, Operand, Plan, Problem
from distrt._backends.cuda.switches import settings

if TYPE_CHECKING:
    from distrt._backends.context import KernelContext
    from distrt._layout.dtypes import DType

#: Tensor cores are several times slower on half-precision rows that are no multiple of this long.
_ROW_MULTIPLE = 8
#: Padded copies pay off once every side, and the product of the three, reach these sizes.
_PADDED_SIDE, _PADDED_WORK = 256, 1 << 30
#: How many memory layouts of its operands one kernel caches plans for.
_MOST_LAYOUTS = 16


class _Call(NamedTuple):
    """A single cuBLASLt call that computed the whole result, and the addresses that it read."""

    plan: Plan
    addresses: tuple[int, int, int]


def _operand(stack: Array) -> Operand | None:
    """The library's view of the transposes of a 3-d array's matrices, if it can read them."""
    count, rows, columns = stack.shape
    if stack.data.ptr % ALIGNMENT or any(stride % stack.itemsize for stride in stack.strides):
        return None
    step, down, across = (stride // stack.itemsize for stride in stack.strides)
    step = step if count > 1 else 0
    if step < 0:
        return None
    # The stride of a dimension of size 1 means nothing.
    if (columns == 1 or across == 1) and (rows == 1 or down >= columns):
        return Operand(False, down if rows > 1 else columns, step)
    if (rows == 1 or down == 1) and (columns == 1 or across >= rows):
        return Operand(True, across if columns > 1 else rows, step)
    return None


def _readable(stack: Array) -> tuple[Array, Operand]:
    if (operand := _operand(stack)) is None:
        stack = (stack[:1] if stack.strides[0] == 0 else stack).copy(order="C")
        operand = _operand(stack)
        assert operand is not None
    return stack, operand


def stacked(xp: Any, matrices: Array, batch: tuple[int, ...]) -> Array:
    """`matrices` with one batch dimension, of size 1 if the whole batch shares one matrix."""
    sides = matrices.shape[-2:]
    if math.prod(matrices.shape[:-2]) == 1:
        return matrices.reshape(1, *sides)
    if matrices.shape[:-2] != batch:
        matrices = xp.broadcast_to(matrices, batch + sides)
    return matrices.reshape(math.prod(batch), *sides)


def _padded(xp: Any, stack: Array, operand: Operand, rows: int, columns: int) -> Array:
    """One half-precision matrix, extended with zeros, in the same memory order."""
    if operand.is_transposed:
        turned = operand._replace(is_transposed=False)
        return _padded(xp, stack.swapaxes(1, 2), turned, columns, rows).swapaxes(1, 2)
    _, height, width = stack.shape
    if (height, width) == (rows, columns):
        return stack
    larger = xp.empty((1, rows, columns), stack.dtype)
    copies.assign(xp, larger[:, :height, :width], stack)
    bits = larger.view(np.uint16)
    bits[:, height:] = 0
    bits[:, :height, width:] = 0
    return larger


def _padded_sides(problem: Problem) -> tuple[int, int, int]:
    """The rows, inner size and columns to compute with. Only the length of a stored row counts."""
    rows, inner, columns = sides = problem.n, problem.k, problem.m
    is_large = min(sides) >= _PADDED_SIDE and math.prod(sides) >= _PADDED_WORK
    if not (is_large and problem.batch == 1 and problem.dtype in ("float16", "bfloat16")):
        return sides
    if problem.b.is_transposed:
        rows += -rows % _ROW_MULTIPLE
    if problem.a.is_transposed or not problem.b.is_transposed:
        inner += -inner % _ROW_MULTIPLE
    return rows, inner, columns + -columns % _ROW_MULTIPLE


def needs_padding(problem: Problem) -> bool:
    return _padded_sides(problem) != (problem.n, problem.k, problem.m)


def described(a: Array, b: Array, batch: int, has_bias: bool) -> tuple[Array, Array, Problem]:
    """The 3-d operands of `a @ b`, copied if the library could not read them, and the problem."""
    (a, of_a), (b, of_b) = _readable(a), _readable(b)
    (_, rows, inner), columns, dtype = a.shape, b.shape[2], a.dtype.name
    tf32 = dtype == "float32" and settings.matmul_tf32
    return a, b, Problem(dtype, batch, columns, rows, inner, of_b, of_a, has_bias, tf32)


def _multiply(
    backend: Backend, a: Array, b: Array, out: Array, bias: Array | None = None, adds: bool = False
) -> _Call | None:
    """`out = a @ b + bias`, or with `adds` `out += a @ b`, for 3-d arrays that are not empty.

    `out` is packed, and `bias` is a packed vector with one element per column.
    """
    xp = backend.xp
    a, b, problem = described(a, b, out.shape[0], bias is not None)
    _, rows, columns = out.shape

    if not adds and needs_padding(problem):
        sides = _padded_sides(problem)
        a, b = _padded(xp, a, problem.b, *sides[:2]), _padded(xp, b, problem.a, *sides[1:])
        if bias is not None:
            bias = _padded(xp, bias.reshape(1, 1, -1), Operand(False, columns, 0), 1, sides[2])
        is_same = sides[::2] == (rows, columns)
        larger = out if is_same else xp.empty((1, *sides[::2]), out.dtype)
        _multiply(backend, a, b, larger, bias)
        if not is_same:
            copies.assign(xp, out, larger[:, :rows, :columns])
        return None

    library = cublaslt.library(backend.device.index or 0)
    plan = library.plan(problem) if library else None
    addresses = a.data.ptr, b.data.ptr, 0 if bias is None else bias.data.ptr
    addend = out.data.ptr if adds else 0
    if plan and plan.launch(xp, addresses[1], addresses[0], out.data.ptr, addresses[2], addend):
        return _Call(plan, addresses)
    if bias is not None:
        out[...] = bias
        _multiply(backend, a, b, out, adds=True)
    else:
        # CuPy's own product is right for stacks only in float32 and float64.
        wide = np.float32 if out.itemsize < 4 else out.dtype
        product = xp.matmul(a.astype(wide, copy=False), b.astype(wide, copy=False))
        out[...] = product + out.astype(wide, copy=False) if adds else product
    return None


def matmul(backend: Backend, a: Array, b: Array, out: Array | None) -> Array:
    """`Backend.matmul`."""
    xp = backend.xp
    if a.dtype != b.dtype or a.dtype.name not in cublaslt.DATA_TYPES:
        return xp.matmul(a, b, out=out)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if out is None:
        out = xp.empty(shape, a.dtype)
    fits = out.flags.c_contiguous and out.dtype == a.dtype and not out.data.ptr % ALIGNMENT
    result = out if fits else xp.empty(shape, a.dtype)
    if out.size and a.size:
        a, b = stacked(xp, a, batch), stacked(xp, b, batch)
        _multiply(backend, a, b, result.reshape(-1, *shape[-2:]))
    else:
        result.fill(0)
    if not fits:
        out[...] = result
    return out


def product(op: Any, ctx: KernelContext) -> Kernel | None:
    backend, xp, dtype = ctx.backend, ctx.xp, ctx.outputs[0].dtype._numpy
    if dtype.name not in cublaslt.DATA_TYPES:
        return None
    form = op.arrangement(ctx)
    batch, (rows, columns) = form.stacked_shape[:-2], form.stacked_shape[-2:]
    # Many small outer products are elementwise work.
    if form.inner == 1 and math.prod(batch) > 1:
        return None
    shape, order = form.out_shape, form.out_order
    flat_shape = math.prod(batch), rows, columns
    # Replicas may hold equal values in different memory orders, which would round differently.
    has_replicas = ctx.has_replicas
    plans: dict[object, Plan] = {}

    def arrange_and_run(a: Array, b: Array, bias: Array | None, out: Array) -> _Call | None:
        if has_replicas:
            a, b = packed(a), packed(b)
        adds = bias is not None and not (form.inner and form.takes_as_row(bias.shape))
        if adds:
            (out if order is None else out.transpose(order))[...] = bias
        if not form.inner:
            if not adds:
                out.fill(0)
            return None
        a, b = (stacked(xp, each, batch) for each in form.matrices(a, b))
        row = None if adds or bias is None else packed(bias)
        call = _multiply(backend, a, b, out.reshape(flat_shape), row, adds)
        return None if adds else call

    def run(a: Array, b: Array, bias: Array | None) -> Array:
        out = xp.empty(shape, dtype)
        left, right = (b.data.ptr, a.data.ptr) if form.is_swapped else (a.data.ptr, b.data.ptr)
        added, steps = (0, None) if bias is None else (bias.data.ptr, bias.strides)
        key = a.strides, b.strides, steps, (left | right | added) % ALIGNMENT, settings.matmul_tf32
        plan = plans.get(key)
        if plan is None or not plan.launch(xp, right, left, out.data.ptr, added):
            call = arrange_and_run(a, b, bias, out)
            # If nothing was copied, operands with these strides need no arranging at all.
            if call and call.addresses == (left, right, added):
                if len(plans) >= _MOST_LAYOUTS:
                    plans.clear()
                plans[key] = call.plan
        return out if order is None else out.transpose(order)

    return run


def is_one_matrix(op: Any, ctx: KernelContext) -> bool:
    """Whether a product is one row-major matrix, and its bias, if it has one, is a row."""
    form, bias = op.arrangement(ctx), ctx.operands[2]
    *stack, rows, columns = form.stacked_shape
    return (
        ctx.dtype == np.float32
        and math.prod(stack) == 1
        and rows * columns * form.inner > 0
        and form.out_order is None
        and (bias is None or form.takes_as_row(bias.local_shape))
    )


def batched(op: Any, ctx: KernelContext, dtype: DType) -> Kernel | None:
    """`Backend.batched_product`, as one strided batch."""
    if not is_one_matrix(op, ctx):
        return None
    xp, form = ctx.xp, op.arrangement(ctx)

    def run(*products: Sequence[Array]) -> list[Array] | None:
        steps = [_step(column) for column in zip(*products, strict=True)]
        a, b, bias = products[0]
        a, b = (stacked(xp, each, ()) for each in form.matrices(a, b))
        a, b, problem = described(a, b, 1, bias is not None)
        library = cublaslt.library(ctx.backend.device.index or 0)
        if library is None or None in steps or needs_padding(problem):
            return None
        left, right = (1, 0) if form.is_swapped else (0, 1)
        read = {left: a, right: b, 2: packed(bias)}
        # Of arrays that lie one after another, only the first would have been copied.
        if any(steps[n] and read[n].data.ptr != products[0][n].data.ptr for n in read):
            return None
        plan = library.plan(
            problem._replace(
                batch=len(products),
                a=problem.a._replace(step=steps[right] or 0),
                b=problem.b._replace(step=steps[left] or 0),
                out_dtype=dtype._numpy.name,
                bias_step=steps[2] or 0,
            )
        )
        if plan is None:
            return None
        out = xp.empty((len(products), *ctx.shape), dtype._numpy)
        addresses = [0 if each is None else each.data.ptr for each in (b, a, out, read[2])]
        return [out[n] for n in range(len(products))] if plan.launch(xp, *addresses) else None

    return run


def _step(arrays: Sequence[Array]) -> int | None:
    """The elements from one array to the next, if they are one array or lie one after another."""
    first = arrays[0]
    if all(each is first for each in arrays):
        return 0
    is_stack = all(
        each.flags.c_contiguous and each.data.ptr == first.data.ptr + n * first.nbytes
        for n, each in enumerate(arrays)
    )
    return first.size if is_stack else None
