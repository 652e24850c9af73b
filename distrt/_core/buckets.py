"""Reducing the partial gradients of many leaves in few transfers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from distrt import _transport as transport
from distrt._backends import Array, backend_for
from distrt._core.convert import convert
from distrt._core.launch import launch
from distrt._core.moving import Mover
from distrt._core.state import state
from distrt._core.tape import Leaf
from distrt._core.tensor import Tensor, wrap
from distrt._core.views import refresh
from distrt._layout.layout import Layout
from distrt._layout.redistribution import Kind, Step, plan_steps
from distrt._layout.spec import Spec
from distrt._layout.world import world

#: A bucket is reduced once its gradients' global sizes add up to this.
BUCKET_BYTES = 16 << 20


class Buckets:
    """Collects gradients during one backward pass, and delivers them in their leaves' layouts."""

    def __init__(self, deliver: Callable[[Leaf, Tensor], object]) -> None:
        self._deliver = deliver
        self._open: dict[object, list[tuple[Leaf, Tensor]]] = {}
        self._nbytes: dict[object, int] = {}

    def add(self, leaf: Leaf, grad: Tensor) -> None:
        spec, layout = grad._spec, leaf.specs[0].layout
        step = None if spec.layout is layout else _all_reduce_step(spec, layout)
        is_recorded = grad._node is not None or state.recorder is not None
        if step is None or is_recorded or spec.nbytes >= BUCKET_BYTES:
            self._deliver(leaf, convert("backward", grad, layout=layout))
            return
        key = (layout.placement, step.axes, spec.dtype)
        self._open.setdefault(key, []).append((leaf, refresh(grad)))
        self._nbytes[key] = self._nbytes.get(key, 0) + spec.nbytes
        if self._nbytes[key] >= BUCKET_BYTES:
            self._reduce(key)

    def finish(self) -> None:
        for key in list(self._open):
            self._reduce(key)

    def _reduce(self, key: object) -> None:
        del self._nbytes[key]
        leaves, grads = zip(*self._open.pop(key), strict=True)
        sources = tuple([grad._spec for grad in grads])
        targets, reduce = _bucket_plan(sources, tuple([leaf.specs[0].layout for leaf in leaves]))
        lineage = hash(tuple([grad._lineage for grad in grads]))
        shards = launch(reduce, [grad._data for grad in grads], lineage)
        for leaf, grad, shard, spec in zip(leaves, grads, shards, targets, strict=True):
            self._deliver(leaf, wrap(shard, spec, grad._lineage))


@functools.lru_cache(maxsize=4096)
def _all_reduce_step(spec: Spec, layout: Layout) -> Step | None:
    """The step from `spec` to `layout`, if one all-reduce is all that it takes."""
    steps = plan_steps(spec.shape, spec.layout, layout)
    return steps[0] if len(steps) == 1 and steps[0].kind is Kind.ALL_REDUCE else None


@functools.lru_cache(maxsize=256)
def _bucket_plan(sources: Sequence[Spec], layouts: Sequence[Layout]) -> tuple[list[Spec], Mover]:
    targets = [
        s.with_layout(layout).contiguous() for s, layout in zip(sources, layouts, strict=True)
    ]
    step = _all_reduce_step(sources[0], layouts[0])
    assert step is not None
    ranks = step.group(world.rank)
    if not ranks:
        return targets, lambda shards, lineage: shards
    group = transport.group(ranks)
    backend = backend_for(layouts[0].device)
    intent = transport.Intent(
        f"backward: summing {len(sources)} gradients of {sum(s.nbytes for s in sources)} bytes, "
        f"the first of them {sources[0]}"
    )
    places = []
    length = 0
    for spec in sources:
        assert spec.local_shape is not None
        size = math.prod(spec.local_shape)
        places.append((slice(length, length + size), spec.local_shape))
        length += size

    def reduce(shards: Sequence[Array], lineage: int) -> list[Array]:
        flat = backend.empty((length,), sources[0].dtype)
        for shard, (place, shape) in zip(shards, places, strict=True):
            flat[place].reshape(shape)[...] = shard
        total = transport.all_reduce(group, intent, lineage, backend, flat)
        return [total[place].reshape(shape) for place, shape in places]

    return targets, backend.bind(reduce)
