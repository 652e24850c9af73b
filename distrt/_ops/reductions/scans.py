"""Running sums and products, and `prod`."""

from __future__ import annotations

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Autocast, Op, Result
from distrt._core.state import state
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import autocast_as, convert
from distrt._core.tensor.mutation import inplace
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.rule import Rule
from distrt._layout.spec import Spec
from distrt._ops.arguments import existing_dim, integer, numpy_keywords, tensor_argument
from distrt._ops.reductions.base import (
    in_dtype,
    one_dim,
    reduce_partial,
    reduced_dims,
    with_gradient,
)
from distrt._ops.reductions.blockwise import Kind, Parts, held_blocks, reduce_blocks, reduce_dims
from distrt._ops.reductions.sums import broadcast_reduced, total
from distrt._ops.shaping.joining import cat


class Scan(Op):
    """A running sum or product along `dim`. Each block starts from the `totals` of those before it.

    `totals` is None if `parts` is empty, and the dimension therefore one block.
    """

    kind: Kind
    dim: int
    parts: Parts
    reverse: bool

    def infer(self, x: Spec, totals: Spec | None) -> Result:
        return Result(x.shape, x.dtype)

    def rule(self, x: Spec, totals: Spec | None) -> Rule:
        dims = range(x.ndim)
        others = [None if dim == self.dim else dim for dim in dims]
        linear = [(0,)] if self.kind == "sum" and totals is None else []
        return Rule([dims, others], [dims], linear=linear, cut_as={self.dim: self.parts})

    def kernel(self, ctx: KernelContext, x: Array, totals: Array | None) -> Array:
        before = (slice(None),) * self.dim
        order = (*before, slice(None, None, -1 if self.reverse else 1))
        # Accumulate in float64, because rounding errors build up along the scan.
        wide = "float64" if ctx.outputs[0].dtype.is_floating_point else "int64"
        out = ctx.xp.empty(ctx.shape, ctx.dtype)
        for number, piece in held_blocks(ctx, self.dim, self.parts):
            block = x[(*before, piece)][order]
            running = getattr(block, f"cum{self.kind}")(axis=self.dim, dtype=wide)[order]
            if totals is not None:
                earlier = totals[
                    (*before, slice(number + 1, None) if self.reverse else slice(number))
                ]
                start = getattr(earlier, self.kind)(axis=self.dim, keepdims=True, dtype=wide)
                running = running + start if self.kind == "sum" else running * start
            out[(*before, piece)] = running
        return out


def _scan(op: str, kind: Kind, x: Tensor, dim: int, reverse: bool = False) -> Tensor:
    parts = x._spec.layout.parts(dim)
    totals = None
    if parts:
        x = reduce_partial(op, x)
        totals = reduce_blocks(op, kind, x, (dim,))
    return apply(Scan, x, totals, kind=kind, dim=dim, parts=parts, reverse=reverse)


def _running_sum(x: Tensor, dim: int, reverse: bool = False) -> Tensor:
    out = _scan("cumsum", "sum", x, dim, reverse)
    return with_gradient("cumsum", x, out, lambda grad: _running_sum(grad, dim, not reverse))


def _running_product(x: Tensor, dim: int) -> Tensor:
    def gradient(grad: Tensor, x: Tensor) -> Tensor:
        def times_own_factor(factors: Tensor) -> Tensor:
            return _running_sum(grad * _running_product(factors, dim), dim, reverse=True)

        is_zero = x == 0
        result = times_own_factor(x) / x.masked_fill(is_zero, 1)
        # A zero cannot be divided out, so it is replaced by 1. Only the first zero has a gradient,
        # but the second zero matters for second derivatives.
        zeros_so_far = _running_sum(convert("cumprod", is_zero, dtypes.int64), dim)
        for nth in (1, 2) if state.grad_enabled else (1,):
            is_nth = is_zero & (zeros_so_far == nth)
            result = times_own_factor(x.masked_fill(is_nth, 1)).where(is_nth, result)
        return result

    return with_gradient("cumprod", x, _scan("cumprod", "prod", x, dim), gradient, x)


def _product(x: Tensor, dims: tuple[int, ...], keepdim: bool) -> Tensor:
    def gradient(grad: Tensor, x: Tensor) -> Tensor:
        def repeated(reduced: Tensor) -> Tensor:
            return broadcast_reduced(reduced, x._spec, dims, keepdim)

        is_zero = x == 0
        factors = x.masked_fill(is_zero, 1)
        others = repeated(grad * _product(factors, dims, keepdim)) / factors
        other_zeros = repeated(total(is_zero, dims, keepdim)) - is_zero.long()
        result = others.masked_fill(other_zeros > 0, 0)
        if not state.grad_enabled:
            return result
        # This term is zero, but it has a derivative, which second derivatives need.
        zeros = x.masked_fill(~is_zero, 0)
        other_zero = repeated(total(zeros, dims, keepdim)) - zeros
        return (others * other_zero).where(other_zeros == 1, result)

    return with_gradient("prod", x, reduce_dims("prod", "prod", x, dims, keepdim), gradient, x)


def _accumulating(op: str, input: Tensor, dtype: DType | None) -> tuple[Tensor, DType]:
    """`input` in the dtype to accumulate in, and the dtype of the result."""
    x = in_dtype(op, tensor_argument(op, input), dtype)
    wide = dtypes.widened(x.dtype) if x.dtype.is_floating_point else dtypes.int64
    return convert(op, x, wide), dtype or (x.dtype if x.dtype.is_floating_point else wide)


@numpy_keywords
@autocast_as(Autocast.FLOAT32)
def prod(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The product along `dim`, or of everything.

    >>> flow.tensor([2, 3, 4]).prod().item()
    24
    """
    dims = reduced_dims("prod", input, dim)
    x, dtype = _accumulating("prod", input, dtype)
    return convert("prod", _product(reduce_partial("prod", x), dims, keepdim), dtype)


@numpy_keywords
@autocast_as(Autocast.FLOAT32)
def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The running sum along `dim`.

    >>> flow.tensor([2, 3, 4]).cumsum(0).tolist()
    [2, 5, 9]
    """
    dims = one_dim("cumsum", input, dim)
    x, dtype = _accumulating("cumsum", input, dtype)
    return convert("cumsum", _running_sum(x, dims[0]) if dims else x.clone(), dtype)


@numpy_keywords
@autocast_as(Autocast.FLOAT32)
def cumprod(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The running product along `dim`.

    >>> flow.tensor([2, 3, 4]).cumprod(0).tolist()
    [2, 6, 24]
    """
    dims = one_dim("cumprod", input, dim)
    x, dtype = _accumulating("cumprod", input, dtype)
    x = reduce_partial("cumprod", x)
    return convert("cumprod", _running_product(x, dims[0]) if dims else x.clone(), dtype)


@numpy_keywords
def diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """The differences of neighbours along `dim`, taken `n` times, after joining the two ends on.

    >>> flow.tensor([1, 4, 9]).diff().tolist()
    [3, 5]
    """
    dim = existing_dim("diff", input, dim, RuntimeError)
    if integer("diff", "n", n) < 0:
        raise RuntimeError(f"diff: n can not be negative, but it is {n}.")
    if n == 0:
        return input.clone()
    if prepend is not None or append is not None:
        input = cat([part for part in (prepend, input, append) if part is not None], dim)
    for length in reversed(range(input.shape[dim])[-n:]):
        later, earlier = input.narrow(dim, 1, length), input.narrow(dim, 0, length)
        input = later != earlier if input.dtype is dtypes.bool_ else later - earlier
    return input


class ScanMethods:
    diff = diff
    prod = prod
    cumsum = cumsum
    cumsum_ = inplace(cumsum)
    cumprod = cumprod
    cumprod_ = inplace(cumprod)
