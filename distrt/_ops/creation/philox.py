"""Counter-based random bits: Philox4x32-10, of Salmon, Moraes, Dror and Shaw (2011).

The key is the seed, and the counter is (block, draw), each as its low and then its high word. A
*draw* is one call of a random op, numbered by the generator. The element at the row-major global
index `i` takes word `i % 4` of block `i // 4`. An element that needs more than 32 bits takes its
lower ones from the same place in a second stream, where the block number has its top bit set. Every
random kernel must follow this, on every device.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.random import Key
from distrt._layout.boxes import box_shape
from distrt._layout.spec import Spec

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_LOW = 0xFFFFFFFF
_SECOND_STREAM = 1 << 31

#: Elements per pass: few enough for the CPU's cache, and enough to keep GPU launches rare.
_HOST_CHUNK, _DEVICE_CHUNK = 1 << 15, 1 << 22


def philox(counter: Sequence[Any], key: Sequence[int]) -> tuple[Any, Any, Any, Any]:
    """Four 32-bit words from a counter of four and a key of two, as integers or uint64 arrays."""
    c0, c1, c2, c3 = counter
    k0, k1 = key
    for _ in range(10):
        first, second = c0 * _MULTIPLIERS[0], c2 * _MULTIPLIERS[1]
        c0, c1 = (second >> 32) ^ c1 ^ k0, second & _LOW
        c2, c3 = (first >> 32) ^ c3 ^ k1, first & _LOW
        k0, k1 = (k0 + _KEY_STEPS[0]) & _LOW, (k1 + _KEY_STEPS[1]) & _LOW
    return c0, c1, c2, c3


class Bits:
    """The random bits of an array of blocks. A result's last dimension is a block's 4 words."""

    def __init__(self, xp: Any, key: Key, blocks: Array) -> None:
        self._xp, self._key, self._blocks = xp, key, blocks.astype("uint64")

    def words(self, stream: int = 0) -> Array:
        """32 bits per element, as uint32."""
        seed, draw = self._key
        counter = (self._blocks & _LOW, (self._blocks >> 32) | stream, draw & _LOW, draw >> 32)
        words = self._xp.empty((*self._blocks.shape, 4), "uint32")
        for position, word in enumerate(philox(counter, (seed & _LOW, seed >> 32))):
            words[..., position] = word
        return words

    def long_words(self) -> Array:
        """64 bits per element, as uint64."""
        return (self.words().astype("uint64") << 32) | self.words(_SECOND_STREAM)

    def fractions(self, precision: int) -> Array:
        """Multiples of `2 ** -precision` in [0, 1), as float64."""
        words, width = (self.words(), 32) if precision <= 32 else (self.long_words(), 64)
        return (words >> (width - precision)).astype("float64") * 2.0**-precision


def draw_shard(
    ctx: KernelContext, spec: Spec, key: Key, dtype: Any, transform: Callable[[Bits], Array]
) -> Array:
    """This rank's shard of a random tensor of `spec`. `transform` turns bits into values."""
    assert spec.box is not None
    xp = ctx.xp
    shard = xp.empty(box_shape(spec.box), dtype)
    if shard.size == 0:
        return shard
    # A shard is a series of equally long runs of consecutive global indices.
    cut = [dim for dim, held in enumerate(spec.box) if len(held) < spec.shape[dim]]
    outer = max(cut, default=0)
    runs = shard.reshape(-1, math.prod(shard.shape[outer:]))
    count, length = runs.shape
    chunk = _HOST_CHUNK if ctx.backend.on_host else _DEVICE_CHUNK
    step = max(chunk // (length + 6), 1)
    is_aligned = count == 1 or math.prod(spec.shape[outer:]) % 4 == 0
    origin = sum(held.start * math.prod(spec.shape[d + 1 :]) for d, held in enumerate(spec.box))

    for first in range(0, count, step):
        starts = origin + _distances(xp, spec, outer, first, min(first + step, count))
        for column in range(0, length, chunk):
            width = min(chunk, length - column)
            skipped = origin % 4 if is_aligned else 3
            blocks = (starts[:, None] + column) // 4 + xp.arange((skipped + width + 3) // 4)
            values = transform(Bits(xp, key, blocks)).reshape(len(starts), -1)
            if is_aligned:
                values = values[:, skipped : skipped + width]
            else:
                values = xp.take_along_axis(values, starts[:, None] % 4 + xp.arange(width), 1)
            runs[first : first + step, column : column + width] = values
    return shard


def _distances(xp: Any, spec: Spec, outer: int, first: int, stop: int) -> Array:
    """The offsets of runs `first` to `stop` from run 0. The first `outer` dims index the runs."""
    assert spec.box is not None
    remaining = xp.arange(first, stop, dtype="int64")
    distances = xp.zeros(stop - first, "int64")
    for dim in reversed(range(outer)):
        held = len(spec.box[dim])
        distances += remaining % held * math.prod(spec.shape[dim + 1 :])
        remaining = remaining // held
    return distances
