"""`reshape`, `view`, `expand`, `flatten` and their variants."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._backends.fusion import primitives
from distrt._backends.fusion.primitives import Primitive
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Result, ViewOp
from distrt._core.tensor import Tensor
from distrt._layout import strides
from distrt._layout.dtypes import DType, checked
from distrt._layout.rule import FIRST, Rule
from distrt._layout.spec import Spec
from distrt._ops.arguments import broadcast_shape, integers, normalize_dim, tensor_argument
from distrt._ops.shaping.bits import view_dtype


class Reshape(ViewOp):
    """A view if the global tensor's strides allow one, and otherwise a copy."""

    may_copy = True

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
        # An input and an output dimension share a factor if the sizes before them have the same
        # product.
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

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        spec = ctx.operands[0]
        assert spec is not None
        if not spec.is_contiguous and ctx.outputs[0].is_contiguous:
            # The global reshape is a copy, so force one. NumPy could return a view of some shards.
            x = x.copy(order="C")
        return x.reshape(ctx.shape)

    def primitive(self, ctx: KernelContext, numbers: Mapping[int, Any]) -> Primitive:
        source = primitives.regrouping(ctx.shape_of(0), ctx.shape)
        return primitives.Repack(ctx.shape_of(0)) if source is None else primitives.View(source)

    def grad_x(self, grad: Tensor, specs: Sequence[Spec]) -> Tensor:
        return reshape(grad, specs[0].shape)

    def put_back(self, parent: Tensor, view: Tensor) -> Tensor:
        return reshape(view, parent.shape)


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

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        # `broadcast_to` is read-only in NumPy, which matters only if nothing is repeated.
        spec = ctx.operands[0]
        assert spec is not None
        if 0 in ctx.shape:
            return ctx.xp.empty(ctx.shape, x.dtype)
        if spec.numel == ctx.outputs[0].numel and x.size == math.prod(ctx.shape):
            return x.reshape(ctx.shape)
        return ctx.xp.broadcast_to(x, ctx.shape)

    def primitive(self, ctx: KernelContext, numbers: Mapping[int, Any]) -> Primitive:
        return primitives.View(primitives.broadcasting(ctx.shape_of(0), ctx.shape))

    def grad_x(self, grad: Tensor) -> Tensor:
        return grad

    def put_back(self, parent: Tensor, view: Tensor) -> Tensor:
        # A view that repeats elements cannot be written, so this one only added dimensions.
        return reshape(view, parent.shape) if view._spec.numel else parent


def _sizes(op: str, given: Sequence[Any], keyword: Sequence[int] | None) -> tuple[int, ...]:
    if bool(given) == (keyword is not None):
        raise TypeError(f"{op}: give the shape once, as in {op}(2, 3) or {op}((2, 3)).")
    return integers(op, given or [keyword])


def reshape(input: Tensor, *sizes: Any, shape: Sequence[int] | None = None) -> Tensor:
    """The same elements in another shape: a view where possible. One size may be -1.

    >>> flow.ones(6).reshape(2, -1).shape
    distrt.Size([2, 3])
    """
    return apply(Reshape, input, shape=_sizes("reshape", sizes, shape))


@functools.lru_cache(maxsize=4096)
def _viewable(x: Spec, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return `shape`, after checking that a view of `x` can have it.

    `Reshape` cannot make this check, since it also runs on gradients, which have other strides.
    """
    if not Reshape(shape=shape).infer(x).is_view:
        raise RuntimeError(
            f"view: the shape {shape} is not compatible with the input's size and stride "
            f"({x.shape} and {x.strides}). Use .reshape(...), which copies when it must."
        )
    return shape


def view(
    input: Tensor, *sizes: Any, size: Sequence[int] | None = None, dtype: DType | None = None
) -> Tensor:
    """`reshape`, but an error where the global tensor's strides would call for a copy.

    Given a dtype in place of a shape, it reads the same bytes as that dtype.

    >>> flow.ones(6).view(2, -1).shape
    distrt.Size([2, 3])
    """
    if sizes and isinstance(sizes[0], DType):
        dtype, sizes = sizes[0], sizes[1:]
    if dtype is not None:
        if sizes or size is not None:
            raise TypeError("view: give either a shape or a dtype.")
        return view_dtype(input, checked("view", dtype))
    return apply(Reshape, input, shape=_viewable(input._spec, _sizes("view", sizes, size)))


def expand(input: Tensor, *sizes: Any, size: Sequence[int] | None = None) -> Tensor:
    """A view that repeats dimensions of size 1. A size of -1 keeps a dimension as it is.

    >>> flow.ones(1, 3).expand(2, -1).shape
    distrt.Size([2, 3])
    """
    return apply(Expand, input, shape=_sizes("expand", sizes, size))


def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    """`input.reshape(other.shape)`.

    >>> flow.ones(6).reshape_as(flow.ones(2, 3)).shape
    distrt.Size([2, 3])
    """
    return apply(Reshape, input, shape=tensor_argument("reshape_as", other, "other")._spec.shape)


def view_as(input: Tensor, other: Tensor) -> Tensor:
    """`input.view(other.shape)`.

    >>> flow.ones(6).view_as(flow.ones(2, 3)).shape
    distrt.Size([2, 3])
    """
    return view(input, tensor_argument("view_as", other, "other")._spec.shape)


def expand_as(input: Tensor, other: Tensor) -> Tensor:
    """`input.expand(other.shape)`.

    >>> flow.ones(3).expand_as(flow.ones(2, 3)).shape
    distrt.Size([2, 3])
    """
    return apply(Expand, input, shape=tensor_argument("expand_as", other, "other")._spec.shape)


def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    """`input.expand(size)`.

    >>> flow.broadcast_to(flow.ones(3), (2, 3)).shape
    distrt.Size([2, 3])
    """
    return expand(input, size)


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of `tensors`, expanded to their common shape.

    >>> flow.broadcast_tensors(flow.ones(3), flow.ones(2, 1))[0].shape
    distrt.Size([2, 3])
    """
    shapes = [tensor_argument("broadcast_tensors", tensor)._spec.shape for tensor in tensors]
    shape = broadcast_shape("broadcast_tensors", (), *shapes)
    return tuple(apply(Expand, tensor, shape=shape) for tensor in tensors)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """`input` with the dimensions from `start_dim` to `end_dim` merged into one.

    >>> flow.ones(2, 3, 4).flatten(1).shape
    distrt.Size([2, 12])
    """
    shape = tensor_argument("flatten", input)._spec.shape
    start = normalize_dim("flatten", start_dim, len(shape))
    end = normalize_dim("flatten", end_dim, len(shape))
    if start > end:
        raise RuntimeError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}.")
    if shape and start == end:
        return input
    merged = math.prod(shape[start : end + 1])
    return apply(Reshape, input, shape=(*shape[:start], merged, *shape[end + 1 :]))


def ravel(input: Tensor) -> Tensor:
    """The elements as one contiguous row.

    >>> flow.ones(2, 3).ravel().shape
    distrt.Size([6])
    """
    return reshape(tensor_argument("ravel", input).contiguous(), input._spec.numel)


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """A view with `dim` divided into dimensions of `sizes`, one of which may be -1.

    >>> flow.ones(2, 12).unflatten(1, (3, -1)).shape
    distrt.Size([2, 3, 4])
    """
    shape = tensor_argument("unflatten", input)._spec.shape
    dim = normalize_dim("unflatten", dim, len(shape))
    parts = integers("unflatten", [sizes])
    known = math.prod(size for size in parts if size != -1)
    if shape and parts.count(-1) == 1 and known > 0:
        parts = tuple(shape[dim] // known if size == -1 else size for size in parts)
    if not shape or min(parts, default=-1) < 0 or math.prod(parts) != shape[dim]:
        raise RuntimeError(
            f"unflatten: the sizes {sizes} do not multiply up to dimension {dim} of {shape}."
        )
    return apply(Reshape, input, shape=(*shape[:dim], *parts, *shape[dim + 1 :]))


class ViewMethods:
    reshape = reshape
    reshape_as = reshape_as
    view = view
    view_as = view_as
    expand = expand
    expand_as = expand_as
    broadcast_to = broadcast_to
    flatten = flatten
    unflatten = unflatten
    ravel = ravel
