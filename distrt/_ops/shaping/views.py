"""Views that rearrange dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from distrt._backends import Array
from distrt._backends.site import Site
from distrt._core.dispatch import apply
from distrt._core.op import Result, ViewOp
from distrt._core.tensor import Tensor
from distrt._layout import strides
from distrt._layout.rule import FIRST, Rule
from distrt._layout.spec import Spec
from distrt._ops.arguments import integers, normalize_dim


class Reshape(ViewOp):
    """A view if the global tensor's strides allow one, and otherwise a copy."""

    shape: tuple[int, ...]

    def infer(self, x: Spec) -> Result:
        shape = self._resolved(x)
        steps = strides.reshaped(x.shape, x.strides, shape)
        return Result(shape, x.dtype, steps, is_view=steps is not None)

    def _resolved(self, x: Spec) -> tuple[int, ...]:
        known = math.prod(size for size in self.shape if size != -1)
        shape = self.shape
        if shape.count(-1) == 1 and known > 0:
            shape = tuple(x.numel // known if size == -1 else size for size in shape)
        if min(shape, default=0) < 0 or math.prod(shape) != x.numel:
            raise RuntimeError(
                f"reshape: the shape {self.shape} is invalid for a tensor of shape {x.shape}, "
                f"which has {x.numel} elements."
            )
        return shape

    def rule(self, x: Spec) -> Rule:
        # Two dimensions correspond if the same number of elements lies outside them.
        def factors(shape: Sequence[int]) -> list[object]:
            outside = [math.prod(shape[:dim]) for dim in range(len(shape))]
            return [
                (count, size > 1, 0 if size > 1 else outside[:dim].count(count))
                for dim, (count, size) in enumerate(zip(outside, shape, strict=True))
            ]

        before, after = factors(x.shape), factors(self._resolved(x))
        shared = set(before) & set(after) if x.numel else set()
        operand, output = ([f if f in shared else None for f in side] for side in (before, after))
        return Rule([operand], [output], linear=FIRST)

    def kernel(self, site: Site, x: Array) -> Array:
        spec = site.operands[0]
        assert spec is not None
        if not spec.is_contiguous and self.infer(spec).strides is None:
            # Some shards could be viewed where the global tensor cannot.
            x = x.copy(order="C")
        return x.reshape(site.shape)

    def grad_x(self, grad: Tensor, specs: Sequence[Spec]) -> Tensor:
        return reshape(grad, specs[0].shape)

    def put_back(self, parent: Tensor, view: Tensor) -> Tensor:
        return reshape(view, parent.shape)


class Permute(ViewOp):
    dims: tuple[int, ...]

    def infer(self, x: Spec) -> Result:
        shape = [x.shape[dim] for dim in self.dims]
        return Result(shape, x.dtype, tuple(x.strides[dim] for dim in self.dims), is_view=True)

    def rule(self, x: Spec) -> Rule:
        return Rule([range(x.ndim)], [self.dims], linear=FIRST)

    def kernel(self, site: Site, x: Array) -> Array:
        return x.transpose(self.dims)

    def grad_x(self, grad: Tensor) -> Tensor:
        return apply(Permute, grad, dims=tuple(map(self.dims.index, range(len(self.dims)))))

    def put_back(self, parent: Tensor, view: Tensor) -> Tensor:
        return self.grad_x(view)


class Expand(ViewOp):
    shape: tuple[int, ...]

    def infer(self, x: Spec) -> Result:
        new = len(self.shape) - x.ndim
        old = (None,) * new + x.shape
        shape = [o if s == -1 and o is not None else s for s, o in zip(self.shape, old)]  # noqa: B905
        if new < 0 or any(s < 0 or o not in (None, 1, s) for s, o in zip(shape, old, strict=True)):
            raise RuntimeError(
                f"expand: a tensor of shape {x.shape} cannot be expanded to {self.shape}. Only "
                "dimensions of size 1 can grow, and new ones go in front."
            )
        return Result(shape, x.dtype, strides.broadcast(x.shape, x.strides, shape), is_view=True)

    def rule(self, x: Spec) -> Rule:
        dims = range(len(self.shape))
        return Rule([dims[len(dims) - x.ndim :]], [dims], linear=FIRST)

    def kernel(self, site: Site, x: Array) -> Array:
        # `broadcast_to` is read-only in NumPy, which matters only if nothing is repeated.
        spec = site.operands[0]
        assert spec is not None
        if spec.numel == site.outputs[0].numel and x.size == math.prod(site.shape):
            return x.reshape(site.shape)
        return site.xp.broadcast_to(x, site.shape)

    def grad_x(self, grad: Tensor) -> Tensor:
        return grad

    def put_back(self, parent: Tensor, view: Tensor) -> Tensor:
        # A view that repeats elements cannot be written, so this one only added dimensions.
        return reshape(view, parent.shape)


def reshape(input: Tensor, *shape: Any) -> Tensor:
    """The same elements in another shape: a view where possible. One size may be -1.

    >>> flow.ones(6).reshape(2, -1).shape
    distrt.Size([2, 3])
    """
    return apply(Reshape, input, shape=integers("reshape", shape))


def permute(input: Tensor, *dims: Any) -> Tensor:
    """A view with the dimensions in the order `dims`.

    >>> flow.ones(2, 3, 4).permute(2, 0, 1).shape
    distrt.Size([4, 2, 3])
    """
    given = integers("permute", dims)
    order = tuple(normalize_dim("permute", dim, input.ndim) for dim in given)
    if sorted(order) != list(range(input.ndim)):
        raise RuntimeError(
            f"permute: {given} does not name each dimension of the shape {input._spec.shape} once."
        )
    return apply(Permute, input, dims=order)


def expand(input: Tensor, *size: Any) -> Tensor:
    """A view that repeats dimensions of size 1. A size of -1 keeps a dimension as it is.

    >>> flow.ones(1, 3).expand(2, -1).shape
    distrt.Size([2, 3])
    """
    return apply(Expand, input, shape=integers("expand", size))


class ShapeMethods:
    reshape = reshape
    permute = permute
    expand = expand
