"""Dropout. A mask depends on the seed, the draw number and global indices, never on the layout."""

from __future__ import annotations

import math

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Op, Result
from distrt._core.random import Draw, Key
from distrt._core.state import override
from distrt._core.tensor import Tensor
from distrt._core.tensor.mutation import write
from distrt._layout.rule import FIRST, Rule
from distrt._layout.sbp import B, Sbp
from distrt._layout.spec import Spec, make_spec
from distrt._ops.arguments import tensor_argument
from distrt._ops.creation.filled import filled
from distrt._ops.creation.limits import number_argument
from distrt._ops.creation.philox import draw_shard
from distrt._ops.elementwise.base import pointwise_result

__all__ = ["dropout", "dropout1d", "dropout2d", "dropout3d"]


class Dropout(Op):
    """`x` times `1 / (1 - p)` where its random word is at least `ceil(p * 2**32)`, else times 0.

    The factor is rounded to the computing dtype first. Backward draws the mask again, so nothing
    is saved.
    """

    prefer: tuple[Sbp, ...] = ()

    def infer(self, x: Spec, seed: Spec, draw: Spec, p: Spec) -> Result:
        if not x.dtype.is_floating_point:
            raise RuntimeError(f"dropout: the input must be floating point, not {x.dtype}.")
        return pointwise_result(self.name, [x], x.dtype)

    def rule(self, x: Spec, seed: Spec, draw: Spec, p: Spec) -> Rule:
        return Rule.elementwise(x.ndim, linear=FIRST, prefer=self.prefer)

    def kernel(self, ctx: KernelContext, x: Array, seed: int, draw: int, p: float) -> Array:
        last_dropped = math.ceil(p * 2**32) - 1
        scale = ctx.dtype.type(1 / (1 - p) if p < 1 else 0)
        key, spec = Key(seed, draw), ctx.outputs[0]
        out = draw_shard(ctx, spec, key, ctx.dtype, lambda bits: bits.words() > last_dropped)
        out *= scale
        out *= x
        return out

    def grad_x(self, grad: Tensor, seed: int, draw: int, p: float, specs: list[Spec]) -> Tensor:
        return apply(Dropout, grad, seed, draw, p, prefer=specs[0].layout.sbp)


def _probability(op: str, input: Tensor, p: float) -> float:
    tensor_argument(op, input)
    p = float(number_argument(op, "p", p))
    if not 0 <= p <= 1:
        raise ValueError(f"{op}: the probability has to be between 0 and 1, but it is {p}.")
    return p


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and scale the others by `1 / (1 - p)`.

    >>> set(flow.nn.functional.dropout(flow.ones(100), 0.5).tolist()) == {0.0, 2.0}
    True
    """
    p = _probability("dropout", input, p)
    if not training or p == 0:
        return input
    with Draw("dropout", None, input._spec.layout) as draw:
        result = draw.mark(apply(Dropout, input, *draw.key, p))
        return write("dropout", input, result, replaces=False) if inplace else result


def _drop_channels(
    op: str, input: Tensor, p: float, training: bool, inplace: bool, leading: int
) -> Tensor:
    """Dropout with one choice for each index of the first `leading` dimensions."""
    if not training or p == 0:
        return input
    spec = input._spec
    shape = spec.shape[:leading] + (1,) * (spec.ndim - leading)
    sbp = [s if s._dim is not None and s._dim < leading else B for s in spec.layout.sbp]
    ones = filled(make_spec(shape, spec.dtype, spec.layout.with_sbp(sbp)), 1)
    with Draw(op, None, spec.layout) as draw, override(autocast=()):
        result = input * draw.mark(apply(Dropout, ones, *draw.key, p))
        return write(op, input, result, replaces=False) if inplace else result


def _check_rank(op: str, input: Tensor, *allowed: int) -> None:
    if input.ndim not in allowed:
        raise RuntimeError(
            f"{op}: the input must have {' or '.join(map(str, allowed))} dimensions, "
            f"but its shape is {input._spec.shape}."
        )


def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels of an (N, C, L) or (C, L) tensor.

    >>> len(set(flow.nn.functional.dropout1d(flow.ones(1, 9)).tolist()[0]))
    1
    """
    p = _probability("dropout1d", input, p)
    _check_rank("dropout1d", input, 2, 3)
    return _drop_channels("dropout1d", input, p, training, inplace, input.ndim - 1)


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels of an (N, C, H, W) tensor. Three dimensions are (N, C, L).

    >>> len(set(flow.nn.functional.dropout2d(flow.ones(1, 1, 3, 3)).numpy().flat))
    1
    """
    p = _probability("dropout2d", input, p)
    _check_rank("dropout2d", input, 2, 3, 4)
    return _drop_channels("dropout2d", input, p, training, inplace, 2)


def dropout3d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels of an (N, C, D, H, W) or (C, D, H, W) tensor.

    >>> len(set(flow.nn.functional.dropout3d(flow.ones(1, 2, 2, 2)).numpy().flat))
    1
    """
    p = _probability("dropout3d", input, p)
    _check_rank("dropout3d", input, 4, 5)
    return _drop_channels("dropout3d", input, p, training, inplace, input.ndim - 3)
