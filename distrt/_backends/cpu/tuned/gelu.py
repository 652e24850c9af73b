"""GELU, which is x times a distribution function of x, and its gradient."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from distrt._backends.base import Array, Kernel
from distrt._backends.cpu.tuned.arrays import map_elements
from distrt._backends.cpu.tuned.compiling import loop
from distrt._backends.cpu.tuned.lanes import LANES, Lanes, where
from distrt._backends.cpu.tuned.vectors import exponential, load, on_lanes, polynomial, store
from distrt._backends.site import Site

_COST = 3
_SCALE, _CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715
#: How fast the variable of the polynomial for the normal distribution's tail falls with x.
_FALL = 0.3


def _logistic(x: Lanes) -> tuple[Lanes, Lanes]:
    """The distribution function of the tanh form, and x times its density."""
    square = x * x
    # Half of one plus tanh(u) is the logistic function of 2u.
    small = exponential(abs(x) * (square * (-_SCALE * _CUBIC) - _SCALE))
    upper = 1 / (1 + small)
    lower = small * upper
    slope = square * (3 * _SCALE * _CUBIC) + _SCALE
    return where(x < 0, lower, upper), x * (lower * upper) * slope


@functools.cache
def _tail_coefficients() -> list[float]:
    """The normal tail beyond x is exp(-x * x / 2) t p(t), for t = 1 / (1 + _FALL x) and this p."""

    def smooth(points: Array) -> Array:
        x = (1 / points - 1) / _FALL
        tails = np.array([math.erfc(each / math.sqrt(2)) / 2 for each in x])
        return tails * np.exp(x * x / 2) / points

    # From x = 14 on, the exponential is zero.
    fit = np.polynomial.Chebyshev.interpolate(smooth, 9, domain=[1 / (1 + _FALL * 14), 1])
    return list(fit.convert(kind=np.polynomial.Polynomial).coef)


def _normal(x: Lanes) -> tuple[Lanes, Lanes]:
    """The normal distribution function, and x times its density."""
    bell = exponential(x * x * -0.5)
    t = 1 / (abs(x) * _FALL + 1)
    tail = bell * t * polynomial(t, _tail_coefficients())
    return where(x < 0, tail, 1 - tail), x * bell * (1 / math.sqrt(2 * math.pi))


_tanh_form = on_lanes(lambda x: x * _logistic(x)[0])
_exact_form = on_lanes(lambda x: x * _normal(x)[0])
_tanh_slope = on_lanes(lambda x: Lanes.__add__(*_logistic(x)))
_exact_slope = on_lanes(lambda x: Lanes.__add__(*_normal(x)))


@loop
def _forward(start: int, stop: int, out: Array, x: Array, uses_tanh: bool) -> None:
    for i in range(start, stop, LANES):
        values = load(x, i, stop - i)
        store(out, i, stop - i, _tanh_form(values) if uses_tanh else _exact_form(values))


@loop
def _backward(start: int, stop: int, out: Array, grad: Array, x: Array, uses_tanh: bool) -> None:
    for i in range(start, stop, LANES):
        values = load(x, i, stop - i)
        slope = _tanh_slope(values) if uses_tanh else _exact_slope(values)
        store(out, i, stop - i, load(grad, i, stop - i) * slope)


def _kernel(compiled: Any, op: Any, site: Site) -> Kernel | None:
    out, uses_tanh = site.outputs[0], op.approximate == "tanh"
    if any(not spec or spec.shape != out.shape for spec in site.operands):
        return None
    return lambda *inputs: map_elements(compiled, _COST, out.dtype, inputs, uses_tanh)


forward = functools.partial(_kernel, _forward)
backward = functools.partial(_kernel, _backward)
