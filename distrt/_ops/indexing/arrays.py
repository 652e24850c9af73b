"""Indexing with integer tensors, which index consecutive dimensions and broadcast together."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.autograd.tape import Gradients
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Bounds, Number, Op, Result
from distrt._core.state import state
from distrt._core.tensor import Tensor
from distrt._layout import dtypes
from distrt._layout.routing import Routing
from distrt._layout.rule import FIRST, Rule
from distrt._layout.spec import Spec
from distrt._ops.arguments import (
    OutOfBoundsError,
    broadcast_shape,
    integers,
    normalize_dim,
    tensor_argument,
)
from distrt._ops.indexing.kernels import store, take
from distrt._ops.shaping.joining import with_ndim
from distrt._ops.shaping.parts import Put, put, put_, scatter_rule

#: The fixed cost of routing, expressed in bytes.
_ROUTING_OVERHEAD = 1 << 15


def index_bounds(operand: int, dim: int, size: int, *, wraps: bool) -> Bounds:
    message = f"index {{}} is out of bounds for dimension {dim} with size {size}."
    return Bounds(operand, range(-size if wraps else 0, size), message, error=OutOfBoundsError)


def indexed_shape(op: str, x: Spec, dim: int, indices: Sequence[Spec]) -> tuple[int, ...]:
    try:
        picked = broadcast_shape(op, *[index.shape for index in indices])
    except RuntimeError as error:
        raise IndexError(f"{error} Index tensors must broadcast together.") from None
    return (*x.shape[:dim], *picked, *x.shape[dim + len(indices) :])


def _factors(
    x: Spec, dim: int, indices: Sequence[Spec]
) -> tuple[list[Hashable], list[list[Hashable]]]:
    """The factors of `x[indices]` and of each index. Those of `x` are its dimensions."""
    each: list[list[Hashable]] = [list(range(-index.ndim, 0)) for index in indices]
    return [*range(dim), *max(each, key=len), *range(dim + len(indices), x.ndim)], each


def _pays_to_route(x: Spec, dim: int, indices: Sequence[Spec], *, may_move_x: bool) -> bool:
    """Whether one vector indexes the rows of `x`, and sending only those is the cheapest way.

    Without routing, every rank handles all the indexed rows. If the index is split, every rank may
    handle all of `x` instead, which is cheaper for a small table.
    """
    parts = x.layout.parts(0)
    if dim or not parts or [index.ndim for index in indices] != [1]:
        return False
    (index,) = indices
    rows = index.numel * math.prod(x.shape[1:]) * x.dtype.itemsize
    otherwise = min(rows, x.nbytes) if may_move_x and index.layout.parts(0) else rows
    # As in the solver, an axis of one rank counts as two.
    share = rows / math.prod(max(size, 2) for size in parts)
    return x.numel > 0 and share + index.nbytes + _ROUTING_OVERHEAD < otherwise


def _is_split_with(part: Spec, x: Spec) -> bool:
    """Whether a mesh axis splits the rows of both. If none does, no row has to be dispatched."""
    return any(a._dim == b._dim == 0 for a, b in zip(part.layout.sbp, x.layout.sbp, strict=True))


class UnsafeIndex(Op):
    """`x[indices]` without a bounds check, like PyTorch's `_unsafe_index`."""

    computes = False
    dim: int
    may_route: bool = False

    def infer(self, x: Spec, *indices: Spec) -> Result:
        return Result(indexed_shape(self.name, x, self.dim, indices), x.dtype)

    def rule(self, x: Spec, *indices: Spec) -> Rule:
        result, each = _factors(x, self.dim, indices)
        return Rule([range(x.ndim), *each], [result], linear=FIRST)

    def routing(self, x: Spec, *indices: Spec) -> Routing | None:
        if not (self.may_route and _pays_to_route(x, self.dim, indices, may_move_x=True)):
            return None
        return Routing(x.layout.sbp, table=0, dispatched=(), combines=True)

    def kernel(self, ctx: KernelContext, x: Array, *indices: Array) -> Array:
        return take(ctx, x, self.dim, indices)

    def grads(self, grad: Tensor, indices: Sequence[Tensor], specs: Sequence[Spec]) -> Gradients:
        total = apply(IndexBackward, grad, *indices, dim=self.dim, like=specs[0])
        return [total, *[None] * len(indices)]


def indexed(op_type: type[UnsafeIndex], x: Tensor, indices: Sequence[Tensor], dim: int) -> Tensor:
    """`x[indices]`. Where implicit transfers are forbidden it does not route, since it need not."""
    return apply(op_type, x, *indices, dim=dim, may_route=not state.forbids_implicit)


class Index(UnsafeIndex):
    #: Whether a negative index counts from the end.
    wraps: ClassVar[bool] = True

    def bounds(self, x: Spec, *indices: Spec) -> Sequence[Bounds]:
        return [
            index_bounds(1 + number, dim, x.shape[dim], wraps=self.wraps)
            for number, dim in enumerate(range(self.dim, self.dim + len(indices)))
        ]


class IndexSelect(Index):
    wraps = False


class IndexBackward(Op):
    """Zeros with the shape of `like`, plus `part` at the indices. Half precision gives float32."""

    dim: int
    like: Spec

    def infer(self, part: Spec, *indices: Spec) -> Result:
        return Result(self.like.shape, dtypes.widened(part.dtype))

    def rule(self, part: Spec, *indices: Spec) -> Rule:
        result, each = _factors(self.like, self.dim, indices)
        return scatter_rule([result, *each], self.like)

    def routing(self, part: Spec, *indices: Spec) -> Routing | None:
        x = self.like
        if not (_pays_to_route(x, self.dim, indices, may_move_x=True) and _is_split_with(part, x)):
            return None
        return Routing(x.layout.sbp, table=None, dispatched=(0,), combines=False)

    def kernel(self, ctx: KernelContext, part: Array, *indices: Array) -> Array:
        zeros = ctx.xp.zeros(ctx.shape, ctx.dtype)
        return store(ctx, zeros, self.dim, indices, part, adds=True)

    def grads(self, grad: Tensor, indices: Sequence[Tensor]) -> Gradients:
        return [indexed(UnsafeIndex, grad, indices, self.dim), *[None] * len(indices)]


class UnsafeIndexPut(Put):
    """`x[indices] = value` without a bounds check."""

    adds: ClassVar[bool] = False
    dim: int

    def rule(self, x: Spec, value: Spec, *indices: Spec) -> Rule:
        # Every rank sees all the indices, and so agrees on which of two writes comes last.
        part = [f if f in range(x.ndim) else None for f in _factors(x, self.dim, indices)[0]]
        whole = [[None] * index.ndim for index in indices]
        operands = [range(x.ndim), part[len(part) - value.ndim :], *whole]
        return Rule(operands, [range(x.ndim)], linear=self.linear(value))

    def routing(self, x: Spec, value: Spec, *indices: Spec) -> Routing | None:
        if not (
            _pays_to_route(x, self.dim, indices, may_move_x=False)
            and value.shape == indexed_shape(self.name, x, self.dim, indices)
            and _is_split_with(value, x)
        ):
            return None
        return Routing(x.layout.sbp, table=0, dispatched=(1,), combines=False)

    def kernel(self, ctx: KernelContext, x: Array, value: Array, *indices: Array) -> Array:
        return store(ctx, self.target(x), self.dim, indices, value, adds=self.adds)

    def grads(self, grad: Tensor, indices: Sequence[Tensor], needs: Sequence[bool]) -> Gradients:
        cleared = needs[0] and not self.adds
        return [
            put(UnsafeIndexPut, grad, 0, *indices, dim=self.dim) if cleared else grad,
            indexed(UnsafeIndex, grad, indices, self.dim) if needs[1] else None,
            *[None] * len(indices),
        ]


class IndexPut(UnsafeIndexPut):
    waits_for_device = True
    wraps: ClassVar[bool] = True

    def bounds(self, x: Spec, value: Spec, *indices: Spec) -> Sequence[Bounds]:
        return [
            index_bounds(2 + number, dim, x.shape[dim], wraps=self.wraps)
            for number, dim in enumerate(range(self.dim, self.dim + len(indices)))
        ]


class IndexAccumulate(IndexPut):
    name = "index_put"
    adds = computes = True


class IndexAdd(IndexAccumulate):
    wraps = waits_for_device = False


class IndexCopy(IndexPut):
    wraps = False


class IndexFill(IndexPut):
    def grads(self, grad: Tensor, indices: Sequence[Tensor], needs: Sequence[bool]) -> Gradients:
        rest = put(UnsafeIndexPut, grad, 0, *indices, dim=self.dim)
        if not needs[1]:
            return rest, None, None
        # A position that is listed twice holds the value once.
        marks = put(
            UnsafeIndexPut,
            grad.new_zeros(grad.shape, dtype=dtypes.bool_),
            1,
            *indices,
            dim=self.dim,
        )
        return rest, grad.where(marks, 0), None


def index_argument(op: str, index: Tensor, error: type[Exception] = RuntimeError) -> Tensor:
    if tensor_argument(op, index, "index").dtype not in (dtypes.int64, dtypes.int32):
        raise error(f"{op}: the index must be int64 or int32, not {index.dtype}. Use .long().")
    return index


def same_dtype(op: str, x: Tensor, source: Tensor) -> Tensor:
    if tensor_argument(op, source, "the source").dtype is not x.dtype:
        raise RuntimeError(
            f"{op}: the source is {source.dtype}, but the destination is {x.dtype}. "
            "Convert it with .to(dtype)."
        )
    return source


def along(op: str, x: Tensor, dim: int, index: Tensor) -> tuple[Tensor, int, Tensor]:
    """`x` with at least one dimension, `dim` counted from the front, and `index` as a vector."""
    dim = normalize_dim(op, dim, tensor_argument(op, x).ndim)
    if index_argument(op, index).ndim > 1:
        raise IndexError(f"{op}: the index must be a vector, not of shape {index._spec.shape}.")
    return with_ndim(x, 1), dim, with_ndim(index, 1)


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """A copy of the positions of `dim` that the vector `index` lists.

    >>> flow.tensor([10, 20, 30]).index_select(0, flow.tensor([2, 0])).tolist()
    [30, 10]
    """
    x, dim, index = along("index_select", input, dim, index)
    result = indexed(IndexSelect, x, [index], dim)
    return result if input.ndim else result.reshape(())


def checked_source(op: str, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """`source` with at least one dimension. It must have a slice of `x` for each index."""
    source = with_ndim(same_dtype(op, x, source), 1)
    wanted = indexed_shape(op, x._spec, dim, [index._spec])
    if source._spec.shape != wanted:
        raise RuntimeError(
            f"{op}: for {len(index)} indices into dimension {dim} of {x._spec.shape}, the "
            f"source must have the shape {wanted}, not {source._spec.shape}."
        )
    return source


def _write_along(
    op_type: type[IndexPut], input: Tensor, dim: int, index: Tensor, value: Any, *, in_place: bool
) -> Tensor:
    op = op_type.name + "_" * in_place
    x, dim, index = along(op, input, dim, index)
    if op_type is not IndexFill:
        value = checked_source(op, x, dim, index, value)
    elif isinstance(value, Tensor) and value.ndim:
        raise RuntimeError(f"{op}: the value must be 0-d, not of shape {value._spec.shape}.")
    if in_place:
        put_(op, op_type, x, value, index, dim=dim)
        return input
    result = put(op_type, x, value, index, dim=dim)
    return result if input.ndim else result.reshape(())


def _scaled(source: Tensor, alpha: Number) -> Tensor:
    return source if alpha == 1 else source * alpha


def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1
) -> Tensor:
    """`input` with `alpha * source` added at the positions `index` of `dim`. Repeats all count.

    >>> flow.zeros(3).index_add(0, flow.tensor([1, 1]), flow.ones(2)).tolist()
    [0.0, 2.0, 0.0]
    """
    return _write_along(IndexAdd, input, dim, index, _scaled(source, alpha), in_place=False)


def index_add_(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1
) -> Tensor:
    """The in-place form of `index_add`."""
    return _write_along(IndexAdd, input, dim, index, _scaled(source, alpha), in_place=True)


def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """`input` with `source` at the positions `index` of `dim`. Of repeats, the last stays.

    >>> flow.zeros(3).index_copy(0, flow.tensor([2]), flow.ones(1)).tolist()
    [0.0, 0.0, 1.0]
    """
    return _write_along(IndexCopy, input, dim, index, source, in_place=False)


def index_copy_(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """The in-place form of `index_copy`."""
    return _write_along(IndexCopy, input, dim, index, source, in_place=True)


def index_fill(input: Tensor, dim: int, index: Tensor, value: Tensor | Number) -> Tensor:
    """`input` with `value` at the positions `index` of `dim`.

    >>> flow.zeros(3).index_fill(0, flow.tensor([0, -1]), 7).tolist()
    [7.0, 0.0, 7.0]
    """
    return _write_along(IndexFill, input, dim, index, value, in_place=False)


def index_fill_(input: Tensor, dim: int, index: Tensor, value: Tensor | Number) -> Tensor:
    """The in-place form of `index_fill`."""
    return _write_along(IndexFill, input, dim, index, value, in_place=True)


def unravel_index(indices: Tensor, shape: int | Sequence[int]) -> tuple[Tensor, ...]:
    """For each dimension of `shape`, the coordinates of these positions in its row-major order.

    >>> [each.item() for each in flow.unravel_index(flow.tensor(7), (2, 4))]
    [1, 3]
    """
    op = "unravel_index"
    sizes = integers(op, [shape])
    if tensor_argument(op, indices, "indices").dtype._kind is not dtypes.Kind.INTEGER:
        raise TypeError(f"{op}: the indices must be integers, not {indices.dtype}.")
    if min(sizes, default=0) < 0:
        raise ValueError(f"{op}: the shape {sizes} has a negative size.")
    flat = indices.long()
    return tuple(flat // math.prod(sizes[dim + 1 :]) % size for dim, size in enumerate(sizes))


class ArrayMethods:
    index_select = index_select
    index_add = index_add
    index_add_ = index_add_
    index_copy = index_copy
    index_copy_ = index_copy_
    index_fill = index_fill
    index_fill_ = index_fill_
