"""`grouped_mm`: one matrix product for each group of rows, as in a mixture of experts.

`offs` holds the end of each group along one dimension, and is whole on every rank. No shape depends
on its values, so a Graph replays with other groups. The kernels read it on the host.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Op, Result
from distrt._core.tensor import Tensor
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.rule import EITHER, Rule
from distrt._layout.sbp import Sbp
from distrt._layout.spec import Spec
from distrt._ops.arguments import tensor_argument
from distrt._ops.offsets import CheckOffsets, checked_offsets
from distrt._ops.products.matrices import Bmm


class GroupedMmOffsets(CheckOffsets):
    name = "grouped_mm"


class GroupedMmRows(Op):
    """Each group of the rows of `a` times its own matrix of `b`. Rows in no group give zeros.

    A rank that holds only some of the matrices leaves the other groups zero: a partial sum.
    """

    waits_for_device = True

    # `_multiply` widens half precision, one group at a time.
    computes = False

    def infer(self, a: Spec, b: Spec, offs: Spec) -> Result:
        return Result((a.shape[0], b.shape[2]), a.dtype)

    def rule(self, a: Spec, b: Spec, offs: Spec) -> Rule:
        return Rule.parse("mk,gkn,_->mn", linear=EITHER)

    def kernel(self, ctx: KernelContext, a: Array, b: Array, offs: Array) -> Array:
        out = ctx.xp.zeros(ctx.shape, a.dtype)
        for group, rows in _held_groups(ctx, offs, ctx.held(1, 0), ctx.held(0, 0)):
            _multiply(ctx, a[rows], b[group], out[rows])
        return out

    def grad_a(self, grad: Tensor, b: Tensor, offs: Tensor) -> Tensor:
        return apply(GroupedMmRows, grad, b.mT, offs)

    def grad_b(self, grad: Tensor, a: Tensor, offs: Tensor, specs: Sequence[Spec]) -> Tensor:
        return apply(GroupedMmInner, a.T, grad, offs, sbp=specs[1].layout.sbp)


class GroupedMmInner(Op):
    """A stack with one matrix for each group: that group's columns of `a` times its rows of `b`."""

    waits_for_device = True
    computes = False
    #: The sbp that the result should have, if that costs no transfer.
    sbp: tuple[Sbp, ...]

    def infer(self, a: Spec, b: Spec, offs: Spec) -> Result:
        return Result((offs.shape[0], a.shape[0], b.shape[1]), a.dtype)

    def rule(self, a: Spec, b: Spec, offs: Spec) -> Rule:
        return Rule.parse("mk,kn,_->gmn", linear=EITHER, prefer=self.sbp)

    def kernel(self, ctx: KernelContext, a: Array, b: Array, offs: Array) -> Array:
        out = ctx.xp.zeros(ctx.shape, a.dtype)
        for group, inner in _held_groups(ctx, offs, ctx.box[0], ctx.held(1, 0)):
            _multiply(ctx, a[:, inner], b[inner], out[group])
        return out

    def grad_a(self, grad: Tensor, b: Tensor, offs: Tensor) -> Tensor:
        transposed: Tensor = apply(GroupedMmRows, b, grad.mT, offs)
        return transposed.T

    def grad_b(self, grad: Tensor, a: Tensor, offs: Tensor) -> Tensor:
        return apply(GroupedMmRows, a.T, grad, offs)


class GroupedMmBatch(Bmm):
    """Groups of one size. As in PyTorch, autocast leaves every form of `grouped_mm` alone."""

    autocast = None


def _held_groups(
    ctx: KernelContext, offs: Array, groups: range, held: range
) -> Iterator[tuple[int, slice]]:
    """Each of `groups` that overlaps the indices `held`, and that overlap, in local indices."""
    edges = [0, *ctx.backend.to_host(offs).tolist()]
    for number, group in enumerate(groups):
        start, stop = max(edges[group], held.start), min(edges[group + 1], held.stop)
        if start < stop:
            yield number, slice(start - held.start, stop - held.start)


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
        return apply(GroupedMmRows, a, b, offs)
    if a.ndim == 2:
        return apply(GroupedMmInner, a, b, offs, sbp=())
    transposed: Tensor = apply(GroupedMmRows, b.T, a.mT, offs)
    return transposed.T.contiguous()
