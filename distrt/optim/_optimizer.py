"""The base class of all optimizers."""

from __future__ import annotations

import copy
import functools
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from distrt._backends.meta.events import stepping
from distrt._core.dispatch import deferred_errors
from distrt._core.distributed import zero
from distrt._core.distributed.zero_step import ShardedStep
from distrt._core.optimizers import live_optimizers, with_step_hooks
from distrt._core.state import override
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._core.trace.origins import explicit_transfers
from distrt._layout.dtypes import DType
from distrt._layout.formatting import type_name
from distrt._ops.layout_copies import placed
from distrt.optim._hooks import HookMethods, with_load_hooks, with_state_dict_hooks
from distrt.optim._parameter_order import given_names, reordered, saved_positions
from distrt.optim._settings import refuse_clipping

Group = dict[str, Any]
Params = Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]


class Optimizer(HookMethods):
    """Keeps groups of parameters with their settings, and each parameter's state.

    A subclass defines `step`. State tensors of their parameter's shape follow it when its module
    changes dtype, device or layout.

    >>> class SignSGD(flow.optim.Optimizer):
    ...     @flow.no_grad()
    ...     def step(self):
    ...         for group in self.param_groups:
    ...             for p in group["params"]:
    ...                 p -= group["lr"] * p.grad.sign()
    >>> w = flow.ones(1, requires_grad=True)
    >>> (3 * w).sum().backward()
    >>> SignSGD([w], {"lr": 0.25}).step()
    >>> w.item()
    0.75
    """

    #: The keys of a parameter group that `load_state_dict` leaves as they are.
    _keys_kept_on_load: tuple[str, ...] = ("params",)

    def __init__(self, params: Params, defaults: Group) -> None:
        name = type(self).__name__
        if isinstance(params, Tensor):
            raise TypeError(
                f"{name}: params must be an iterable of tensors or dicts, not a tensor."
            )
        self.defaults = defaults
        self.state: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        self.param_groups: list[Group] = []
        given: list[Any] = _ordered(name, params)
        if not given:
            raise ValueError(f"{name}: got an empty parameter list.")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)
        live_optimizers.add(self)

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        step = inspect.getattr_static(cls, "step")
        is_custom = inspect.isfunction(step) and not step.__module__.startswith("distrt.")
        if is_custom and not hasattr(step, "_raises_failed_checks"):
            cls.step = wrap_custom_step(step)  # type: ignore[method-assign]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        live_optimizers.add(self)

    def _check_settings(self, group: Group) -> None:
        """Raise if `group` has a setting that this optimizer cannot work with."""
        refuse_clipping(self, group)

    def add_param_group(self, param_group: Group) -> None:
        """Add a dict of "params" and of those settings in which they differ from the defaults."""
        name = type(self).__name__
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise TypeError(f'{name}: a parameter group must be a dict with the key "params".')
        given = param_group["params"]
        names: dict[Tensor, str | None] = {}
        for entry in [given] if isinstance(given, Tensor) else _ordered(name, given):
            label, parameter = entry if isinstance(entry, tuple) else (None, entry)
            if not isinstance(parameter, Tensor):
                raise TypeError(f"{name}: can only optimize tensors, not {type_name(type(entry))}")
            if not parameter.is_leaf:
                raise ValueError(
                    f"{name}: can't optimize a non-leaf tensor ({parameter._spec}). Convert it "
                    "before it requires grad, or wrap it in flow.nn.Parameter."
                )
            if parameter in names:
                warnings.warn(f"{name}: a parameter is listed twice; it counts once.", stacklevel=3)
            names.setdefault(parameter, label)
        if any(parameter in names for parameter in self._all_parameters()):
            raise ValueError(f"{name}: some parameters appear in more than one parameter group.")
        settings = self.defaults | param_group | {"params": list(names)}
        self._check_settings(settings)
        if (config := self._zero_setting) is not None:
            whole = [parameter for parameter in names if not zero.manages(parameter)]
            for parameter in whole:
                config.check("add_param_group", names[parameter] or "a parameter", parameter)
            config.apply("add_param_group", whole)
        # The caller's dict is the group, so that later changes to it take effect.
        param_group.update(settings)
        if any(names.values()):
            param_group["param_names"] = list(names.values())
        self.param_groups.append(param_group)

    @with_state_dict_hooks
    def state_dict(self) -> dict[str, Any]:
        """The "state" and the "param_groups", with the parameters numbered in their order.

        If some state, such as a float32 master copy, does not have its parameter's dtype,
        "param_dtypes" gives the dtype of that parameter.
        """
        numbers = {parameter: number for number, parameter in enumerate(self._all_parameters())}
        state = {n: dict(self.state[p]) for p, n in numbers.items() if self.state.get(p)}
        dtypes = {n: p.dtype._name for p, n in numbers.items() if _has_own_dtype(state.get(n), p)}
        return {
            "state": state | {key: v for key, v in self.state.items() if isinstance(key, str)},
            "param_groups": [
                group | {"params": [numbers[parameter] for parameter in group["params"]]}
                for group in self.param_groups
            ],
        } | ({"param_dtypes": dtypes} if dtypes else {})

    @with_load_hooks
    @explicit_transfers("loaded values go to the ranks that hold them", "load_state_dict")
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy in a state dict, with its tensors whole and local, or global in any layout.

        State gets its parameter's layout, and also its dtype if the two had one dtype when they
        were saved. Parameters are matched by name if both optimizers were given
        `named_parameters()`, and otherwise by position. A dict that does not fit changes nothing.
        """
        saved_names, names = given_names(state_dict["param_groups"]), given_names(self.param_groups)
        if len(saved_names) == len(names):
            positions = saved_positions(saved_names, names)
            state_dict = reordered(state_dict, self.param_groups, positions)
        saved_groups = state_dict["param_groups"]
        sizes = [[len(g["params"]) for g in groups] for groups in (saved_groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"load_state_dict: the saved parameter groups have the sizes {sizes[0]}, and this "
                f"optimizer's have {sizes[1]}."
            )
        numbers = [number for group in saved_groups for number in group["params"]]
        owners = dict(zip(numbers, self._all_parameters(), strict=True))
        # Entries with a string as their key may belong to the optimizer as a whole.
        shared = {key: value for key, value in state_dict["state"].items() if key not in owners}
        if unknown := [key for key in shared if not isinstance(key, str)]:
            raise ValueError(f"load_state_dict: the state {unknown[0]!r} belongs to no parameter.")
        groups = [
            group | copy.deepcopy(saved) | {key: group[key] for key in self._keys_kept_on_load}
            for group, saved in zip(self.param_groups, saved_groups, strict=True)
        ]
        for group in groups:
            self._check_settings(group)
        dtypes = state_dict.get("param_dtypes", {})
        with override(grad_enabled=False, autocast=(), default_layout=None):
            state = copy.deepcopy(shared) | {
                parameter: self._restored(
                    number, parameter, state_dict["state"][number], dtypes.get(number)
                )
                for number, parameter in owners.items()
                if number in state_dict["state"]
            }
        self.state = defaultdict(dict, state)
        for group, loaded in zip(self.param_groups, groups, strict=True):
            group.update(loaded)

    def _restored(
        self, number: int, parameter: Tensor, saved: Mapping[str, Any], saved_dtype: str | None
    ) -> dict[str, Any]:
        """A copy of one parameter's saved state, placed to suit it."""
        return {
            key: _restored_value(value, parameter, saved_dtype, key == "step")
            for key, value in saved.items()
        }

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for number, group in enumerate(self.param_groups):
            lines.append(f"Parameter Group {number}")
            lines += [f"    {key}: {group[key]}" for key in sorted(group) if key != "params"]
        return "\n".join([*lines, ")"])


def wrap_custom_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a `step` that is written with tensor ops, as users' and `Muon`'s are.

    The foreach steps skip themselves after a value check has failed on a GPU. A custom step
    cannot, so the pending error is raised before it runs. Under ZeRO it sees the parameters as
    their shards, and its hooks see them whole.
    """

    @functools.wraps(step)
    def checked(self: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        deferred_errors.raise_pending()
        # An optimizer that wraps another may not have called `__init__`, and its groups may
        # hold anything, or list a parameter twice.
        listed = [p for group in getattr(self, "param_groups", ()) for p in group.get("params", ())]
        block = ShardedStep(dict.fromkeys(p for p in listed if isinstance(p, Tensor)), copies=False)
        block.adopt(getattr(self, "state", {}))
        keywords = {key: block.outside(value) for key, value in kwargs.items()}
        with stepping(self), block:
            return step(self, *map(block.outside, args), **keywords)

    checked._raises_failed_checks = True  # type: ignore[attr-defined]
    return with_step_hooks(checked)


def _ordered(name: str, params: Iterable[Any]) -> list[Any]:
    if isinstance(params, set | frozenset):
        raise TypeError(f"{name}: a set's order differs from rank to rank. Pass a list.")
    return list(params)


def _has_own_dtype(value: Any, parameter: Tensor) -> bool:
    """Whether `value` holds a float tensor of the parameter's shape and of another dtype."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key != "step"]
    if isinstance(value, list | tuple):
        return any(_has_own_dtype(item, parameter) for item in value)
    if not isinstance(value, Tensor) or not value.dtype.is_floating_point:
        return False
    return value.shape == parameter.shape and value.dtype is not parameter.dtype


def restored_dtype(dtype: DType, parameter: Tensor, saved_dtype: str | None) -> DType:
    """The dtype for loaded state of `dtype`. `saved_dtype` is the entry in "param_dtypes"."""
    follows = dtype.is_floating_point and saved_dtype in (None, dtype._name)
    return parameter.dtype if follows else dtype


def _restored_value(value: Any, parameter: Tensor, saved_dtype: str | None, is_count: bool) -> Any:
    def restored(item: Any) -> Any:
        return _restored_value(item, parameter, saved_dtype, is_count)

    if type(value) is dict:
        return {key: restored(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(restored, value))
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    if is_count or value.shape != parameter.shape:
        return convert("load_state_dict", value, copy=True)
    dtype = restored_dtype(value.dtype, parameter, saved_dtype)
    return placed("load_state_dict", value, zero.optimizer_spec(parameter).layout, dtype)
