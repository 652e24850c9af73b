"""The sbp of a mesh axis: whether its ranks hold a tensor split, broadcast or as a partial sum.

For the vector [1, 2, 3, 4] on two ranks:

    sbp           code   rank 0         rank 1
    split(0)      S0     [1, 2]         [3, 4]
    broadcast     B      [1, 2, 3, 4]   [1, 2, 3, 4]
    partial_sum   P      [1, 0, 3, 1]   [0, 2, 0, 3]    or any other two addends

Messages, comments and stored files use the codes. `distrt.sbp` has the public names.
"""

from __future__ import annotations

import functools
import operator
from typing import Any


class Sbp:
    """How the ranks along one axis of a placement hold a global tensor.

    The values are `flow.sbp.split(dim)`, `flow.sbp.broadcast` and `flow.sbp.partial_sum`. Use
    those, and not this class's constructor. Equal values are the same object, and calling one
    returns it.

    Example:
        >>> isinstance(flow.sbp.split(0), flow.sbp.sbp)
        True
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
    """The sbp in which each rank holds one slice of a dimension, like PyTorch's `Shard(dim)`.

    The slices are as even as possible: with `n` elements on `k` ranks, the first `n % k` ranks get
    one more. A slice may be empty.

    Args:
        dim: The dimension of the tensor to split, counted from 0.

    Returns:
        A value for the `sbp=` argument of a creation function or of `to_global`.

    Raises:
        ValueError: `dim` is negative.
        TypeError: `dim` is not an integer.

    Example:
        >>> x = flow.ones(4, 2, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        >>> x.sbp
        (distrt.sbp.split(dim=0),)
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
