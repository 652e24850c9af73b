"""Runs an op by routing: dispatches its rows, runs its kernel on them, and combines the results.

`_layout/routing.py` explains the words. The three steps are one task, so the arrays whose sizes
depend on the keys never leave it, and a graph sees only fixed shapes.
"""

from __future__ import annotations

import copy
import functools
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from distrt import _transport as transport
from distrt._backends import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._core.trace import events
from distrt._core.trace.origins import tracking
from distrt._core.trace.reasons import of_routing
from distrt._layout import dtypes
from distrt._layout.boxes import Box
from distrt._layout.layout import local_layout
from distrt._layout.routing import Routes, Routing, even_keys, plan_routes
from distrt._layout.spec import Spec, make_spec
from distrt._layout.world import world


class Router:
    """One rank's part of a routed op. It is called like the op's kernel, on this rank's shards.

    `build` makes the op's kernel for a context. Each rank runs it as a local op, on the rows that
    it has received and its own part of the table.
    """

    def __init__(
        self,
        op: str,
        routing: Routing,
        ctx: KernelContext,
        build: Callable[[KernelContext], Kernel],
    ) -> None:
        self._op, self._routing, self._build, self._backend = op, routing, build, ctx.backend
        self._operands = [spec for spec in ctx.operands if spec is not None]
        (self._output,) = ctx.outputs
        rows = self._output if routing.combines else self._operands[routing.dispatched[0]]
        table = self._output if routing.table is None else self._operands[routing.table]
        mesh = table.layout.placement
        assert mesh is not None
        ranks = mesh._ranks_along(routing.axes, mesh._coordinates[world.rank])
        self._group = transport.group(ranks)
        self._descriptor = transport.CollectiveDescriptor(f"{op}: routing the rows of {rows}")
        self._row_count = rows.shape[0]
        self._rows = [_box(rows, rank)[0] for rank in ranks]
        self._entries = [_box(table, rank)[0] for rank in ranks]
        self._kernel_for = functools.lru_cache(maxsize=1)(self._local_kernel)

    def __call__(self, *shards: Array) -> Array:
        routing, backend = self._routing, self._backend
        if backend.has_values(shards[-1]):
            keys = backend.to_host(shards[-1]).astype(np.int64)
            # The handshake compares the keys, since ranks must agree about the counts.
            routes, lineage = self._routes(keys), zlib.crc32(keys.data)
        else:
            # A plan counts an array's memory for as long as it lives, so each call gets its own.
            routes, lineage = self._even_routes, 0
            routes = routes._replace(keys=routes.keys.copy(), order=copy.copy(routes.order))
        arguments = [*shards[:-1], backend.from_host(routes.keys)]
        for index in routing.dispatched:
            arguments[index] = self._dispatch(shards[index], self._operands[index], routes, lineage)
        result = self._kernel_for(routes.received[-1].stop)(*arguments)
        del arguments
        if not routing.combines:
            return result
        # Each assignment frees the array of the step before, which lowers the peak of memory.
        count = len(self._rows[self._group.index])
        result = self._exchange(result, self._output, routes.received, routes.sent, count, lineage)
        return result if routes.order is None else self._take(result, np.argsort(routes.order))

    def _routes(self, keys: Array) -> Routes:
        has_offsets = self._routing.has_offsets
        return plan_routes(keys, has_offsets, self._rows, self._entries, self._group.index)

    @functools.cached_property
    def _even_routes(self) -> Routes:
        return self._routes(even_keys(self._routing.has_offsets, self._row_count, self._entries))

    def _dispatch(self, shard: Array, spec: Spec, routes: Routes, lineage: int) -> Array:
        if routes.order is not None:
            shard = self._take(shard, routes.order)
        count = routes.received[-1].stop
        return self._exchange(shard, spec, routes.sent, routes.received, count, lineage)

    def _take(self, array: Array, positions: Array) -> Array:
        return array.take(self._backend.from_host(positions), axis=0)

    def _exchange(
        self,
        array: Array,
        spec: Spec,
        sent: Sequence[slice],
        received: Sequence[slice],
        count: int,
        lineage: int,
    ) -> Array:
        """An all-to-all of rows. It returns `count` of them, with zeros after those received."""
        backend, group = self._backend, self._group
        kept, place = sent[group.index], received[group.index]
        if _length(kept) == array.shape[0] == count:
            out = array
        else:
            out = backend.empty((count, *array.shape[1:]), spec.dtype)
            backend.assign(out[place], array[kept])
            out[received[-1].stop :].fill(0)
        others = [(i, peer) for i, peer in enumerate(group.ranks) if i != group.index]
        sends = [(peer, array[sent[i]]) for i, peer in others if _length(sent[i])]
        sends = [(peer, a if a.flags.c_contiguous else a.copy(order="C")) for peer, a in sends]
        receives = [(peer, out[received[i]]) for i, peer in others if _length(received[i])]
        timing = events.UNTIMED
        if tracking.listeners:
            moved = max(sum(each.nbytes for _, each in side) for side in (sends, receives))
            layout = spec.layout
            payload = events.Payload("route", spec.nbytes, moved, layout, layout, group.ranks)
            timing = events.Timing(of_routing(self._op), payload, backend)
        with timing:
            transport.current.exchange(group, self._descriptor, lineage, backend, sends, receives)
        return out

    def _local_kernel(self, count: int) -> Kernel:
        """The op's kernel for `count` rows."""
        routing, here = self._routing, local_layout(self._backend.device)

        def local(spec: Spec, has_rows: bool) -> Spec:
            first, *rest = map(len, _box(spec, world.rank))
            return make_spec((count if has_rows else first, *rest), spec.dtype, here)

        operands = [local(s, i in routing.dispatched) for i, s in enumerate(self._operands[:-1])]
        keys = len(self._entries[self._group.index]) if routing.has_offsets else count
        operands.append(make_spec((keys,), dtypes.int64, here))
        output = local(self._output, routing.combines)
        return self._build(KernelContext(self._backend, operands, [output]))


def _box(spec: Spec, rank: int) -> Box:
    box = spec.layout.box(spec.shape, rank)
    assert box is not None
    return box


def _length(part: slice) -> int:
    return int(part.stop - part.start)
