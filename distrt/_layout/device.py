"""`flow.device`, which names the CPU or a GPU."""

from __future__ import annotations

import builtins
import operator
from typing import Any

DEVICE_TYPES = ("cpu", "cuda")


class Device:
    """A device type, "cpu" or "cuda", and for a GPU an optional index.

    >>> flow.device("cuda:1")
    device(type='cuda', index=1)
    """

    __slots__ = ("_index", "_type")

    def __init__(self, type: str | int | Device, index: int | None = None) -> None:
        if isinstance(type, int):
            type = f"cuda:{type}"
        if not isinstance(type, str | Device):
            raise TypeError(f"device: expected a string, an index or a device, not {type!r}.")
        name, colon, suffix = str(type).partition(":")
        if name not in DEVICE_TYPES or (colon and not suffix.isdecimal()):
            raise RuntimeError(f'device: expected "cpu", "cuda" or "cuda:<index>", not {type!r}.')
        if colon and index is not None:
            raise RuntimeError(
                f"device: {type!r} already has an index, so {index} is one too many."
            )
        if index is not None and operator.index(index) < 0:
            raise RuntimeError(f"device: the index must not be negative, but it is {index}.")
        self._type = name
        self._index = None if name == "cpu" else int(suffix) if colon else index

    @property
    def type(self) -> str:
        return self._type

    @property
    def index(self) -> int | None:
        return self._index

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and (self._type, self._index) == (other.type, other.index)

    def __hash__(self) -> int:
        return hash((self._type, self._index))

    def __str__(self) -> str:
        return self._type if self._index is None else f"{self._type}:{self._index}"

    def __repr__(self) -> str:
        index = "" if self._index is None else f", index={self._index}"
        return f"device(type={self._type!r}{index})"

    def __reduce__(self) -> tuple[builtins.type[Device], tuple[Any, ...]]:
        return Device, (str(self),)


CPU = Device("cpu")
