"""What all elementwise ops have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from distrt._core.op import Op, Result
from distrt._layout import dtypes, strides
from distrt._layout.dtypes import DType
from distrt._layout.rule import Rule
from distrt._layout.spec import Spec, common_dtype
from distrt._ops.arguments import broadcast_shape


def pointwise_result(op: str, operands: Sequence[Spec | None], dtype: DType) -> Result:
    """The operands' broadcast shape, with dimensions in their memory order."""
    tensors = [spec for spec in operands if spec is not None and not spec.is_number]
    shape = broadcast_shape(op, *(spec.shape for spec in tensors))
    if all(spec.is_contiguous for spec in tensors):
        return Result(shape, dtype)
    expanded = [strides.broadcast(spec.shape, spec.strides, shape) for spec in tensors]
    return Result(shape, dtype, strides.following(shape, expanded))


class Pointwise(Op):
    """An op whose operands are broadcast and promoted to one dtype, which is the result's."""

    #: The groups of operands that it is linear in: see `Rule.linear`.
    linear: ClassVar[Sequence[Sequence[int]]] = ()
    #: Whether integer and bool operands become float32.
    needs_floats: ClassVar[bool] = False

    def cast(self, *operands: Any, **_: Any) -> DType | Sequence[DType | None]:
        if any(spec is None for spec in operands):
            raise TypeError(f"{self.name}: expected a tensor or a number, not None.")
        dtype = common_dtype(operands)
        return dtypes.float32 if self.needs_floats and not dtype.is_floating_point else dtype

    def infer(self, *operands: Any, **_: Any) -> Result:
        return pointwise_result(self.name, operands, common_dtype(operands))

    def rule(self, *operands: Any, **_: Any) -> Rule:
        return Rule.elementwise(*(spec.ndim for spec in operands), linear=self.linear)
