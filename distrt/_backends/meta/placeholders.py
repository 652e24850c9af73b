"""What a program gets when it reads values that do not exist."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from distrt._backends.meta.events import note_guess

HostArray = np.ndarray[Any, Any]

#: Up to this many elements, an array costs too little to be worth doing without.
SMALL = 1 << 16
#: It can be divided by, and has a logarithm and an exponential.
NUMBER = 1

_guesses: list[tuple[int, str]] = []


class Uniform(np.ndarray[Any, Any]):
    """One element, repeated in no memory of its own. Its copies and casts take none either."""

    @property
    def is_uniform(self) -> bool:
        """NumPy gives this class to the results of arithmetic too."""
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
    value: int = bool_guess if dtype.kind == "b" else NUMBER
    note = f"{op} reads a value that a plan does not have, and gets {value}."
    if _guesses:
        value, note = _guesses[-1]
    note_guess(note)
    return uniform(shape, dtype, value)


@contextlib.contextmanager
def guessing(value: int, note: str) -> Iterator[None]:
    """For code that has a better guess at what it is about to read. Real values stay real."""
    _guesses.append((value, note))
    try:
        yield
    finally:
        _guesses.pop()
