"""Sums and means. Over a split dimension they give partial sums, and nothing moves."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._backends.fusion import primitives
from distrt._backends.fusion.formulas import trace
from distrt._backends.fusion.primitives import Primitive
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Autocast, Result
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import autocast_as, convert
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.rule import FIRST, Rule
from distrt._layout.sbp import Sbp
from distrt._layout.spec import Spec
from distrt._ops.arguments import Dims, integers, numpy_keywords
from distrt._ops.reductions.base import (
    Reduction,
    in_dtype,
    reduce_partial,
    reduced_dims,
    require_floats,
)

#: The most float32 values that are added sequentially. Longer sums are done in blocks.
_RUN = 256


def accurate_sum(ctx: KernelContext, x: Array, dims: tuple[int, ...], keepdim: bool) -> Array:
    """`x.sum(dims)` for a shard, with an error that does not grow with the number of terms.

    NumPy adds pairwise only along the dimension that is innermost in memory.
    """
    if (
        x.size <= _RUN
        or x.dtype != dtypes.float32._numpy
        or not ctx.backend.on_host
        or math.prod([x.shape[dim] for dim in dims]) <= _RUN
        or (x.flags.c_contiguous and dims[0] == x.ndim - len(dims))
    ):
        return x.sum(axis=dims, keepdims=keepdim)
    for dim in dims:
        while x.shape[dim] > _RUN:
            before = (slice(None),) * dim
            runs = x.shape[dim] // _RUN
            whole, rest = x[(*before, slice(runs * _RUN))], x[(*before, slice(runs * _RUN, None))]
            totals = whole.reshape(*x.shape[:dim], runs, _RUN, *x.shape[dim + 1 :]).sum(dim + 1)
            x = ctx.xp.concatenate([totals, rest.sum(axis=dim, keepdims=True)], axis=dim)
        x = x.sum(axis=dim, keepdims=True)
    return x if keepdim else x.squeeze(dims)


def _has_rows(ctx: KernelContext) -> bool:
    """Whether the operand's last dimension is the innermost in memory, as far as specs can tell."""
    spec = ctx.operands[0]
    return spec is not None and spec.ndim > 0 and spec.strides[-1] == 1


def row_reduction(
    ctx: KernelContext, kind: Literal["sum", "max", "min"], dims: tuple[int, ...], count: int = 1
) -> Primitive | None:
    shape = ctx.shape_of(0)
    fits = dims == (len(shape) - 1,) and _has_rows(ctx) and shape[-1] <= primitives.LONGEST_ROW
    return primitives.RowReduction(kind, shape, count) if fits else None


class Sum(Reduction):
    """A sum or a mean.

    Half precision gives float32, so that a partial sum is rounded only when it is complete.
    """

    #: What the sum is divided by.
    count: int = 1

    def cast(self, x: Spec) -> DType:
        return x.dtype if x.dtype.is_floating_point else dtypes.int64

    def infer(self, x: Spec) -> Result:
        return Result(self.reduced_shape(x), dtypes.widened(x.dtype))

    def rule(self, x: Spec) -> Rule:
        return Rule([range(x.ndim)], [self.kept(x.ndim)], linear=FIRST)

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        total = accurate_sum(ctx, x, self.dims, self.keepdim)
        return total if self.count == 1 else total / self.count

    def primitive(self, ctx: KernelContext, numbers: Mapping[int, Any]) -> Primitive | None:
        shape = ctx.shape_of(0)
        if self.dims and self.dims == tuple(range(len(shape) - 1)) and _has_rows(ctx):
            return primitives.ColumnSum(shape, self.count)
        return row_reduction(ctx, "sum", self.dims, self.count)

    def grad_x(self, grad: Tensor, specs: Sequence[Spec]) -> Tensor:
        return broadcast_reduced(grad, specs[0], self.dims, self.keepdim, self.count)


class SumBackward(Reduction):
    """Broadcasts a reduction's result, divided by `count`, back along the reduced dimensions."""

    shape: tuple[int, ...]
    sbp: tuple[Sbp, ...]
    count: int

    def infer(self, x: Spec) -> Result:
        return Result(self.shape, x.dtype)

    def rule(self, x: Spec) -> Rule:
        dims = range(len(self.shape))
        split = {entry._dim for entry in self.sbp} - {None}
        if not split:
            return Rule([self.kept(len(dims))], [dims], linear=FIRST)
        # Allow only the wanted splits, so that the small operand moves and not the large result.
        operand = [dim if dim in split else None for dim in self.kept(len(dims))]
        return Rule([operand], [[dim if dim in split else None for dim in dims]], prefer=self.sbp)

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        if x.ndim and not self.keepdim:
            x = ctx.xp.expand_dims(x, self.dims)
        out = ctx.xp.empty(ctx.shape, ctx.dtype)
        out[...] = x if self.count == 1 else x / self.count
        return out

    def primitive(self, ctx: KernelContext, numbers: Mapping[int, Any]) -> Primitive | None:
        formula = trace(lambda _, x: x / self.count, ctx, [ctx.outputs[0].dtype])
        shape, ndim = ctx.shape_of(0), len(ctx.shape)
        dims = [dim for dim in range(ndim) if self.keepdim or dim not in self.dims]
        dims_read = [dim if size > 1 else None for dim, size in zip(dims, shape, strict=False)]
        return formula and primitives.Map(formula, [primitives.index_map(ndim, dims_read)])

    def grad_x(self, grad: Tensor) -> Tensor:
        return apply(Sum, grad, dims=self.dims, keepdim=self.keepdim, count=self.count)


def broadcast_reduced(
    reduced: Tensor, like: Spec, dims: tuple[int, ...], keepdim: bool, count: int = 1
) -> Tensor:
    """Broadcast `reduced / count` to the shape and the splits of the reduction's operand `like`."""
    shape, sbp = like.shape, like.layout.sbp
    return apply(
        SumBackward, reduced, dims=dims, keepdim=keepdim, shape=shape, sbp=sbp, count=count
    )


def total(input: Tensor, dims: tuple[int, ...], keepdim: bool, count: int = 1) -> Tensor:
    """The sum over exactly `dims`, divided by `count`. Half precision gives float32."""
    return apply(Sum, input, dims=dims, keepdim=keepdim, count=count)


@numpy_keywords
@autocast_as(Autocast.FLOAT32)
def sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The sum over `dim`, or over everything.

    >>> flow.ones(2, 3).sum(1).tolist()
    [3.0, 3.0]
    """
    dims = reduced_dims("sum", input, dim)
    result = apply(Sum, in_dtype("sum", input, dtype), dims=dims, keepdim=keepdim)
    if dtype is None and not input._spec.dtype._is_half:
        return result
    return convert("sum", result, dtype or input.dtype)


@numpy_keywords
def mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The mean over `dim`, or over everything.

    >>> flow.tensor([1.0, 2.0, 9.0]).mean().item()
    4.0
    """
    dims = reduced_dims("mean", input, dim)
    input = in_dtype("mean", input, dtype)
    require_floats("mean", input)
    spec = input._spec
    result = total(input, dims, keepdim, math.prod([spec.shape[each] for each in dims]))
    return convert("mean", result, spec.dtype) if spec.dtype._is_half else result


@numpy_keywords
def nansum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The sum of the elements that are not NaN.

    >>> flow.tensor([1.0, np.nan, 2.0]).nansum().item()
    3.0
    """
    dims = reduced_dims("nansum", input, dim)
    x = reduce_partial("nansum", input)
    x = in_dtype("nansum", x.masked_fill(x != x, 0), dtype)
    result = total(x, dims, keepdim)
    return convert("nansum", result, dtype or (x.dtype if x.dtype._is_half else None))


@numpy_keywords
def nanmean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The mean of the elements that are not NaN.

    >>> flow.tensor([1.0, np.nan, 2.0]).nanmean().item()
    1.5
    """
    dims = reduced_dims("nanmean", input, dim)
    x = reduce_partial("nanmean", in_dtype("nanmean", input, dtype))
    require_floats("nanmean", x)
    is_nan = x != x
    result = total(x.masked_fill(is_nan, 0), dims, keepdim) / total(~is_nan, dims, keepdim)
    return convert("nanmean", result, x.dtype)


@numpy_keywords
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """How many elements are not zero, along `dim` or in all.

    >>> flow.tensor([0, 2, 3]).count_nonzero().item()
    2
    """
    dims = reduced_dims("count_nonzero", input, dim)
    return total(convert("count_nonzero", input, dtypes.bool_), dims, keepdim=False)


def _sum_to_shape(input: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Undo a broadcast from `shape`. Half precision gives float32."""
    have = input._spec.shape
    new = len(have) - len(shape)
    stretched = tuple([dim for dim, size in enumerate(shape) if size != have[new + dim]])
    if new:
        input = total(input, tuple(range(new)), keepdim=False)
    return total(input, stretched, keepdim=True) if stretched else input


def sum_to_size(input: Tensor, *size: Any) -> Tensor:
    """The sum over the dimensions along which a tensor of shape `size` broadcasts to this one.

    >>> flow.ones(2, 3).sum_to_size(1, 3).tolist()
    [[2.0, 2.0, 2.0]]
    """
    shape, have = integers("sum_to_size", size), input._spec.shape
    pairs = zip(reversed(shape), reversed(have), strict=False)
    if len(shape) > len(have) or any(wanted not in (1, held) for wanted, held in pairs):
        raise RuntimeError(f"sum_to_size: the size {shape} does not broadcast to {have}.")
    result = _sum_to_shape(input, shape)
    return convert("sum_to_size", result, input.dtype if input.dtype._is_half else None)


class SumMethods:
    sum = sum
    mean = mean
    nansum = nansum
    nanmean = nanmean
    count_nonzero = count_nonzero
    sum_to_size = sum_to_size
    _sum_to_shape = _sum_to_shape
