"""Encodes nested values as JSON and decodes them, with a name in the place of each tensor."""

from __future__ import annotations

import base64
import copy
import dataclasses
import math
import reprlib
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from distrt._core.tensor import Tensor
from distrt._layout import dtypes
from distrt._layout.device import DEVICE_TYPES
from distrt._layout.spec import Size
from distrt.checkpoint._documents import FormatError, count, expect, require, row
from distrt.nn._parameter import Parameter

#: The keys and positions that lead to a value.
Keys = tuple[Any, ...]

DEEPEST = 64
_DICTS: dict[str, type] = {"dict": dict, "ordered_dict": OrderedDict}
_TUPLES: dict[str, type] = {"tuple": tuple, "size": Size}
_TAGS = {kind: tag for tag, kind in (_DICTS | _TUPLES).items()}
_NUMPY = {
    dtype.name: dtype
    for dtype in (*(known._numpy for known in dtypes.ALL), *map(np.dtype, ("u2", "u4", "u8")))
}


@dataclasses.dataclass(frozen=True)
class Reference:
    """A stored tensor's name, and what it was like when it was saved."""

    name: str
    device: str = "cpu"
    requires_grad: bool = False
    is_parameter: bool = False
    is_global: bool = False
    #: The first dimension that its sbp split.
    split: int | None = None

    def with_saved_flags(self, tensor: Tensor) -> Tensor:
        """Make a new leaf a parameter, or require grad, if the saved tensor did."""
        requires_grad = self.requires_grad and tensor.dtype.is_floating_point
        if self.is_parameter:
            return Parameter(tensor, requires_grad)
        return tensor.requires_grad_(requires_grad)


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def has_state(value: object) -> bool:
    return not isinstance(value, type) and callable(getattr(value, "state_dict", None))


def children(value: object) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple) else ()


def item_at(value: Any, keys: Keys) -> Any:
    """What `keys` lead to, or None."""
    for key in keys:
        value = dict(children(value)).get(key)
    return value


def leaves(value: object) -> Iterator[Any]:
    """Everything in `value` that is not a container, even if it contains itself."""
    waiting, seen = [value], set()
    while waiting:
        item = waiting.pop()
        if not isinstance(item, dict | list | tuple):
            yield item
        elif id(item) not in seen:
            seen.add(id(item))
            waiting.extend(child for _, child in children(item))


def rebuilt(value: Any, change: Callable[[Any, Any], Any]) -> Any:
    """A container like `value`, with `change(key, item)` for each item."""
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = change(key, item)
        return result
    items = [change(position, item) for position, item in enumerate(value)]
    return getattr(value, "_make", type(value))(items)


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of the containers in `value`, with `change` applied to everything else."""
    if isinstance(value, dict | list | tuple):
        return rebuilt(value, lambda _, item: mapped(item, change))
    return change(value)


class Encoder:
    """Turns a value into JSON data, and collects its tensors."""

    #: Whether an object with a `state_dict()` stands for that dict.
    _takes_objects = False

    def __init__(self, op: str) -> None:
        self._op = op
        #: Tensors, or references to stored ones, by the names that they were given.
        self.tensors: dict[str, Any] = {}
        #: The versions of the modules in each state dict, which it holds in an attribute.
        self._versions: dict[Keys, dict[str, Any]] = {}

    def members(self, name: str, value: Any) -> dict[str, Any]:
        """`value` as a document's member of this name, and the members that go with it."""
        members = {name: self.encode(value)}
        return members | self.by_keys("versions", self._versions)

    def by_keys(self, name: str, values: Mapping[Keys, Any]) -> dict[str, Any]:
        """A member that says something about some entries of the value. It is absent if empty."""
        return {name: self.encode(dict(values), (name,))} if values else {}

    def encode(self, value: Any, keys: Keys = ()) -> Any:
        if len(keys) > DEEPEST:
            raise ValueError(
                f"{self._op}: {dotted(keys[:4])!r} contains itself, or is nested more than "
                f"{DEEPEST} deep."
            )
        kind = type(value)
        if value is None or kind in (bool, str):
            return value
        if kind is int:
            return value if abs(value) < 2**53 else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, np.generic) and value.dtype.name in _NUMPY:
            return {"numpy": [value.dtype.name, value.tobytes().hex()]}
        if isinstance(value, Tensor | Reference):
            return {"tensor": self._named(value, keys)}
        if kind in _DICTS.values():
            if metadata := getattr(value, "_metadata", None):
                self._versions[keys] = {name: of.get("version") for name, of in metadata.items()}
            return {_TAGS[kind]: [self._pair(key, item, keys) for key, item in value.items()]}
        if kind is list or kind in _TUPLES.values():
            items = [self.encode(item, (*keys, position)) for position, item in enumerate(value)]
            return items if kind is list else {_TAGS[kind]: items}
        if self._takes_objects and has_state(value):
            return self.encode(value.state_dict(), keys)
        raise TypeError(
            f"{self._op}: {repr(dotted(keys)) if keys else 'the object'} is of type "
            f"{kind.__name__}, which cannot be stored: {_remedy(value)}."
        )

    def _pair(self, key: Any, item: Any, keys: Keys) -> list[Any]:
        if any(isinstance(part, Tensor) or has_state(part) for part in leaves(key)):
            raise TypeError(
                f"{self._op}: a key in {dotted(keys)!r} is of type {type(key).__name__}. Use "
                "strings, numbers or tuples of them as keys."
            )
        return [self.encode(key, (*keys, key)), self.encode(item, (*keys, key))]

    def _named(self, tensor: Tensor | Reference, keys: Keys) -> dict[str, Any]:
        # A name must be valid UTF-8, and safetensors keeps one for itself.
        name = stem = dotted(keys).encode(errors="backslashreplace").decode() if keys else "tensor"
        while name in self.tensors or name == "__metadata__":
            name = f"{stem}#{len(self.tensors)}" if name == stem else f"{name}#"
        self.tensors[name] = tensor
        reference = _reference_to(tensor) if isinstance(tensor, Tensor) else tensor
        defaults = vars(Reference(""))
        unusual = {key: value for key, value in vars(reference).items() if value != defaults[key]}
        return unusual | {"name": name}


def _reference_to(tensor: Tensor) -> Reference:
    layout = tensor._spec.layout
    split = next((entry._dim for entry in layout.sbp if entry._dim is not None), None)
    is_parameter = isinstance(tensor, Parameter)
    return Reference(
        "", layout.device.type, tensor.requires_grad, is_parameter, tensor.is_global, split
    )


def _remedy(value: object) -> str:
    if has_state(value):
        return "save its state_dict() instead"
    if callable(getattr(value, "get_state", None)):
        return "save its get_state() instead"
    if isinstance(value, np.ndarray):
        return "convert it with flow.from_numpy() or .tolist()"
    return "use tensors, None, bools, numbers, strings, bytes, and lists, tuples and dicts of them"


def decode_value(document: Mapping[str, Any], name: str, names: Container[str]) -> Any:
    """The value that `Encoder.members` was given. `names` are those of the stored tensors."""
    value = decode(document.get(name), names)
    for keys, versions in decode_by_keys(document, "versions", dict).items():
        state_dict = expect(item_at(value, keys), OrderedDict, "a module's state dict")
        vars(state_dict)["_metadata"] = {name: {"version": v} for name, v in versions.items()}
    return value


def decode_by_keys(
    document: Mapping[str, Any], name: str, kind: type, names: Container[str] = ()
) -> dict[Keys, Any]:
    """The values, each of type `kind`, that `Encoder.by_keys` was given."""
    values = expect(decode(document.get(name, {"dict": []}), names), dict, f'"{name}"')
    for keys, value in values.items():
        expect(keys, tuple, f'a key of "{name}"')
        expect(value, kind, f'an entry of "{name}"')
    return values


def decode(node: Any, names: Container[str], depth: int = 0) -> Any:
    """The value that `node` stands for, with a `Reference` to one of `names` for each tensor."""
    require(depth <= DEEPEST, f"its values are nested more than {DEEPEST} deep")
    if type(node) is list:
        return [decode(item, names, depth + 1) for item in node]
    if type(node) is not dict:
        return node
    require(len(node) == 1, f"a value must have one tag, not {len(node)}")
    ((tag, content),) = node.items()
    if tag == "tensor":
        return _decode_reference(expect(content, dict, "a tensor"), names)
    try:
        if tag in _TUPLES:
            return _TUPLES[tag](decode(expect(content, list, "a tuple"), names, depth))
        if tag in _DICTS:
            pairs = [row(pair, 2, "a dict's entry") for pair in expect(content, list, "a dict")]
            return _DICTS[tag](
                (decode(key, (), depth + 1), decode(item, names, depth + 1)) for key, item in pairs
            )
        return _SCALARS[tag](content)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise FormatError(f"{reprlib.repr(node)} is not a valid value") from None


def _decode_numpy(content: Any) -> Any:
    name, digits = content
    (scalar,) = np.frombuffer(bytes.fromhex(digits), _NUMPY[name])
    return scalar


_SCALARS: dict[str, Callable[[Any], Any]] = {
    "int": lambda digits: int(digits, 16),
    "float": float,
    "bytes": lambda text: base64.b64decode(text, validate=True),
    "numpy": _decode_numpy,
}


def _decode_reference(fields: dict[str, Any], names: Container[str]) -> Reference:
    name = expect(fields.get("name"), str, "a tensor's name")
    require(name in names, f"it refers to a tensor {name!r} that it does not hold")
    device, split = fields.get("device", "cpu"), fields.get("split")
    require(device in DEVICE_TYPES, f"{name!r} is on the unknown device {reprlib.repr(device)}")
    requires_grad, is_parameter, is_global = (
        expect(fields.get(flag, False), bool, f"{flag} of {name!r}")
        for flag in ("requires_grad", "is_parameter", "is_global")
    )
    split = None if split is None else count(split, f"the split of {name!r}")
    return Reference(name, device, requires_grad, is_parameter, is_global, split)
