"""Lets a graph return objects that are not containers but hold tensors, such as a model's cache.

Such an object is pickled, with its tensors left out and listed beside the bytes. `pytree` then
finds them like any others, and each call unpickles a new object around that call's tensors.
"""

from __future__ import annotations

import abc
import dataclasses
import io
import pickle
from collections import OrderedDict, deque
from collections.abc import MutableMapping
from typing import Any

from distrt._core.tensor import pytree
from distrt._graph.record.bridged import is_pytorch_tensor
from distrt._graph.record.snapshot import IMMUTABLE, is_third_party

_PICKLED = (bytes, str, int, tuple, list, dict, set, frozenset, OrderedDict, deque)


@dataclasses.dataclass
class _Packed:
    pickled: bytes
    #: What the pickle refers to by position: tensors, classes and other objects it does not copy.
    parts: list[Any]


class _Packable(abc.ABC):  # noqa: B024
    """Matches the instances of the user's and of libraries' classes that `pytree` leaves closed."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        is_container = issubclass(kind, MutableMapping | list | tuple)
        return _is_copied(kind) and not is_container and not dataclasses.is_dataclass(kind)


def _is_copied(kind: type) -> bool:
    if is_pytorch_tensor(kind):
        # A wrapper is pickled as a function and the distrt tensor to call it with.
        return True
    return is_third_party(kind) and not issubclass(kind, (type, *IMMUTABLE))


class _Pickler(pickle.Pickler):
    parts: list[Any]

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in _PICKLED or _is_copied(type(value)):
            return None
        self.parts.append(value)
        return len(self.parts) - 1


class _Unpickler(pickle.Unpickler):
    parts: list[Any]

    def persistent_load(self, position: int) -> Any:
        return self.parts[position]


def pack(value: Any) -> Any:
    """Return `value` in a form whose tensors `pytree` can all reach."""
    return pytree.map_instances(value, _Packable, _pack_object, {})


def unpack(value: Any) -> Any:
    return pytree.map_instances(value, _Packed, _unpack_object, {})


def tensor_ids(value: Any) -> set[int]:
    """Return the ids of all the tensors in `value`, which may be packed or not."""
    return set(map(id, pytree.flatten(pack(value))[0]))


def _pack_object(value: object) -> object:
    pickler = _Pickler(file := io.BytesIO())
    pickler.parts = []
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError):
        # The graph refuses what stays closed, and names its type.
        return value
    return _Packed(file.getvalue(), pickler.parts)


def _unpack_object(packed: _Packed) -> object:
    unpickler = _Unpickler(io.BytesIO(packed.pickled))
    unpickler.parts = packed.parts
    return unpickler.load()
