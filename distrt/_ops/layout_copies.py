"""Copies a complete local or global tensor into a given layout."""

from __future__ import annotations

from distrt._backends import backend_for
from distrt._core.distributed.local_global import local_to_global
from distrt._core.tensor import Tensor, host, wrap
from distrt._core.tensor.conversion import convert
from distrt._core.trace.origins import explicit_transfers
from distrt._layout.dtypes import DType
from distrt._layout.layout import Layout, local_layout
from distrt._layout.placement import Placement
from distrt._layout.sbp import P
from distrt._layout.spec import make_spec


@explicit_transfers("a tensor is copied into another layout")
def placed(op: str, value: Tensor, layout: Layout, dtype: DType | None = None) -> Tensor:
    """A copy of the whole tensor `value` in `layout`. All ranks call this if either is global.

    Where a local tensor becomes global, the values are those of the placement's first rank, which
    sends each rank only its shard.
    """
    if layout.placement is None and value.is_global:
        value = host.from_whole(host.whole_value(op, value), layout)
        return convert(op, value, dtype)
    if layout.placement is not None and value.is_local:
        first = Placement(layout.placement.type, layout.placement._ranks[0])
        # A partial sum on one rank wraps the local tensor without a copy.
        value = local_to_global(value, first, P)
    return convert(op, value, dtype, layout, copy=True)


class Copies(dict[Layout, Tensor]):
    """A cache of replicated copies of a local tensor that is equal on all ranks.

    `copies[layout]` can be used in an op with tensors of `layout`. It is made on first use, without
    communication.
    """

    def __init__(self, op: str, value: Tensor, lineage: int = 0) -> None:
        self._op = op
        self._value = value
        self._lineage = lineage

    def __missing__(self, layout: Layout) -> Tensor:
        shard = None
        if layout.includes_this_rank:
            here = local_layout(backend_for(layout.device).device)
            shard = convert(self._op, self._value, layout=here, copy=True)._data
        spec = make_spec(self._value._spec.shape, self._value.dtype, layout.replicated())
        copy = self[layout] = wrap(shard, spec, 0 if layout.placement is None else self._lineage)
        return copy
