"""How the ranks along one mesh axis hold a tensor: split, broadcast or partial sum."""

from __future__ import annotations

import functools
import operator
from typing import Any


class Sbp:
    """`split(dim)`, `broadcast` or `partial_sum`. Equal values are the same object.

    >>> flow.sbp.broadcast() is flow.sbp.broadcast
    True
    """

    __slots__ = ("_code", "_dim")

    def __init__(self, code: str, dim: int | None = None) -> None:
        self._code = code
        self._dim = dim

    def __call__(self) -> Sbp:
        return self

    def __repr__(self) -> str:
        if self._dim is not None:
            return f"distrt.sbp.split(dim={self._dim})"
        return "distrt.sbp.broadcast" if self is B else "distrt.sbp.partial_sum"

    def __reduce__(self) -> tuple[Any, ...]:
        return from_code, (self._code,)


B = Sbp("B")
P = Sbp("P")


@functools.cache
def _split(dim: int) -> Sbp:
    return Sbp(f"S{dim}", dim)


def split(dim: int) -> Sbp:
    """Each rank holds one slice of dimension `dim`.

    >>> flow.sbp.split(0)
    distrt.sbp.split(dim=0)
    """
    if operator.index(dim) < 0:
        raise ValueError(f"split: the dimension must not be negative, but it is {dim}.")
    return _split(operator.index(dim))


def from_code(code: str) -> Sbp:
    """The sbp written "B", "P" or "S<dim>". Pickles refer to this function, so it must stay."""
    if code in ("B", "P"):
        return B if code == "B" else P
    if not (code.startswith("S") and code[1:].isdecimal()):
        raise ValueError(f'an sbp is written "B", "P" or "S<dim>", not {code!r}.')
    return split(int(code[1:]))


def describe(sbp: tuple[Sbp, ...]) -> str:
    codes = ", ".join(entry._code for entry in sbp)
    return codes if len(sbp) == 1 else f"({codes})"
