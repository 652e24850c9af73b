"""The check of a vector of offsets, which divides a dimension into consecutive groups."""

from __future__ import annotations

from collections.abc import Sequence

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Bounds, Op, Result
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._layout.rule import WHOLE, Rule
from distrt._layout.spec import Spec


class CheckOffsets(Op):
    """A whole copy of `offsets`, whose differences are `steps`. A subclass names the caller."""

    length: int

    def infer(self, offsets: Spec, steps: Spec) -> Result:
        return Result(offsets.shape, offsets.dtype)

    def rule(self, offsets: Spec, steps: Spec) -> Rule:
        return WHOLE

    def bounds(self, offsets: Spec, steps: Spec) -> Sequence[Bounds]:
        outside = f"an offset is {{}}, but the dimension that they divide has size {self.length}."
        descending = "the offsets must not decrease, but they have a step of {}."
        allowed = range(self.length + 1)
        return [
            Bounds(0, allowed, outside, error=RuntimeError),
            Bounds(1, allowed, descending, error=RuntimeError),
        ]

    def kernel(self, ctx: KernelContext, offsets: Array, steps: Array) -> Array:
        return offsets.copy()


def checked_offsets(check: type[CheckOffsets], offsets: Tensor, length: int) -> Tensor:
    """`offsets`, whole on every rank. It is an error unless they ascend from 0 to `length`."""
    whole = convert(check.name, offsets, layout=offsets._spec.layout.replicated())
    return apply(check, whole, whole.diff(), length=length)
