"""Index boxes, which say what part of a global tensor a shard covers.

A box has one range per dimension. The shard `x[2:4, :]` of a 4x3 tensor has the box `(range(2, 4),
range(0, 3))`.
"""

from collections.abc import Sequence
from typing import Any

#: The indices that a shard covers in each dimension of the global tensor.
Box = tuple[range, ...]


def cut(whole: range, parts: int, index: int) -> range:
    """Piece `index` of `whole`, when it is cut into `parts` nearly equal pieces.

    The first `len(whole) % parts` pieces are one longer than the others.

    >>> [cut(range(5), 2, index) for index in range(2)]
    [range(0, 3), range(3, 5)]
    """
    size, extra = divmod(len(whole), parts)
    start = whole.start + index * size + min(index, extra)
    return range(start, start + size + (index < extra))


def nested_pieces(size: int, parts: Sequence[int]) -> list[range]:
    """The pieces of a dimension that mesh axes of the sizes `parts` split, one after another.

    >>> [len(piece) for piece in nested_pieces(6, (2, 2))]
    [2, 1, 2, 1]
    """
    pieces = [range(size)]
    for count in parts:
        pieces = [cut(piece, count, index) for piece in pieces for index in range(count)]
    return pieces


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(range(size) for size in shape)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(len(indices) for indices in box)


def overlap(first: Box, second: Box) -> Box | None:
    """The indices that both boxes hold, or None if there are none."""
    shared = tuple(
        range(max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(first, second, strict=True)
    )
    return shared if all(shared) else None


def contains(box: Box, part: Box) -> bool:
    """Whether `part` lies inside `box`."""
    return all(a.start <= b.start and b.stop <= a.stop for a, b in zip(box, part, strict=True))


def within(part: Box, box: Box) -> tuple[Any, ...]:
    """The index that takes `part` out of an array that holds `box`."""
    slices = (
        slice(inner.start - outer.start, inner.stop - outer.start)
        for inner, outer in zip(part, box, strict=True)
    )
    # The ellipsis keeps the result an array when there are no dimensions.
    return (*slices, ...)
