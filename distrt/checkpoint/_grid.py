"""Divides a tensor into blocks, which are the unit of writing, reading and checksumming."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distrt._backends import Array, Backend
from distrt._core.tensor.host import HostArray
from distrt._layout.boxes import Box, nested_pieces, whole_box, within
from distrt._layout.layout import HOST, Layout

BLOCK_BYTES = 4 << 20


class Grid(NamedTuple):
    """Blocks that cover a tensor once. They are numbered in row-major order."""

    #: For each dimension the indices at which blocks start, and then its size.
    cuts: tuple[tuple[int, ...], ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(edges[-1] for edges in self.cuts)

    @property
    def block_count(self) -> int:
        return math.prod(len(edges) - 1 for edges in self.cuts)

    def blocks(self, box: Box | None = None) -> Iterator[tuple[int, Box]]:
        """The number and the box of each block, or of each that overlaps `box`."""
        box = whole_box(self.shape) if box is None else box
        if not all(box):
            return
        spans = [
            range(bisect.bisect_right(edges, part.start) - 1, bisect.bisect_left(edges, part.stop))
            for edges, part in zip(self.cuts, box, strict=True)
        ]
        for position in itertools.product(*spans):
            number, ranges = 0, []
            for edges, index in zip(self.cuts, position, strict=True):
                number = number * (len(edges) - 1) + index
                ranges.append(range(edges[index], edges[index + 1]))
            yield number, tuple(ranges)


def make_grid(
    shape: Sequence[int], itemsize: int, layout: Layout = HOST, most_bytes: int = BLOCK_BYTES
) -> Grid:
    """Make a grid in which each block is a contiguous part of one shard of `layout`."""
    if 0 in shape:
        return Grid(tuple((0, size) if size else (0,) for size in shape))
    cuts = []
    room = most_bytes // itemsize
    for dim in reversed(range(len(shape))):
        pieces = nested_pieces(shape[dim], layout.parts(dim))
        step = min(max(map(len, pieces)), room)
        room //= step
        cuts.append((*(start for piece in pieces for start in piece[::step]), shape[dim]))
    return Grid(tuple(reversed(cuts)))


def part_of(shard: Array, held: Box, part: Box) -> Array:
    return shard[within(part, held)]


def packed(backend: Backend, array: Array) -> HostArray:
    """`array` on the host and C-contiguous. It is not copied if it is both already."""
    host = backend.to_host(array)
    return host if host.flags.c_contiguous else host.copy(order="C")
