"""The DDP reducer: averages the gradients of local parameters that every rank has a copy of.

Ranks may use different parameters, in different orders. So parameters are assigned to buckets
before backward, and the buckets start in one fixed order. Each bucket's flat buffer ends with one
flag per parameter, whose sum tells whether any rank used that parameter.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from distrt import _transport as transport
from distrt._backends import Array, Backend, backend_for
from distrt._core.autograd.hooks import accumulate, deposit
from distrt._core.autograd.tape import Leaf, Node, next_order
from distrt._core.distributed import buckets
from distrt._core.distributed.flat_buffers import FlatBufferLayout
from distrt._core.launch import launch
from distrt._core.tensor import Tensor, leaf_of, wrap
from distrt._core.tensor.mutation import overwrite_each
from distrt._core.tensor.views import refresh
from distrt._core.trace import events, reasons
from distrt._core.trace.origins import tracking
from distrt._layout.spec import Spec
from distrt._layout.world import world

_OP = "DistributedDataParallel"
_REMEMBERED_FORWARDS = 4096
_order = attrgetter("order")


class Reducer:
    """The state that one DistributedDataParallel module keeps from one step to the next.

    The parameters' leaves refer to it, so it refers to the parameters weakly.
    """

    def __init__(self, name: str, bucket_bytes: float | None) -> None:
        #: The same on all ranks, and different for each module.
        self.name = name
        self.bucket_bytes = bucket_bytes
        #: Counts the training forward passes outside `no_sync`, which all ranks make alike.
        self.epoch = 0
        #: The wrapper's `require_backward_grad_sync`, which is False inside `no_sync`.
        self.requires_sync = True
        #: The latest forward passes: the `Node.order` of their nodes, and `requires_sync` then.
        self._forwards: deque[tuple[range, bool]] = deque(maxlen=_REMEMBERED_FORWARDS)
        #: The leaves whose `.grad` includes gradients that have not been averaged yet.
        self.unsynced: weakref.WeakSet[Leaf] = weakref.WeakSet()
        self._parameters: list[weakref.ref[Tensor]] = []

    def adopt(self, parameters: Sequence[Tensor], *, from_others: bool = False) -> None:
        """Set the parameters to average.

        A parameter that two wrappers share has one reducer. `from_others` makes it this one.
        """
        for parameter in parameters:
            require_local(parameter._spec)
        self._parameters = list(map(weakref.ref, parameters))
        if world.size > 1:
            for leaf in map(leaf_of, parameters):
                if from_others or leaf.reducer is None:
                    leaf.reducer = self

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[None]:
        """Note which nodes the block adds to the tape, for `averages`."""
        first, requires_sync = next_order(), self.requires_sync
        yield
        self._forwards.append((range(first, next_order()), requires_sync))

    def averages(self, graphs: Sequence[Sequence[Node]]) -> bool:
        """Whether a backward pass through `graphs`, each sorted by `Node.order`, averages.

        It does if any of the forward passes that made them ran outside `no_sync`. If the wrapper
        made none of their nodes, as when a program uses the parameters directly, the present
        setting decides.
        """
        settings = set()
        for nodes in filter(None, graphs):
            for orders, requires_sync in reversed(self._forwards):
                if orders.stop < nodes[0].order:
                    break
                position = bisect.bisect_left(nodes, orders.start, key=_order)
                if position < len(nodes) and nodes[position].order in orders:
                    settings.add(requires_sync)
        return any(settings) if settings else self.requires_sync

    def leaves(self) -> list[Leaf]:
        """The leaves that require grad now, roughly in the order in which backward reaches them."""
        nodes = [p._node for ref in reversed(self._parameters) if (p := ref()) is not None]
        return [node for node in nodes if isinstance(node, Leaf) and node.reducer is self]

    def owns(self, leaf: Leaf) -> bool:
        """Whether the leaf's parameter is still in the module."""
        return any((p := ref()) is not None and p._leaf is leaf for ref in self._parameters)


class _Bucket(NamedTuple):
    #: Positions in `Reducer.leaves()`.
    members: list[int]
    specs: list[Spec]
    flat_layout: FlatBufferLayout
    descriptor: transport.CollectiveDescriptor


@functools.lru_cache(maxsize=64)
def _plan_buckets(name: str, specs: tuple[Spec, ...], limit: float) -> list[_Bucket]:
    for spec in specs:
        require_local(spec)
    sizes = [((spec.dtype, spec.layout), spec.nbytes) for spec in specs]
    # A bucket is ready once backward has reached its last member.
    filled = sorted(buckets.assign(sizes, limit), key=max)

    dense = [spec.dense() for spec in specs]
    whole = f"{len(specs)} gradients (shapes {buckets.fingerprint(dense)}) of {_OP} {name}"
    planned = []
    for number, members in enumerate(filled, 1):
        own = [dense[position] for position in members]
        descriptor = transport.CollectiveDescriptor(
            f"backward: averaging {whole}, bucket {number} of {len(filled)}"
        )
        planned.append(_Bucket(members, own, FlatBufferLayout(own), descriptor))
    return planned


def require_local(spec: Spec, name: str = "a parameter") -> None:
    if spec.layout.placement is not None:
        raise RuntimeError(
            f"{_OP}: {name} is a global tensor ({spec}), and only local ones can be replicated. A "
            "global module needs no wrapper: give it a batch with sbp=flow.sbp.split(0)."
        )


class _InFlight(NamedTuple):
    reduction: transport.Work | events.Background
    bucket: _Bucket
    flat: Array
    #: Which members this rank has used.
    used: list[bool]


class Averagings:
    """The averaging of every module that a backward pass, or one nested inside it, reaches."""

    def __init__(self) -> None:
        self._graphs: list[Sequence[Node]] = []
        self._begun: dict[Reducer, _Averaging] = {}

    def begin_pass(self, nodes: Sequence[Node]) -> None:
        """Note the nodes that a backward pass is about to run, oldest first."""
        self._graphs.append(list(nodes))
        for reducer, averaging in self._begun.items():
            averaging.is_deferred = averaging.is_deferred and not reducer.averages(self._graphs)

    def add(self, reducer: Reducer, leaf: Leaf, grad: Tensor) -> None:
        if reducer not in self._begun:
            self._begun[reducer] = _Averaging(reducer, not reducer.averages(self._graphs))
        self._begun[reducer].add(leaf, grad)

    def finish(self) -> None:
        while self._begun:
            # Ranks may have reached the modules in different orders.
            self._begun.pop(min(self._begun, key=attrgetter("name"))).finish()


class _Averaging:
    """Averages one module's gradients during one backward pass.

    As in PyTorch, the earlier `.grad` is averaged together with the new gradient.
    """

    def __init__(self, reducer: Reducer, is_deferred: bool) -> None:
        self._reducer = reducer
        #: Whether the gradients stay on this rank, for a later pass to average.
        self.is_deferred = is_deferred
        self._leaves = reducer.leaves()
        self._epoch = reducer.epoch
        specs = tuple([leaf.specs[0] for leaf in self._leaves])
        limit = reducer.bucket_bytes or buckets.BUCKET_BYTES
        self._buckets = _plan_buckets(reducer.name, specs, limit)
        self._bucket_of = {
            self._leaves[position]: number
            for number, bucket in enumerate(self._buckets)
            for position in bucket.members
        }
        self._reset()

    def _reset(self) -> None:
        self._missing = [len(bucket.members) for bucket in self._buckets]
        self._next = 0
        #: Gradients that wait for their bucket. None stands for one that is already in `.grad`.
        self._held: dict[Leaf, Tensor | None] = {}
        #: Gradients from nested backward passes that came after their bucket had started.
        self._late: list[tuple[Leaf, Tensor]] = []
        self._in_flight: deque[_InFlight] = deque()
        self._averaged: list[Leaf] = []

    def add(self, leaf: Leaf, grad: Tensor) -> None:
        number = self._bucket_of.get(leaf)
        if number is None:
            # A parameter that was frozen after the forward pass gets nothing.
            if not self._reducer.owns(leaf):
                deposit(leaf, grad)
        elif self.is_deferred:
            self._reducer.unsynced.add(leaf)
            deposit(leaf, grad)
        elif number < self._next:
            self._late.append((leaf, grad))
        else:
            if leaf not in self._held:
                self._missing[number] -= 1
            if leaf in self._held or grad._node is not None:
                accumulate(leaf, grad)
                self._held.setdefault(leaf)
            else:
                self._held[leaf] = refresh(grad)
            while self._next < len(self._buckets) and not self._missing[self._next]:
                self._start_next()
            transport.current.progress()
            self._store_finished()

    def finish(self) -> None:
        while not self.is_deferred and self._next < len(self._buckets):
            self._start_next()
            self._store_finished()
        while self._in_flight:
            self._store_oldest()
        averaged, late = self._averaged, self._late
        # Hooks may communicate, so all ranks must run them at the same point: the end.
        for leaf in averaged:
            for hook in list(leaf.after_accumulation.values()):
                hook()
        if late:
            self._reset()
            for leaf, grad in late:
                self.add(leaf, grad)
            self.finish()

    def _start_next(self) -> None:
        bucket, reducer = self._buckets[self._next], self._reducer
        self._next += 1
        leaves = [self._leaves[position] for position in bucket.members]
        used = [
            leaf in self._held or (leaf.grad is not None and leaf in reducer.unsynced)
            for leaf in leaves
        ]
        addends = [
            [refresh(t)._data for t in (self._held.pop(leaf, None), leaf.grad) if t is not None]
            for leaf in leaves
        ]
        backend = backend_for(bucket.specs[0].layout.device)
        flat = launch(backend.bind(_pack), backend, bucket, addends, used)
        reduction: transport.Work | events.Background
        reduction = transport.current.start_all_reduce(
            transport.world_group(), bucket.descriptor, 0, backend, flat, reducer.name, self._epoch
        )
        if tracking.listeners:
            origin = reasons.of_bucket(list(itertools.compress(leaves, used)), averages=True)
            payload = events.local_payload("all_reduce", sum(spec.nbytes for spec in bucket.specs))
            reduction = events.Timing(origin, payload, backend).in_background(reduction)
        self._in_flight.append(_InFlight(reduction, bucket, flat, used))

    def _store_finished(self) -> None:
        while self._in_flight and self._in_flight[0].reduction.has_succeeded:
            self._store_oldest()

    def _store_oldest(self) -> None:
        reduction, bucket, flat, used = self._in_flight.popleft()
        reduction.finish()
        backend = backend_for(bucket.specs[0].layout.device)
        if not all(used) and backend.has_values(flat):
            used = (backend.to_host(flat[bucket.flat_layout.length :]) != 0).tolist()
        means = bucket.flat_layout.views(flat)
        old_grads, new_values = [], []
        for position, spec, mean, is_used in zip(
            bucket.members, bucket.specs, means, used, strict=True
        ):
            if not is_used:
                continue
            leaf = self._leaves[position]
            if leaf.grad is None:
                accumulate(leaf, wrap(mean, spec))
            else:
                old_grads.append(leaf.grad)
                new_values.append(mean)
            self._reducer.unsynced.discard(leaf)
            self._averaged.append(leaf)
        if old_grads:
            overwrite_each(_OP, backend, old_grads, new_values)


def _pack(
    backend: Backend, bucket: _Bucket, addends: Sequence[Sequence[Array]], used: list[bool]
) -> Array:
    """A flat buffer of this rank's gradients over the world size, followed by the used flags.

    Dividing before the all-reduce keeps half precision from overflowing.
    """
    xp, length, dtype = backend.xp, bucket.flat_layout.length, bucket.specs[0].dtype
    flat = backend.empty((length + len(used),), dtype)
    count = dtype._numpy.type(world.size)
    lone_places, lone_terms = [], []
    for place, terms in zip(bucket.flat_layout.views(flat), addends, strict=True):
        if not terms:
            place.fill(0)
        elif backend.on_host:
            total = terms[0] if len(terms) == 1 else xp.add(*terms, out=place)
            xp.divide(total, count, out=place)
        elif len(terms) == 1:
            lone_places.append(place)
            lone_terms.append(terms[0])
        else:
            xp.add(*terms, out=place)
    if not backend.on_host:
        # On a GPU a second pass over the memory costs less than a launch for each gradient.
        backend.copy_each(lone_places, lone_terms)
        gradients = flat[:length]
        xp.divide(gradients, count, out=gradients)
    if all(used):
        flat[length:].fill(1)
    else:
        flat[length:] = backend.from_host(np.array(used, dtype._numpy))
    return flat
