"""`grouped_mm`: one matrix product for each group of rows, as in a mixture of experts.

`offs` holds the end of each group along one dimension, and is whole on every rank. No shape depends
on its values, so a Graph replays with other groups. The kernels read it on the host.

If the matrices are split by group they stay where they are, as do their gradients, and the rows are
routed to them: see `_layout/routing.py`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Op, Result
from distrt._core.tensor import Tensor
from distrt._core.tensor.mutation import as_stored
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.routing import Routing
from distrt._layout.rule import EITHER, Rule
from distrt._layout.sbp import Sbp, split
from distrt._layout.spec import Spec
from distrt._ops.arguments import tensor_argument
from distrt._ops.offsets import CheckOffsets, checked_offsets
from distrt._ops.products.matrices import Bmm


class GroupedMmOffsets(CheckOffsets):
    name = "grouped_mm"


class GroupedMmRows(Op):
    """Each group of the rows of `a` times its own matrix of `b`. Rows in no group give zeros."""

    waits_for_device = True

    # `_multiply` widens half precision, one group at a time.
    computes = False

    def infer(self, a: Spec, b: Spec, offs: Spec) -> Result:
        return Result((a.shape[0], b.shape[2]), a.dtype)

    def rule(self, a: Spec, b: Spec, offs: Spec) -> Rule:
        return Rule.parse("mk,_kn,_->mn", linear=EITHER)

    def routing(self, a: Spec, b: Spec, offs: Spec) -> Routing:
        return Routing(b.layout.sbp, table=1, dispatched=(0,), combines=True, has_offsets=True)

    def kernel(self, ctx: KernelContext, a: Array, b: Array, offs: Array) -> Array:
        out = ctx.xp.zeros(ctx.shape, a.dtype)
        for group, rows in _held_groups(ctx, offs, ctx.held(0, 0)):
            _multiply(ctx, a[rows], b[group], out[rows])
        return out

    def grad_a(self, grad: Tensor, b: Tensor, offs: Tensor) -> Tensor:
        return apply(GroupedMmRows, grad, b.mT, offs)

    def grad_b(self, grad: Tensor, a: Tensor, offs: Tensor, specs: Sequence[Spec]) -> Tensor:
        return apply(GroupedMmInner, a, grad, offs, sbp=specs[1].layout.sbp)


class GroupedMmInner(Op):
    """A stack with one matrix for each group: its rows of `a`, transposed, times those of `b`."""

    waits_for_device = True
    computes = False
    #: The sbp of the stack whose gradient this is, or empty.
    sbp: tuple[Sbp, ...]

    def infer(self, a: Spec, b: Spec, offs: Spec) -> Result:
        return Result((offs.shape[0], a.shape[1], b.shape[1]), a.dtype)

    def rule(self, a: Spec, b: Spec, offs: Spec) -> Rule:
        return Rule.parse("km,kn,_->_mn", linear=EITHER, prefer=self.sbp)

    def routing(self, a: Spec, b: Spec, offs: Spec) -> Routing:
        return Routing(self.sbp, table=None, dispatched=(0, 1), combines=False, has_offsets=True)

    def kernel(self, ctx: KernelContext, a: Array, b: Array, offs: Array) -> Array:
        out = ctx.xp.zeros(ctx.shape, a.dtype)
        for group, inner in _held_groups(ctx, offs, ctx.held(1, 0)):
            _multiply(ctx, a[inner].T, b[inner], out[group])
        return out

    def grad_a(self, grad: Tensor, b: Tensor, offs: Tensor) -> Tensor:
        return apply(GroupedMmRows, b, grad.mT, offs)

    def grad_b(self, grad: Tensor, a: Tensor, offs: Tensor) -> Tensor:
        return apply(GroupedMmRows, a, grad, offs)


class GroupedMmBatch(Bmm):
    """Groups of one size. As in PyTorch, autocast leaves every form of `grouped_mm` alone."""

    autocast = None


def _held_groups(ctx: KernelContext, offs: Array, held: range) -> Iterator[tuple[int, slice]]:
    """Each group that overlaps the rows `held`, and that overlap, in local indices."""
    edges = [0, *ctx.backend.to_host(offs).tolist()]
    for group, (first, end) in enumerate(itertools.pairwise(edges)):
        start, stop = max(first, held.start), min(end, held.stop)
        if start < stop:
            yield group, slice(start - held.start, stop - held.start)


def _multiply(ctx: KernelContext, a: Array, b: Array, out: Array) -> None:
    backend, dtype = ctx.backend, ctx.outputs[0].dtype
    if backend.on_host and dtype._is_half:
        wide = backend.cast(a, dtypes.float32) @ backend.cast(b, dtypes.float32)
        out[...] = backend.cast(wide, dtype)
    else:
        backend.matmul(a, b, out)


def _group_ends(offs: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    if offs is None:
        raise RuntimeError("grouped_mm: a 2-d operand needs offs, the end of each of its groups.")
    if tensor_argument("grouped_mm", offs, "offs").dtype is not dtypes.int32 or offs.ndim != 1:
        raise RuntimeError(f"grouped_mm: offs must be a vector of int32, not {offs._spec}.")
    for stack in (a, b):
        if stack.ndim == 3 and len(stack) != len(offs):
            raise RuntimeError(
                f"grouped_mm: offs has {len(offs)} groups, but there are {len(stack)} matrices."
            )
    length = b.shape[1] if a.ndim == 3 else a.shape[0 if b.ndim == 3 else 1]
    return checked_offsets(GroupedMmOffsets, offs, length)


def _left_in_place(stack: Tensor) -> Tensor:
    """`stack`, which ZeRO-3 does not gather if its shards are whole groups."""
    axis = stack._spec.gather_axis
    if axis is None or stack._spec.layout.sbp[axis] is not split(0):
        return stack
    stored = as_stored(stack)
    stored._node, stored._output = stack._node, stack._output
    return stored


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: DType | None = None,
) -> Tensor:
    """One matrix product for each of G groups. The int32 vector `offs` holds where each one ends.

    | `mat_a`   | `mat_b`   | `offs` divides | Result    |
    |-----------|-----------|----------------|-----------|
    | (M, K)    | (G, K, N) | M              | (M, N)    |
    | (G, M, K) | (K, N)    | N              | (M, N)    |
    | (M, K)    | (K, N)    | K              | (G, M, N) |
    | (G, M, K) | (G, K, N) | must be None   | (G, M, N) |

    A group may be empty. What lies beyond the last offset is not read, and its results and
    gradients are zero.

    If the only 3-d operand is split by group, it never moves, and neither does its gradient. Each
    row travels to its group's rank and back, and the result is split along what `offs` divides.

    >>> weights, offs = flow.tensor([[[2.0]], [[3.0]]]), flow.tensor([1, 3], dtype=flow.int32)
    >>> flow.nn.functional.grouped_mm(flow.ones(4, 1), weights, offs=offs).tolist()
    [[2.0], [3.0], [3.0], [0.0]]
    """
    op = "grouped_mm"
    a, b = tensor_argument(op, mat_a, "mat_a"), tensor_argument(op, mat_b, "mat_b")
    if bias is not None:
        raise NotImplementedError(f"{op}: bias is not supported. Add it to the result.")
    if not {a.ndim, b.ndim} <= {2, 3} or a.shape[-1] != b.shape[-2]:
        raise RuntimeError(
            f"{op}: the shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied. Each "
            "needs 2 or 3 dimensions, and mat_a as many columns as mat_b has rows."
        )
    if not a.is_floating_point() or b.dtype is not a.dtype or out_dtype not in (None, a.dtype):
        raise RuntimeError(
            f"{op}: mat_a, mat_b and the result must have one floating point dtype, not "
            f"{a.dtype}, {b.dtype} and {out_dtype or a.dtype}."
        )
    if a.ndim == b.ndim == 3:
        if offs is not None:
            raise RuntimeError(f"{op}: two 3-d operands take no offs.")
        return apply(GroupedMmBatch, a, b, None)
    offs = _group_ends(offs, a, b)
    if b.ndim == 3:
        return apply(GroupedMmRows, a, _left_in_place(b), offs)
    if a.ndim == 2:
        return apply(GroupedMmInner, a.T, b, offs, sbp=())
    transposed: Tensor = apply(GroupedMmRows, b.T, _left_in_place(a.mT), offs)
    return transposed.T.contiguous()
