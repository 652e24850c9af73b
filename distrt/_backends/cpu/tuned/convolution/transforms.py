"""Winograd's transforms for a 3x3 filter and a 4x4 tile of results, on vectors of channels.

The filter and the tile's gradient are polynomials, which are evaluated at 0, at plus and minus two
numbers, and at infinity. A transformed tile has 36 values, each in a plane of its own.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from distrt._backends.cpu.tuned.gemm.pointers import (
    Pointer,
    cases,
    counting,
    emitted,
    transposed,
)
from distrt._backends.cpu.tuned.gemm.tiles import PANEL
from distrt._backends.cpu.tuned.simd import INT64, LANES, Vector

KERNEL, TILE, PATCH = 3, 4, 6
TAPS, POINTS = KERNEL * KERNEL, PATCH * PATCH
#: These lose a few times less to rounding than the usual 1 and 2.
_NEAR, _FAR = 0.625, 1.5

Line = Sequence[Vector]


def _evaluated(coefficients: Line) -> Line:
    constant, linear, square, *cubic = coefficients
    values = [constant]
    for point in (_NEAR, _FAR):
        even, odd = square * point**2 + constant, linear * point
        if cubic:
            odd = cubic[0] * point**3 + odd
        values += [even + odd, even - odd]
    return [*values, coefficients[-1]]


def _interpolated(pixels: Line) -> Line:
    """The products with the coefficients of each point's Lagrange polynomial, undivided."""
    product, total = (_NEAR * _FAR) ** 2, _NEAR**2 + _FAR**2
    zero, infinity = (
        pixels[i] * product + (pixels[i + 2] * -total + pixels[i + 4]) for i in range(2)
    )
    values = [zero]
    for point, other in ((_NEAR, _FAR), (_FAR, _NEAR)):
        even = pixels[2] * -(other**2) + pixels[4]
        odd = (pixels[1] * -(other**2) + pixels[3]) * point
        values += [even + odd, even - odd]
    return [*values, infinity]


def _collected(count: int, values: Line) -> Line:
    """The transpose of `_evaluated` for `count` coefficients, with Lagrange's divisions."""
    zero, near, minus_near, far, minus_far, infinity = values
    pairs = [(near + minus_near, far + minus_far), (near - minus_near, far - minus_far)]
    ends = {0: zero * (_NEAR * _FAR) ** -2, count - 1: infinity}
    divisor = 2 * (_NEAR**2 - _FAR**2)
    results = []
    for power in range(count):
        from_near, from_far = pairs[power % 2]
        total = from_near * (_NEAR ** (power - 2) / divisor)
        if power in ends:
            total += ends[power]
        results.append(from_far * (_FAR ** (power - 2) / -divisor) + total)
    return results


def _both_ways(
    transform: Callable[[Line], Line], size: int, read: Callable[[int], Vector]
) -> Iterator[Vector]:
    """Transform the columns and then the rows of a square, whose elements count row by row.

    Elements are read and given as late and as early as possible, as the registers cannot hold all.
    """
    columns = [transform([*map(read, range(left, size * size, size))]) for left in range(size)]
    for row in zip(*columns, strict=True):
        yield from transform(row)


def _store_planes(out: Pointer, plane: ir.Value, values: Iterable[Vector]) -> None:
    for value in values:
        out.store(value)
        out += plane


def _collect_planes(
    source: Pointer, plane: ir.Value, count: int, check: Pointer
) -> Iterator[Vector]:
    """Leaves a NaN in `check` unless all results are finite."""
    points = source.every(plane, POINTS)
    total = check.load()
    for value in _both_ways(
        functools.partial(_collected, count), PATCH, lambda i: points[i].load()
    ):
        total += value
        yield value
    check.store(total * 0.0)


def _is_outside(
    builder: ir.IRBuilder, start: ir.Value, size: int, stop: ir.Value
) -> list[ir.Value]:
    return [builder.icmp_unsigned(">=", builder.add(start, INT64(i)), stop) for i in range(size)]


def _square(
    builder: ir.IRBuilder, size: int, corner: Pointer, place: Pointer, spare: Pointer
) -> list[Pointer]:
    """The pixels of a square in an image, with `spare` for those outside it.

    `place` has the square's top and left, and the image's height, width and channels.
    """
    top, left, height, width, channels = (field.element() for field in place.every(1, 5))
    rows = corner.every(builder.mul(width, channels), size)
    pixels = [pixel for row in rows for pixel in row.every(channels, size)]
    sides = itertools.product(
        _is_outside(builder, top, size, height), _is_outside(builder, left, size, width)
    )
    return [
        pixel.unless(builder.or_(*outside), spare)
        for pixel, outside in zip(pixels, sides, strict=True)
    ]


def _from_square(transform: Callable[[Line], Line], size: int) -> Any:
    def from_square(
        builder: ir.IRBuilder,
        width: ir.Value,
        corner: Pointer,
        place: Pointer,
        out: Pointer,
        plane: ir.Value,
    ) -> None:
        """Transform `width` channels, which fit a panel."""
        pixels = _square(builder, size, corner, place, Pointer.to_zeros(builder, PANEL))
        with counting(builder, width, LANES) as channel:
            values = _both_ways(transform, size, lambda i: (pixels[i] + channel).load())
            _store_planes(out + channel, plane, values)

    from_square.__name__ += f"_{size}"
    return emitted(from_square)


from_patch, from_tile = _from_square(_interpolated, PATCH), _from_square(_evaluated, TILE)


@emitted
def to_tile(
    builder: ir.IRBuilder,
    width: ir.Value,
    source: Pointer,
    plane: ir.Value,
    bias: Pointer,
    corner: Pointer,
    place: Pointer,
    check: Pointer,
) -> None:
    pixels = _square(builder, TILE, corner, place, Pointer.to_zeros(builder, PANEL))
    with counting(builder, width, LANES) as channel:
        offset = (bias + channel).load()
        values = _collect_planes(source + channel, plane, TILE, check)
        for value, pixel in zip(values, pixels, strict=True):
            (pixel + channel).store(value + offset)


@emitted
def from_filters(
    builder: ir.IRBuilder,
    filters: Pointer,
    stride: ir.Value,
    is_flipped: ir.Value,
    out: Pointer,
    plane: ir.Value,
) -> None:
    """Transform `LANES` filters that are `stride` apart."""
    taps: list[Vector] = []
    for start in range(0, TAPS, LANES):
        rows = [row.load(TAPS - start) for row in (filters + start).every(stride, LANES)]
        taps += transposed(rows)[: TAPS - start]
    for flips in cases(builder, builder.zext(is_flipped, INT64), (0, 1)):
        ordered = taps[::-1] if flips else taps
        _store_planes(out, plane, _both_ways(_evaluated, KERNEL, ordered.__getitem__))


@emitted
def to_filters(
    builder: ir.IRBuilder,
    source: Pointer,
    plane: ir.Value,
    filters: Pointer,
    accumulates: ir.Value,
    check: Pointer,
) -> None:
    """Make `LANES` adjacent filters, or add to them."""
    taps = list(_collect_planes(source, plane, KERNEL, check))
    zeros = Pointer.to_zeros(builder)
    for index, target in enumerate(filters.every(LANES, TAPS)):
        places = [divmod(index * LANES + lane, TAPS) for lane in range(LANES)]
        target.store(_picked(taps, places) + zeros.unless(accumulates, target).load())


def _picked(vectors: Line, places: list[tuple[int, int]]) -> Vector:
    """A vector of the elements at each (lane, vector) in `places`."""
    result = vectors[0].shuffled([lane for lane, _ in places])
    for index, vector in enumerate(vectors[1:], 1):
        order = [LANES + lane if of == index else i for i, (lane, of) in enumerate(places)]
        indices = ir.VectorType(ir.IntType(32), LANES)(order)
        result = result.new(result.builder.shuffle_vector(result.value, vector.value, indices))
    return result
