"""Tracks which of a module's attributes are its parameters, its buffers and its children.

The values are ordinary instance attributes, so reading one costs no more than any attribute does.
"""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple


class Names(NamedTuple):
    """The registered names of each kind, as ordered sets."""

    parameters: dict[str, None]
    buffers: dict[str, None]
    modules: dict[str, None]

    def forget(self, name: str) -> None:
        for kind in self:
            kind.pop(name, None)


class Members(MutableMapping[str, Any]):
    """One kind of a module's attributes, seen as a dict."""

    __slots__ = ("_attributes", "_names")

    def __init__(self, attributes: dict[str, Any], names: dict[str, None]) -> None:
        self._attributes = attributes
        self._names = names

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._attributes[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._names[name] = None
        self._attributes[name] = value

    def __delitem__(self, name: str) -> None:
        del self._names[name]
        del self._attributes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
