"""`cummax`, `cummin` and `logcumsumexp`.

CuPy accumulates only sums and products. So these combine each element with the one 1, 2, 4, ...
places before it, which takes a logarithmic number of passes.
"""

from __future__ import annotations

import math

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Op, Result
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._layout import dtypes
from distrt._layout.rule import Rule
from distrt._layout.spec import Spec
from distrt._ops.arguments import numpy_keywords
from distrt._ops.indexing.gather_scatter import UnsafeGather
from distrt._ops.indexing.kernels import doubling_steps
from distrt._ops.reductions.base import one_dim, reduce_partial, require_floats
from distrt._ops.reductions.selection import Selection
from distrt._ops.shaping.joining import cat
from distrt._ops.shaping.pieces import unshard


class RunningExtreme(Op):
    """The index of the extreme so far along `dim`. NaN beats numbers, and the last tie wins."""

    dim: int
    largest: bool

    def infer(self, x: Spec) -> Result:
        return Result(x.shape, dtypes.int64)

    def rule(self, x: Spec) -> Rule:
        return Rule.elementwise(x.ndim, whole=[self.dim])

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        xp = ctx.xp
        out = xp.broadcast_to(ctx.indices(self.dim), ctx.shape).copy()
        values, indices = xp.moveaxis(x.copy(), self.dim, 0), xp.moveaxis(out, self.dim, 0)
        for step in doubling_steps(len(values)):
            earlier, later = values[:-step], values[step:]
            stays = (later >= earlier if self.largest else later <= earlier) | (later != later)
            indices[step:] = xp.where(stays, indices[step:], indices[:-step])
            values[step:] = xp.where(stays, later, earlier)
        return out


def _running_extreme(op: str, input: Tensor, dim: int, largest: bool) -> Selection:
    if not (dims := one_dim(op, input, dim)):
        return Selection(input.clone(), input.new_zeros((), dtype=dtypes.int64))
    x = unshard(reduce_partial(op, input), dims[0])
    indices = apply(RunningExtreme, x, dim=dims[0], largest=largest)
    return Selection(apply(UnsafeGather, x, indices, dim=dims[0]), indices)


@numpy_keywords
def cummax(input: Tensor, dim: int) -> Selection:
    """The largest `values` so far along `dim`, and their `indices`.

    >>> flow.tensor([2, 1, 4]).cummax(0).values.tolist()
    [2, 2, 4]
    """
    return _running_extreme("cummax", input, dim, largest=True)


@numpy_keywords
def cummin(input: Tensor, dim: int) -> Selection:
    """The smallest `values` so far along `dim`, and their `indices`.

    >>> flow.tensor([2, 1, 4]).cummin(0).indices.tolist()
    [0, 1, 1]
    """
    return _running_extreme("cummin", input, dim, largest=False)


@numpy_keywords
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """`log(cumsum(exp(input), dim))`, without overflow.

    >>> flow.tensor([0.0, 1000.0]).logcumsumexp(0).tolist()
    [0.0, 1000.0]
    """
    op = "logcumsumexp"
    dims = one_dim(op, input, dim)
    require_floats(op, input)
    if not dims or (size := input.shape[dim]) < 2:
        return input.clone()
    x = unshard(reduce_partial(op, input, dtypes.widened(input.dtype)), dims[0])
    for step in doubling_steps(size):
        earlier, later = x.narrow(dim, 0, size - step), x.narrow(dim, step, size - step)
        # Masked elements are passed over, since the gradient of logaddexp(-inf, -inf) is NaN.
        is_masked = later == -math.inf
        sums = earlier.where(is_masked, earlier.logaddexp(later.masked_fill(is_masked, 0)))
        x = cat([x.narrow(dim, 0, step), sums], dim)
    return convert(op, x, input.dtype)


class RunningExtremeMethods:
    cummax = cummax
    cummin = cummin
    logcumsumexp = logcumsumexp
