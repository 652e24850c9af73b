"""Indexing with bool tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, overload

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._backends.meta.placeholders import guessing
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Op, Result
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._layout import dtypes
from distrt._layout.rule import WHOLE, Rule
from distrt._layout.spec import Spec
from distrt._ops.arguments import broadcast_shape, tensor_argument
from distrt._ops.indexing.arrays import UnsafeIndex, UnsafeIndexPut, same_dtype
from distrt._ops.shaping.joining import stack, with_ndim
from distrt._ops.shaping.parts import Put, put, put_


class Nonzero(Op):
    """The indices of the true elements, one vector per dimension."""

    count: int

    def infer(self, mask: Spec) -> Sequence[Result]:
        return [Result((self.count,), dtypes.int64)] * mask.ndim

    def rule(self, mask: Spec) -> Rule:
        return WHOLE

    def kernel(self, ctx: KernelContext, mask: Array) -> Array:
        indices = ctx.xp.nonzero(mask)
        return indices if mask.ndim > 1 else indices[0]


class MaskPut(Put):
    """Writes one value wherever a mask over the dimensions from `dim` on is true."""

    name = "setitem"
    dim: int

    def rule(self, x: Spec, value: Spec, mask: Spec) -> Rule:
        dims = range(x.ndim)
        masked = dims[self.dim : self.dim + mask.ndim]
        return Rule([dims, (), masked], [dims], linear=self.linear(value))

    def kernel(self, ctx: KernelContext, x: Array, value: Array, mask: Array) -> Array:
        result = self.target(x)
        result[*[slice(None)] * self.dim, mask] = value
        return result

    def grad_x(self, grad: Tensor, mask: Tensor) -> Tensor:
        return put(MaskPut, grad, 0, mask, dim=self.dim)

    def grad_value(self, grad: Tensor, mask: Tensor) -> Tensor:
        return put(MaskPut, grad, 0, ~mask, dim=self.dim)


def true_indices(op: str, x: Tensor) -> tuple[Tensor, ...]:
    """Where `x` is not zero: one vector per dimension, whole on each of its ranks."""
    mask = convert(op, with_ndim(x, 1), dtypes.bool_, x._spec.layout.replicated())
    most = mask._spec.numel
    with guessing(most, f"the shape that {op} gives depends on data. All {most} elements count."):
        count = mask.sum().item()
    indices: tuple[Tensor, ...] = apply(Nonzero, mask, count=count)
    return indices


@overload
def nonzero(input: Tensor, *, as_tuple: Literal[False] = False) -> Tensor: ...
@overload
def nonzero(input: Tensor, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
    """The indices of the elements that are not zero: one row each, or one vector per dimension.

    >>> flow.tensor([[0, 3], [4, 0]]).nonzero().tolist()
    [[0, 1], [1, 0]]
    """
    indices = true_indices("nonzero", tensor_argument("nonzero", input))
    if as_tuple:
        return indices
    rows = stack(indices, 1)
    return rows if input.ndim else rows[:, :0]


def argwhere(input: Tensor) -> Tensor:
    """`nonzero`, with one row for each element.

    >>> flow.argwhere(flow.tensor([0, 3])).tolist()
    [[1]]
    """
    return nonzero(tensor_argument("argwhere", input))


def _mask_argument(op: str, mask: Tensor) -> Tensor:
    if tensor_argument(op, mask, "mask").dtype is not dtypes.bool_:
        raise RuntimeError(f"{op}: the mask must be bool, not {mask.dtype}. Use .bool().")
    return mask


def _broadcast(op: str, input: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    shapes = tensor_argument(op, input).shape, _mask_argument(op, mask).shape
    shape = broadcast_shape(op, *shapes, (1,))
    return input.expand(shape), mask.expand(shape)


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """A vector of the elements where `mask` is true. The two are broadcast together.

    >>> flow.tensor([1, 2, 3]).masked_select(flow.tensor([True, False, True])).tolist()
    [1, 3]
    """
    x, mask = _broadcast("masked_select", input, mask)
    return apply(UnsafeIndex, x, *true_indices("masked_select", mask), dim=0)


def _scattered(op: str, x: Tensor, mask: Tensor, source: Tensor) -> tuple[Tensor, ...]:
    """The values that `masked_scatter` writes, and then their indices."""
    values = same_dtype(op, x, source).flatten()
    indices = true_indices(op, mask)
    count = len(indices[0])
    if len(values) < count:
        raise RuntimeError(
            f"{op}: the mask selects {count} elements, but the source has only {len(values)}."
        )
    return values[:count], *indices


def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """`input` with the first elements of `source`, in turn, where `mask` is true.

    >>> flow.zeros(3).masked_scatter(flow.tensor([True, False, True]), flow.ones(2)).tolist()
    [1.0, 0.0, 1.0]
    """
    x, full = _broadcast("masked_scatter", input, mask)
    result = put(UnsafeIndexPut, x, *_scattered("masked_scatter", x, full, source), dim=0)
    return result if input.ndim or mask.ndim else result.reshape(())


def masked_scatter_(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """The in-place form of `masked_scatter`."""
    op = "masked_scatter_"
    full = _mask_argument(op, mask).expand(input.shape)
    put_(op, UnsafeIndexPut, with_ndim(input, 1), *_scattered(op, input, full, source), dim=0)
    return input


class MaskMethods:
    nonzero = nonzero
    argwhere = argwhere
    masked_select = masked_select
    masked_scatter = masked_scatter
    masked_scatter_ = masked_scatter_
