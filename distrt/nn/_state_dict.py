"""Implements `Module.state_dict` and `Module.load_state_dict`, and the methods that they call."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from distrt._core.state import override
from distrt._core.tensor import Tensor, alias, rebind
from distrt._core.tensor.conversion import convert_member
from distrt._core.tensor.mutation import write
from distrt._core.trace.origins import explicit_transfers
from distrt._layout.formatting import type_name
from distrt._ops.layout_copies import placed
from distrt.nn._parameter import Parameter

if TYPE_CHECKING:
    from distrt.nn._module import Module

_EXTRA = "_extra_state"
#: The key under which a module's metadata carries the `assign` argument, as in PyTorch.
_ASSIGN = "assign_to_params_buffers"
explicit_loading = explicit_transfers(
    "loaded values go to the ranks that hold them", "load_state_dict"
)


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


def _children(module: Module) -> dict[str, Module]:
    return {name: child for name, child in module._modules.items() if child is not None}


def save(
    module: Module, into: dict[str, Any] | None, prefix: str, keep_vars: bool
) -> dict[str, Any]:
    if into is None:
        into = OrderedDict()
        vars(into)["_metadata"] = OrderedDict()
    metadata = getattr(into, "_metadata", {})[prefix[:-1]] = {"version": module._version}
    for hook in module._hooks_of("state_dict_pre"):
        hook(module, prefix, keep_vars)
    module._save_to_state_dict(into, prefix, keep_vars)
    for name, child in _children(module).items():
        child.state_dict(destination=into, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
    for hook in module._hooks_of("state_dict_post"):
        returned = hook(module, into, prefix, metadata)
        if hook.may_replace and returned is not None:
            into = returned
    return into


def save_own(self: Module, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    """Add the module's own entries to `destination`, without its children's."""
    for name, tensor in _saved_tensors(self).items():
        destination[prefix + name] = tensor if keep_vars else alias(tensor)
    if hasattr(type(self), "get_extra_state"):
        destination[prefix + _EXTRA] = self.get_extra_state()


def load_own(
    self: Module,
    state_dict: dict[str, Any],
    prefix: str,
    local_metadata: dict[str, Any],
    strict: bool,
    missing_keys: list[str],
    unexpected_keys: list[str],
    error_msgs: list[str],
) -> None:
    """Load the module's own entries, without its children's, and add what is wrong to the lists."""
    keys = IncompatibleKeys(missing_keys, unexpected_keys) if strict else IncompatibleKeys([], [])
    loader = _Loader(state_dict, strict, keys, error_msgs)
    loader.match(self, prefix, local_metadata)
    loader.write_pending()
    keys.unexpected_keys.extend(
        key
        for key in state_dict
        if key.startswith(prefix)
        and key not in loader.expected
        and not _belongs_to_child(self, key.removeprefix(prefix))
    )


def overrides_loading(module: Module) -> bool:
    """Whether the module has a `_load_from_state_dict` of its own."""
    return getattr(module._load_from_state_dict, "__func__", None) is not load_own


def _belongs_to_child(module: Module, key: str) -> bool:
    name, dot, _ = key.partition(".")
    return bool(dot) and name in module._modules


@explicit_loading
def load(module: Module, values: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    if not isinstance(values, Mapping):
        raise TypeError(f"load_state_dict: expected a dict, not {type(values).__name__}.")
    keys = IncompatibleKeys([], [])
    # Hooks may edit the dict, and the caller's must stay as it is.
    loader = _Loader(module._unwrapped()._loadable(values), strict, keys, [])
    try:
        owners = loader.visit(module, "", getattr(values, "_metadata", None) or {}, assign)
        keys.unexpected_keys.extend(key for key in loader.values if key not in loader.expected)
        post_hooks = [(owner, hook) for owner in owners for hook in owner._hooks_of("load_post")]
        # A post-hook may remove missing or unexpected keys, so with one they are checked later.
        _raise_for(module, loader.errors + (_key_errors(keys) if strict and not post_hooks else []))
    except Exception:
        loader.roll_back()
        raise
    loader.write_pending()
    for owner, hook in post_hooks:
        hook(owner, keys)
    _raise_for(module, _key_errors(keys) if strict else [])
    return keys


class _Loader:
    """Matches a state dict with modules' tensors, and delays the writes until all are known to fit.

    An override of `_load_from_state_dict` may read what it has loaded, so its module is written at
    once. A copy of that module's tensors is kept for rolling back.
    """

    def __init__(
        self, values: dict[str, Any], strict: bool, keys: IncompatibleKeys, errors: list[str]
    ) -> None:
        self.values, self._strict, self._keys, self.errors = values, strict, keys, errors
        self.expected: set[str] = set()
        #: The arguments of the calls to `_fill`, by the tensor that they write or the extra state's
        #: key. Tied tensors have several.
        self._pending: dict[Tensor | str, list[tuple[Module, str, Any, bool]]] = {}
        #: A module, the name of one of its tensors, that tensor, and a copy of its old value.
        self._backups: list[tuple[Module, str, Tensor, Tensor]] = []

    def visit(
        self, module: Module, prefix: str, metadata: Mapping[str, dict[str, Any]], assign: bool
    ) -> list[Module]:
        """Match the whole tree. Returns its modules, children before their parents."""
        module = module._unwrapped()
        local_metadata = metadata.get(prefix[:-1], {}) | ({_ASSIGN: True} if assign else {})
        if overrides_loading(module):
            self._call_override(module, prefix, local_metadata)
        else:
            self.match(module, prefix, local_metadata)
        visited = []
        for name, child in _children(module).items():
            visited += self.visit(child, f"{prefix}{name}.", metadata, assign)
        return [*visited, module]

    def match(self, module: Module, prefix: str, metadata: dict[str, Any]) -> None:
        """Match the module's own entries."""
        for hook in module._hooks_of("load_pre"):
            hook(module, self.values, prefix, metadata, self._strict, *self._keys, self.errors)
        targets: dict[str, Tensor | None] = dict(_saved_tensors(module))
        if hasattr(type(module), "set_extra_state"):
            targets[_EXTRA] = None
        for name, target in targets.items():
            key = prefix + name
            self.expected.add(key)
            if key not in self.values:
                self._keys.missing_keys.append(key)
            elif target is None or self._fits(key, self.values[key], target):
                fill = module, name, self.values[key], metadata.get(_ASSIGN, False)
                self._pending.setdefault(key if target is None else target, []).append(fill)

    def _fits(self, key: str, value: object, target: Tensor) -> bool:
        if not isinstance(value, Tensor):
            self.errors.append(f"{key} must be a tensor, not {type_name(type(value))}")
            return False
        if value._spec.shape != target._spec.shape:
            hint = " A local tensor must be whole." if value.is_local and target.is_global else ""
            self.errors.append(
                f"size mismatch for {key}: the state dict has shape {value._spec.shape} and the "
                f"module has {target._spec.shape}.{hint}"
            )
            return False
        return True

    def _call_override(self, module: Module, prefix: str, metadata: dict[str, Any]) -> None:
        for name, tensor in _saved_tensors(module).items():
            old = convert_member("load_state_dict", alias(tensor), copy=True)
            self._backups.append((module, name, tensor, old))
            # Earlier modules that are tied to this one load first, as in PyTorch.
            for fill in self._pending.pop(tensor, ()):
                _fill(*fill)
        # The override sees only the keys under its prefix, and itself reports the unexpected ones.
        below = [key for key in self.values if str(key).startswith(prefix)]
        own = OrderedDict((key, self.values.pop(key)) for key in below)
        module._load_from_state_dict(own, prefix, metadata, True, *self._keys, self.errors)
        for key, value in own.items():
            if _belongs_to_child(module, key.removeprefix(prefix)):
                self.values[key] = value

    def write_pending(self) -> None:
        for fills in self._pending.values():
            for fill in fills:
                _fill(*fill)

    def roll_back(self) -> None:
        for module, name, tensor, old in reversed(self._backups):
            setattr(module, name, tensor)
            if old.is_meta:
                rebind(tensor, old)
            elif tensor._spec is old._spec:
                _fill(module, name, old, assign=False)
            else:
                tensor.data = old


@explicit_loading
def _fill(module: Module, name: str, value: Any, assign: bool) -> None:
    with override(grad_enabled=False, autocast=(), default_layout=None):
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
