"""Softmax, its logarithm and cross-entropy, and their gradients.

Softmax along a split dimension is built from other ops. The kernels of cross-entropy take class
weights or label smoothing, and leave the two together to the plain formula.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from distrt._backends.base import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.cuda.arrays import C_TYPES
from distrt._backends.cuda.compiler import Launcher, boolean, kernel
from distrt._backends.cuda.copies import dense, packed
from distrt._backends.cuda.tuned.rows import RowLayout, row_count, row_layout
from distrt._layout import dtypes
from distrt._layout.dtypes import DType


def _launcher(
    variant: str, width: int, dtype: DType, with_gradient: bool = False
) -> tuple[Launcher, RowLayout]:
    name = variant.removeprefix("log_")
    layout = row_layout(width, dtype, 16 if name == "softmax_backward" else 32, ragged=True)
    parameters = [C_TYPES[dtype._numpy], layout.row]
    if name.startswith("softmax"):
        parameters.append(boolean(name != variant))
    elif name == "cross_entropy":
        parameters.append(boolean(with_gradient))
    return kernel("softmax.cu", f"{name}<{', '.join(parameters)}>"), layout


class _Along:
    """Launches a row kernel on shards that are transposed to have the op's dimension last."""

    def __init__(self, variant: str, op: Any, ctx: KernelContext, operand: int) -> None:
        spec = ctx.operands[operand]
        assert spec is not None and spec.local_shape is not None
        width, last = spec.local_shape[op.dim], spec.ndim - 1
        rows = row_count(spec, width)
        self.is_possible = rows > 0
        if not self.is_possible:
            return
        with_gradient = getattr(op, "with_gradient", False)
        self._launch, layout = _launcher(variant, width, spec.dtype, with_gradient)
        self._grid, self._block = layout.grid(rows), layout.block
        self._sizes = np.int64(rows), np.int32(width)
        self._moves = op.dim != last
        self._order = (*range(op.dim), *range(op.dim + 1, spec.ndim), op.dim)
        self._inverse = (*range(op.dim), last, *range(op.dim, last))
        self._shape = tuple(spec.local_shape[dim] for dim in self._order)
        self._empty, self._dtype = ctx.xp.empty, spec.dtype._numpy

    def rows(self, array: Array) -> Array:
        return packed(array.transpose(self._order) if self._moves else array)

    def restored(self, rows: Array) -> Array:
        """The inverse of `rows`."""
        return rows.transpose(self._inverse) if self._moves else rows

    def launch(self, *arguments: Any) -> None:
        self._launch(self._grid, self._block, *arguments, *self._sizes)

    def mapped(self, *arguments: Any) -> Array:
        """The result of a kernel that writes a shard like the operand's."""
        out = self._empty(self._shape, self._dtype)
        self.launch(out, *arguments)
        return self.restored(out)


class _Loss(_Along):
    """A kernel of cross-entropy. `operand` is the logits, which the labels and weights follow."""

    def __init__(self, variant: str, op: Any, ctx: KernelContext, operand: int) -> None:
        super().__init__(variant, op, ctx, operand)
        self.is_possible &= ctx.operands[operand + 2] is None or not op.smoothing
        held, count = op.classes(ctx, operand)
        ignored = op.ignore_index if 0 <= op.ignore_index < count else -1
        self._numbers = *map(np.int64, (ignored, held.start, count)), np.float32(op.smoothing)

    def target(self, labels: Array, weight: Array | None) -> tuple[Any, ...]:
        """The kernel's arguments that describe the samples' targets."""
        return dense(labels.astype(np.int64, copy=False)), packed(weight), *self._numbers


def _dtypes(ctx: KernelContext) -> list[DType]:
    return [spec.dtype for spec in ctx.operands if spec is not None]


def _softmax(variant: str, op: Any, ctx: KernelContext) -> Kernel | None:
    """Forward from the input, or backward from the gradient and the result."""
    along = _Along(variant, op, ctx, 0)
    if not along.is_possible or len(set(_dtypes(ctx))) > 1:
        return None
    return lambda *arrays: along.mapped(*map(along.rows, arrays))


softmax = functools.partial(_softmax, "softmax")
log_softmax = functools.partial(_softmax, "log_softmax")
softmax_backward = functools.partial(_softmax, "softmax_backward")
log_softmax_backward = functools.partial(_softmax, "log_softmax_backward")


def cross_entropy(op: Any, ctx: KernelContext) -> Kernel | None:
    loss = _Loss("cross_entropy", op, ctx, 0)

    def run(x: Array, labels: Array, weight: Array | None) -> list[Array]:
        outputs, rows = [ctx.xp.empty(ctx.shape, np.float32) for _ in range(3)], loss.rows(x)
        loss.launch(*outputs, rows, *loss.target(labels, weight))
        return [*outputs, loss.restored(rows)] if op.with_gradient else outputs

    return run if loss.is_possible else None


def cross_entropy_blocks(op: Any, ctx: KernelContext) -> Kernel | None:
    loss = _Loss("cross_entropy_blocks", op, ctx, 0)

    def run(x: Array, labels: Array, weight: Array | None) -> list[Array]:
        outputs = [ctx.xp.empty(ctx.shape, np.float32) for _ in range(4)]
        loss.launch(*outputs, loss.rows(x), *loss.target(labels, weight))
        return outputs

    return run if loss.is_possible and ctx.shape[op.dim] == 1 else None


def cross_entropy_backward(op: Any, ctx: KernelContext) -> Kernel | None:
    loss = _Loss("cross_entropy_backward", op, ctx, 1)

    def run(
        grad: Array, x: Array, labels: Array, weight: Array | None, peak: Array, total: Array
    ) -> Array:
        # The gradient of a sum or a mean is one number, broadcast.
        grads = (dense(grad), np.int32(1)) if any(grad.strides) else (grad, np.int32(0))
        target = loss.target(labels, weight)
        return loss.mapped(*grads, dense(peak), dense(total), loss.rows(x), *target)

    return run if loss.is_possible and _dtypes(ctx)[0] is dtypes.float32 else None


def sample_launchers() -> Iterator[Launcher]:
    losses = "cross_entropy", "cross_entropy_blocks", "cross_entropy_backward"
    for name in ("softmax", "log_softmax", "softmax_backward", "log_softmax_backward", *losses):
        yield _launcher(name, 50257, dtypes.float32 if "log" in name else dtypes.bfloat16)[0]
    yield _launcher("cross_entropy", 50257, dtypes.bfloat16, with_gradient=True)[0]
