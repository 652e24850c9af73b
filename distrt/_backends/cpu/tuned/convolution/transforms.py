"""Winograd's transforms for a 3x3 filter and a 4x4 tile of results, on vectors of channels.

The filter and the tile's gradient are polynomials, which are evaluated at 0, at plus and minus two
numbers, and at infinity. A transformed tile has 36 values, each in a plane of its own.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence

from llvmlite import ir

from distrt._backends.cpu.tuned.convolution.pointers import Pointer, emitted, transposed
from distrt._backends.cpu.tuned.lanes import INT64, LANES, Lanes

KERNEL, TILE, PATCH = 3, 4, 6
TAPS, POINTS = KERNEL * KERNEL, PATCH * PATCH
#: These lose a few times less to rounding than the usual 1 and 2.
_NEAR, _FAR = 0.625, 1.5

Line = Sequence[Lanes]


def _sum(values: Iterable[Lanes]) -> Lanes:
    return functools.reduce(operator.add, values)


def _evaluated(coefficients: Line) -> Line:
    constant, linear, square, *cubic = coefficients
    values = [constant]
    for point in (_NEAR, _FAR):
        even = square * point**2 + constant
        odd = cubic[0] * point**2 + linear if cubic else linear
        values += [odd * point + even, odd * -point + even]
    return [*values, coefficients[-1]]


def _collected(count: int, values: Line) -> Line:
    """The transpose of `_evaluated` for `count` coefficients."""
    zero, near, minus_near, far, minus_far, infinity = values
    pairs = [(near + minus_near, far + minus_far), (near - minus_near, far - minus_far)]
    results = [zero + _sum(pairs[0])]
    for power in range(1, count):
        from_near, from_far = pairs[power % 2]
        total = from_near * _NEAR**power
        if power == count - 1:
            total += infinity
        results.append(from_far * _FAR**power + total)
    return results


def _interpolated(pixels: Line) -> Line:
    """The products with the coefficients of each point's Lagrange polynomial."""
    product, total = (_NEAR * _FAR) ** 2, _NEAR**2 + _FAR**2
    zero, infinity = (
        pixels[i] * product + (pixels[i + 2] * -total + pixels[i + 4]) for i in range(2)
    )
    values = [zero * (1 / product)]
    for point, other in ((_NEAR, _FAR), (_FAR, _NEAR)):
        scale = 1 / (2 * point**2 * (point**2 - other**2))
        even = (pixels[2] * -(other**2) + pixels[4]) * scale
        odd = pixels[1] * -(other**2) + pixels[3]
        values += [odd * (point * scale) + even, odd * (-point * scale) + even]
    return [*values, infinity]


def _both_ways(transform: Callable[[Line], Line], size: int, square: Line) -> Line:
    """Transform the columns and then the rows of a square, which is listed row by row."""
    columns = [transform(square[column::size]) for column in range(size)]
    return [value for row in zip(*columns, strict=True) for value in transform(row)]


def _store_all(targets: Sequence[Pointer], values: Line) -> None:
    for target, value in zip(targets, values, strict=True):
        target.store(value)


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


@emitted
def from_patch(
    builder: ir.IRBuilder, corner: Pointer, place: Pointer, out: Pointer, plane: ir.Value
) -> None:
    pixels = _square(builder, PATCH, corner, place, Pointer.to_zeros(builder))
    values = _both_ways(_interpolated, PATCH, [pixel.load() for pixel in pixels])
    _store_all(out.every(plane, POINTS), values)


@emitted
def from_tile(
    builder: ir.IRBuilder, corner: Pointer, place: Pointer, out: Pointer, plane: ir.Value
) -> None:
    pixels = _square(builder, TILE, corner, place, Pointer.to_zeros(builder))
    values = _both_ways(_evaluated, TILE, [pixel.load() for pixel in pixels])
    _store_all(out.every(plane, POINTS), values)


def _note_overflow(check: Pointer, values: Line) -> None:
    """Leave a NaN in `check` unless all values are finite."""
    check.store(_sum(values) * 0.0 + check.load())


@emitted
def to_tile(
    builder: ir.IRBuilder,
    source: Pointer,
    plane: ir.Value,
    bias: Pointer,
    corner: Pointer,
    place: Pointer,
    check: Pointer,
) -> None:
    values = [point.load() for point in source.every(plane, POINTS)]
    values = _both_ways(functools.partial(_collected, TILE), PATCH, values)
    _note_overflow(check, values)
    offset = bias.load()
    pixels = _square(builder, TILE, corner, place, Pointer.to_zeros(builder))
    _store_all(pixels, [value + offset for value in values])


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
    taps: list[Lanes] = []
    for start in range(0, TAPS, LANES):
        rows = [row.load(TAPS - start) for row in (filters + start).every(stride, LANES)]
        taps += transposed(rows)[: TAPS - start]
    taps = [
        tap.new(builder.select(is_flipped, opposite.value, tap.value))
        for tap, opposite in zip(taps, reversed(taps), strict=True)
    ]
    _store_all(out.every(plane, POINTS), _both_ways(_evaluated, KERNEL, taps))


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
    values = [point.load() for point in source.every(plane, POINTS)]
    taps = _both_ways(functools.partial(_collected, KERNEL), PATCH, values)
    _note_overflow(check, taps)
    zeros = Pointer.to_zeros(builder)
    for index, target in enumerate(filters.every(LANES, TAPS)):
        places = [divmod(index * LANES + lane, TAPS) for lane in range(LANES)]
        target.store(_picked(taps, places) + zeros.unless(accumulates, target).load())


def _picked(vectors: Line, places: list[tuple[int, int]]) -> Lanes:
    """A vector of the elements at each (lane, vector) in `places`."""
    result = vectors[0].shuffled([lane for lane, _ in places])
    for index, vector in enumerate(vectors[1:], 1):
        order = [LANES + lane if of == index else i for i, (lane, of) in enumerate(places)]
        indices = ir.VectorType(ir.IntType(32), LANES)(order)
        result = result.new(result.builder.shuffle_vector(result.value, vector.value, indices))
    return result
