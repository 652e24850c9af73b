"""Averaging the gradients of local parameters of which every rank has a copy.

Ranks may use different parameters, in different orders. So the buckets are laid out beforehand and
start in one order, and each ends in one flag per parameter that says whether it was used.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distrt import _transport as transport
from distrt._backends import Array, Backend, backend_for
from distrt._core.autograd.hooks import accumulate, deposit
from distrt._core.autograd.tape import Leaf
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


class Reducer:
    """The parameters of one module. Their leaves refer to it, so it refers to them weakly."""

    def __init__(self, name: str, bucket_bytes: float | None) -> None:
        #: The same on all ranks, and different for each module.
        self.name = name
        self.bucket_bytes = bucket_bytes
        #: Counts the training forward passes outside `no_sync`, which all ranks make alike.
        self.epoch = 0
        self.in_no_sync = False
        #: Whether the forward pass that awaits its backward pass ran under `no_sync`.
        self.forward_in_no_sync: bool | None = None
        #: Whose `.grad` has a part that the other ranks have not seen.
        self.unsynced: weakref.WeakSet[Leaf] = weakref.WeakSet()
        self._parameters: list[weakref.ref[Tensor]] = []

    def adopt(self, parameters: Sequence[Tensor], *, from_others: bool = False) -> None:
        """Make these the parameters. One that two modules share is averaged by one of them."""
        for parameter in parameters:
            require_local(parameter._spec)
        self._parameters = list(map(weakref.ref, parameters))
        if world.size > 1:
            for leaf in map(leaf_of, parameters):
                if from_others or leaf.reducer is None:
                    leaf.reducer = self

    def leaves(self) -> list[Leaf]:
        """Those that require grad now, roughly in the order in which backward reaches them."""
        nodes = [p._node for ref in reversed(self._parameters) if (p := ref()) is not None]
        return [node for node in nodes if isinstance(node, Leaf) and node.reducer is self]

    def owns(self, leaf: Leaf) -> bool:
        """False once its parameter has been taken out of the module."""
        return any((p := ref()) is not None and p._leaf is leaf for ref in self._parameters)


class _Bucket(NamedTuple):
    #: Positions in `Reducer.leaves()`.
    members: list[int]
    specs: list[Spec]
    flat_layout: FlatBufferLayout
    descriptor: transport.CollectiveDescriptor


@functools.lru_cache(maxsize=64)
def _lay_out(name: str, specs: tuple[Spec, ...], limit: float) -> list[_Bucket]:
    filling: dict[object, tuple[list[int], int]] = {}
    filled = []
    for position, spec in enumerate(specs):
        require_local(spec)
        key = (spec.dtype, spec.layout)
        members, nbytes = filling.pop(key, ([], 0))
        members.append(position)
        if nbytes + spec.nbytes >= limit:
            filled.append(members)
        else:
            filling[key] = (members, nbytes + spec.nbytes)
    filled = sorted([*filled, *(members for members, _ in filling.values())], key=max)

    dense = [spec.dense() for spec in specs]
    whole = f"{len(specs)} gradients (shapes {buckets.fingerprint(dense)}) of {_OP} {name}"
    laid_out = []
    for number, members in enumerate(filled, 1):
        own = [dense[position] for position in members]
        descriptor = transport.CollectiveDescriptor(
            f"backward: averaging {whole}, bucket {number} of {len(filled)}"
        )
        laid_out.append(_Bucket(members, own, FlatBufferLayout(own), descriptor))
    return laid_out


def require_local(spec: Spec, name: str = "a parameter") -> None:
    if spec.layout.placement is not None:
        raise RuntimeError(
            f"{_OP}: {name} is a global tensor ({spec}), and only local ones can be replicated. A "
            "global module needs no wrapper: give it a batch with sbp=flow.sbp.split(0)."
        )


class _Started(NamedTuple):
    reduction: transport.Reduction | events.Background
    bucket: _Bucket
    flat: Array
    #: Which members this rank has used.
    used: list[bool]


class Averaging:
    """One backward pass over one module's parameters.

    As in PyTorch, what is averaged is the earlier `.grad` together with the new gradient.
    """

    def __init__(self, reducer: Reducer) -> None:
        self._reducer = reducer
        decided, reducer.forward_in_no_sync = reducer.forward_in_no_sync, None
        self._is_deferred = reducer.in_no_sync if decided is None else decided
        self._leaves = reducer.leaves()
        self._epoch = reducer.epoch
        specs = tuple([leaf.specs[0] for leaf in self._leaves])
        limit = reducer.bucket_bytes or buckets.BUCKET_BYTES
        self._buckets = _lay_out(reducer.name, specs, limit)
        self._bucket_of = {
            self._leaves[position]: number
            for number, bucket in enumerate(self._buckets)
            for position in bucket.members
        }
        self._reset()

    def _reset(self) -> None:
        self._missing = [len(bucket.members) for bucket in self._buckets]
        self._next = 0
        #: None for a gradient that is in its leaf's `.grad` already.
        self._held: dict[Leaf, Tensor | None] = {}
        #: From backward passes inside this one, for buckets that have left.
        self._late: list[tuple[Leaf, Tensor]] = []
        self._started: deque[_Started] = deque()
        self._averaged: list[Leaf] = []

    def add(self, leaf: Leaf, grad: Tensor) -> None:
        number = self._bucket_of.get(leaf)
        if number is None:
            # A parameter that was frozen after the forward pass gets nothing.
            if not self._reducer.owns(leaf):
                deposit(leaf, grad)
        elif self._is_deferred:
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
        while not self._is_deferred and self._next < len(self._buckets):
            self._start_next()
            self._store_finished()
        while self._started:
            self._store_oldest()
        averaged, late = self._averaged, self._late
        # Hooks may communicate, so they wait for the end, which does not depend on timing.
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
        reduction: transport.Reduction | events.Background
        reduction = transport.current.start_all_reduce(
            transport.world_group(), bucket.descriptor, 0, backend, flat, reducer.name, self._epoch
        )
        if tracking.listeners:
            origin = reasons.of_bucket(list(itertools.compress(leaves, used)), averages=True)
            payload = events.local_payload("all_reduce", sum(spec.nbytes for spec in bucket.specs))
            reduction = events.Timing(origin, payload, backend).in_background(reduction)
        self._started.append(_Started(reduction, bucket, flat, used))

    def _store_finished(self) -> None:
        while self._started and self._started[0].reduction.has_succeeded:
            self._store_oldest()

    def _store_oldest(self) -> None:
        reduction, bucket, flat, used = self._started.popleft()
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
    """This rank's share of the means. Dividing first keeps half precision from overflowing."""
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
        shares = flat[:length]
        xp.divide(shares, count, out=shares)
    if all(used):
        flat[length:].fill(1)
    else:
        flat[length:] = backend.from_host(np.array(used, dtype._numpy))
    return flat
