"""`view(dtype)`, which reads a tensor's bytes as another dtype."""

from __future__ import annotations

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Result, ViewOp
from distrt._core.tensor import Tensor
from distrt._core.tensor.storage import ViewStep
from distrt._core.tensor.views import link
from distrt._layout.dtypes import DType
from distrt._layout.rule import Rule
from distrt._layout.spec import Spec


class ViewDtype(ViewOp):
    """The last dimension grows or shrinks by the ratio of the two dtypes' sizes."""

    dtype: DType

    def infer(self, x: Spec) -> Result:
        old, new = x.dtype.itemsize, self.dtype.itemsize
        if old == new:
            return Result(x.shape, self.dtype, x.strides)
        if x.strides[-1:] != (1,) or any(n * old % new for n in (x.shape[-1], *x.strides[:-1])):
            raise RuntimeError(
                f"view: {x.dtype} of shape {x.shape} and stride {x.strides} cannot be viewed as "
                f"{self.dtype}. Its last dimension must have stride 1, and its rows must consist "
                "of whole elements of the new dtype."
            )
        strides = (*(stride * old // new for stride in x.strides[:-1]), 1)
        return Result((*x.shape[:-1], x.shape[-1] * old // new), self.dtype, strides)

    def rule(self, x: Spec) -> Rule:
        is_resized = x.dtype.itemsize != self.dtype.itemsize
        return Rule.elementwise(x.ndim, whole=[x.ndim - 1] * is_resized)

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        if x.itemsize != self.dtype.itemsize and x.strides[-1] != x.itemsize:
            x = x.copy(order="C")
        return x.view(self.dtype._numpy)


def view_dtype(input: Tensor, dtype: DType) -> Tensor:
    """A view that has no gradient."""

    def take(parent: Tensor) -> Tensor:
        view: Tensor = apply(ViewDtype, parent, dtype=dtype)
        # The shard may be a copy, and only `put_back` restores the parent's dtype.
        link(view, parent, ViewStep(take, put_back, moves=True))
        return view

    def put_back(parent: Tensor, view: Tensor) -> Tensor:
        return apply(ViewDtype, view, dtype=parent.dtype)

    return take(input.detach())
