"""`as_strided`, which indexes the memory that PyTorch would give the global tensor."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Result, ViewOp
from distrt._core.tensor import Tensor
from distrt._core.tensor.views import ancestry
from distrt._layout.rule import FIRST, Rule
from distrt._layout.spec import Spec
from distrt._ops.arguments import integer, integers, tensor_argument
from distrt._ops.indexing.arrays import IndexBackward, UnsafeIndexPut
from distrt._ops.shaping.parts import put, replicated_constant


class AsStrided(ViewOp):
    """A view of a contiguous vector, from its element `start` on."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int

    def infer(self, x: Spec) -> Result:
        return Result(self.shape, x.dtype, self.strides, is_view=True)

    def rule(self, x: Spec) -> Rule:
        return Rule((), (), linear=FIRST)

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        steps = [stride * x.strides[0] for stride in self.strides]
        return ctx.xp.lib.stride_tricks.as_strided(x[self.start :], ctx.shape, steps)

    def _positions(self, like: Tensor) -> Tensor:
        grid = np.indices(self.shape, np.int64, sparse=True)
        offsets = (index * stride for index, stride in zip(grid, self.strides, strict=True))
        return replicated_constant(like, np.asarray(sum(offsets, np.int64(self.start))))

    def grad_x(self, grad: Tensor, specs: Sequence[Spec]) -> Tensor:
        return apply(IndexBackward, grad, self._positions(grad), dim=0, like=specs[0])

    def put_back(self, parent: Tensor, view: Tensor) -> Tensor:
        return put(UnsafeIndexPut, parent, view, self._positions(view), dim=0)

    def offset_in(self, parent: Spec) -> int:
        return self.start


def _bases(x: Tensor) -> list[tuple[Tensor, int]]:
    """`x` and each tensor that it is a view of, with the offset of its first element in the last.

    The list ends where autograd's history does, since ranks may differ in the links beyond.
    """
    found = [(x, 0)]
    for tensor, view in ancestry(x):
        is_leaf = tensor.requires_grad and tensor.is_leaf
        if is_leaf or not view.is_differentiable or view.step.offset_in is None:
            break
        found.append((view.parent, found[-1][1] + view.step.offset_in(view.parent._spec)))
    return [(tensor, found[-1][1] - distance) for tensor, distance in found]


def storage_offset(input: Tensor) -> int:
    """How many elements of the global tensor's base come before its first one.

    >>> flow.ones(3, 4)[1:, 2].storage_offset()
    6
    """
    return _bases(input)[0][1]


def as_strided(
    input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """A view of the memory of `input`'s base, with any size and strides. It is not split.

    >>> flow.arange(5).as_strided((2, 3), (2, 1)).tolist()
    [[0, 1, 2], [2, 3, 4]]
    """
    op = "as_strided"
    bases = _bases(tensor_argument(op, input))
    shape, strides = integers(op, [size]), integers(op, [stride])
    first = bases[0][1] if storage_offset is None else integer(op, "storage_offset", storage_offset)
    if len(shape) != len(strides) or min((first, *shape, *strides)) < 0:
        raise RuntimeError(
            f"{op}: the size {shape} and the stride {strides} must be equally long. Neither they "
            f"nor the storage offset {first} can be negative."
        )
    if 0 in shape:
        return apply(AsStrided, input.reshape(-1)[:0], shape=shape, strides=strides, start=0)
    last = first + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
    for base, offset in bases:
        order = sorted(range(base.ndim), key=base._spec.strides.__getitem__, reverse=True)
        in_memory_order = base.permute(order)
        if in_memory_order.is_contiguous() and offset <= first <= last < offset + base.numel():
            flat = in_memory_order.view(-1)
            return apply(AsStrided, flat, shape=shape, strides=strides, start=first - offset)
    raise RuntimeError(
        f"{op}: the size {shape} and the stride {strides} reach elements {first} to {last}, which "
        f"is out of bounds for a base of shape {bases[-1][0]._spec.shape} and stride "
        f"{bases[-1][0]._spec.strides}."
    )


class StridedMethods:
    as_strided = as_strided
    storage_offset = storage_offset
