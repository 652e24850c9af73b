"""Finds the Python values that a graph's `build` may read, and takes a snapshot of them.

The search starts at the graph. It follows attributes, containers, methods, and the globals and
closure cells of the user's functions. It leaves out an attribute whose name occurs in none of the
code that it has found, so that a counter or a log which only the training loop uses costs nothing.
"""

from __future__ import annotations

import argparse
import dis
import enum
import functools
import numbers
import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from distrt._core.tensor import Tensor
from distrt._graph.record.bridged import is_pytorch_tensor
from distrt._layout.device import Device
from distrt._layout.dtypes import DType
from distrt._layout.placement import Placement
from distrt._layout.sbp import Sbp
from distrt._transport.watchdog.status import is_the_users

#: The attribute names, keys and indices that lead to a value.
Path = tuple[Hashable, ...]

#: The types whose instances never change, and are compared by value.
IMMUTABLE = (
    *(NoneType, numbers.Number, np.generic, str, bytes, range, enum.Enum),
    *(DType, Device, Placement, Sbp),
)
_NAMESPACES = (SimpleNamespace, argparse.Namespace)
#: Only the length of a longer container is watched, and only the identity of a larger array.
_MOST_ITEMS = 1024
#: The same holds for all further containers, once this many of their items are watched.
_MOST_ITEMS_IN_ALL = 1 << 16
#: The methods that run although the caller does not name them.
_IMPLIED = (
    *("build", "forward", "backward", "__call__"),
    *("__getattr__", "__getitem__", "__iter__", "__len__", "__enter__", "__missing__"),
)
#: Code that has one of these names may read attributes that it does not name.
_DYNAMIC = frozenset({"getattr", "vars", "__dict__", "asdict", "astuple"})
#: The attributes of a graph's modules that the signature of a call or `Attributes` covers.
_COVERED = frozenset({"training", "_member_names", "_unsaved_buffers", "_module_hooks"})
#: The attributes through which a method or a decorator reaches other functions and their data.
_PARTS = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Identity(NamedTuple):
    """Stands for an object that is not compared by value, such as a tensor or a function."""

    id: int
    length: int | None = None


class Snapshot:
    """The values that `build` may read, as they were when it was made.

    Attributes:
        values: By path, a hashable description of each value.
        tensors: The paths that lead to tensors.
        generators: The random generators of Python and NumPy among the values.
        names: The names in the code that was found.
    """

    def __init__(
        self, holders: Sequence[Any], skipped: Collection[tuple[int, str]], names: Iterable[str]
    ) -> None:
        """`holders` are the graph and its modules, and `skipped` has (holder's id, attribute).

        `names` are those of an earlier snapshot, which save passes.
        """
        self.holders, self._skipped = holders, skipped
        self._holder_ids = set(map(id, holders))
        self.names = {*_IMPLIED, *names}
        known = 0
        while known < len(self.names):
            known = len(self.names)
            self._search()

    def is_current(self) -> bool:
        """Whether nothing has changed. This runs in every call, so the loops are all in C."""
        if list(map(operator.call, self._measures, self._measured)) != self._measurements:
            return False
        return all(map(operator.is_, map(operator.call, self._getters, self._keys), self._found))

    def _search(self) -> None:
        self.values: dict[Path, Hashable] = {}
        self.tensors: list[Path] = []
        self.generators: list[Any] = []
        #: `getter(key)` must still be the object that was found.
        self._getters: list[Callable[[Any], object]] = []
        self._keys: list[Any] = []
        self._found: list[object] = []
        #: `measure(container)`, such as its length, must still equal the measurement.
        self._measures: list[Callable[[Any], Hashable]] = []
        self._measured: list[object] = []
        self._measurements: list[Hashable] = []
        self._seen: dict[int, tuple[Path, object]] = {}
        self._items_left = _MOST_ITEMS_IN_ALL
        self._queue: deque[tuple[Path, Any]] = deque()
        for number, holder in enumerate(self.holders):
            if id(holder) not in self._seen:
                self._queue.append(((id(holder), type(holder).__name__) if number else (), holder))
            while self._queue:
                path, value = self._queue.popleft()
                self.values[path] = self._describe(path, value)

    def _watch(self, path: Path, getter: Callable[[Any], object], key: Any) -> None:
        self._getters.append(getter)
        self._keys.append(key)
        self._found.append(value := getter(key))
        self._queue.append((path, value))

    def _measure(self, measure: Callable[[Any], Hashable], container: object) -> Hashable:
        self._measures.append(measure)
        self._measured.append(container)
        self._measurements.append(measurement := measure(container))
        return measurement

    def _describe(self, path: Path, value: Any) -> Hashable:
        """Return what to compare of `value` itself, and queue its parts."""
        kind: Any = type(value)
        if isinstance(value, IMMUTABLE):
            return kind, value
        if kind is tuple and all(isinstance(item, IMMUTABLE) for item in value):
            return tuple(map(type, value)), value
        if isinstance(value, Tensor) or is_pytorch_tensor(kind):
            self.tensors.append(path)
        if id(value) in self._seen:
            first = self._seen[id(value)][0]
            return Identity(id(value)) if isinstance(self.values[first], Identity) else first
        self._seen[id(value)] = path, value
        if isinstance(value, dict | list | tuple | deque | set | frozenset):
            self._queue_classes(value)
            return self._watch_items(path, value)
        if kind is np.ndarray and value.size <= _MOST_ITEMS:
            return value.dtype, value.shape, self._measure(np.ndarray.tobytes, value)
        if isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
            self.generators.append(value)
        elif kind is FunctionType:
            self._watch_function(path, value)
        elif kind in _PARTS:
            self._queue += [((*path, name), getattr(value, name)) for name in _PARTS[kind]]
        elif isinstance(value, type):
            self._watch_class(value)
        elif isinstance(value, ModuleType):
            if not _is_library(value.__name__):
                self._watch_names(path, vars(value), self.names.intersection(vars(value)))
        elif id(value) in self._holder_ids or _is_module(value):
            self._watch_object(path, value)
        elif isinstance(value, _NAMESPACES) or is_third_party(kind):
            self._watch_object(path, value)
            # An equal configuration object may take its place. A library's object may hide state.
            if isinstance(value, _NAMESPACES) or not _is_library(kind.__module__):
                return kind
        return Identity(id(value))

    def _watch_items(self, path: Path, container: Any) -> Hashable:
        self._measure(len, container)
        if len(container) > min(_MOST_ITEMS, self._items_left):
            return Identity(id(container), len(container))
        self._items_left -= len(container)
        if isinstance(container, set | frozenset):
            return self._measure(frozenset, container)
        if isinstance(container, dict):
            for key in container:
                self._watch((*path, key), container.get, key)
        else:
            for index in range(len(container)):
                self._watch((*path, index), container.__getitem__, index)
        return type(container).__name__, len(container)

    def _watch_names(self, path: Path, space: Mapping[str, Any], names: Iterable[str]) -> None:
        # A new name may hide a class's attribute, or be what `hasattr` looks for.
        self._measure(len, space)
        for name in sorted(names):
            self._watch((*path, name), space.get, name)

    def _watch_object(self, path: Path, value: Any) -> None:
        self._queue_classes(value)
        kind: Any = type(value)
        own = getattr(value, "__dict__", {})
        is_dynamic, is_holder = "getattr" in self.names, id(value) in self._holder_ids

        def is_watched(name: str, item: object) -> bool:
            if is_holder and (
                name in _COVERED or isinstance(item, Tensor) or (id(value), name) in self._skipped
            ):
                return False
            return name in self.names or _is_module(item) or (is_dynamic and name[:1] != "_")

        self._watch_names(path, own, [name for name in own if is_watched(name, own[name])])
        if hooks := own.get("_module_hooks"):
            self._queue += [((*path, id(hook)), hook.function) for hook in hooks.all()]
        for name, is_users in _slots(kind):
            # A data-parallel wrapper has its module in a slot, beside state that replays change.
            if (is_users and name in self.names) or _is_module(getattr(value, name, None)):
                self._watch((*path, name), lambda name: getattr(value, name, None), name)

    def _queue_classes(self, value: object) -> None:
        if id(type(value)) not in self._seen:
            self._queue.append(((id(type(value)), type(value).__name__), type(value)))

    def _watch_class(self, cls: type) -> None:
        is_graph = cls in type(self.holders[0]).__mro__
        names = self.names.intersection(vars(cls)) - ({"__call__"} if is_graph else set())
        path = id(cls), cls.__name__
        if not _is_library(cls.__module__):
            self._watch_names(path, vars(cls), names)
        elif not is_graph:
            # `__init__` names the attributes that the library's other functions may read.
            methods = [vars(cls).get(name) for name in (*sorted(names), "__init__")]
            self._queue += [
                ((*path, id(each)), each)
                for each in methods
                if type(each) is FunctionType or type(each) in _PARTS
            ]
        self._queue += [((id(base), base.__name__), base) for base in cls.__bases__]

    def _watch_function(self, path: Path, function: FunctionType) -> None:
        code, cells = function.__code__, function.__closure__ or ()
        names, space = _names_in(code), function.__globals__
        if _is_library_file(code.co_filename):
            self.names |= names - _DYNAMIC
            # A decorator keeps the user's function in a cell.
            inner = [each for each in map(_contents, cells) if type(each) is FunctionType]
            self._queue += [((*path, id(each)), each) for each in inner]
            return
        self.names |= names if names.isdisjoint(_DYNAMIC) else {*names, "getattr"}
        for name in sorted(_globals_in(code)):
            self._watch((id(space), name), space.get, name)
        for name, cell in zip(code.co_freevars, cells, strict=True):
            self._watch((id(cell), name), _contents, cell)
        self._queue.append(((*path, "defaults"), function.__defaults__))


def label(path: Path) -> str:
    """Name a value in a message, such as `model.dropout.p`."""
    return ".".join(part for part in path if isinstance(part, str))


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> frozenset[str]:
    """The attributes that `code` may use. A string may be given to `getattr`."""
    strings = [each for each in code.co_consts if isinstance(each, str) and each.isidentifier()]
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return frozenset(code.co_names).union(strings, *inner) - {"__init__"}


@functools.lru_cache(maxsize=4096)
def _globals_in(code: CodeType) -> frozenset[str]:
    own = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    inner = [_globals_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return frozenset(own).union(*inner)


def _is_module(value: object) -> bool:
    """Whether it is a module of distrt's or of PyTorch's."""
    return hasattr(type(value), "register_module")


#: Weak, since the methods of a class that a function defines may refer to a whole model.
_known_slots: WeakKeyDictionary[type, list[tuple[str, bool]]] = WeakKeyDictionary()


def _slots(kind: type) -> list[tuple[str, bool]]:
    """The name of each slot, and whether a class of the user's defines it."""
    if kind not in _known_slots:
        _known_slots[kind] = [
            (name, not _is_library(cls.__module__))
            for cls in kind.__mro__
            for name, value in vars(cls).items()
            if isinstance(value, MemberDescriptorType)
        ]
    return _known_slots[kind]


def is_third_party(kind: type) -> bool:
    """Whether a class is the user's or a library's, but not distrt's, NumPy's or Python's own."""
    if any(_package_of(cls.__module__) in ("distrt", "numpy") for cls in kind.__mro__):
        return False
    return _package_of(kind.__module__) not in sys.stdlib_module_names


def _package_of(module: str) -> str:
    return module.partition(".")[0]


def _is_library(module: str) -> bool:
    filename = getattr(sys.modules.get(module), "__file__", None) or ""
    return _package_of(module) in sys.stdlib_module_names or _is_library_file(filename)


def _is_library_file(filename: str) -> bool:
    return not is_the_users(filename) or "-packages" in filename
