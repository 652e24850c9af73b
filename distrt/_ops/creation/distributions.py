"""The primitives that fill a tensor with random numbers.

They compute in float64 and round once, so that devices whose `log` and `cos` differ in the last
bit still give the same float32 values.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.op import Source
from distrt._core.random import Key
from distrt._layout import dtypes
from distrt._layout.spec import make_spec
from distrt._ops.creation.philox import Bits, draw_shard


class Distribution(Source):
    """Base class of the random fills. The operands are the seed, the draw number and parameters.

    A subclass defines `sample`, which turns the parameters and the random bits into values.
    """

    def kernel(self, ctx: KernelContext, seed: int, draw: int, *parameters: Any) -> Array:
        transform = functools.partial(self.sample, ctx.xp, *parameters)
        return draw_shard(ctx, self.spec, Key(seed, draw), self.spec.dtype._numpy, transform)

    def sample(self, *xp_parameters_and_bits: Any, **_: Any) -> Array:
        raise NotImplementedError

    def fractions(self, bits: Bits, precision: int) -> Array:
        return bits.fractions(53 if self.spec.dtype is dtypes.float64 else precision)


class Uniform(Distribution):
    def sample(self, xp: Any, low: float, high: float, bits: Bits) -> Array:
        # Rounding to the dtype must not reach `high`.
        rounded = self.spec.dtype._numpy.type
        top = max(float(np.nextafter(rounded(high), rounded(-math.inf))), float(rounded(low)))
        return xp.minimum(low + self.fractions(bits, 24) * (high - low), top)


class Normal(Distribution):
    def sample(self, xp: Any, mean: float, std: float, bits: Bits) -> Array:
        # The Box-Muller transform: each pair of words gives a radius and an angle.
        values = self.fractions(bits, 32)
        radius = xp.sqrt(-2 * xp.log(1 - values[..., 0::2])) * std
        angle = values[..., 1::2] * (2 * math.pi)
        values[..., 0::2] = radius * xp.cos(angle)
        values[..., 1::2] = radius * xp.sin(angle)
        return values + mean


class Exponential(Distribution):
    def sample(self, xp: Any, rate: float, bits: Bits) -> Array:
        # Add half a step to keep the value above 0, since callers divide by it.
        half_step = 2.0**-54 if self.spec.dtype is dtypes.float64 else 2.0**-33
        fractions = xp.minimum(self.fractions(bits, 32) + half_step, 1 - 2.0**-53)
        return -xp.log1p(-fractions) / rate


class BernoulliScalar(Distribution):
    def sample(self, xp: Any, p: float, bits: Bits) -> Array:
        return bits.fractions(32) < p


class Randint(Distribution):
    def sample(self, xp: Any, low: int, high: int, bits: Bits) -> Array:
        span = high - low
        # The modulo has a bias of span / 2**bits, so a wide span uses 64 bits.
        words = bits.words() if span <= 1 << 16 else bits.long_words()
        return (words if span == 1 << 64 else words % span).astype("int64") + low


class Randperm(Source):
    waits_for_device = True

    def kernel(self, ctx: KernelContext, seed: int, draw: int) -> Array:
        # Any element's place depends on all the others, so each rank sorts all of them.
        whole = make_spec(self.spec.shape, dtypes.int64, self.spec.layout.replicated())
        keys = draw_shard(ctx, whole, Key(seed, draw), "uint64", Bits.long_words)
        held = ctx.box[0]
        return ctx.xp.argsort(keys, kind="stable")[held.start : held.stop].copy()
