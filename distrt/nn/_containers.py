"""Modules that hold other modules or parameters."""

from __future__ import annotations

import operator
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from distrt._core.tensor import Tensor
from distrt._layout.formatting import printable
from distrt.nn._members import Members
from distrt.nn._module import Module
from distrt.nn._parameter import Parameter

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]


class _Container(Module):
    """A container of child modules, or of parameters if it is also a `_HoldsParameters`."""

    def _items(self) -> Members:
        return self._modules

    def _put(self, name: str, item: Any) -> None:
        self.add_module(name, item)

    def __len__(self) -> int:
        return len(self._items())


class _HoldsParameters(_Container):
    def _items(self) -> Members:
        return self._parameters

    def _put(self, name: str, item: Any) -> None:
        if isinstance(item, Tensor) and not isinstance(item, Parameter):
            item = Parameter(item)
        self.register_parameter(name, item)

    def extra_repr(self) -> str:
        return "\n".join(
            f"({printable(name)}): {None if item is None else item._spec}"
            for name, item in self._items().items()
        )


class _List(_Container):
    def _name_at(self, index: int) -> str:
        names = self._items().names()
        if not -len(names) <= operator.index(index) < len(names):
            raise IndexError(f"index {index} is out of range for {len(names)} items.")
        return names[index]

    def _renumber(self, items: Iterable[Any]) -> None:
        self._items().clear()
        self.extend(items)

    def __iter__(self) -> Iterator[Any]:
        attributes = vars(self)
        return iter([attributes[name] for name in self._items()])

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._part([(name, vars(self)[name]) for name in self._items().names()[index]])
        return vars(self)[self._name_at(index)]

    def _part(self, named: list[tuple[str, Any]]) -> _List:
        raise NotImplementedError

    def __setitem__(self, index: int, item: Any) -> None:
        self._put(self._name_at(index), item)

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._renumber(items)

    def __iadd__(self, items: Iterable[Any]) -> Self:
        return self.extend(items)

    def append(self, item: Any, /) -> Self:
        # A slice of a Sequential keeps its names, so the next number may be taken.
        number = len(self)
        while str(number) in self._items():
            number += 1
        self._put(str(number), item)
        return self

    def extend(self, items: Iterable[Any], /) -> Self:
        for item in items:
            self.append(item)
        return self

    def insert(self, index: int, item: Any, /) -> Self:
        index = operator.index(index)
        *items, added = self.append(item)
        items.insert(index, added)
        self._renumber(items)
        return self

    def pop(self, index: int | slice = -1, /) -> Any:
        item = self[index]
        del self[index]
        return item


class Sequential(_List):
    """Calls its modules one after another. They come as arguments, or as one dict by name.

    >>> flow.nn.Sequential(flow.nn.Identity(), flow.nn.Flatten(0))(flow.ones(2, 3)).shape
    distrt.Size([6])
    """

    def __init__(self, *args: Module | Mapping[str, Module]) -> None:
        super().__init__()
        if len(args) == 1 and isinstance(args[0], Mapping):
            for name, module in args[0].items():
                self.add_module(name, module)
        else:
            self.extend(args)

    def _part(self, named: list[tuple[str, Any]]) -> Sequential:
        return Sequential(dict(named))

    def __add__(self, other: Sequential) -> Sequential:
        return Sequential(*self, *other)

    def forward(self, input: Any) -> Any:
        attributes = vars(self)
        for name in self._member_names.modules:
            input = attributes[name](input)
        return input


class ModuleList(_List):
    """A list of modules.

    >>> len(flow.nn.ModuleList(flow.nn.Identity() for _ in range(3))[1:])
    2
    """

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def _part(self, named: list[tuple[str, Any]]) -> ModuleList:
        return ModuleList(module for _, module in named)

    def __add__(self, other: Iterable[Module]) -> ModuleList:
        return ModuleList([*self, *other])


class ParameterList(_HoldsParameters, _List):
    """A list of parameters. A plain tensor becomes one.

    >>> list(flow.nn.ParameterList([flow.ones(2), flow.ones(3)]).state_dict())
    ['0', '1']
    """

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)

    def _part(self, named: list[tuple[str, Any]]) -> ParameterList:
        return ParameterList(parameter for _, parameter in named)


class _Dict(_Container):
    def __getitem__(self, key: str) -> Any:
        return self._items()[key]

    def __setitem__(self, key: str, item: Any) -> None:
        self._put(key, item)

    def __delitem__(self, key: str) -> None:
        del self._items()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def __contains__(self, key: object) -> bool:
        return key in self._items()

    def keys(self) -> KeysView[str]:
        return self._items().keys()

    def values(self) -> ValuesView[Any]:
        return self._items().values()

    def items(self) -> ItemsView[str, Any]:
        return self._items().items()

    def pop(self, key: str) -> Any:
        return self._items().pop(key)

    def clear(self) -> None:
        self._items().clear()

    def update(self, items: Mapping[str, Any] | Iterable[tuple[str, Any]], /) -> None:
        for key, item in dict(items).items():
            self[key] = item


class ModuleDict(_Dict):
    """Modules by name, in the order in which they were added.

    >>> list(flow.nn.ModuleDict({"skip": flow.nn.Identity()}))
    ['skip']
    """

    def __init__(
        self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None
    ) -> None:
        super().__init__()
        self.update(() if modules is None else modules)


class ParameterDict(_HoldsParameters, _Dict):
    """Parameters by name, in the order in which they were added. A plain tensor becomes one.

    >>> flow.nn.ParameterDict({"gain": flow.ones(2)})["gain"].requires_grad
    True
    """

    def __init__(
        self, parameters: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | None = None
    ) -> None:
        super().__init__()
        self.update(() if parameters is None else parameters)

    def get(self, key: str, default: Any = None) -> Any:
        return self._items().get(key, default)
