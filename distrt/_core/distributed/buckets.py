"""Gradient buckets: reduces many parameters' gradients in a few transfers, during backward.

A broadcast parameter that meets a split batch gets a partial-sum gradient, which needs an
all-reduce, or under ZeRO a reduce-scatter. For local parameters under DDP, see `ddp_reducer`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from distrt import _transport as transport
from distrt._backends import Array, backend_for
from distrt._backends.plans import plan_cache
from distrt._core.autograd.tape import Leaf
from distrt._core.distributed import zero
from distrt._core.distributed.counters import counters
from distrt._core.distributed.flat_buffers import FlatBufferLayout
from distrt._core.distributed.zero_collectives import ZeroCollectives
from distrt._core.launch import launch
from distrt._core.state import state
from distrt._core.tensor import Tensor, wrap
from distrt._core.tensor.conversion import convert
from distrt._core.tensor.views import refresh
from distrt._core.trace import events, reasons
from distrt._core.trace.origins import tracking, with_origin
from distrt._layout.digest import digest
from distrt._layout.layout import Layout
from distrt._layout.redistribution import Kind, Step, plan_steps
from distrt._layout.spec import Spec
from distrt._layout.world import world

#: A bucket is reduced once its gradients' global sizes add up to this.
BUCKET_BYTES = 16 << 20
#: The bucket size for reduce-scatters. It is small because unsharded gradients stay in memory until
#: their bucket is full. A gradient of at least this size is sent alone, without a copy.
SCATTER_BYTES = 1 << 20
#: With more buckets than this in flight, backward waits for the oldest. That bounds the memory of
#: the gradients that have yet to be added to an existing `.grad`.
MAX_IN_FLIGHT = 3
#: Backward waits for the oldest reduce-scatter once the later ones hold this share of ZeRO's
#: `prefetch_bytes`.
_SCATTER_SHARE = 0.25


class _Bucket:
    __slots__ = ("grads", "leaves", "nbytes")

    def __init__(self) -> None:
        self.leaves: list[Leaf] = []
        self.grads: list[Tensor] = []
        self.nbytes = 0

    def add(self, leaf: Leaf, grad: Tensor) -> int:
        """Add a gradient, and return the bucket's new size in bytes."""
        self.leaves.append(leaf)
        self.grads.append(grad if grad._view is None else refresh(grad))
        self.nbytes += grad._spec.nbytes
        return self.nbytes


class _InFlight(NamedTuple):
    #: None on a rank outside the placement.
    reduction: transport.Work | events.Background | None
    leaves: Sequence[Leaf]
    totals: list[Tensor]
    #: The size of a reduce-scatter's whole gradients, and the arrays that hold them until it ends.
    nbytes: int = 0
    sent: Sequence[Array] = ()


class Buckets:
    """Collects gradients during one backward pass, and delivers them in their leaves' layouts.

    `deliver` runs hooks, which may communicate. So a gradient is delivered at a fixed point of the
    pass, the same on all ranks, and not as soon as its transfer happens to end.
    """

    def __init__(self, deliver: Callable[[Leaf, Tensor], object]) -> None:
        self._deliver = deliver
        self._open: dict[object, _Bucket] = {}
        self._to_scatter: dict[tuple[str, int], _Bucket] = {}
        self._in_flight: deque[_InFlight] = deque()
        self._scattering: deque[_InFlight] = deque()
        #: The number of this backward pass in each group in which it has started a bucket.
        self._epochs: dict[transport.Group, int] = {}

    def add(self, leaf: Leaf, grad: Tensor) -> None:
        spec, layout = grad._spec, leaf.specs[0].layout
        if spec.layout is layout:
            self._deliver(leaf, grad)
        elif grad._node or not state.executor.allows_shortcuts:
            self._deliver(leaf, _moved_alone(leaf, grad))
        elif (key := _bucket_key(spec, layout)) is not None:
            bucket = self._open.get(key) or self._open.setdefault(key, _Bucket())
            if bucket.add(leaf, grad) >= BUCKET_BYTES:
                self._start(key)
        elif (spec.nbytes < SCATTER_BYTES or _overlaps(leaf)) and (
            kind := _scatter_key(spec, layout)
        ):
            if spec.nbytes >= SCATTER_BYTES:
                bucket = _Bucket()
            else:
                bucket = self._to_scatter.pop(kind, _Bucket())
            if bucket.add(leaf, grad) < SCATTER_BYTES:
                self._to_scatter[kind] = bucket
            elif _overlaps(leaf):
                self._start_scatter(bucket, kind[1])
            else:
                self._scatter_now(bucket, kind[1])
        else:
            self._deliver(leaf, _moved_alone(leaf, grad))
        if self._in_flight or self._scattering:
            transport.current.progress()

    def finish(self) -> None:
        for kind in list(self._to_scatter):
            self._scatter_now(self._to_scatter.pop(kind), kind[1])
        for key in list(self._open):
            if self._in_flight:
                self._start(key)
            else:
                self._reduce_now(key)
        for queue in (self._scattering, self._in_flight):
            while queue:
                self._finish_oldest(queue)

    def _start_scatter(self, bucket: _Bucket, axis: int) -> None:
        specs = tuple([leaf.specs[0] for leaf in bucket.leaves])
        targets, collectives = _scatter_plan(specs, axis)
        lineages = [grad._lineage for grad in bucket.grads]
        shards = [grad._data for grad in bucket.grads]
        work: transport.Work | None = None
        sent: Sequence[Array] = ()
        if collectives is not None:
            epoch = self._epoch(collectives.group)
            started = launch(collectives.start_reduce_scatter, shards, hash(tuple(lineages)), epoch)
            work, sent, shards = started.work, started.sent, collectives.shards(started)
            if tracking.listeners:
                origin = reasons.of_bucket(bucket.leaves, splits=True)
                work = collectives.timing(origin, "reduce_scatter").in_background(work)
        bucket.grads.clear()
        totals = list(map(wrap, shards, targets, lineages))
        queue, nbytes = self._scattering, sum(map(zero.gathered_nbytes, specs))
        queue.append(_InFlight(work, bucket.leaves, totals, nbytes, sent))
        limit = _SCATTER_SHARE * bucket.leaves[-1].prefetch_bytes
        while sum(each.nbytes for each in queue) - queue[0].nbytes >= limit:
            self._finish_oldest(queue)

    def _scatter_now(self, bucket: _Bucket, axis: int) -> None:
        specs = tuple([leaf.specs[0] for leaf in bucket.leaves])
        targets, collectives = _scatter_plan(specs, axis)
        lineages = [grad._lineage for grad in bucket.grads]
        shards = [grad._data for grad in bucket.grads]
        if collectives is not None:
            timing = events.UNTIMED
            if tracking.listeners:
                origin = reasons.of_bucket(bucket.leaves, splits=True)
                timing = collectives.timing(origin, "reduce_scatter")
            with timing:
                shards = launch(collectives.reduce_scatter, shards, hash(tuple(lineages)))
        bucket.grads.clear()
        for leaf, total in zip(bucket.leaves, map(wrap, shards, targets, lineages), strict=True):
            self._deliver(leaf, total)

    def _close(self, key: object) -> tuple[_AllReducePlan, list[Leaf], Array, list[int]]:
        """Remove a bucket. Returns its plan, leaves, flat buffer and gradients' lineages."""
        bucket = self._open.pop(key)
        sources, targets, lineages = [], [], []
        for leaf, grad in zip(bucket.leaves, bucket.grads, strict=True):
            sources.append(grad._spec)
            targets.append(leaf.specs[0])
            lineages.append(grad._lineage)
        plan = _all_reduce_plan(tuple(sources), tuple(targets))
        return plan, bucket.leaves, plan.pack(bucket.grads), lineages

    def _reduce_now(self, key: object) -> None:
        """Use a blocking all-reduce, which is cheaper when there is no work left to overlap."""
        plan, leaves, flat, lineages = self._close(key)
        if plan.group is not None:
            lineage = hash(tuple(lineages))
            with plan.timing(leaves) if tracking.listeners else events.UNTIMED:
                flat = transport.current.all_reduce(
                    plan.group, plan.descriptor, lineage, plan.backend, flat
                )
        for leaf, total in zip(leaves, plan.unpack(flat, lineages), strict=True):
            self._deliver(leaf, total)

    def _start(self, key: object) -> None:
        plan, leaves, flat, lineages = self._close(key)
        group, lineage = plan.group, hash(tuple(lineages))
        reduction: transport.Work | events.Background | None = None
        if group is not None:
            reduction = transport.current.start_all_reduce(
                group, plan.descriptor, lineage, plan.backend, flat, "", self._epoch(group)
            )
            if tracking.listeners:
                reduction = plan.timing(leaves).in_background(reduction)
        self._in_flight.append(_InFlight(reduction, leaves, plan.unpack(flat, lineages)))
        if len(self._in_flight) > MAX_IN_FLIGHT:
            self._finish_oldest(self._in_flight)

    def _epoch(self, group: transport.Group) -> int:
        if group not in self._epochs:
            self._epochs[group] = counters.next_backward_pass(group)
        return self._epochs[group]

    def _finish_oldest(self, queue: deque[_InFlight]) -> None:
        reduction, leaves, totals, _, _ = queue.popleft()
        if reduction is not None:
            reduction.finish()
        for leaf, total in zip(leaves, totals, strict=True):
            self._deliver(leaf, total)


def _overlaps(leaf: Leaf) -> bool:
    """Whether ZeRO reduce-scatters the leaf's gradient while backward goes on."""
    return leaf.prefetch_bytes > 0 and zero.shards_gradient(leaf)


def _moved_alone(leaf: Leaf, grad: Tensor) -> Tensor:
    layout = leaf.specs[0].layout
    if tracking.count:
        return with_origin(reasons.of_leaf(leaf), convert, "backward", grad, layout=layout)
    return convert("backward", grad, layout=layout)


@plan_cache(4096)
def _bucket_key(spec: Spec, layout: Layout) -> str | None:
    """The key of the gradient's all-reduce bucket, or None if it needs another kind of transfer.

    Gradients share a bucket if they have one dtype and are reduced among the same ranks.
    """
    step = _all_reduce_step(spec, layout)
    return None if step is None else f"{layout.placement} {step.axes} {spec.dtype}"


@plan_cache(4096)
def _scatter_key(spec: Spec, layout: Layout) -> tuple[str, int] | None:
    """Like `_bucket_key`, for a reduce-scatter along one mesh axis. The key ends with that axis."""
    step, *others = plan_steps(spec.shape, spec.layout, layout)
    if others or step.kind is not Kind.REDUCE_SCATTER or len(step.axes or ()) != 1:
        return None
    assert step.axes is not None
    return f"{layout.placement} {spec.dtype}", step.axes[0]


@plan_cache(1024)
def _scatter_plan(leaves: Sequence[Spec], axis: int) -> tuple[list[Spec], ZeroCollectives | None]:
    """The specs of the summed gradients, and the transfer if this rank takes part in it."""
    targets = [spec.dense() for spec in leaves]
    descriptor = transport.CollectiveDescriptor(
        f"backward: summing and splitting {len(targets)} gradients "
        f"(shapes {fingerprint(targets)}), the first of them to {targets[0]}"
    )
    return targets, None if targets[0].box is None else ZeroCollectives(targets, axis, descriptor)


def _all_reduce_step(spec: Spec, layout: Layout) -> Step | None:
    """The step from `spec` to `layout`, if one all-reduce is all that it takes."""
    steps = plan_steps(spec.shape, spec.layout, layout)
    return steps[0] if len(steps) == 1 and steps[0].kind is Kind.ALL_REDUCE else None


def assign(tensors: Iterable[tuple[Hashable, int]], limit: float) -> list[list[int]]:
    """Divide tensors, given as (key, bytes), into buckets. Returns the positions in each bucket.

    A bucket takes tensors of one key until it holds `limit` bytes. The buckets are in the order of
    their first tensors.
    """
    filling: dict[Hashable, tuple[list[int], int]] = {}
    assigned = []
    for position, (key, size) in enumerate(tensors):
        members, nbytes = filling.pop(key, ([], 0))
        if not members:
            assigned.append(members)
        members.append(position)
        if nbytes + size < limit:
            filling[key] = (members, nbytes + size)
    return assigned


def fingerprint(specs: Sequence[Spec]) -> str:
    """A short digest of `specs` for a collective descriptor. It ignores the GPU's index."""
    facts = [(s.shape, s.strides, s.dtype, s.layout.device.type, s.layout.sbp) for s in specs]
    return f"{digest(repr(facts)) % 16**8:08x}"


class _AllReducePlan:
    """One bucket's all-reduce, from gradients with the specs `sources` to the specs `leaves`."""

    def __init__(self, sources: Sequence[Spec], leaves: Sequence[Spec]) -> None:
        self._source = sources[0].layout
        self._targets = [spec.dense() for spec in leaves]
        step = _all_reduce_step(sources[0], leaves[0].layout)
        assert step is not None
        ranks = step.group(world.rank)
        self.group = transport.group(ranks) if ranks else None
        self.backend = backend_for(leaves[0].layout.device)
        self.descriptor = transport.CollectiveDescriptor(
            f"backward: summing {len(sources)} gradients of {sum(s.nbytes for s in sources)} bytes "
            f"(shapes {fingerprint(self._targets)}), the first of them {sources[0]}"
        )
        self._flat_layout = FlatBufferLayout(self._targets if ranks else ())
        self.pack: Callable[[Sequence[Tensor]], Array] = (
            self.backend.bind(self._pack) if ranks else lambda grads: None
        )

    def timing(self, leaves: Sequence[Leaf]) -> events.Timing:
        """The trace event, which shows the layouts of the first gradient."""
        assert self.group is not None
        nbytes = sum(spec.nbytes for spec in self._targets)
        local_nbytes = self._flat_layout.length * self._targets[0].dtype.itemsize
        layouts = self._source, self._targets[0].layout
        payload = events.Payload("all_reduce", nbytes, local_nbytes, *layouts, self.group.ranks)
        return events.Timing(reasons.of_bucket(leaves), payload, self.backend)

    def _pack(self, grads: Sequence[Tensor]) -> Array:
        # New memory each time, since the last pass's `.grad`s may still be in use.
        flat = self.backend.empty((self._flat_layout.length,), self._targets[0].dtype)
        self._flat_layout.pack(self.backend, [grad._data for grad in grads], flat)
        return flat

    def unpack(self, flat: Array, lineages: Sequence[int]) -> list[Tensor]:
        shards = [None] * len(lineages) if flat is None else self._flat_layout.views(flat)
        return list(map(wrap, shards, self._targets, lineages))


_all_reduce_plan = plan_cache(256)(_AllReducePlan)
