"""Optimizers whose step is one primitive per parameter."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from distrt._core.mutation import update
from distrt._core.state import override
from distrt._core.tasks import refuse_while_recording
from distrt._core.tensor import Tensor
from distrt._layout import dtypes
from distrt._layout.layout import HOST, Layout
from distrt._layout.spec import Spec, make_spec
from distrt._ops.creating.filled import filled
from distrt._ops.placing import Copies, placed
from distrt._ops.updates import CountSteps, OptimizerStep
from distrt.optim._optimizer import Group, Optimizer

_NON_NEGATIVE = (
    "lr",
    "eps",
    "weight_decay",
    "momentum",
    "alpha",
    "lr_decay",
    "initial_accumulator_value",
)


class Recipe(NamedTuple):
    """How to step the parameters of one group."""

    primitive: type[OptimizerStep]
    #: The names of the state tensors, in the primitive's order, with their initial values.
    state: Mapping[str, float]
    #: The primitive's last operands, from the weight decay on.
    settings: Sequence[float | Tensor]
    attributes: Mapping[str, bool]
    counts_steps: bool = True


class PrimitiveOptimizer(Optimizer):
    def _recipe(self, group: Group) -> Recipe:
        raise NotImplementedError

    def _check_settings(self, group: Group) -> None:
        name = type(self).__name__
        for key in _NON_NEGATIVE:
            if key in self.defaults and not float(group[key]) >= 0:
                raise ValueError(f"{name}: {key} must be at least 0, not {group[key]}.")
        if group["differentiable"]:
            raise NotImplementedError(f"{name}: differentiable=True is not supported.")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with override(grad_enabled=True):
                loss = closure()
        self._step_unless(None)
        return loss

    def _step_unless(self, skip: Copies | None) -> None:
        """A step that leaves parameters, state and counts as they are if the flag is set."""
        refuse_while_recording("step", "changes the optimizer's state", "Use add_optimizer.")
        if skip is not None and not self.state and self._skips_first_step(skip):
            return
        work = []
        counts: dict[Spec, list[Tensor]] = {}
        for group in self.param_groups:
            recipe = self._recipe(group)
            parameters = [p for p in group["params"] if p.grad is not None]
            states = [self._state_of(parameter, recipe) for parameter in parameters]
            work.append((recipe, parameters, states))
            for state in states if recipe.counts_steps else ():
                counts.setdefault(state["step"]._spec, []).append(state["step"])
        for spec, alike in counts.items():
            update(CountSteps, alike, None if skip is None else skip[spec.layout])
        for recipe, parameters, states in work:
            _run(recipe, parameters, states, skip)

    def _skips_first_step(self, skip: Copies) -> bool:
        """A skipped step creates no state, which is the one case where the flag is read here."""
        has_state = any(self._recipe(group).state for group in self.param_groups)
        return has_state and skip[HOST].item()

    def _state_of(self, parameter: Tensor, recipe: Recipe) -> dict[str, Any]:
        if not recipe.state:
            return {}
        state = self.state[parameter]
        if recipe.counts_steps and "step" not in state:
            # State without a count, such as PyTorch's for SGD, has been through a step.
            state["step"] = filled(_count_spec(parameter), 1.0 if state else 0.0)
        for name, initial in recipe.state.items():
            if name not in state:
                state[name] = filled(parameter._spec.contiguous(), initial)
        return state

    def _restored(self, number: int, parameter: Tensor, saved: Mapping[str, Any]) -> dict[str, Any]:
        tensors = {key: v for key, v in saved.items() if key != "step" and v is not None}
        for key, value in tensors.items():
            if isinstance(value, Tensor) and value.ndim and value.shape != parameter.shape:
                raise ValueError(
                    f"load_state_dict: {key} of parameter {number} has shape {value._spec.shape}, "
                    f"but the parameter has {parameter._spec.shape}. A local tensor must be whole."
                )
        state = super()._restored(number, parameter, tensors)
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


def _run(
    recipe: Recipe,
    parameters: Sequence[Tensor],
    states: Sequence[Mapping[str, Tensor]],
    skip: Copies | None,
) -> None:
    primitive, names, settings, attributes, counts_steps = recipe
    shared: dict[Layout, list[Any]] = {}
    for parameter, state in zip(parameters, states, strict=True):
        layout = parameter._spec.layout
        if layout not in shared:
            flag = None if skip is None else skip[layout]
            shared[layout] = [flag, *(_operand(value, layout) for value in settings)]
        targets = [parameter, *[state[name] for name in names]]
        count = state["step"] if counts_steps else None
        update(primitive, targets, parameter.grad, count, *shared[layout], **attributes)


def _operand(setting: float | Tensor, layout: Layout) -> float | Tensor:
    if not isinstance(setting, Tensor):
        return float(setting)
    scalar = setting.detach().reshape(())
    return scalar if scalar.is_global else Copies("step", scalar)[layout]
