"""ZeRO's bucketed collectives: one reduce-scatter or all-gather for many tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from distrt import _transport as transport
from distrt._backends import Array, backend_for
from distrt._core.trace import events
from distrt._core.trace.origins import Origin
from distrt._layout.boxes import box_shape, cut
from distrt._layout.sbp import P
from distrt._layout.spec import Spec
from distrt._layout.world import world

#: In a group of up to this many ranks, each rank's shards are copied separately, which keeps the
#: copies dense.
_SMALL_GROUP = 8
#: Prefetches have a channel of their own, so that they do not wait for gradients.
_PREFETCH_CHANNEL = "ZeRO"


class Started(NamedTuple):
    """A collective that runs in the background."""

    work: transport.Work
    #: The buffer that it fills.
    out: Array
    #: The arrays that it is still reading.
    sent: Sequence[Array] = ()


class ZeroCollectives:
    """Reduce-scatters and all-gathers tensors of one dtype and placement along the mesh `axis`.

    `specs` are the tensors' specs when they are split along that axis. A "whole" is a rank's array
    of a tensor that is not split along it. The flat buffer holds the first rank's shards of all the
    tensors, then the second rank's, and so on.
    """

    def __init__(
        self, specs: Sequence[Spec], axis: int, descriptor: transport.CollectiveDescriptor
    ) -> None:
        layout = specs[0].layout
        assert layout.placement is not None
        coordinate = layout.placement._coordinates[world.rank]
        ranks = layout.placement._ranks_along((axis,), coordinate)
        self.group, self._descriptor = transport.group(ranks), descriptor
        self._backend, self._dtype = backend_for(layout.device), specs[0].dtype
        self._copy_each = self._backend.bind(self._backend.copy_each)
        self._layout, self._axis = layout, axis
        self._nbytes = sum(spec.nbytes for spec in specs)
        own, size = ranks.index(world.rank), len(ranks)
        splits = [_Split.of(spec, axis, size) for spec in specs]
        # In a large group, neighbours whose shards have the same shapes are copied together.
        bounds = {own, own + 1, *(each.shape[each.dim] % size for each in splits)}
        bounds |= {0, size} if size > _SMALL_GROUP else set(range(size + 1))
        self._ranges = [
            _RankRange(splits, range(*pair)) for pair in itertools.pairwise(sorted(bounds))
        ]
        self._own = next(span for span in self._ranges if own in span.members)
        self._counts = [span.count for span in self._ranges for _ in span.members]
        self._shapes = [each.shape for each in splits]
        #: Whether there is one tensor, and its whole in row-major order is the flat buffer.
        self._is_flat = len(splits) == 1 and splits[0].dim == 0
        self.reduce_scatter = self._backend.repeatable(self._reduce_scatter)
        self._packed_parts = self._backend.repeatable(self._pack_parts)
        self.all_gather = self._backend.repeatable(self._all_gather)

    def timing(self, origin: Origin, kind: str) -> events.Timing:
        """The trace event for the method named `kind`. It shows the first tensor's layouts."""
        split, axis = self._layout, self._axis
        layouts = split, split.whole_along(axis)
        if kind == "reduce_scatter":
            layouts = split.with_sbp([*split.sbp[:axis], P, *split.sbp[axis + 1 :]]), split
        local_nbytes = sum(self._counts) * self._dtype.itemsize
        payload = events.Payload(kind, self._nbytes, local_nbytes, *layouts, self.group.ranks)
        return events.Timing(origin, payload, self._backend)

    def _pairs(
        self, flat: Array, wholes: Sequence[Array], but: _RankRange | None = None
    ) -> tuple[list[Array], list[Array]]:
        """Views of each shard in the flat buffer and in `wholes`, except for the ranks `but`."""
        parts = _chunks(flat, [span.count * len(span.members) for span in self._ranges])
        packed, unpacked = [], []
        for span, part in zip(self._ranges, parts, strict=True):
            if span is not but:
                packed += span.packed(part)
                unpacked += span.unpacked(wholes)
        return packed, unpacked

    def _pack_parts(self, addends: Sequence[Array], lineage: int) -> list[Array]:
        """A copy of each rank's shards of `addends`. `repeatable` needs the unused `lineage`."""
        flat = self._backend.empty((sum(self._counts),), self._dtype)
        self._copy_each(*self._pairs(flat, addends))
        return _chunks(flat, self._counts)

    def _reduce_scatter(self, addends: Sequence[Array], lineage: int) -> list[Array]:
        """This rank's shards of the sums of the ranks' wholes."""
        parts = self._pack_parts(addends, lineage)
        total = transport.current.reduce_scatter(
            self.group, self._descriptor, lineage, self._backend, parts
        )
        return self._own.packed(total)

    def start_reduce_scatter(self, addends: Sequence[Array], lineage: int, epoch: int) -> Started:
        """Start a `reduce_scatter`. Leave `addends` alone until it has finished."""
        if self._is_flat and addends[0].flags.c_contiguous and self.group.size <= _SMALL_GROUP:
            parts = _chunks(addends[0].reshape(-1), self._counts)
        else:
            parts = self._packed_parts(addends, lineage)
        out = self._backend.empty((self._own.count,), self._dtype)
        work = transport.current.start_reduce_scatter(
            self.group, self._descriptor, lineage, self._backend, parts, out, "", epoch
        )
        return Started(work, out, parts)

    def shards(self, started: Started) -> list[Array]:
        """The results of `start_reduce_scatter`. They have their values once it has finished."""
        return self._own.packed(started.out)

    def start_all_gather(self, shards: Sequence[Array], lineage: int, epoch: int) -> Started:
        """Start to gather `shards`, which may be written at once. `wholes` gives the results."""
        if len(shards) == 1 and shards[0].flags.c_contiguous:
            own = shards[0].reshape(-1)
        else:
            own = self._backend.empty((self._own.count,), self._dtype)
            self._copy_each(self._own.packed(own), shards)
        shape = self._shapes[0] if self._is_flat else (sum(self._counts),)
        out = self._backend.empty(shape, self._dtype)
        arguments = own, out, self._counts, _PREFETCH_CHANNEL, epoch
        work = transport.current.start_all_gather(
            self.group, self._descriptor, lineage, self._backend, *arguments
        )
        return Started(work, out)

    def wholes(self, started: Started) -> list[Array]:
        """The results of `start_all_gather`, which must have finished. Each owns its memory."""
        if self._is_flat:
            return [started.out]
        wholes = [self._backend.empty(shape, self._dtype) for shape in self._shapes]
        received, places = self._pairs(started.out, wholes)
        self._copy_each(places, received)
        return wholes

    def differs(self, whole: Array, shard: Array) -> bool:
        """Whether this rank's part of the only tensor's `whole` has other bytes than `shard`."""
        (part,) = self._own.unpacked([whole])
        has_values = self._backend.has_values(part) and self._backend.has_values(shard)
        return has_values and part.tobytes() != shard.tobytes()

    def _all_gather(self, wholes: Sequence[Array], lineage: int) -> None:
        """Complete `wholes` in place. Beforehand, only this rank's shards are up to date."""
        own = self._backend.empty((self._own.count,), self._dtype)
        self._copy_each(self._own.packed(own), self._own.unpacked(wholes))
        flat = self._backend.empty((sum(self._counts),), self._dtype)
        transport.current.all_gather(
            self.group, self._descriptor, lineage, self._backend, own, flat, self._counts
        )
        received, places = self._pairs(flat, wholes, but=self._own)
        self._copy_each(places, received)


class _Split(NamedTuple):
    """How one whole is split: into `parts` pieces along `dim`."""

    shape: tuple[int, ...]
    dim: int
    parts: int

    @classmethod
    def of(cls, spec: Spec, axis: int, parts: int) -> _Split:
        whole = spec.layout.whole_along(axis).box(spec.shape, world.rank)
        dim = spec.layout.sbp[axis]._dim
        assert whole is not None and dim is not None
        return cls(box_shape(whole), dim, parts)

    def piece(self, member: int) -> range:
        return cut(range(self.shape[self.dim]), self.parts, member)


class _RankRange:
    """Consecutive ranks of the group whose shards have the same shapes, and are copied together.

    With several ranks, the views that it returns have an extra first dimension, indexed by rank.
    """

    def __init__(self, splits: Sequence[_Split], members: range) -> None:
        self.members = members
        self._dims = [each.dim for each in splits]
        self._shapes, self._indices = [], []
        for each in splits:
            first, last = each.piece(members[0]), each.piece(members[-1])
            self._shapes.append((*each.shape[: each.dim], len(first), *each.shape[each.dim + 1 :]))
            self._indices.append((*[slice(None)] * each.dim, slice(first.start, last.stop)))
        self._sizes = list(map(math.prod, self._shapes))
        #: The elements of one member's shards.
        self.count = sum(self._sizes)

    def packed(self, part: Array) -> list[Array]:
        lead = () if len(self.members) == 1 else (len(self.members),)
        chunks = _chunks(part.reshape(*lead, self.count), self._sizes)
        return [s.reshape(lead + shape) for s, shape in zip(chunks, self._shapes, strict=True)]

    def unpacked(self, wholes: Sequence[Array]) -> list[Array]:
        views = [whole[index] for whole, index in zip(wholes, self._indices, strict=True)]
        if len(self.members) == 1:
            return views
        # Cutting one dimension in two never copies.
        return [
            view.reshape(*shape[:dim], len(self.members), *shape[dim:]).transpose(
                (dim, *range(dim), *range(dim + 1, len(shape) + 1))
            )
            for view, shape, dim in zip(views, self._shapes, self._dims, strict=True)
        ]


def _chunks(array: Array, counts: Sequence[int]) -> list[Array]:
    """Consecutive views of `counts` elements each, along the last dimension."""
    bounds = itertools.accumulate(counts, initial=0)
    rows = [slice(None)] * (array.ndim - 1)
    return [array[(*rows, slice(start, stop))] for start, stop in itertools.pairwise(bounds)]
