"""Reductions."""

from __future__ import annotations

from collections.abc import Sequence

from distrt._backends import Array
from distrt._backends.site import Site
from distrt._core.convert import autocast_as, convert
from distrt._core.dispatch import apply
from distrt._core.op import Autocast, Op, Result
from distrt._core.tensor import Tensor
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.rule import FIRST, Rule
from distrt._layout.spec import Spec
from distrt._ops.arguments import Dims, normalize_dims


class Sum(Op):
    """Half precision gives float32, so that a partial sum is rounded only when it is complete."""

    dims: tuple[int, ...]
    keepdim: bool

    def cast(self, x: Spec) -> DType:
        return x.dtype if x.dtype.is_floating_point else dtypes.int64

    def infer(self, x: Spec) -> Result:
        shape = [1 if dim is None else x.shape[dim] for dim in self._kept(x)]
        return Result(shape, dtypes.widened(x.dtype))

    def rule(self, x: Spec) -> Rule:
        return Rule([range(x.ndim)], [self._kept(x)], linear=FIRST)

    def _kept(self, x: Spec) -> list[int | None]:
        """The operand's dimension behind each of the result's."""
        dims = [None if dim in self.dims else dim for dim in range(x.ndim)]
        return [dim for dim in dims if self.keepdim or dim is not None]

    def kernel(self, site: Site, x: Array) -> Array:
        return x.sum(axis=self.dims, keepdims=self.keepdim)

    def grad_x(self, grad: Tensor, specs: Sequence[Spec]) -> Tensor:
        shape = specs[0].shape
        kept = [1 if dim in self.dims else size for dim, size in enumerate(shape)]
        return grad.reshape(kept).expand(shape)


@autocast_as(Autocast.FLOAT32)
def sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The sum over `dim`, or over everything.

    >>> flow.ones(2, 3).sum(1).tolist()
    [3.0, 3.0]
    """
    dims = normalize_dims("sum", dim, input.ndim)
    total = apply(Sum, convert("sum", input, dtype), dims=dims, keepdim=keepdim)
    return convert("sum", total, dtype or (input.dtype if input.dtype._is_half else None))


def _sum_to_shape(input: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Undo a broadcast from `shape`. Half precision gives float32."""
    have = input._spec.shape
    new = len(have) - len(shape)
    stretched = [new + dim for dim, size in enumerate(shape) if size != have[new + dim]]
    total = apply(Sum, input, dims=(*range(new), *stretched), keepdim=bool(stretched))
    return total.reshape(shape) if stretched and new else total


class ReduceMethods:
    sum = sum
    _sum_to_shape = _sum_to_shape
