"""Tracks the rows of the logits through the views, copies and casts that rearrange them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distrt._backends.context import KernelContext
from distrt._core.dispatch.op import Op
from distrt._graph.program import Instruction
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.spec import Spec
from distrt._ops.conversion import Contiguous
from distrt._ops.shaping.axes import Permute
from distrt._ops.shaping.slices import ALL, NEW, PICK, Slice, SliceBackward, Window
from distrt._ops.shaping.views import Reshape

#: In place of a row's number, for a row of zeros that pads the gradient of a slice.
ZEROS = -1


class Rows(NamedTuple):
    """Says which row of the logits, or of their gradient, is at each position of a shard."""

    #: The rows' numbers, in the shard's shape but with a size of 1 for the classes.
    numbers: NDArray[np.int64]
    #: The dimension of the classes.
    dim: int


def op_of(instruction: Instruction) -> Op | None:
    return None if instruction.task.source is None else instruction.task.source[0]


def ctx_of(instruction: Instruction) -> KernelContext:
    assert instruction.task.source is not None
    return instruction.task.source[1]


def shard_shape(spec: Spec | None) -> tuple[int, ...]:
    assert spec is not None and spec.local_shape is not None
    return spec.local_shape


def only_rearranges(instruction: Instruction) -> bool:
    """Whether the result has the elements of the first operand, in any order and dtype."""
    task = instruction.task
    if task.source is None:
        return task.cast is not None
    return type(task.source[0]) in (Contiguous, Permute, Reshape)


def follow(instruction: Instruction, rows: Rows, dtype: DType) -> Rows | None:
    """The rows of the result, given those of the first operand, for logits computed in `dtype`.

    It is None unless the instruction keeps each row whole and loses no precision.
    """
    op, (_, *others) = op_of(instruction), instruction.arguments
    if instruction.writes or len(instruction.reads) > 1:
        return None
    if instruction.task.cast is not None:
        return rows if instruction.task.cast.dtype in (dtype, dtypes.widened(dtype)) else None
    if isinstance(op, Permute):
        return _permuted(rows, op.dims, ctx_of(instruction).shape)
    if isinstance(op, Reshape):
        ctx = ctx_of(instruction)
        return _reshaped(rows, shard_shape(ctx.operands[0]), ctx.shape)
    if type(op) is Slice:
        return _sliced(rows, op, ctx_of(instruction), others)
    if isinstance(op, SliceBackward) and others[0] is None:
        return _surrounded(rows, op.window, ctx_of(instruction), others[1:])
    return rows if only_rearranges(instruction) else None


def _without_classes(shape: Sequence[int], dim: int) -> tuple[int, ...]:
    return (*shape[:dim], 1, *shape[dim + 1 :])


def _permuted(rows: Rows, dims: Sequence[int | None], shape: Sequence[int]) -> Rows | None:
    if rows.dim not in dims:
        return None
    order = [dim for dim in dims if dim is not None]
    order += [dim for dim in range(rows.numbers.ndim) if dim not in order]
    dim = dims.index(rows.dim)
    return Rows(rows.numbers.transpose(order).reshape(_without_classes(shape, dim)), dim)


def _reshaped(rows: Rows, before: Sequence[int], after: Sequence[int]) -> Rows | None:
    wanted = math.prod(before[: rows.dim]), before[rows.dim]
    for dim, size in enumerate(after):
        if (math.prod(after[:dim]), size) == wanted:
            return Rows(rows.numbers.reshape(_without_classes(after, dim)), dim)
    return None


def _whole_dims(window: Window) -> dict[int, int]:
    """From each dimension that a slice keeps whole to its position in the slice."""
    dims = [n for n, entry in enumerate(window) if entry != NEW]
    positions = [n for n, entry in enumerate(window) if entry != PICK]
    return {dims.index(n): positions.index(n) for n, entry in enumerate(window) if entry == ALL}


def _sliced(rows: Rows, op: Slice, ctx: KernelContext, starts: Sequence[Any]) -> Rows | None:
    dim = _whole_dims(op.window).get(rows.dim)
    return None if dim is None else Rows(op.kernel(ctx, rows.numbers, *starts), dim)


def _surrounded(
    rows: Rows, window: Window, ctx: KernelContext, starts: Sequence[Any]
) -> Rows | None:
    whole, layout = _whole_dims(window), ctx.outputs[0].layout
    dim = next((dim for dim, position in whole.items() if position == rows.dim), None)
    if dim is None or any(layout.parts(cut) for cut in range(len(ctx.shape)) if cut not in whole):
        return None
    numbers = np.full(_without_classes(ctx.shape, dim), ZEROS)
    Slice(window=window).kernel(ctx, numbers, *starts)[...] = rows.numbers
    return Rows(numbers, dim)
