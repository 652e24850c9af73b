"""Implements `Module.state_dict` and `Module.load_state_dict`."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, NamedTuple

from distrt._core.state import override
from distrt._core.tensor import Tensor, alias
from distrt._core.tensor.mutation import write
from distrt._core.trace.origins import explicit_transfers
from distrt._ops.layout_copies import placed
from distrt.nn._parameter import Parameter

if TYPE_CHECKING:
    from distrt.nn._module import Module

_EXTRA = "_extra_state"


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not self.missing_keys and not self.unexpected_keys:
            return "<All keys matched successfully>"
        return (
            f"IncompatibleKeys(missing_keys={self.missing_keys}, "
            f"unexpected_keys={self.unexpected_keys})"
        )


def _saved_tensors(module: Module) -> dict[str, Tensor]:
    buffers = [item for item in module._buffers.items() if item[0] not in module._unsaved_buffers]
    return {name: t for name, t in (*module._parameters.items(), *buffers) if t is not None}


def _children(module: Module) -> list[tuple[str, Module]]:
    return [(name, child) for name, child in module._modules.items() if child is not None]


def save(module: Module, into: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    for hook in module._hooks_of("state_dict_pre"):
        hook(module, prefix, keep_vars)
    for name, tensor in _saved_tensors(module).items():
        into[prefix + name] = tensor if keep_vars else alias(tensor)
    if hasattr(type(module), "get_extra_state"):
        into[prefix + _EXTRA] = module.get_extra_state()
    for name, child in _children(module):
        child.state_dict(destination=into, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
    for hook in module._hooks_of("state_dict_post"):
        hook(module, into, prefix, {})


class _KeyMatcher:
    """Matches a state dict with a module's tensors, and writes nothing."""

    def __init__(self, values: MutableMapping[str, Any], strict: bool) -> None:
        self._values = values
        self._strict = strict
        self.keys = IncompatibleKeys([], [])
        self.errors: list[str] = []
        self.expected: set[str] = set()
        #: The module, the attribute and its new value.
        self.matches: list[tuple[Module, str, Any]] = []
        #: Children before their parents.
        self.modules: list[Module] = []

    def visit(self, module: Module, prefix: str) -> None:
        for hook in module._hooks_of("load_pre"):
            hook(module, self._values, prefix, {}, self._strict, *self.keys, self.errors)
        targets: dict[str, Tensor | None] = dict(_saved_tensors(module))
        if hasattr(type(module), "set_extra_state"):
            targets[_EXTRA] = None
        for name, target in targets.items():
            key = prefix + name
            self.expected.add(key)
            if key not in self._values:
                self.keys.missing_keys.append(key)
            elif target is None or self._fits(key, self._values[key], target):
                self.matches.append((module, name, self._values[key]))
        for name, child in _children(module):
            self.visit(child, f"{prefix}{name}.")
        self.modules.append(module)

    def _fits(self, key: str, value: object, target: Tensor) -> bool:
        if not isinstance(value, Tensor):
            self.errors.append(f"{key} must be a tensor, not {type(value).__name__}.")
            return False
        if value._spec.shape != target._spec.shape:
            hint = " A local tensor must be whole." if value.is_local and target.is_global else ""
            self.errors.append(
                f"size mismatch for {key}: the state dict has shape {value._spec.shape} and the "
                f"module has {target._spec.shape}.{hint}"
            )
            return False
        return True


@explicit_transfers("loaded values go to the ranks that hold them", "load_state_dict")
def load(module: Module, values: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    if not isinstance(values, Mapping):
        raise TypeError(f"load_state_dict: expected a dict, not {type(values).__name__}.")
    # Hooks may edit the dict, and the caller's must stay as it is.
    values = dict(values)
    matcher = _KeyMatcher(values, strict)
    matcher.visit(module, "")
    keys = matcher.keys
    keys.unexpected_keys.extend(key for key in values if key not in matcher.expected)
    post_hooks = [
        (owner, hook) for owner in matcher.modules for hook in owner._hooks_of("load_post")
    ]
    # A post-hook may remove missing or unexpected keys, so with one they are checked after loading.
    _raise_for(module, matcher.errors + (_key_errors(keys) if strict and not post_hooks else []))
    with override(grad_enabled=False, autocast=(), default_layout=None):
        for owner, name, value in matcher.matches:
            _fill(owner, name, value, assign)
    for owner, hook in post_hooks:
        hook(owner, keys)
    _raise_for(module, _key_errors(keys) if strict else [])
    return keys


def _fill(module: Module, name: str, value: Any, assign: bool) -> None:
    if name == _EXTRA:
        module.set_extra_state(value)
        return
    target = getattr(module, name)
    if assign:
        if name in module._parameters:
            value = Parameter(value, target.requires_grad)
        setattr(module, name, value)
        return
    if value._spec.layout is not target._spec.layout:
        value = placed("load_state_dict", value, target._spec.layout, target.dtype)
    write("load_state_dict", target, value)


def _key_errors(keys: IncompatibleKeys) -> list[str]:
    return [
        f"{kind} key(s) in state_dict: {', '.join(map(repr, found))}."
        for kind, found in zip(("Missing", "Unexpected"), keys, strict=True)
        if found
    ]


def _raise_for(module: Module, errors: list[str]) -> None:
    if errors:
        heading = f"load_state_dict: the state dict does not fit this {type(module).__name__}:"
        raise RuntimeError("\n  ".join([heading, *errors]))
