"""`Put`, the base class of ops that write part of a tensor, and helpers for indexing ops."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Op, Result
from distrt._core.dispatch.plan import common_layout, solve_routing
from distrt._core.state import state
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._core.tensor.host import HostArray, from_whole
from distrt._core.tensor.mutation import update, write
from distrt._layout import strides
from distrt._layout.dtypes import DType, Kind
from distrt._layout.layout import Layout
from distrt._layout.rule import FIRST, Factors, Rule
from distrt._layout.sbp import B, P, Sbp, split
from distrt._layout.spec import NUMBER_SPECS, Spec
from distrt._ops.creation.limits import check_fits


class Put(Op):
    """Writes the second operand, a tensor or a number, into part of the first or of its copy.

    The rule gives every dimension of the first operand a factor, so that it never has to move.
    """

    computes = False
    #: Whether the kernel writes into the first operand, as it may under `update`.
    in_place: bool

    def cast(self, x: Spec, value: Spec | None, *rest: Any) -> Sequence[DType | None]:
        if value is None:
            raise TypeError(f"{self.name}: expected a tensor or a number, not None.")
        return [None, x.dtype, *[None] * len(rest)]

    def infer(self, x: Spec, *rest: Any) -> Result:
        return Result(x.shape, x.dtype, strides.following(x.shape, [x.strides]))

    @staticmethod
    def linear(value: Spec) -> Sequence[Sequence[int]]:
        return () if value.is_number else ((0, 1),)

    def target(self, x: Array) -> Array:
        return x if self.in_place else x.copy()


def _check_number(op: str, x: Tensor, value: Any) -> None:
    """Check that a number fits an integer tensor. In floats it overflows to inf, as in PyTorch."""
    if x._spec.dtype._kind is Kind.INTEGER and isinstance(value, int | float | np.number):
        check_fits(op, value.item() if isinstance(value, np.number) else value, x.dtype)


def put(op_type: type[Put], x: Tensor, *operands: Any, **attributes: Any) -> Tensor:
    """The result of a `Put`, in new memory."""
    _check_number(op_type.name, x, operands[0])
    return apply(op_type, x, *operands, in_place=False, **attributes)


def put_(op: str, op_type: type[Put], x: Tensor, *operands: Any, **attributes: Any) -> Tensor:
    """Run a `Put` on `x` in place. `x` keeps its layout, and the other operands move to fit it.

    Unless autograd records it, only the part that changes is touched.
    """
    _check_number(op, x, operands[0])
    if x._spec.layout.placement is not None:
        operands = _redistributed(op, op_type, x, operands, attributes)
    operands = tuple(each.clone() if _shares_memory(each, x) else each for each in operands)
    value = operands[0]
    if state.grad_enabled and (x.requires_grad or getattr(value, "requires_grad", False)):
        return write(op, x, put(op_type, x, *operands, **attributes), replaces=False)
    update(op_type, [x], *operands, in_place=True, **attributes)
    return x


def _shares_memory(operand: object, x: Tensor) -> bool:
    if not isinstance(operand, Tensor) or operand._storage is None or x._storage is None:
        return operand is x
    return operand._storage.memory is x._storage.memory


def _redistributed(
    op: str, op_type: type[Put], x: Tensor, operands: Sequence[Any], attributes: dict[str, Any]
) -> tuple[Any, ...]:
    specs = [each._spec if isinstance(each, Tensor) else None for each in operands]
    layouts = _operand_layouts(op, op_type, tuple(attributes.items()), x._spec, *specs)
    dtypes = [x.dtype, *[None] * (len(operands) - 1)]
    return tuple(
        each if layout is None else convert(op, each, dtype, layout)
        for each, dtype, layout in zip(operands, dtypes, layouts, strict=True)
    )


@functools.lru_cache(maxsize=4096)
def _operand_layouts(
    op: str,
    op_type: type[Put],
    attributes: tuple[tuple[str, Any], ...],
    x: Spec,
    *operands: Spec | None,
) -> list[Layout | None]:
    """The layouts that a `Put`'s other operands need if `x` is not to move.

    It is None for a number, and under routing, which leaves `x` in place by itself.
    """
    common_layout(op, [x, *filter(None, operands)])
    primitive = op_type(in_place=False, **dict(attributes))
    specs = [spec or NUMBER_SPECS[x.dtype._kind] for spec in operands]
    if solve_routing(primitive, [x.computed, *specs], primitive.infer(x, *specs)):
        return [None] * len(operands)
    own, *others = primitive.rule(x, *specs).operands

    def fitting_sbp(entry: Sbp, position: int) -> Sbp:
        if entry._dim is None:
            return P if entry is P and position == 0 else B
        sized = list(zip(others[position], specs[position].shape, strict=True))
        wanted = (own[entry._dim], x.shape[entry._dim])
        return split(sized.index(wanted)) if wanted in sized else B

    return [
        None
        if spec is None
        else x.layout.with_sbp([fitting_sbp(entry, position) for entry in x.layout.sbp])
        for position, spec in enumerate(operands)
    ]


def fitted(op: str, value: Any, shape: Sequence[int]) -> Any:
    """Check that `value` broadcasts to `shape`, and drop its extra leading dimensions of size 1."""
    if not isinstance(value, Tensor) or value._spec.shape == shape:
        return value
    given = value._spec.shape
    extra = max(len(given) - len(shape), 0)
    wanted = (*[1] * extra, *shape)[len(shape) + extra - len(given) :]
    if any(size not in (1, goal) for size, goal in zip(given, wanted, strict=True)):
        raise RuntimeError(
            f"{op}: a value of shape {given} cannot be broadcast to the shape {tuple(shape)} of "
            "the part that it is written to."
        )
    return value.squeeze(tuple(range(extra))) if extra else value


def scatter_rule(operands: Sequence[Factors], like: Spec, *, is_linear: bool = True) -> Rule:
    """The rule of an op that scatters its first operand into a new tensor, split like `like`."""
    sbp = like.layout.sbp
    # If the result is to be split, reducing the small operand is cheaper than reducing the result.
    stays_partial = is_linear and all(entry._dim is None for entry in sbp)
    return Rule(operands, [range(like.ndim)], linear=FIRST if stays_partial else (), prefer=sbp)


def additive_identity(ctx: KernelContext) -> Array:
    """A 0-d zero that changes no sum. For floats it is -0.0, since -0.0 + 0.0 is 0.0."""
    return ctx.xp.full((), -0.0, ctx.outputs[0].dtype._numpy)


def replicated_constant(x: Tensor, array: HostArray) -> Tensor:
    """`array`, which is equal on all ranks, as a replicated tensor on `x`'s placement or device."""
    lineage = zlib.crc32(np.ascontiguousarray(array).tobytes()) if x.is_global else 0
    return from_whole(array, x._spec.layout.replicated(), lineage)
