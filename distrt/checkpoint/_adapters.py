"""Adapters that say how each kind of object (module, optimizer, any other) loads its state dict."""

from __future__ import annotations

import functools
from typing import Any

from distrt._core.distributed import zero
from distrt._core.tensor import Tensor
from distrt._layout.dtypes import DType
from distrt._layout.spec import Spec, make_spec
from distrt.checkpoint._parameter_names import ParameterNames
from distrt.checkpoint._values import Keys, children, leaves
from distrt.nn._module import Module
from distrt.nn._state_dict import overrides_loading
from distrt.nn.graph import Graph
from distrt.nn.parallel import DistributedDataParallel
from distrt.optim._optimizer import Optimizer, restored_dtype


class StateAdapter:
    """The default adapter, for any object with `state_dict` and `load_state_dict`.

    The tensors in the object's state dict are filled in place and then passed back to it, so no
    second copy is needed. In the methods, `keys` is a path from the root of that state dict.
    """

    #: Whether a saved key that the object lacks is an error.
    is_strict = False
    #: Whether `load_state_dict` reads the tensors that are filled in place, so must run after that.
    reads_filled_tensors = True
    #: Whether `load_state_dict` may accept a tensor of another shape or kind than the object's.
    converts_values = False
    #: Whether `load_state_dict` undoes its own changes if it raises. It is never undone later.
    rolls_back_itself = False

    def __init__(self, target: Any) -> None:
        self.target = target

    def required_keys(self, current: dict[Any, Any]) -> list[Any]:
        """The keys that the checkpoint must have.

        An object with tensors would itself notice a missing key only after they were overwritten.
        """
        return [key for key in current if isinstance(key, str)] if _has_tensors(current) else []

    def needs(self, keys: Keys, current: object) -> bool:
        """Whether the checkpoint must have this entry. Entries with integer keys are optional."""
        return (not keys or isinstance(keys[-1], str)) and _has_tensors(current)

    def matched(self, saved: Any, keys: Keys, names: ParameterNames) -> Any:
        """The saved state dict, rearranged to fit. Here `keys` lead to the object itself."""
        return saved

    def spec_of_copy(self, keys: Keys, saved: DType, current: Spec) -> Spec | None:
        """The spec of a tensor to load in place of one that the object has. None fills that one."""
        return None

    def spec_for(self, keys: Keys, saved: Spec) -> Spec:
        """The spec of a tensor that the object does not have yet."""
        return saved

    def load_state_dict(self, values: Any) -> None:
        self.target.load_state_dict(values)


def _has_tensors(value: object) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in leaves(value))


class _ModuleAdapter(StateAdapter):
    def __init__(self, target: Module) -> None:
        super().__init__(target)
        # Pre-hooks and overrides may rename, drop or convert entries. They must see the saved
        # values apart from the module's own, so nothing is filled in place.
        self.converts_values = self.rolls_back_itself = (
            type(target).load_state_dict is not Module.load_state_dict
        ) or any(overrides_loading(m) or m._hooks_of("load_pre") for m in target.modules())
        self.reads_filled_tensors = not self.converts_values
        # Post-hooks may excuse keys.
        self.is_strict = not self.converts_values and not any(
            module._hooks_of("load_post") for module in target.modules()
        )

    def spec_of_copy(self, keys: Keys, saved: DType, current: Spec) -> Spec | None:
        return current.contiguous().with_dtype(saved) if self.converts_values else None

    def required_keys(self, current: dict[Any, Any]) -> list[Any]:
        return list(current) if self.is_strict else []

    def needs(self, keys: Keys, current: object) -> bool:
        return self.is_strict and len(keys) == 1


class _OptimizerAdapter(StateAdapter):
    """Installs parameter-sized state directly, because `load_state_dict` would copy it."""

    def __init__(self, target: Optimizer) -> None:
        super().__init__(target)
        self._parameters = dict(enumerate(target._all_parameters()))
        # Hooks and overrides must see all of the state.
        self._is_standard = type(target).load_state_dict is Optimizer.load_state_dict and not (
            target._hooks_of("load_pre") or target._hooks_of("load_post")
        )
        self.reads_filled_tensors = not self._is_standard
        #: The saved state dict's "param_dtypes".
        self._dtypes: dict[int, str] = {}

    def matched(self, saved: Any, keys: Keys, names: ParameterNames) -> Any:
        saved = names.matched(saved, keys, self.target)
        self._dtypes = dict(children(saved)).get("param_dtypes", {})
        return saved

    def required_keys(self, current: dict[Any, Any]) -> list[Any]:
        return ["state", "param_groups"]

    def needs(self, keys: Keys, current: object) -> bool:
        return keys in (("state",), ("param_groups",))

    def spec_of_copy(self, keys: Keys, saved: DType, current: Spec) -> Spec | None:
        parameter, dtype = self._parameter(keys), current.dtype
        if parameter is not None and keys[1] in self._dtypes and current.shape == parameter.shape:
            dtype = restored_dtype(saved, parameter, self._dtypes[keys[1]])
        if dtype is current.dtype and (not self._is_standard or self._is_large(keys, current)):
            return None
        return current.contiguous().with_dtype(dtype)

    def spec_for(self, keys: Keys, saved: Spec) -> Spec:
        parameter = self._parameter(keys)
        if parameter is None or (keys[2] == "step" and saved.layout.placement is None):
            return saved
        layout = zero.optimizer_spec(parameter).layout
        if keys[2] == "step" or saved.shape != parameter._spec.shape:
            return saved.with_layout(layout.replicated())
        dtype = restored_dtype(saved.dtype, parameter, self._dtypes.get(keys[1]))
        return make_spec(saved.shape, dtype, layout)

    def load_state_dict(self, values: Any) -> None:
        if not self._is_standard:
            super().load_state_dict(values)
            return
        small, large = dict(values["state"]), []
        for number in filter(self._parameters.__contains__, values["state"]):
            small[number] = {}
            for name, value in values["state"][number].items():
                keys = ("state", number, name)
                if isinstance(value, Tensor) and self._is_large(keys, value._spec):
                    large.append((self._parameters[number], name, value))
                else:
                    small[number][name] = value
        self.target.load_state_dict(values | {"state": small})
        for parameter, name, value in large:
            self.target.state[parameter][name] = value

    def _parameter(self, keys: Keys) -> Tensor | None:
        return self._parameters.get(keys[1]) if len(keys) > 2 and keys[0] == "state" else None

    def _is_large(self, keys: Keys, spec: Spec) -> bool:
        parameter = self._parameter(keys)
        if parameter is None or len(keys) > 3 or keys[2] == "step":
            return False
        return spec.shape == parameter._spec.shape


def parts_of(target: object) -> Any:
    """What to load instead of `target`, if it only passes its state dict on to other objects.

    Each of those is then checked, and given its layouts, by its own rules.
    """
    if isinstance(target, Graph) and _has_methods_of(Graph, target):
        return target._parts_to_load()
    if isinstance(target, DistributedDataParallel) and _has_methods_of(
        DistributedDataParallel, target
    ):
        return target.module
    return None


def _has_methods_of(base: type, target: object) -> bool:
    names = ("state_dict", "load_state_dict")
    return all(getattr(type(target), name) is getattr(base, name) for name in names)


@functools.singledispatch
def adapter_for(target: object) -> StateAdapter:
    """A class whose state needs rules of its own registers a subclass of `StateAdapter` here."""
    return StateAdapter(target)


adapter_for.register(Module, _ModuleAdapter)
adapter_for.register(Optimizer, _OptimizerAdapter)
