"""`scatter_reduce` and `index_reduce`, which combine all the values that go to one element."""

from __future__ import annotations

import math
from collections.abc import Sequence

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.autograd.tape import Gradients
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Number
from distrt._core.tensor import Tensor
from distrt._core.tensor.mutation import inplace
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.spec import Spec
from distrt._ops.arguments import tensor_argument
from distrt._ops.creation.limits import iinfo
from distrt._ops.indexing.arrays import along, checked_source
from distrt._ops.indexing.gather_scatter import (
    Scatter,
    ScatterAdd,
    UnsafeGather,
    coordinates_of,
    scatter_operands,
)
from distrt._ops.indexing.kernels import store
from distrt._ops.shaping.parts import put

_UFUNCS = {"prod": "multiply", "amax": "maximum", "amin": "minimum"}


class ScatterReduce(Scatter):
    """Combines `source` into `x` by a product, a maximum or a minimum."""

    computes = True
    reduce: str

    @staticmethod
    def linear(value: Spec) -> Sequence[Sequence[int]]:
        return ()

    def kernel(self, ctx: KernelContext, x: Array, source: Array, index: Array) -> Array:
        coordinates = coordinates_of(ctx, 2, index, self.dim)
        ufunc = getattr(ctx.xp, _UFUNCS[self.reduce])
        return store(ctx, self.target(x), 0, coordinates, source, adds=False, combine=ufunc)

    def grads(
        self, grad: Tensor, x: Tensor, source: Tensor, index: Tensor, out: Tensor
    ) -> Gradients:
        if self.reduce == "prod":
            return *self._product_grads(grad, x, source, index), None
        # Ties share the gradient.
        x_wins, source_wins = x == out, source == self._gathered(out, index)
        share = grad / self._summed(x_wins.long(), source_wins.long(), index)
        return share * x_wins, self._gathered(share, index) * source_wins, None

    def _product_grads(
        self, grad: Tensor, x: Tensor, source: Tensor, index: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each factor gets the product of the others. Zeros are counted, not divided out."""

        def gradient(factor: Tensor, product: Tensor, zeros: Tensor, zero: Tensor) -> Tensor:
            is_zero = factor == 0
            others, other_zeros = product / factor.masked_fill(is_zero, 1), zeros - is_zero.long()
            other_zero = zero - factor.where(is_zero, 0)
            return others.where(other_zeros == 0, (others * other_zero).where(other_zeros == 1, 0))

        nonzero = (each.masked_fill(each == 0, 1) for each in (x, source))
        totals = (
            grad * put(ScatterReduce, *nonzero, index, dim=self.dim, reduce="prod"),
            self._summed((x == 0).long(), (source == 0).long(), index),
            # This sum of the zeros has a derivative, which second derivatives need.
            self._summed(x.where(x == 0, 0), source.where(source == 0, 0), index),
        )
        return gradient(x, *totals), gradient(source, *(self._gathered(t, index) for t in totals))

    def _gathered(self, x: Tensor, index: Tensor) -> Tensor:
        return apply(UnsafeGather, x, index, dim=self.dim)

    def _summed(self, x: Tensor, source: Tensor, index: Tensor) -> Tensor:
        return put(ScatterAdd, x, source, index, dim=self.dim)


def _identity(reduce: str, dtype: DType) -> Number:
    """The value that leaves the reduction unchanged."""
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if dtype is dtypes.bool_:
        return reduce == "amin"
    if dtype.is_floating_point:
        return math.inf if reduce == "amin" else -math.inf
    return iinfo(dtype).max if reduce == "amin" else iinfo(dtype).min


def _reduced(
    op: str, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    if reduce not in ("sum", "mean", *_UFUNCS):
        raise RuntimeError(f"{op}: reduce must be sum, prod, mean, amax or amin, not {reduce!r}.")
    if not include_self:
        x = put(Scatter, x, _identity(reduce, x.dtype), index, dim=dim)
    if reduce in _UFUNCS:
        return put(ScatterReduce, x, source, index, dim=dim, reduce=reduce)
    total = put(ScatterAdd, x, source, index, dim=dim)
    if reduce == "sum":
        return total
    counts = x.new_full(x.shape, int(include_self), dtype=dtypes.int64)
    counts = put(ScatterAdd, counts, 1, index, dim=dim).clamp(min=1)
    return total / counts if x.is_floating_point() else (total // counts).to(x.dtype)


def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`input` with `src` reduced into where `gather` would read: sum, prod, mean, amax or amin.

    Without `include_self`, an element that receives values ignores its own.

    >>> flow.ones(3).scatter_reduce(0, flow.tensor([1, 1]), flow.tensor([4.0, 2]), "amax").tolist()
    [1.0, 4.0, 1.0]
    """
    op = "scatter_reduce"
    operands = scatter_operands(op, input, dim, index, tensor_argument(op, src, "src"))
    result = _reduced(op, *operands, reduce, include_self)
    return result if input.ndim else result.reshape(())


def index_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    """`scatter_reduce` of whole slices of `source`, into the positions `index` of `dim`.

    >>> flow.ones(3).index_reduce(0, flow.tensor([1, 1]), flow.tensor([4.0, 2]), "prod").tolist()
    [1.0, 8.0, 1.0]
    """
    op = "index_reduce"
    x, dim, index = along(op, input, dim, index)
    source = checked_source(op, x, dim, index, source)
    index = index.reshape(len(index), *[1] * (x.ndim - dim - 1)).expand(source.shape)
    result = _reduced(op, x, dim, index, source, reduce, include_self)
    return result if input.ndim else result.reshape(())


class ScatterReductionMethods:
    scatter_reduce, scatter_reduce_ = scatter_reduce, inplace(scatter_reduce)
    index_reduce, index_reduce_ = index_reduce, inplace(index_reduce)
