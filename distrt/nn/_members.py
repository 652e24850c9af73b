"""Tracks which of a module's attributes are its parameters, its buffers and its children.

The values are ordinary instance attributes, so reading one costs no more than any attribute does.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple, Self


class OrderedNames(dict[str, None]):
    """An ordered set that can also be read by position. Change it with `add` and `discard`."""

    _listed: list[str] | None = None

    def add(self, name: str) -> None:
        if self._listed is not None and name not in self:
            self._listed.append(name)
        self[name] = None

    def discard(self, name: str) -> None:
        if name in self:
            del self[name]
            self._listed = None

    def listed(self) -> list[str]:
        if self._listed is None:
            self._listed = list(self)
        return self._listed


class _Kinds(NamedTuple):
    parameters: OrderedNames
    buffers: OrderedNames
    modules: OrderedNames


class Names(_Kinds):
    """The registered names of each kind. The arguments are copied."""

    __slots__ = ()

    def __new__(cls, *kinds: Iterable[str]) -> Self:
        return super().__new__(cls, *(OrderedNames(dict.fromkeys(kind)) for kind in kinds))

    def forget(self, name: str) -> None:
        for kind in self:
            kind.discard(name)


class Members(MutableMapping[str, Any]):
    """One kind of a module's attributes, seen as a dict."""

    __slots__ = ("_attributes", "_names")

    def __init__(self, attributes: dict[str, Any], names: OrderedNames) -> None:
        self._attributes = attributes
        self._names = names

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._attributes[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._names.add(name)
        self._attributes[name] = value

    def __delitem__(self, name: str) -> None:
        if name not in self._names:
            raise KeyError(name)
        self._names.discard(name)
        del self._attributes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def names(self) -> Sequence[str]:
        return self._names.listed()


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
