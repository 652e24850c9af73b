"""Elementary functions of float32 vectors, good to a few units in the last place.

They treat infinities, NaNs and subnormal numbers as NumPy does.
"""

# llvmlite does not annotate its code generation.
# mypy: allow-untyped-calls

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from distrt._backends.cpu.tuned.intrinsics import exponential, polynomial
from distrt._backends.cpu.tuned.simd import FLOAT, INT32, LANES, Vector, vector_of, where


def _with_sign(size: Vector, model: Vector) -> Vector:
    return size.intrinsic("copysign", size.value, model.value)


def _at_most(x: Vector, limit: float) -> Vector:
    return where(x > limit, limit, x)


@functools.cache
def _fit(function: Callable[[float], float], degree: int, low: float, high: float) -> list[float]:
    """The coefficients of a polynomial that is close to `function` from `low` to `high`."""
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, domain=[low, high])
    return list(fit.convert(kind=np.polynomial.Polynomial).coef)


def exp(x: Vector) -> Vector:
    # Near the ends of float32's range, a part of the exponent is applied separately.
    is_large, is_small = x > 80.0, x < -80.0
    shift = where(is_large, 32.0, where(is_small, -32.0, x.like(0.0)))
    factor = where(is_large, math.exp(32), where(is_small, math.exp(-32), x.like(1.0)))
    return exponential(_at_most(x, 100.0) - shift) * factor


def _expm1(x: Vector, power: Vector) -> Vector:
    """`power` is e to the x, which loses digits when 1 is taken from it near 0."""
    series = x * polynomial(x, [1 / math.factorial(order) for order in range(1, 9)])
    return where(abs(x) < 0.5, series, power - 1.0)


def expm1(x: Vector) -> Vector:
    return _expm1(x, exp(x))


def tanh(x: Vector) -> Vector:
    size = _at_most(abs(x), 10.0)
    grown = _expm1(size + size, exponential(size + size))
    return _with_sign(grown / (grown + 2.0), x)


def log(x: Vector) -> Vector:
    is_tiny = x < 2.0**-100
    bits = where(is_tiny, x * 2.0**32, x).bits()
    # x is a power of two times a number m between the square roots of a half and of two.
    root_of_half = int(np.float32(math.sqrt(0.5)).view(np.int32))
    power = x.new(x.builder.ashr((bits - root_of_half).value, bits.like(23).value))
    excess = (bits - (power << 23)).from_bits() - 1.0
    exponent = x.new(x.builder.sitofp(power.value, vector_of(FLOAT)))
    exponent = where(is_tiny, exponent - 32.0, exponent)
    # The logarithm of m is 2 atanh(s).
    s = excess / (excess + 2.0)
    found = s * polynomial(s * s, [2 / odd for odd in range(1, 11, 2)]) + exponent * math.log(2)
    irregular = where(x < 0.0, math.nan, where(x.like(0.0) >= x, -math.inf, x))
    return where((x > 0.0) & (x < math.inf), found, irregular)


def log1p(x: Vector) -> Vector:
    # The ratio makes up for the rounding of the sum.
    total = x + 1.0
    rounded = total - 1.0
    return where((abs(rounded) > 0.0) & (x < math.inf), log(total) * (x / rounded), x)


def _erf_over_x(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _scaled_tail(inverse: float) -> float:
    return math.erfc(1 / inverse) * math.exp(inverse**-2)


def erf(x: Vector) -> Vector:
    size = _at_most(abs(x), 4.0)
    square = size * size
    near = size * polynomial(square, _fit(_erf_over_x, 6, 0, 1))
    tail = exponential(square * -1.0) * polynomial(1 / size, _fit(_scaled_tail, 6, 0.25, 1))
    return _with_sign(where(size < 1.0, near, 1.0 - tail), x)


#: How fast the variable of the polynomial for the normal distribution's tail falls with x.
_FALL = 0.3


def _normal_tail_factor(t: float) -> float:
    x = (1 / t - 1) / _FALL
    return math.erfc(x / math.sqrt(2)) / 2 * math.exp(x * x / 2) / t


def ndtr(x: Vector) -> Vector:
    # The tail beyond x is exp(-x * x / 2) times a smooth function of t. From 14 on it is zero.
    t = 1 / (abs(x) * _FALL + 1)
    factor = polynomial(t, _fit(_normal_tail_factor, 9, 1 / (1 + _FALL * 14), 1))
    tail = exponential(x * x * -0.5) * t * factor
    return where(x < 0.0, tail, 1.0 - tail)


def _sine(x: Vector, quarter_turns: int, library_name: str) -> Vector:
    """The sine of x plus some quarter turns."""
    builder, doubles, largest = x.builder, vector_of(ir.DoubleType()), 2.0**20
    is_huge = abs(x) > largest
    # Adding this rounds to an integer, and leaves that in the low bits.
    rounder = 1.5 * 2**23
    shifted = x * (2 / math.pi) + rounder
    turns, rest = (builder.fpext(each.value, doubles) for each in (shifted - rounder, x))
    # A quarter turn in two parts. The first has so few digits that its product is exact.
    coarse = round(math.pi / 2 * 2**31) / 2**31
    for part in coarse, math.pi / 2 - coarse + math.cos(math.pi / 2):
        rest = builder.fsub(rest, builder.fmul(turns, doubles([part] * LANES)))
    angle = x.new(builder.fptrunc(rest, vector_of(FLOAT)))
    square, quadrant = angle * angle, shifted.bits() + quarter_turns
    terms = [(-1) ** (order // 2) / math.factorial(order) for order in range(12)]
    odd, even = angle * polynomial(square, terms[1::2]), polynomial(square, terms[::2])
    found = where((quadrant & 1) > 0, even, odd)
    found = (found.bits() ^ ((quadrant & 2) << 30)).from_bits()

    # The C library is slow, but reduces any angle exactly.
    flags = builder.bitcast(is_huge.value, ir.IntType(LANES))
    usual = builder.block
    with builder.if_then(cgutils.is_not_null(builder, flags), likely=False):
        signature = ir.FunctionType(FLOAT, [FLOAT])
        library = cgutils.get_or_insert_function(builder.module, signature, library_name)
        exact = x.value
        for lane in map(INT32, range(LANES)):
            value = builder.call(library, [builder.extract_element(x.value, lane)])
            exact = builder.insert_element(exact, value, lane)
        corrected, rare = where(is_huge, x.new(exact), found), builder.block
    result = builder.phi(found.value.type)
    result.add_incoming(found.value, usual)
    result.add_incoming(corrected.value, rare)
    return x.new(result)


def sin(x: Vector) -> Vector:
    return _sine(x, 0, "sinf")


def cos(x: Vector) -> Vector:
    return _sine(x, 1, "cosf")
