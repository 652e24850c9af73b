"""Index boxes: which part of a global tensor a shard is."""

from collections.abc import Sequence

#: The indices that a shard covers in each dimension of the global tensor.
Box = tuple[range, ...]


def cut(whole: range, parts: int, index: int) -> range:
    """Piece `index` of `parts` balanced pieces. The first `len(whole) % parts` get one more."""
    size, extra = divmod(len(whole), parts)
    start = whole.start + index * size + min(index, extra)
    return range(start, start + size + (index < extra))


def nested_pieces(size: int, parts: Sequence[int]) -> list[range]:
    """All the pieces of a dimension that several mesh axes cut in turn."""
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


def within(part: Box, box: Box) -> tuple[object, ...]:
    """The index that takes `part` out of an array that holds `box`."""
    slices = (
        slice(inner.start - outer.start, inner.stop - outer.start)
        for inner, outer in zip(part, box, strict=True)
    )
    # The ellipsis keeps the result an array when there are no dimensions.
    return (*slices, ...)
