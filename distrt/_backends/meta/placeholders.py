"""The placeholder values that a program gets when it reads a tensor that has no data."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from distrt._backends.meta.events import note_guess

HostArray = np.ndarray[Any, Any]

#: Arrays of up to this many elements are cheap enough to allocate for real.
SMALL = 1 << 16
#: The placeholder for numbers. It is safe as a divisor and in `log` and `exp`.
NUMBER = 1

_guesses: list[tuple[int, str]] = []


class Uniform(np.ndarray[Any, Any]):
    """A large array that repeats one element with zero strides. Its copies and casts do too."""

    @property
    def is_uniform(self) -> bool:
        """Whether it is still such an array. NumPy gives this class to arithmetic results too."""
        return self.size > SMALL and not any(self.strides)

    def copy(self, order: Any = "C") -> Any:
        return self.view() if self.is_uniform else np.array(self, order=order)

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        if self.is_uniform:
            return uniform(self.shape, dtype, self.flat[0])
        return np.asarray(self).astype(dtype, *args, **kwargs)


def uniform(shape: tuple[int, ...], dtype: Any, value: Any) -> HostArray:
    if math.prod(shape) <= SMALL:
        return np.full(shape, value, dtype)
    return np.broadcast_to(np.full((), value, dtype), shape).view(Uniform)


def placeholder(
    op: str, shape: tuple[int, ...], dtype: np.dtype[Any], bool_guess: bool
) -> HostArray:
    """The values that `op` reads from an array without data. The listeners are told."""
    value: int = bool_guess if dtype.kind == "b" else NUMBER
    note = f"{op} reads a value that a plan does not have, and gets {value}."
    if _guesses:
        value, note = _guesses[-1]
    note_guess(note)
    return uniform(shape, dtype, value)


@contextlib.contextmanager
def guessing(value: int, note: str) -> Iterator[None]:
    """Inside the block, placeholders are `value` and are reported with `note`."""
    _guesses.append((value, note))
    try:
        yield
    finally:
        _guesses.pop()
