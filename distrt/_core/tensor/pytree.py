"""Finds and replaces the tensors inside nested lists, tuples, dicts and dataclasses.

A skeleton is such a nested value with a `Hole` in place of each tensor, like a pytree's spec.
"""

from __future__ import annotations

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from typing import Any, cast

from distrt._core.tensor import Tensor


def map_tensors(value: Any, convert: Callable[[Tensor], Any]) -> Any:
    """Apply `convert` to each distinct tensor in `value`, once. Containers keep their types."""
    return map_instances(value, Tensor, convert, {})


def map_instances(
    value: Any, leaf: Any, convert: Callable[[Any], Any], done: dict[int, Any]
) -> Any:
    """`map_tensors` for instances of `leaf`. `done` collects the results, by the instances' ids."""
    if isinstance(value, leaf):
        if id(value) not in done:
            done[id(value)] = convert(value)
        return done[id(value)]
    if isinstance(value, MutableMapping):
        mapping = _copy_to_refill(value)
        for key, item in value.items():
            mapping[key] = map_instances(item, leaf, convert, done)
        return mapping
    if isinstance(value, list | tuple):
        items = [map_instances(item, leaf, convert, done) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            item = map_instances(getattr(value, field.name), leaf, convert, done)
            object.__setattr__(record, field.name, item)
        return record
    return value


def _copy_to_refill(mapping: MutableMapping[Any, Any]) -> MutableMapping[Any, Any]:
    """A copy of `mapping` in which every item is about to be set."""
    if not (isinstance(mapping, OrderedDict) and dataclasses.is_dataclass(mapping)):
        return copy.copy(mapping)
    # `copy` would run its constructor, which may inspect the fields' tensors.
    empty = type(mapping).__new__(type(mapping))
    vars(empty).update(vars(mapping))
    return empty


@dataclasses.dataclass(frozen=True)
class Hole:
    """Stands for tensor number `index`."""

    index: int


def flatten(value: Any) -> tuple[list[Tensor], Any]:
    """The distinct tensors in `value`, and `value` with holes in their places."""
    tensors: list[Tensor] = []

    def take(tensor: Tensor) -> Hole:
        tensors.append(tensor)
        return Hole(len(tensors) - 1)

    return tensors, map_tensors(value, take)


def unflatten(skeleton: Any, tensors: list[Tensor]) -> Any:
    return map_instances(skeleton, Hole, lambda hole: tensors[hole.index], {})


def frozen(skeleton: Any, check: Callable[[Any], None]) -> Hashable:
    """A hashable key that is equal for equal skeletons. `check` is called on each leaf value."""
    if isinstance(skeleton, Mapping):
        return type(skeleton), tuple((key, frozen(item, check)) for key, item in skeleton.items())
    if isinstance(skeleton, list | tuple):
        return type(skeleton), tuple(frozen(item, check) for item in skeleton)
    if dataclasses.is_dataclass(skeleton) and not isinstance(skeleton, type | Hole):
        items = [getattr(skeleton, field.name) for field in dataclasses.fields(skeleton)]
        return type(skeleton), frozen(items, check)
    check(skeleton)
    return cast(Hashable, (type(skeleton), skeleton))
