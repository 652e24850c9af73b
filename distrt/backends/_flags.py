"""Descriptors that expose the CUDA back end's settings as attributes of `flow.backends` modules."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from distrt._backends.cuda.switches import settings


class Flag:
    def __init__(self, setting: str, doc: str) -> None:
        self._setting, self.__doc__ = setting, doc

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, holder: object, owner: type | None = None) -> bool:
        return getattr(settings, self._setting)

    def __set__(self, holder: object, value: bool) -> None:
        if not isinstance(value, bool):
            raise TypeError(f"{self._name} must be True or False, not {value!r}.")
        setattr(settings, self._setting, value)


class Flags(ModuleType):
    """A namespace that refuses a misspelt setting, which would otherwise do nothing."""

    def __setattr__(self, name: str, value: Any) -> None:
        flags = [key for key, each in vars(type(self)).items() if isinstance(each, Flag)]
        if not (name in flags or name in vars(self) or name.startswith("__")):
            known = f" The settings are {', '.join(flags)}." if flags else ""
            raise AttributeError(f"{self.__name__} has no setting called {name!r}.{known}")
        super().__setattr__(name, value)
