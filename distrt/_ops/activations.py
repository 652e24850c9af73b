"""Activation functions."""

from __future__ import annotations

import math

from distrt._backends import Array
from distrt._backends.site import Site
from distrt._core.dispatch import apply
from distrt._core.tensor import Tensor
from distrt._ops.elementwise import rectifier, sigmoid, tanh
from distrt._ops.elementwise.base import FLOATS, Pointwise

__all__ = ["gelu", "relu", "sigmoid", "tanh"]

_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)
_TANH_SCALE = math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715


class Gelu(Pointwise):
    kinds = FLOATS

    #: "none" or "tanh".
    approximate: str

    def kernel(self, site: Site, x: Array) -> Array:
        if self.approximate == "tanh":
            return 0.5 * x * (1 + site.xp.tanh(_TANH_SCALE * x * (1 + _TANH_CUBIC * x * x)))
        return 0.5 * x * (1 + site.backend.erf(x * math.sqrt(0.5)))

    def grad_x(self, grad: Tensor, x: Tensor) -> Tensor:
        return apply(GeluBackward, grad, x, approximate=self.approximate)


class GeluBackward(Pointwise):
    approximate: str

    def kernel(self, site: Site, incoming: Array, x: Array) -> Array:
        square = x * x
        if self.approximate == "tanh":
            t = site.xp.tanh(_TANH_SCALE * x * (1 + _TANH_CUBIC * square))
            inner_slope = _TANH_SCALE * (1 + 3 * _TANH_CUBIC * square)
            return incoming * (0.5 * (1 + t + x * (1 - t * t) * inner_slope))
        probability = 0.5 * (1 + site.backend.erf(x * math.sqrt(0.5)))
        return incoming * (probability + _NORMAL_PEAK * x * site.xp.exp(-0.5 * square))

    def grad_incoming(self, grad: Tensor, x: Tensor) -> Tensor:
        return apply(GeluBackward, grad, x, approximate=self.approximate)

    def grad_x(self, grad: Tensor, incoming: Tensor, x: Tensor) -> Tensor:
        square = x * x
        if self.approximate == "tanh":
            t = (_TANH_SCALE * x * (1 + _TANH_CUBIC * square)).tanh()
            inner_slope = _TANH_SCALE * (1 + 3 * _TANH_CUBIC * square)
            bend = 3 * _TANH_SCALE * _TANH_CUBIC * square - x * t * inner_slope * inner_slope
            return grad * incoming * (1 - t * t) * (inner_slope + bend)
        return grad * incoming * _NORMAL_PEAK * (-0.5 * square).exp() * (2 - square)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(input, 0)`.

    >>> flow.nn.functional.relu(flow.tensor([-1.0, 2.0])).tolist()
    [0.0, 2.0]
    """
    return rectifier.relu_(input) if inplace else rectifier.relu(input)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`input` times the normal distribution function of it, or with "tanh" an estimate of that.

    >>> round(flow.nn.functional.gelu(flow.tensor(1.0)).item(), 4)
    0.8413
    """
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f'gelu: approximate must be "none" or "tanh", not {approximate!r}.')
    return apply(Gelu, input, approximate=approximate)
