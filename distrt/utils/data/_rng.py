"""Seeds, saves and restores the random number generators (RNGs) that samplers and datasets use.

A saved loader holds only a seed and an epoch, so what is derived from them here must never change.
"""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from distrt._core.random import Generator, GeneratorState, default_generator
from distrt._core.tensor import Tensor
from distrt._core.tensor.views import refresh
from distrt._layout.digest import digest
from distrt._layout.layout import HOST

#: Odd, so that different keys give different seeds in the low 32 bits too.
_STEP = 0x9E3779B97F4A7C15

_States = tuple[Any, Any, list[GeneratorState]]


def derive(*parts: int | str) -> int:
    """Hash `parts` into a seed."""
    return digest(" ".join(map(str, parts)))


def stable_rng(seed: int) -> np.random.RandomState:
    """NumPy keeps RandomState's values the same in every version, unlike those of its Generator."""
    return np.random.RandomState([seed % 2**32, seed >> 32])


def shuffle_rng(op: str, generator: Generator | None) -> np.random.RandomState:
    """Return an RNG that is seeded by one local draw of `generator`."""
    check_generator(op, generator)
    return stable_rng(derive(*(generator or default_generator)._next_key(HOST)))


def check_generator(op: str, generator: object) -> None:
    if generator is not None and not isinstance(generator, Generator):
        raise TypeError(f"{op}: generator must be a flow.Generator, not {generator!r}.")


def seed_rngs(base: int, key: int = 0) -> None:
    """Seed Python's, NumPy's and distrt's global random numbers."""
    seed = (base + key * _STEP) % 2**64
    random.seed(seed)
    # An array of words would hold all the bits, but takes ten times as long.
    np.random.seed(seed % 2**32)
    default_generator._state = GeneratorState(seed, 0, seed, 0)


class ForkedRngs:
    """Restores the global RNGs, and `generators`, after a `with` block, like torch's `fork_rng`."""

    def __init__(self, generators: Sequence[Generator] = ()) -> None:
        self._generators = [default_generator, *generators]

    def __enter__(self) -> None:
        self._outer = self._capture()

    def __exit__(self, *exception: object) -> None:
        self._restore(self._outer)

    def have_advanced(self) -> bool:
        """Whether anything has been drawn in the block so far."""
        return self._capture() != self._outer

    def _capture(self) -> _States:
        numpy_state: Any = np.random.get_state(legacy=False)
        if numpy_state["bit_generator"] == "MT19937":
            # NumPy reads the words back one by one, which is far quicker from a list.
            numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
        return random.getstate(), numpy_state, [each._state for each in self._generators]

    def _restore(self, states: _States) -> None:
        random.setstate(states[0])
        np.random.set_state(states[1])
        for generator, saved in zip(self._generators, states[2], strict=True):
            generator._state = saved


class PrivateRngs(ForkedRngs):
    """Swaps in private RNG states, which start from `seed` and carry over between `with` blocks."""

    def __init__(self, seed: int, generators: Sequence[Generator] = ()) -> None:
        super().__init__(generators)
        self._seed = seed
        self._inner: _States | None = None

    def __enter__(self) -> None:
        super().__enter__()
        if self._inner is not None:
            self._restore(self._inner)
            return
        seed_rngs(self._seed)
        for generator in self._generators:
            generator._state = default_generator._state

    def __exit__(self, *exception: object) -> None:
        self._inner = self._capture()
        super().__exit__()


def fingerprint(value: object) -> int:
    """A hash of `value` that is the same in every process.

    An integer hashes to itself, and an object of a type that is not handled here hashes to 0.
    """
    if isinstance(value, int | np.integer):
        return int(value)
    if isinstance(value, Tensor):
        return fingerprint(refresh(value)._data) if value._spec.layout is HOST else 0
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        if value.ndim == 0 and value.dtype.kind in "iu":
            return int(value)
        return xxhash.xxh3_64_intdigest(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    if isinstance(value, str | bytes | float | np.floating | range):
        return digest(ascii(value))
    if isinstance(value, Mapping):
        return sum(fingerprint(item) for item in value.items())
    if isinstance(value, list | tuple):
        return digest(str([item if type(item) is int else fingerprint(item) for item in value]))
    return 0
