"""Operands that are stored split, and gathered for each use: ZeRO's third stage."""

from __future__ import annotations

from collections.abc import Callable

from distrt._core.dispatch.preparation import preparation
from distrt._core.distributed.redistribute import only_slices
from distrt._core.tensor import Tensor, storage_of, wrap
from distrt._layout.layout import Layout
from distrt._layout.sbp import B, split
from distrt._layout.spec import Spec

Step = Callable[[Tensor], Tensor]


def split_along(spec: Spec, axis: int) -> Layout | None:
    """The layout in which the ranks along `axis`, which hold `spec` alike, each keep a share.

    No data moves to get there. The dimension is the first that gives nearly even shares, since an
    outer one gives contiguous shards, and otherwise the one that comes closest.
    """
    layout, count = spec.layout, spec.layout.mesh_shape[axis]
    found: list[tuple[float, int, Layout]] = []
    for dim, size in enumerate(spec.shape):
        entry = split(dim)
        candidate = layout.with_sbp([entry if a == axis else s for a, s in enumerate(layout.sbp)])
        if size and only_slices(spec, candidate):
            for parts in layout.parts(dim):
                size = -(-size // parts)
            largest_share = -(-size // count) / size
            found.append((max(largest_share, _EVEN_ENOUGH / count), dim, candidate))
    return min(found)[2] if found else None


#: The largest shard of a nearly even split, in even shares.
_EVEN_ENOUGH = 1.05


def caster(op: str, given: Spec, cast: Spec) -> Step:
    """Casts the shard, so that fewer bytes are gathered and autocast's cache holds only shards."""
    step = preparation(op, given, cast.dtype, given.layout)
    spec = step.spec.gathered_along(given.gather_axis)

    def run(tensor: Tensor) -> Tensor:
        result = step(tensor)
        result._spec = spec
        return result

    return run


def keeper(op: str, spec: Spec) -> Step | None:
    """Makes what the tape keeps of an operand. None if that is the operand itself.

    A view that had to be gathered to be taken is split again.
    """
    axis = spec.gather_axis
    assert axis is not None
    layout = split_along(spec, axis) if spec.layout.sbp[axis] is B else None
    if layout is None:
        return None
    step = preparation(op, spec, spec.dtype, layout)
    kept = step.dense_spec.gathered_along(axis)

    def run(tensor: Tensor) -> Tensor:
        result = wrap(step.shard(tensor, copy=True), kept, tensor._lineage)
        result._node, result._output = tensor._node, tensor._output
        # Overwriting the parameter before backward stays an error.
        result._storage = storage_of(tensor)
        return result

    return run
