"""Splitting a tensor into consecutive pieces, and `Cat`. Each is the other's backward."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._backends.fusion import primitives
from distrt._backends.fusion.primitives import Primitive
from distrt._core.autograd.tape import Gradients, Node, edge_to
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Op, Result, ViewOp
from distrt._core.tensor import Tensor
from distrt._layout.dtypes import DType, promote_types
from distrt._layout.rule import FIRST, Rule
from distrt._layout.spec import Spec
from distrt._ops.shaping.axes import unsqueeze
from distrt._ops.shaping.slices import narrow_unchecked, select

Pieces = tuple[Tensor, ...]


class Unshard(ViewOp):
    """Gathers `dim` if it is split, so that all the pieces cut from it share one transfer."""

    name = "split"
    dim: int

    def infer(self, x: Spec) -> Result:
        return Result(x.shape, x.dtype, x.strides, is_view=True)

    def rule(self, x: Spec) -> Rule:
        return Rule.elementwise(x.ndim, whole=[self.dim], linear=FIRST)

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        return x[...]

    def primitive(self, ctx: KernelContext, numbers: Mapping[int, Any]) -> Primitive:
        return primitives.View(primitives.identity(len(ctx.shape)))

    def grad_x(self, grad: Tensor) -> Tensor:
        return grad

    def put_back(self, parent: Tensor, view: Tensor) -> Tensor:
        return view


class Cat(Op):
    computes = False
    dim: int

    def cast(self, *parts: Spec) -> DType:
        return functools.reduce(promote_types, [part.dtype for part in parts])

    def infer(self, *parts: Spec) -> Result:
        dim, first = self.dim, parts[0].shape
        before, after = first[:dim], first[dim + 1 :]
        for number, part in enumerate(parts):
            shape = part.shape
            if len(shape) != len(first) or (shape[:dim], shape[dim + 1 :]) != (before, after):
                raise RuntimeError(
                    f"cat: sizes must match except in dimension {dim}, but tensor 0 has the shape "
                    f"{first} and tensor {number} has {shape}."
                )
        return Result((*before, sum(part.shape[dim] for part in parts), *after), parts[0].dtype)

    def rule(self, *parts: Spec) -> Rule:
        ndims = [part.ndim for part in parts]
        # A single part is only copied, as when the first keys go into an empty cache.
        whole = [self.dim] if len(parts) > 1 else []
        return Rule.elementwise(*ndims, whole=whole, linear=[range(len(parts))])

    def kernel(self, ctx: KernelContext, *parts: Array) -> Array:
        return ctx.xp.concatenate(parts, axis=self.dim)

    def primitive(self, ctx: KernelContext, numbers: Mapping[int, Any]) -> Primitive:
        dims, boxes, sources, start = range(len(ctx.shape)), [], [], 0
        for part in range(len(ctx.operands)):
            held = range(start, start + ctx.shape_of(part)[self.dim])
            boxes.append(tuple(held if d == self.dim else range(ctx.shape[d]) for d in dims))
            sources.append(primitives.index_map(len(dims), dims, [-d.start for d in boxes[-1]]))
            start = held.stop
        return primitives.Join(boxes, sources)

    def grads(self, grad: Tensor, specs: Sequence[Spec]) -> Gradients:
        if len(specs) == 1:
            return [grad]
        return pieces(grad, self.dim, [spec.shape[self.dim] for spec in specs])


class _SplitBackward(Node):
    """The backward node that all pieces share. It concatenates their gradients.

    With a node of its own, each piece would make a gradient as large as the whole tensor.
    """

    __slots__ = ("_dim", "_lack_dim")

    def __init__(self, whole: Tensor, parts: Pieces, dim: int) -> None:
        super().__init__([edge_to(whole)], [part._spec for part in parts])
        self._dim = dim
        self._lack_dim = parts[0].ndim < whole.ndim

    def name(self) -> str:
        return "split"

    def backward(self, gradients: Gradients) -> Gradients:
        known = next(grad for grad in gradients if grad is not None)
        parts = [
            known.new_zeros(spec.shape) if grad is None else grad
            for grad, spec in zip(gradients, self.specs, strict=True)
        ]
        if self._lack_dim:
            parts = [unsqueeze(part, self._dim) for part in parts]
        return [apply(Cat, *parts, dim=self._dim)]


def _with_shared_backward(whole: Tensor, parts: Pieces, dim: int) -> Pieces:
    if len(parts) > 1 and parts[0]._node is not None:
        node = _SplitBackward(whole, parts, dim)
        for number, part in enumerate(parts):
            part._node, part._output = node, number
    return parts


def unshard(x: Tensor, dim: int) -> Tensor:
    """`x`, or a view of it in which `dim` is whole on each rank."""
    return apply(Unshard, x, dim=dim) if x._spec.layout.parts(dim) else x


def pieces(x: Tensor, dim: int, lengths: Sequence[int]) -> Pieces:
    """Views of consecutive stretches of `dim`, whose `lengths` add up to its size."""
    if len(lengths) > 1:
        x = unshard(x, dim)
    stretches = zip(itertools.accumulate(lengths, initial=0), lengths, strict=False)
    return _with_shared_backward(
        x, tuple(narrow_unchecked(x, dim, *each) for each in stretches), dim
    )


def positions(x: Tensor, dim: int) -> Pieces:
    """A view of each position of `dim`, without that dimension."""
    x = unshard(x, dim)
    return _with_shared_backward(x, tuple(select(x, dim, at) for at in range(x.shape[dim])), dim)
