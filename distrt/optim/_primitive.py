"""The base of the built-in optimizers, whose step is one foreach op over a group's parameters."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from distrt._backends.meta.events import stepping
from distrt._core.dispatch import deferred_errors
from distrt._core.dispatch.foreach import Column, foreach_update, with_gradients
from distrt._core.distributed.zero_step import ShardedStep
from distrt._core.optimizers import BuiltInOptimizerBase
from distrt._core.tasks import refuse_while_recording
from distrt._core.tensor import Tensor
from distrt._layout import dtypes
from distrt._layout.layout import HOST, Layout
from distrt._layout.spec import Spec, make_spec
from distrt._ops.creation.filled import filled
from distrt._ops.layout_copies import Copies, placed
from distrt._ops.optimizer_steps import CountSteps, OptimizerStep
from distrt.optim._optimizer import Group, Optimizer
from distrt.optim._settings import check_built_in_settings, refuse_unsupported

#: A step count so high that Adam's bias correction, `1 - beta ** count`, is exactly 1.
_UNCORRECTED_COUNT = 1e30


class UpdateRule(NamedTuple):
    """How to step the parameters of one group."""

    primitive: type[OptimizerStep]
    #: The names of the state tensors, in the primitive's order, with their initial values.
    state: Mapping[str, float]
    #: The hyperparameters, which are the primitive's last operands, starting with the weight decay.
    settings: Sequence[float | Tensor]
    attributes: Mapping[str, bool]
    counts_steps: bool = True
    #: Adam's `do_bias_correction`.
    corrects_bias: bool = True

    def structure(self) -> Hashable:
        """All but the settings' values. A recorded step stays valid while this is the same."""
        flags = (*self.attributes.items(), self.counts_steps, self.corrects_bias)
        return self.primitive, *self.state, *flags


class PrimitiveOptimizer(BuiltInOptimizerBase, Optimizer):
    """A subclass defines `_choose_rule`, which chooses the op and its operands for a group."""

    def _choose_rule(self, group: Group) -> UpdateRule:
        raise NotImplementedError

    def _update_rule(self, group: Group) -> UpdateRule:
        # A group may have changed since it was added.
        refuse_unsupported(self, group)
        return self._choose_rule(group)

    def _check_settings(self, group: Group) -> None:
        check_built_in_settings(self, group)

    def _step_unless(self, skip: Copies | None, rules: Sequence[UpdateRule] | None = None) -> None:
        if rules is None:
            refuse_while_recording("step", "changes the optimizer's state", "Use add_optimizer.")
            rules = [self._update_rule(group) for group in self.param_groups]
        # A skipped first step must create no state. Only that case reads the flag on the host.
        is_first = not self.state and any(rule.state for rule in rules)
        if is_first and skip is not None and skip[HOST].item():
            return
        with stepping(self), ShardedStep(self._all_parameters()):
            self._run_rules(rules, _SkipFlags(skip))

    def _run_rules(self, rules: Sequence[UpdateRule], flags: _SkipFlags) -> None:
        work = []
        counts: list[Tensor] = []
        for group, rule in zip(self.param_groups, rules, strict=True):
            parameters, grads = with_gradients(group["params"])
            columns = self._state_columns(parameters, rule)
            operands: list[Column] = [grads]
            if rule.counts_steps:
                operands.append(columns.pop())
                counts += operands[-1]
            if not rule.corrects_bias:
                specs = [count._spec for count in operands[-1]]
                constants = {s: filled(s, _UNCORRECTED_COUNT) for s in dict.fromkeys(specs)}
                operands[-1] = [constants[spec] for spec in specs]
            work.append((rule, [parameters, *columns], operands))
        foreach_update(CountSteps, [counts], [], lambda place: [flags[place]])
        for rule, targets, operands in work:
            shared = functools.partial(_shared_operands, rule, flags)
            foreach_update(rule.primitive, targets, operands, shared, **rule.attributes)

    def _state_columns(self, parameters: Column, rule: UpdateRule) -> list[Column]:
        """One list for each kind of state, over all `parameters`. Any step counts come last."""
        names = [*rule.state, *["step"] * rule.counts_steps]
        states = [self.state[parameter] for parameter in parameters] if names else []
        try:
            return [[each[name] for each in states] for name in names]
        except KeyError:
            for parameter, each in zip(parameters, states, strict=True):
                _create_missing_state(each, parameter, rule)
            return [[each[name] for each in states] for name in names]

    def _restored(
        self, number: int, parameter: Tensor, saved: Mapping[str, Any], saved_dtype: str | None
    ) -> dict[str, Any]:
        tensors = {key: v for key, v in saved.items() if key != "step" and v is not None}
        for key, value in tensors.items():
            if isinstance(value, Tensor) and value.ndim and value.shape != parameter.shape:
                raise ValueError(
                    f"load_state_dict: {key} of parameter {number} has shape {value._spec.shape}, "
                    f"but the parameter has {parameter._spec.shape}. A local tensor must be whole."
                )
        state = super()._restored(number, parameter, tensors, saved_dtype)
        if "step" in saved:
            count, spec = saved["step"], _count_spec(parameter)
            if isinstance(count, Tensor):
                count = placed("load_state_dict", count.reshape(()), spec.layout, spec.dtype)
            else:
                count = filled(spec, float(count))
            state = {"step": count, **state}
        return state


def _count_spec(parameter: Tensor) -> Spec:
    return make_spec((), dtypes.float32, parameter._spec.layout.replicated())


def _create_missing_state(state: dict[str, Any], parameter: Tensor, rule: UpdateRule) -> None:
    if rule.counts_steps and "step" not in state:
        # State without a count, such as PyTorch's for SGD, has been through a step.
        state["step"] = filled(_count_spec(parameter), 1.0 if state else 0.0)
    for name, initial in rule.state.items():
        if name not in state:
            state[name] = filled(parameter._spec.contiguous(), initial)


class _SkipFlags(dict[Layout, Tensor | None]):
    """Whether to skip the step, as a 0-d bool for each device or placement.

    It is true if the gradients have overflowed, or a value check has failed on that device.
    """

    def __init__(self, overflowed: Copies | None) -> None:
        self._overflowed = overflowed

    def __missing__(self, place: Layout) -> Tensor | None:
        flag = deferred_errors.skip_flag(place.device)
        if flag is not None and flag._spec.layout is not place:
            flag = Copies("step", flag)[place]
        if self._overflowed is not None:
            flag = self._overflowed[place] if flag is None else self._overflowed[place] | flag
        self[place] = flag
        return flag


def _shared_operands(rule: UpdateRule, flags: _SkipFlags, place: Layout) -> list[Any]:
    no_count = [] if rule.counts_steps else [None]
    return [*no_count, flags[place], *[_operand(value, place) for value in rule.settings]]


def _operand(setting: float | Tensor, place: Layout) -> float | Tensor:
    if not isinstance(setting, Tensor):
        # A graph marks the settings with a subclass of float, which must stay. NumPy's float64 is a
        # subclass too, but it would widen the arithmetic.
        is_plain = isinstance(setting, float) and not isinstance(setting, np.generic)
        return setting if is_plain else float(setting)
    scalar = setting.detach().reshape(())
    is_there = scalar.is_global or scalar._spec.layout is place
    return scalar if is_there else Copies("step", scalar)[place]
