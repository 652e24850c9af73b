"""The tables in which modules and optimizers keep their hooks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from distrt._core.autograd.hooks import RemovableHandle

Function = Callable[..., Any]


@dataclass(frozen=True)
class Hook:
    function: Function
    with_kwargs: bool = False
    always_call: bool = False
    #: Whether what a state-dict hook returns takes the place of the dict.
    may_replace: bool = False

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


class Hooks:
    """Hooks, by the name of their event."""

    def __init__(self) -> None:
        self._tables: dict[str, dict[object, Hook]] = {}

    def add(self, event: str, hook: Hook, prepend: bool = False) -> RemovableHandle:
        if not callable(hook.function):
            raise TypeError(f"A hook must be callable, not {type(hook.function).__name__}.")
        table = self._tables.setdefault(event, {})
        earlier = list(table)
        handle = RemovableHandle(table, hook)
        if prepend:
            for key in earlier:
                table[key] = table.pop(key)
        return handle

    def all(self) -> list[Hook]:
        return [hook for table in self._tables.values() for hook in table.values()]

    def of(self, event: str) -> list[Hook]:
        """The hooks for `event`, in a new list, since a hook may remove itself while it runs."""
        return list(self._tables.get(event, {}).values())
