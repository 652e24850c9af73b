"""ZeRO stage 3 inside an op: the steps that a plan adds for an operand that is stored split.

The gather itself is an ordinary redistribution. These steps cast the shard before it, let
`zero_prefetch` make it ahead of time, and make autograd save the shard instead of its result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from distrt._core.dispatch.preparation import Preparation, preparation
from distrt._core.distributed.redistribute import only_slices
from distrt._core.distributed.zero_prefetch import prefetching, source_of
from distrt._core.tensor import Tensor, storage_of, wrap
from distrt._layout.layout import Layout
from distrt._layout.sbp import B, split
from distrt._layout.spec import Spec

Step = Callable[[Tensor], Tensor]


def split_along(spec: Spec, axis: int) -> Layout | None:
    """The layout that splits `spec` along a mesh axis on which it is broadcast, if there is one.

    Reaching it takes no transfer. It splits the first dimension that gives nearly even shards,
    since an outer dimension gives contiguous ones. If none does, it splits the one that comes
    closest.
    """
    layout, count = spec.layout, spec.layout.mesh_shape[axis]
    found: list[tuple[float, int, Layout]] = []
    for dim, size in enumerate(spec.shape):
        entry = split(dim)
        candidate = layout.with_sbp([entry if a == axis else s for a, s in enumerate(layout.sbp)])
        if size and only_slices(spec, candidate):
            for parts in layout.parts(dim):
                size = -(-size // parts)
            largest_fraction = -(-size // count) / size
            found.append((max(largest_fraction, _EVEN_ENOUGH / count), dim, candidate))
    return min(found)[2] if found else None


#: A split is nearly even if its largest shard is at most this many times the mean.
_EVEN_ENOUGH = 1.05


def caster(op: str, given: Spec, cast: Spec) -> Step:
    """A step that casts the shard, so fewer bytes are gathered and autocast caches only shards."""
    step = preparation(op, given, cast.dtype, given.layout)
    spec = step.spec.gathered_along(given.gather_axis)

    def cast_shard(tensor: Tensor) -> Tensor:
        result = step(tensor)
        result._spec = spec
        return result

    def run(tensor: Tensor) -> Tensor:
        result = cast_shard(tensor)
        if (source := source_of(tensor)) is not None:
            result._cast_from = source.then(cast_shard, spec), source.storage.memory.writes
        return result

    return run


def gatherer(op: str, stored: Spec, step: Preparation) -> Step:
    """`step` for an operand of `stored`, with prefetching if it is an all-gather and no more."""
    axis, whole = stored.gather_axis, step.spec
    assert axis is not None
    is_gather = whole.layout is stored.layout.whole_along(axis) and whole.dtype is stored.dtype
    if not (is_gather and only_slices(whole, stored.layout)) or step.may_alias or not whole.box:
        return step

    def run(tensor: Tensor) -> Tensor:
        if (source := source_of(tensor)) is None:
            return step(tensor)
        return step.with_move_wrapped(tensor, functools.partial(prefetching, op, source, stored))

    return run


def keeper(op: str, spec: Spec) -> Step | None:
    """A step that makes what autograd saves of an operand, or None to save the operand itself.

    A view that could only be taken of the gathered tensor is split again before it is saved.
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
