"""The norm of all gradients of a job, for gradient clipping, with one small transfer.

Each rank reduces its shards to one row of two numbers: one for the global tensors, and one for the
local ones. Of replicated shards, only the first rank's count. All ranks then gather the rows and
compute the same norm from them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from distrt._backends import Array, backend_for
from distrt._backends.context import KernelContext
from distrt._backends.plans import plan_cache
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.foreach import foreach_update, with_gradients
from distrt._core.dispatch.op import Op, Result
from distrt._core.distributed.lineages import combined
from distrt._core.tensor import Tensor, wrap
from distrt._core.tensor.conversion import convert
from distrt._core.tensor.views import refresh
from distrt._core.trace.origins import explicit_transfers
from distrt._layout import dtypes
from distrt._layout.device import CPU, Device
from distrt._layout.layout import Layout, broadcast_layout, global_layout, local_layout
from distrt._layout.placement import Placement
from distrt._layout.rule import WHOLE, Rule
from distrt._layout.sbp import B, split
from distrt._layout.spec import Spec, make_spec
from distrt._layout.world import world
from distrt._ops.creation.filled import filled
from distrt._ops.layout_copies import Copies
from distrt._ops.optimizer_steps import ScaleGrad

_ROW = (1, 2)
_explicit = explicit_transfers("the gradients' norm needs every rank's share")


class PartialNorm(Op):
    """A row with `sum(|x| ** order)` over all operands in one column, or `max(|x|)` for inf."""

    # Half precision is widened one operand at a time.
    computes = False

    order: float
    column: int

    def infer(self, *pieces: Spec) -> Result:
        return Result(_ROW, dtypes.float64)

    def rule(self, *pieces: Spec) -> Rule:
        return WHOLE

    def kernel(self, ctx: KernelContext, *pieces: Array) -> Array:
        xp = ctx.xp
        shares = xp.zeros(len(pieces), "float64")
        for index, piece in enumerate(pieces):
            if piece.size == 0:
                continue
            flat = piece.reshape(-1)
            if flat.dtype.itemsize < 4:
                flat = ctx.backend.cast(flat, dtypes.float32)
            if self.order == math.inf:
                shares[index] = xp.maximum(flat.max(), -flat.min())
            elif self.order == 2:
                shares[index] = xp.dot(flat, flat)
            else:
                shares[index] = (xp.abs(flat) ** self.order).sum()
        row = xp.zeros(_ROW, "float64")
        row[0, self.column] = shares.max() if self.order == math.inf else shares.sum()
        return row


class CombineNorms(Op):
    """The norm, from the ranks' rows. Local tensors are replicas, so only the largest counts."""

    order: float

    def infer(self, rows: Spec) -> Result:
        return Result((), dtypes.float64)

    def rule(self, rows: Spec) -> Rule:
        return WHOLE

    def kernel(self, ctx: KernelContext, rows: Array) -> Array:
        if self.order == math.inf:
            return rows.max()
        return (rows[:, 0].sum() + rows[:, 1].max()) ** (1 / self.order)


class TotalNorm(NamedTuple):
    #: The norm, as a local float64 tensor.
    value: Tensor
    #: The layout of the user's result: broadcast on all ranks, unless all parameters are local.
    layout: Layout
    lineage: int


@_explicit
def total_norm(
    op: str, parameters: Sequence[Tensor], order: float, *, always_agree: bool = False
) -> TotalNorm:
    """The norm of all the parameters' gradients, taken as one vector.

    All ranks call this and get the same value, unless all parameters are local and `always_agree`
    is false.
    """
    grads = [g if g._view is None else refresh(g) for g in with_gradients(parameters)[1]]
    # A local parameter may have a gradient on some ranks only, so the parameters decide.
    layouts = list(dict.fromkeys([p._spec.layout for p in parameters]))
    placements = list(dict.fromkeys(layout.placement for layout in layouts))
    agrees = world.size > 1 and (
        always_agree
        or (None in placements and len(placements) > 1)
        or not all(layout.is_everywhere for layout in {grad._spec.layout for grad in grads})
    )
    is_all_on_gpus = bool(layouts) and all(
        layout.device.type == "cuda" and layout.replicated().is_everywhere for layout in layouts
    )
    device = layouts[0].device if is_all_on_gpus else CPU
    lineage = combined([grad._lineage for grad in grads if grad._spec.layout.sbp])

    # Replicas do not distort a maximum, and counting them catches one that has diverged.
    rows = _own_row(op, grads, order, device, counts_replicas=not agrees or order == math.inf)
    if agrees:
        rows = _gathered(op, rows, lineage)
    value = apply(CombineNorms, rows, order=order)

    if not any(placements):
        return TotalNorm(value, value._spec.layout, 0)
    if len(placements) == 1 and layouts[0].replicated().is_everywhere:
        return TotalNorm(value, layouts[0].replicated(), lineage)
    return TotalNorm(value, broadcast_layout(Placement.all(device.type)), lineage)


def _own_row(
    op: str, grads: Sequence[Tensor], order: float, device: Device, counts_replicas: bool
) -> Tensor:
    partial, groups = _grouped(tuple([grad._spec for grad in grads]), counts_replicas)
    whole = list(grads)
    for index in partial:
        whole[index] = convert(op, grads[index], layout=grads[index]._spec.layout.reduced())
    home = local_layout(backend_for(device).device)
    rows = []
    for (_, is_local), members in groups.items():
        pieces = [wrap(whole[index]._data, piece) for index, piece in members]
        row = apply(PartialNorm, *pieces, order=order, column=int(is_local))
        rows.append(convert(op, row, layout=home))
    if not rows:
        return filled(make_spec(_ROW, dtypes.float64, home), 0)
    return functools.reduce(Tensor.maximum if order == math.inf else Tensor.add, rows)


@plan_cache(256)
def _grouped(
    specs: Sequence[Spec], counts_replicas: bool
) -> tuple[list[int], dict[tuple[Layout, bool], list[tuple[int, Spec]]]]:
    """The positions of the partial sums in `specs`, and of the shards that this rank counts.

    The shards come with their specs as local tensors, grouped by device and by whether they were
    local.
    """
    partial = [index for index, spec in enumerate(specs) if spec.layout.is_partial]
    groups: dict[tuple[Layout, bool], list[tuple[int, Spec]]] = {}
    for index, spec in enumerate(specs):
        layout = spec.layout.reduced()
        if spec.local_shape is not None and (counts_replicas or layout.is_first(B, world.rank)):
            here = local_layout(backend_for(layout.device).device)
            piece = make_spec(spec.local_shape, spec.dtype, here)
            groups.setdefault((here, layout.placement is None), []).append((index, piece))
    return partial, groups


def _gathered(op: str, row: Tensor, lineage: int) -> Tensor:
    here = row._spec.layout
    by_rank = global_layout(Placement.all(here.device.type), (split(0),))
    spec = make_spec((world.size, _ROW[1]), row.dtype, by_rank)
    rows = convert(op, wrap(row._data, spec, lineage), layout=by_rank.replicated())
    return wrap(rows._data, spec.with_layout(here))


@_explicit
def rescale_gradients(parameters: Sequence[Tensor], factor: Copies) -> None:
    foreach_update(ScaleGrad, [with_gradients(parameters)[1]], [], lambda place: [factor[place]])
