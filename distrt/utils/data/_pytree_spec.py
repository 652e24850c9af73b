"""The pytree spec of a batch: its nesting, shapes and dtypes, without its data.

A spec can be pickled, unlike the skeleton of `_core/tensor/pytree.py`, which holds the user's own
objects. Ranks exchange specs to compare their batches, and a rank that has no samples rebuilds the
batch from another rank's spec.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from distrt._core.tensor import Tensor
from distrt.utils.data._collate import like_mapping

#: The keys, positions and attribute names that lead to a field.
Path = tuple[Any, ...]


class Container(NamedTuple):
    #: "dict", "list", "tuple", "namedtuple" or "dataclass".
    kind: str
    keys: tuple[Any, ...]
    #: The class by name, since one that was defined in a function cannot be pickled.
    module: str
    name: str


class TensorField(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    #: Whether it is a local CPU tensor that needs no gradient.
    is_plain: bool
    #: A checksum of its values if other ranks hold replicas of it, and otherwise 0.
    checksum: int


class LocalField(NamedTuple):
    """A value with no tensor inside, such as a list of strings. It stays local to its rank."""

    #: What a rank without samples has in its place.
    empty: Any


Node = Container | TensorField | LocalField
TreeSpec = dict[Path, Node]

#: The container classes seen so far, including local ones that cannot be imported by name.
_classes: dict[tuple[str, str], type] = {}


def _parts(value: Any) -> tuple[str, dict[Any, Any]]:
    if isinstance(value, Mapping):
        return "dict", dict(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", dict(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple):
        return "list" if isinstance(value, list) else "tuple", dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return "dataclass", {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
    return "", {}


def tensors_in(value: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif not isinstance(value, str | int | float):
        for key, part in _parts(value)[1].items():
            yield from tensors_in(part, (*path, key))


def flatten_batch(
    batch: Any, describe: Callable[[Tensor], TensorField], is_default: bool
) -> tuple[TreeSpec, dict[Path, Any]]:
    """Return the spec and the value at each path. `is_default`: `default_collate` made `batch`."""
    tree: TreeSpec = {}
    values: dict[Path, Any] = {}

    def visit(value: Any, path: Path) -> None:
        values[path] = value
        if isinstance(value, Tensor):
            tree[path] = describe(value)
            return
        kind, parts = _parts(value)
        if kind not in ("namedtuple", "dataclass") and next(tensors_in(value), None) is None:
            tree[path] = LocalField(_emptied(value, is_default))
            return
        cls = type(value)
        _classes[cls.__module__, cls.__qualname__] = cls
        tree[path] = Container(kind, tuple(parts), cls.__module__, cls.__qualname__)
        for key, part in parts.items():
            visit(part, (*path, key))

    visit(batch, ())
    return tree, values


def _emptied(value: Any, is_default: bool) -> Any:
    """`value` in a batch of no samples: sequences of fields stay, and those of samples empty."""
    if isinstance(value, Mapping):
        return {key: _emptied(item, is_default) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return None
    holds_fields = (is_default or isinstance(value, tuple)) and all(
        isinstance(item, list | tuple | Mapping) for item in value
    )
    items = [_emptied(item, is_default) for item in value] if holds_fields else []
    return items if isinstance(value, list) else tuple(items)


def unflatten_batch(
    tree: TreeSpec, values: dict[Path, Any], make: Callable[[Path], Tensor], path: Path = ()
) -> Any:
    """The batch with `make(path)` for each tensor. `values` is empty on a rank without samples."""
    node = tree[path]
    if isinstance(node, TensorField):
        return make(path)
    if isinstance(node, LocalField):
        return values.get(path, node.empty)
    parts = {key: unflatten_batch(tree, values, make, (*path, key)) for key in node.keys}
    model = values.get(path)
    cls: Any = _find_class(node) if model is None else type(model)
    if node.kind == "namedtuple":
        return (cls or collections.namedtuple("Batch", node.keys))(*parts.values())
    if node.kind == "dataclass":
        record = copy.copy(model) if model is not None else _blank_record(cls)
        for name, part in parts.items():
            object.__setattr__(record, name, part)
        return record
    if model is not None and node.kind == "dict":
        return like_mapping(model, parts)
    items = parts if node.kind == "dict" else list(parts.values())
    try:
        return cls(items)
    except TypeError:
        return tuple(items) if node.kind == "tuple" else items


def _blank_record(cls: type | None) -> Any:
    return types.SimpleNamespace() if cls is None else object.__new__(cls)


def _find_class(node: Container) -> Any:
    found: Any = sys.modules.get(node.module)
    for name in node.name.split("."):
        found = getattr(found, name, None)
    return _classes.get((node.module, node.name), found)


def name_of(path: Path) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)


def summary(node: Node | None) -> str:
    """Describe a node. The text is equal for nodes of the same kind with the same fields."""
    if isinstance(node, Container):
        if node.kind in ("list", "tuple"):
            return f"a {node.kind} of {len(node.keys)}"
        return f"a {node.kind} of {sorted(node.keys, key=repr)}"
    if isinstance(node, TensorField):
        return f"a tensor of {node.dtype}"
    return "a value without tensors"
