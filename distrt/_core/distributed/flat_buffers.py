"""Flat buffers: many shards laid end to end in one array, so that one transfer carries them all."""

from __future__ import annotations

import math
from collections.abc import Sequence

from distrt._backends import Array, Backend
from distrt._layout.spec import Spec


class FlatBufferLayout:
    """Where the shards of `specs` lie in a flat buffer.

    Each shard's elements are in the order of its spec's strides. That order is the same on every
    rank, which the order of the shard's own memory may not be.
    """

    def __init__(self, specs: Sequence[Spec]) -> None:
        self.length = 0
        self._places: list[tuple[slice, tuple[int, ...], tuple[int, ...] | None]] = []
        for spec in specs:
            shape, axes = spec.local_shape, None
            assert shape is not None
            if not spec.is_contiguous:
                order = sorted(range(spec.ndim), key=spec.strides.__getitem__, reverse=True)
                shape = tuple([shape[dim] for dim in order])
                axes = tuple(map(order.index, range(spec.ndim)))
            end = self.length + math.prod(shape)
            self._places.append((slice(self.length, end), shape, axes))
            self.length = end

    def views(self, flat: Array) -> list[Array]:
        return [
            flat[place].reshape(shape)
            if axes is None
            else flat[place].reshape(shape).transpose(axes)
            for place, shape, axes in self._places
        ]

    def pack(self, backend: Backend, shards: Sequence[Array], flat: Array) -> list[Array]:
        """Copy each shard to its place in `flat`. Returns those places, as `views` does."""
        places = self.views(flat)
        backend.copy_each(places, shards)
        return places
