"""Putting values into bins: `histc`, `searchsorted` and `bucketize`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Bounds, Number, Op, Result
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.rule import Rule
from distrt._layout.spec import Spec
from distrt._ops.arguments import flag, integer, tensor_argument
from distrt._ops.elementwise import result_type
from distrt._ops.reductions.base import reduce_partial


class Histc(Op):
    """The int64 counts of `bins` equal bins from `low` to `high`.

    If the limits were computed from `x`, then `is_finite` says whether they can be used.
    """

    bins: int

    def cast(self, x: Spec, *_: Spec | None) -> Sequence[DType | None]:
        dtype = x.dtype if x.dtype.is_floating_point else dtypes.float64
        return [dtype, dtype, dtype, None]

    def infer(self, x: Spec, low: Spec, high: Spec, is_finite: Spec | None) -> Result:
        return Result((self.bins,), dtypes.int64)

    def rule(self, x: Spec, low: Spec, high: Spec, is_finite: Spec | None) -> Rule:
        return Rule([range(x.ndim)], [[None]])

    def bounds(self, x: Spec, low: Spec, high: Spec, is_finite: Spec | None) -> Sequence[Bounds]:
        message = "the range of the input is not finite. Give min and max."
        return [] if is_finite is None else [Bounds(3, range(1, 2), message, error=RuntimeError)]

    def kernel(
        self, ctx: KernelContext, x: Array, low: Array, high: Array, is_finite: Array | None
    ) -> Array:
        xp, values = ctx.xp, x.reshape(-1)
        inside = (values >= low) & (values <= high)
        places = ((values - low) * self.bins / (high - low)).astype("int64")
        counts = xp.zeros(self.bins, "int64")
        ctx.backend.add_at(counts, xp.clip(places, 0, self.bins - 1), inside.astype("int64"))
        return counts


def histc(input: Tensor, bins: int = 100, min: Number = 0, max: Number = 0) -> Tensor:
    """How many elements fall into each of `bins` equal bins from `min` to `max`.

    If those two are equal, the bins span the input's own range. Only the counts move between ranks.

    >>> flow.tensor([1.0, 2.0, 1.0, 7.0]).histc(4, 0, 3).tolist()
    [0.0, 2.0, 1.0, 0.0]
    """
    op = "histc"
    x, bins = reduce_partial(op, tensor_argument(op, input).detach()), integer(op, "bins", bins)
    if bins < 1:
        raise RuntimeError(f"{op}: bins must be at least 1, not {bins}.")
    if not -math.inf < min <= max < math.inf:
        raise RuntimeError(f"{op}: min {min} and max {max} must be finite, and in that order.")
    if min == max and x.numel():
        x = x if x.is_floating_point() else x.double()
        low, high = x.min(), x.max()
        margin = (low == high).to(x.dtype)
        is_finite = (low.isfinite() & high.isfinite()).long()
        counts = apply(Histc, x, low - margin, high + margin, is_finite, bins=bins)
    else:
        counts = apply(Histc, x, min, max, None, bins=bins)
    return reduce_partial(op, counts, input.dtype)


class Searchsorted(Op):
    """A binary search of the last dimension of `sequence`, for all `values` at once."""

    right: bool
    dtype: DType

    def infer(self, sequence: Spec, values: Spec) -> Result:
        if sequence.ndim != 1 and (not sequence.ndim or sequence.shape[:-1] != values.shape[:-1]):
            raise RuntimeError(
                f"{self.name}: the sorted sequence {sequence.shape} must be a vector, or match "
                f"the input {values.shape} in all but the last dimension."
            )
        return Result(values.shape, self.dtype)

    def rule(self, sequence: Spec, values: Spec) -> Rule:
        dims = range(values.ndim)
        return Rule([[*dims[: sequence.ndim - 1], None], dims], [dims])

    def kernel(self, ctx: KernelContext, sequence: Array, values: Array) -> Array:
        xp, length = ctx.xp, sequence.shape[-1]
        if sequence.ndim == 1:
            values = values.reshape(-1)
        count = xp.zeros(values.shape, "int64")
        # Each step decides one bit of the number of elements that come before the value.
        for bit in reversed(range(length.bit_length())):
            more = count + (1 << bit)
            last = xp.take_along_axis(sequence, xp.minimum(more, length) - 1, -1)
            is_after = last > values if self.right else last >= values
            count = xp.where(is_after | (more > length), count, more)
        return count.reshape(ctx.shape)


def searchsorted(
    sorted_sequence: Tensor,
    input: Tensor | Number,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each element of `input` would go in the last dimension of `sorted_sequence`.

    It goes before equal elements, or with `right` after them. `sorter` holds the indices that sort
    a sequence which is not sorted yet.

    >>> flow.searchsorted(flow.tensor([1, 3, 5]), flow.tensor([3, 6])).tolist()
    [1, 3]
    """
    op = "searchsorted"
    sequence = tensor_argument(op, sorted_sequence, "sorted_sequence").detach()
    if side not in (None, "left", "right") or (flag(op, "right", right) and side == "left"):
        raise RuntimeError(f'{op}: side must be "left" or "right", and agree with right={right}.')
    if sorter is not None:
        if tensor_argument(op, sorter, "sorter").shape != sequence.shape:
            raise RuntimeError(
                f"{op}: the sorter {sorter._spec.shape} must have the shape of the sequence, "
                f"{sequence._spec.shape}."
            )
        sequence = sequence.gather(-1, sorter)
    dtype = result_type(sequence, input)
    values = input if isinstance(input, Tensor) else sequence.new_full((), input, dtype=dtype)
    return apply(
        Searchsorted,
        convert(op, sequence, dtype),
        convert(op, values.detach(), dtype),
        right=bool(right) or side == "right",
        dtype=dtypes.int32 if out_int32 else dtypes.int64,
    )


def bucketize(
    input: Tensor | Number, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    """`searchsorted(boundaries, input)`, for a vector of boundaries.

    >>> flow.bucketize(flow.tensor([3, 6]), flow.tensor([1, 3, 5]), right=True).tolist()
    [2, 3]
    """
    if tensor_argument("bucketize", boundaries, "boundaries").ndim != 1:
        raise RuntimeError(f"bucketize: boundaries must be a vector, not {boundaries._spec.shape}.")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


class BinMethods:
    histc = histc
