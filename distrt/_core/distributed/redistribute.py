"""Redistribution: takes this rank's shard of a tensor from one layout to another.

`_layout.redistribution` plans the steps. This module turns each step into a slice of the shard or
a call to the transport: an all-reduce, an all-gather, a reduce-scatter, or a general exchange of
index boxes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from distrt import _transport as transport
from distrt._backends import Array, Backend, backend_for
from distrt._backends.plans import plan_cache
from distrt._core.trace import events
from distrt._layout.boxes import Box, box_shape, within
from distrt._layout.device import CPU
from distrt._layout.dtypes import DType
from distrt._layout.layout import Layout
from distrt._layout.redistribution import ExchangePlan, Kind, Step, plan_exchange, plan_steps
from distrt._layout.sbp import B
from distrt._layout.spec import Spec
from distrt._layout.world import world

#: Takes the old shard and the tensor's lineage, and returns the new shard. A shard is None on a
#: rank outside the placement.
Mover = Callable[[Array, int], Array]


@plan_cache(4096)
def mover(op: str, spec: Spec, target: Layout) -> Mover:
    """The function that takes a shard of `spec` to `target`. `op` names the caller in errors.

    Its result is new memory, unless `only_slices(spec, target)` is true.
    """
    source = spec.layout
    before, after = backend_for(source.device), backend_for(target.device)
    if source.placement is None or target.placement is None:
        return _change_device(before, after)
    descriptor = transport.CollectiveDescriptor(f"{op}: moving {spec} to {target}")
    # Between device types the data passes through the host anyway, so it moves there.
    backend = before if before is after else backend_for(CPU)
    stages = [
        _reported(_step_mover(spec, step, descriptor, backend), spec, step, backend)
        for step in plan_steps(spec.shape, source, target)
    ]
    if before is not after:
        stages = [_change_device(before, backend), *stages, _change_device(backend, after)]
    if len(stages) == 1:
        return stages[0]

    def run_stages(shard: Array, lineage: int) -> Array:
        for stage in stages:
            shard = stage(shard, lineage)
        return shard

    return run_stages


def only_slices(spec: Spec, target: Layout) -> bool:
    """Whether the move is free of transfers, so that its result may alias the source's shard."""
    source = spec.layout
    if source.placement is None or source.device != target.device:
        return False
    return all(step.kind is Kind.LOCAL for step in plan_steps(spec.shape, source, target))


def _change_device(before: Backend, after: Backend) -> Mover:
    def run(shard: Array, lineage: int) -> Array:
        if shard is None or before is after:
            return shard
        return after.from_host(before.to_host(shard))

    return run


def _reported(run: Mover, spec: Spec, step: Step, backend: Backend) -> Mover:
    """`run`, with an event for the trace if the step sends data."""
    ranks = step.group(world.rank)
    if len(ranks) < 2 or _holds_it_already(step):
        return run
    kind, source, target = step.kind.value, step.source, step.target
    return events.reported(
        run, backend, lambda: events.payload_of(kind, [spec], source, target, ranks)
    )


def _holds_it_already(step: Step) -> bool:
    """Whether every rank of the new placement has a whole copy, so that no data is sent."""
    before, after = step.source.placement, step.target.placement
    assert before is not None and after is not None
    is_whole = all(s is B or n == 1 for s, n in zip(step.source.sbp, before._shape, strict=True))
    return is_whole and all(rank in before._coordinates for rank in after._ranks)


def _step_mover(
    spec: Spec, step: Step, descriptor: transport.CollectiveDescriptor, backend: Backend
) -> Mover:
    ranks = step.group(world.rank)
    if not ranks:
        return lambda shard, lineage: None
    group = transport.group(ranks)
    contiguous = _contiguous(backend)
    if step.kind is Kind.ALL_REDUCE:
        return lambda shard, lineage: transport.current.all_reduce(
            group, descriptor, lineage, backend, contiguous(shard)
        )

    gathers_rows = step.kind is Kind.ALL_GATHER and all(
        step.source.sbp[axis]._dim == 0 for axis in step.axes or ()
    )
    # In a flat tree, an exchange sends the same messages as these collectives, with fewer copies.
    is_direct = backend.on_host and group.tree.is_flat
    if step.kind in (Kind.ALL_GATHER, Kind.REDUCE_SCATTER) and not (gathers_rows or is_direct):
        return _Blockwise(spec, step, group, descriptor, backend).run

    held = step.source.box(spec.shape, world.rank)
    wanted = step.target.box(spec.shape, world.rank)
    exchange_plan = plan_exchange(spec.shape, step, world.rank)
    if step.kind is Kind.LOCAL and [box for _, box in exchange_plan.receives] == [wanted]:
        assert held is not None and wanted is not None
        index = within(wanted, held)
        return lambda shard, lineage: shard[index]
    if gathers_rows:
        assert wanted is not None
        shape = box_shape(wanted)
        sizes = {peer: math.prod(box_shape(box)) for peer, box in exchange_plan.receives}
        counts = [sizes.get(peer, 0) for peer in ranks]

        def gather(shard: Array, lineage: int) -> Array:
            out = backend.empty(shape, spec.dtype)
            transport.current.all_gather(
                group, descriptor, lineage, backend, contiguous(shard), out, counts
            )
            return out

        return gather
    return Exchange(group, descriptor, backend, spec.dtype, exchange_plan, held, wanted).run


def _contiguous(backend: Backend) -> Callable[[Array], Array]:
    def contiguous(array: Array) -> Array:
        return array if array.flags.c_contiguous else array.copy(order="C")

    return contiguous if backend.on_host else backend.bind(contiguous)


class _Blockwise:
    """An all-gather or a reduce-scatter along any dimensions, with a block for each member."""

    def __init__(
        self,
        spec: Spec,
        step: Step,
        group: transport.Group,
        descriptor: transport.CollectiveDescriptor,
        backend: Backend,
    ) -> None:
        self._group, self._descriptor, self._backend = group, descriptor, backend
        gathers = step.kind is Kind.ALL_GATHER
        split, joined = (step.source, step.target) if gathers else (step.target, step.source)
        whole = joined.box(spec.shape, world.rank)
        assert whole is not None
        boxes = [box for rank in group.ranks if (box := split.box(spec.shape, rank)) is not None]
        self._shape, self._dtype = box_shape(whole), spec.dtype
        self._indices = [within(box, whole) for box in boxes]
        self._shapes = list(map(box_shape, boxes))
        self._counts = list(map(math.prod, self._shapes))
        self._contiguous = _contiguous(backend)
        self._copy_each = backend.bind(backend.copy_each)
        self.run = backend.repeatable(self._all_gather if gathers else self._reduce_scatter)

    def _new_blocks(self) -> tuple[Array, list[Array]]:
        """A flat buffer, and its view for each member's block."""
        flat = self._backend.empty((sum(self._counts),), self._dtype)
        bounds = itertools.pairwise(itertools.accumulate(self._counts, initial=0))
        pairs = zip(bounds, self._shapes, strict=True)
        return flat, [flat[start:stop].reshape(shape) for (start, stop), shape in pairs]

    def _all_gather(self, shard: Array, lineage: int) -> Array:
        flat, blocks = self._new_blocks()
        call = self._group, self._descriptor, lineage, self._backend
        transport.current.all_gather(*call, self._contiguous(shard), flat, self._counts)
        out = self._backend.empty(self._shape, self._dtype)
        self._copy_each([out[index] for index in self._indices], blocks)
        return out

    def _reduce_scatter(self, shard: Array, lineage: int) -> Array:
        parts = [shard[index] for index in self._indices]
        if not all(part.flags.c_contiguous for part in parts):
            self._copy_each(blocks := self._new_blocks()[1], parts)
            parts = blocks
        call = self._group, self._descriptor, lineage, self._backend
        return transport.current.reduce_scatter(*call, parts)


class _Slot(NamedTuple):
    """A part of the new shard, and the ranks whose pieces add up to it."""

    where: tuple[object, ...]
    shape: tuple[int, ...]
    peers: list[int]
    #: Where this rank's own piece lies in the old shard, if it is one of them.
    own: tuple[object, ...] | None


class Exchange:
    """One rank's part of a general redistribution step.

    It sends boxes of the old shard, which covers the box `held`. It builds the new shard, which
    covers `wanted`, from the boxes that it receives, and adds up those that are addends of a
    partial sum.
    """

    def __init__(
        self,
        group: transport.Group,
        descriptor: transport.CollectiveDescriptor,
        backend: Backend,
        dtype: DType,
        exchange_plan: ExchangePlan,
        held: Box | None,
        wanted: Box | None,
    ) -> None:
        self._group, self._descriptor, self._backend, self._dtype = (
            group,
            descriptor,
            backend,
            dtype,
        )
        self._contiguous = _contiguous(backend)
        self._add_up = backend.bind(backend.add_up)
        self._shape = None if wanted is None else box_shape(wanted)
        self._sends: list[tuple[tuple[object, ...], list[int]]] = []
        self._slots: list[_Slot] = []
        if held is not None:
            for box, peers in _by_box(exchange_plan.sends).items():
                if others := [peer for peer in peers if peer != world.rank]:
                    self._sends.append((within(box, held), others))
        if wanted is not None:
            for box, peers in _by_box(exchange_plan.receives).items():
                own = within(box, held) if held is not None and world.rank in peers else None
                self._slots.append(_Slot(within(box, wanted), box_shape(box), peers, own))
        covered = sum(math.prod(slot.shape) for slot in self._slots)
        self._has_gaps = self._shape is not None and covered < math.prod(self._shape)
        self.run = backend.repeatable(self._run)

    def _run(self, shard: Array, lineage: int) -> Array:
        backend, rank = self._backend, world.rank
        out: Array = None if self._shape is None else backend.empty(self._shape, self._dtype)
        if self._has_gaps:
            backend.bind(out.fill)(0)
        sends = []
        for index, peers in self._sends:
            piece = self._contiguous(shard[index])
            sends += [(peer, piece) for peer in peers]

        receives = []
        sums = []
        for where, shape, peers, own in self._slots:
            part = out[where]
            # One of the first two addends can arrive in place, since they are added first.
            is_free = part.flags.c_contiguous
            terms: list[Array] = []
            for peer in peers:
                if peer == rank:
                    terms.append(shard[own])
                    continue
                in_place = is_free and len(terms) < 2
                is_free = is_free and not in_place
                terms.append(part if in_place else backend.empty(shape, self._dtype))
                receives.append((peer, terms[-1]))
            sums.append((part, terms))

        transport.current.exchange(self._group, self._descriptor, lineage, backend, sends, receives)
        # Free the send buffers first, which lowers the peak of memory.
        sends = piece = []
        for part, terms in sums:
            self._add_up(terms, part)
        return out


def _by_box(pieces: Sequence[tuple[int, Box]]) -> dict[Box, list[int]]:
    peers: dict[Box, list[int]] = {}
    for peer, box in pieces:
        peers.setdefault(box, []).append(peer)
    return peers
