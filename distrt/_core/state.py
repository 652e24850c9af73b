"""The modes that a thread's ops run under."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from distrt._layout.dtypes import DType
from distrt._layout.layout import Layout

if TYPE_CHECKING:
    from distrt._core.autocast import CachedCast
    from distrt._core.tasks import Recorder

#: The low-precision dtype of each device type that autocast is on for, sorted by type.
Scope = tuple[tuple[str, DType], ...]


class _State(threading.local):
    grad_enabled = True
    autocast: Scope = ()
    #: Casts of weights, while an autocast scope with caching is open.
    cast_cache: dict[tuple[int, DType], CachedCast] | None = None
    #: Where creation ops put their results inside `global_mode`.
    default_layout: Layout | None = None
    #: Set while a graph's `build` runs.
    recorder: Recorder | None = None


state = _State()


class override:
    """Sets fields of `state` for the length of a `with` block."""

    __slots__ = ("_previous", "_values")

    def __init__(self, **values: Any) -> None:
        self._values = values

    def __enter__(self) -> None:
        self._previous = [(name, getattr(state, name)) for name in self._values]
        for name, value in self._values.items():
            setattr(state, name, value)

    def __exit__(self, *exception: object) -> None:
        for name, value in self._previous:
            setattr(state, name, value)
