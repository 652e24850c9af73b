"""`Pointwise`, the base class of elementwise ops, and helpers that define ops and operators."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._backends.fusion.formulas import trace
from distrt._backends.fusion.primitives import Map, Primitive, broadcasting
from distrt._core.dispatch.op import Autocast, Number, Op, Result
from distrt._core.tensor import Tensor
from distrt._layout import dtypes, strides
from distrt._layout.dtypes import DType, Kind
from distrt._layout.formatting import is_torch_tensor
from distrt._layout.rule import Rule
from distrt._layout.spec import Spec, common_dtype
from distrt._ops.arguments import broadcast_shape

Operand: TypeAlias = Tensor | Number
Operator: TypeAlias = Callable[[Tensor, Operand], Tensor]

#: Values for `Pointwise.kinds`.
FLOATS: Collection[Kind] = (Kind.FLOAT,)
NUMBERS: Collection[Kind] = (Kind.INTEGER, Kind.FLOAT)
BITS: Collection[Kind] = (Kind.BOOL, Kind.INTEGER)

# Arrays are accepted, as are PyTorch's tensors, so that the op can refuse them. After
# NotImplemented, NumPy would silently gather the tensor and do the operation itself.
_OPERAND_TYPES = (Tensor, float, int, np.generic, np.ndarray)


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

    is_elementwise = True
    #: The groups of operands that it is linear in: see `Rule.linear`.
    linear: ClassVar[Sequence[Sequence[int]]] = ()
    #: Whether integer and bool operands become the default floating point dtype.
    needs_floats: ClassVar[bool] = False
    #: The categories that the promoted dtype may be in.
    kinds: ClassVar[Collection[Kind]] = tuple(Kind)

    def cast(self, *operands: Any, **_: Any) -> DType | Sequence[DType | None]:
        return self.promoted(*operands)

    def promoted(self, *operands: Any) -> DType:
        """The dtype in which the op combines `operands`. Raises if it is not defined there."""
        if any(spec is None for spec in operands):
            raise TypeError(f"{self.name}: expected a tensor or a number, not None.")
        dtype = common_dtype(operands)
        if dtype._kind not in self.kinds:
            wanted = " or ".join(kind.name.lower() for kind in self.kinds)
            raise NotImplementedError(
                f"{self.name} is not defined for {dtype}: it takes {wanted} values. "
                "Convert the input with .to(dtype)."
            )
        return (
            dtypes.default_float() if self.needs_floats and not dtype.is_floating_point else dtype
        )

    def infer(self, *operands: Any, **_: Any) -> Result:
        given = [spec for spec in operands if spec is not None]
        return pointwise_result(self.name, given, common_dtype(given))

    def rule(self, *operands: Any, **_: Any) -> Rule:
        ndims = (0 if spec is None else spec.ndim for spec in operands)
        return Rule.elementwise(*ndims, linear=self.linear)

    def primitive(self, ctx: KernelContext, numbers: Mapping[int, Any]) -> Primitive | None:
        arrays = {n: spec for n, spec in enumerate(ctx.operands) if spec and n not in numbers}
        kinds = {n: dtypes.float32 if spec.is_number else spec.dtype for n, spec in arrays.items()}
        arguments = [kinds.get(n, numbers.get(n)) for n in range(len(ctx.operands))]
        formula = trace(self.kernel, ctx, arguments)
        shapes = [spec.local_shape or () for spec in arrays.values()]
        return formula and Map(formula, [broadcasting(shape, ctx.shape) for shape in shapes])


class Predicate(Pointwise):
    """An op that gives bools. A number is rounded to the tensor's dtype before it is compared."""

    computes = False

    def infer(self, *operands: Any, **_: Any) -> Result:
        return pointwise_result(self.name, operands, dtypes.bool_)


def unary(
    name: str,
    # The arguments are tensors, but mypy cannot check a lambda whose methods are not defined yet.
    gradient: Callable[[Any, Any], Tensor],
    formula: str | Callable[[KernelContext, Array], Array] | None = None,
    *,
    autocast: Autocast | None = None,
) -> type[Pointwise]:
    """Define the op of a real function of one variable.

    `formula` is its kernel, or the array library's name for it if that is not `name`. `gradient`
    takes `(grad, x)` or `(grad, out)`. The name of its second parameter decides which is saved.
    """

    def kernel(self: Op, ctx: KernelContext, x: Array) -> Array:
        return formula(ctx, x) if callable(formula) else getattr(ctx.xp, formula or name)(x)

    def from_input(self: Op, grad: Tensor, x: Tensor) -> Tensor:
        return gradient(grad, x)

    def from_output(self: Op, grad: Tensor, out: Tensor) -> Tensor:
        return gradient(grad, out)

    grad_x = {"x": from_input, "out": from_output}[gradient.__code__.co_varnames[1]]
    members = {"name": name, "kernel": kernel, "grad_x": grad_x, "autocast": autocast}
    return type(name.title(), (Pointwise,), {**members, "needs_floats": True})


def binary(name: str, formula: str, base: type[Pointwise], **members: Any) -> type[Pointwise]:
    """Define an op without a gradient that calls the array library's binary function `formula`."""

    def kernel(self: Op, ctx: KernelContext, a: Array, b: Array) -> Array:
        return getattr(ctx.xp, formula)(a, b)

    members |= {"name": name, "kernel": kernel, "numpy_name": formula}
    return type(name.title(), (base,), members)


def operator(function: Callable[[Tensor, Any], Tensor]) -> Operator:
    """Wrap `function` as a Python operator, which returns NotImplemented for unknown types."""

    def run(input: Tensor, other: Operand) -> Tensor:
        if isinstance(other, _OPERAND_TYPES) or is_torch_tensor(type(other)):
            return function(input, other)
        return NotImplemented

    return run


def reflected(function: Callable[[Any, Tensor], Tensor]) -> Operator:
    """Like `operator`, for a tensor on the right."""

    def run(input: Tensor, other: Operand) -> Tensor:
        if isinstance(other, _OPERAND_TYPES) or is_torch_tensor(type(other)):
            return function(other, input)
        return NotImplemented

    return run
