"""Joins the ranks' local tensors into one global tensor, for `to_global`.

The local tensors may have any lengths along a split dimension, while a layout always splits evenly.
If two ranks pass 1 and 3 rows, one row must move so that each holds 2.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from distrt._layout.boxes import Box
from distrt._layout.layout import Layout
from distrt._layout.placement import Coordinate
from distrt._layout.redistribution import ExchangePlan, exchange_between
from distrt._layout.sbp import B, P


@dataclass(frozen=True)
class LocalShards:
    """The positions of the ranks' local tensors within the global tensor that they form."""

    layout: Layout
    #: The global shape.
    shape: tuple[int, ...]
    #: The box that each rank's local tensor covers in the global tensor.
    boxes: Mapping[int, Box]

    @functools.cached_property
    def are_balanced(self) -> bool:
        """Whether each local tensor is already the shard that the layout gives its rank."""
        return all(box == self.layout.box(self.shape, rank) for rank, box in self.boxes.items())

    def exchange_in(self, rank: int) -> ExchangePlan:
        """The transfers from local tensors to shards. Among replicas, the first rank's is used."""
        return exchange_between(list(self.boxes), rank, self.boxes.get, self._shard, self._supplies)

    def exchange_back(self, rank: int) -> ExchangePlan:
        """The transfers from a gradient's shards back to the local tensors that were used."""

        def supplies(sender: int, receiver: int) -> bool:
            return self.layout.is_first(B, sender) and self._supplies(receiver, sender)

        return exchange_between(list(self.boxes), rank, self._shard, self.boxes.get, supplies)

    def _shard(self, rank: int) -> Box | None:
        return self.layout.box(self.shape, rank)

    def _supplies(self, sender: int, receiver: int) -> bool:
        assert self.layout.placement is not None
        coordinates = self.layout.placement._coordinates
        positions = zip(self.layout.sbp, coordinates[sender], coordinates[receiver], strict=True)
        return self.layout.is_first(B, sender) and all(a == b for s, a, b in positions if s is P)


def join_local_shards(layout: Layout, shapes: Mapping[int, tuple[int, ...]]) -> LocalShards:
    """Work out the global shape and each rank's box from the local `shapes`, keyed by rank."""
    assert layout.placement is not None
    coordinates = layout.placement._coordinates
    first = layout.placement._ranks[0]

    def mismatch(rank: int, other: int) -> RuntimeError:
        return RuntimeError(
            f"to_global: rank {other} has shape {shapes[other]} and rank {rank} has shape "
            f"{shapes[rank]}, which do not fit together as {layout}. Local tensors may differ only "
            "in a dimension that is split between them."
        )

    for rank in coordinates:
        if len(shapes[rank]) != len(shapes[first]):
            raise mismatch(rank, first)

    shape = []
    boxes: dict[int, Box] = dict.fromkeys(coordinates, ())
    for dim in range(len(shapes[first])):
        cutting = [axis for axis, entry in enumerate(layout.sbp) if entry._dim == dim]
        # Ranks are in mesh order, so the pieces of a dimension come from first to last.
        seen: dict[Coordinate, tuple[int, range]] = {}
        end = 0
        for rank, coordinate in coordinates.items():
            length = shapes[rank][dim]
            position = tuple(coordinate[axis] for axis in cutting)
            if position not in seen:
                seen[position] = (rank, range(end, end + length))
                end += length
            first_holder, indices = seen[position]
            if len(indices) != length:
                raise mismatch(rank, first_holder)
            boxes[rank] += (indices,)
        shape.append(end)
    return LocalShards(layout, tuple(shape), boxes)
