"""Steps a graph's optimizers, schedulers and gradient scaler in each call.

On a GPU the built-in ones are recorded and captured too. Any other, and one that has step hooks,
steps as it does in eager mode. Each rank chooses between the two alone, since both make the same
transfers.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from distrt._backends import Array, backend_for
from distrt._backends.graph_pool import GraphPool
from distrt._core.autograd.tape import Leaf
from distrt._core.dispatch.foreach import with_gradients
from distrt._core.optimizers import OptimizerBase, Scheduler, is_built_in
from distrt._core.tensor import Tensor
from distrt._core.tensor.views import ancestry
from distrt._graph.record.recorded_function import RecordedFunction
from distrt._graph.replay.capture import CapturePools
from distrt._layout.world import world
from distrt._ops.layout_copies import Copies
from distrt.amp._grad_scaler import GradScaler, StaticGradScaler, _Verdict

#: Each set of parameters with gradients gets its own recorded step, up to this many.
_MOST_RECORDED_STEPS = 16


class _RecordedStep(NamedTuple):
    unscale: RecordedFunction
    step: RecordedFunction


class Stepper:
    """Steps one graph's optimizers. Each call runs `begin`, `unscale` and `step`, in order."""

    def __init__(self, pools: CapturePools) -> None:
        self._capture_pools = pools
        #: The guards of the recorded steps, and the objects whose ids they contain, kept alive.
        self._guards: object = None
        self._guarded_objects: list[Any] = []
        #: The parameters and the optimizers' state, as `_current_guards` last found them.
        self._persistent: list[Tensor] = []
        self._recorded: dict[Hashable, _RecordedStep] = {}
        self._chosen: _RecordedStep | None = None

    def begin(
        self, optimizers: Mapping[OptimizerBase, Scheduler | None], scaler: GradScaler | None
    ) -> None:
        self._schedules = optimizers
        self._optimizers: list[Any] = list(optimizers)
        self._scaler = scaler
        self._parameters: list[Tensor] = [
            p for each in optimizers for group in each.param_groups for p in group["params"]
        ]
        on_gpus = any(p._spec.layout.device.type != "cpu" for p in self._parameters[:1])
        self._is_built_in = on_gpus and _are_built_in(self._optimizers, scaler)
        # An earlier call may have raised half way.
        self._clear()

    def leaves(self) -> set[Leaf | None]:
        return {parameter._leaf for parameter in self._parameters}

    def transient_leaves(self) -> set[Leaf | None]:
        """Return the leaves whose gradients no user code can keep beyond the call."""
        return self.leaves() if self._is_built_in else set()

    def collecting_gradients(self) -> AbstractContextManager[None]:
        """Return a context for forward and backward that keeps the gradients' addresses fixed.

        A captured step needs fixed addresses, and accumulated gradients lie outside the CUDA
        graphs' pools.
        """
        pool = self._pool() if self._is_built_in else None
        return nullcontext() if pool is None else pool.fixing_addresses(self._gradient_shards)

    def _pool(self) -> GraphPool | None:
        """Return the step's pool, or None if the parameters' devices cannot capture it."""
        devices = {parameter._spec.layout.device for parameter in self._parameters}
        if any(device.type == "cpu" for device in devices):
            return None
        return self._capture_pools.pool(
            backend_for(self._parameters[0]._spec.layout.device), "step"
        )

    def _gradient_shards(self) -> list[Array]:
        grads = with_gradients(self._parameters)[1]
        return [grad._data for grad in grads if grad._data is not None]

    def unscale(self) -> None:
        """Unscale the gradients, which must be complete."""
        scaler = self._scaler
        if scaler is None or not scaler.is_enabled():
            return

        def work(numbers: Sequence[float]) -> list[Tensor]:
            for optimizer in self._optimizers:
                scaler.unscale_(optimizer)
            return self._overflows()

        if (recorded := self._choose()) is None:
            for optimizer in self._optimizers:
                scaler.unscale_(optimizer)
        else:
            verdicts = map(_Verdict, recorded.unscale(work, self._grads))
            scaler._verdicts.update(zip(self._optimizers, verdicts, strict=True))

    def step(self) -> None:
        scaler, recorded = self._scaler, self._choose()
        if recorded is not None:
            inputs = [*self._grads, *self._overflows()]
            recorded.step(self._recorded_step, inputs, self._settings, self._persistent)
        for optimizer, schedule in self._schedules.items():
            if recorded is None and scaler is None:
                optimizer.step()
            elif recorded is None and scaler is not None:
                scaler.step(optimizer)
            if schedule is not None:
                schedule.step()
        if recorded is None:
            if scaler is not None:
                scaler.update()
            self._prepare()
        self._clear()

    def _clear(self) -> None:
        """Clear all gradients, and the choices and overflow flags that were derived from them."""
        self._grads: list[Tensor] = []
        self._chosen_for: list[Tensor | None] | None = None
        self._key: Hashable = None
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        if self._scaler is not None:
            self._scaler._verdicts.clear()

    def _overflows(self) -> list[Tensor]:
        """One flag for each optimizer, unless there is no scaling."""
        verdicts = () if self._scaler is None else self._scaler._verdicts.values()
        return [verdict.overflowed for verdict in verdicts]

    def _recorded_step(self, numbers: Sequence[float]) -> list[Tensor]:
        given, flags = iter(numbers), self._overflows()
        for index, optimizer in enumerate(self._optimizers):
            rules = [
                rule._replace(settings=[next(given) for _ in rule.settings])
                for rule in map(optimizer._update_rule, optimizer.param_groups)
            ]
            optimizer._step_unless(Copies("step", flags[index]) if flags else None, rules)
        if self._scaler is not None:
            self._scaler.update()
        return []

    def _choose(self) -> _RecordedStep | None:
        """Return the recorded step for the current gradients. The first step is always eager."""
        if not self._is_built_in:
            return None
        grads = [None if p._leaf is None else p._leaf.grad for p in self._parameters]
        if self._chosen_for is None or not all(map(operator.is_, grads, self._chosen_for)):
            self._chosen_for, self._key = grads, self._key_for(grads)
            if self._recorded and self._current_guards()[0] != self._guards:
                self._recorded.clear()
                self._guards, self._guarded_objects, self._persistent = None, [], []
            self._chosen = self._recorded.get(self._key)
        return self._chosen

    def _key_for(self, grads: Sequence[Tensor | None]) -> Hashable:
        """Return the key of the recorded step for `grads`, or None if the step must be eager."""
        self._grads = [grad for grad in grads if grad is not None]
        groups = [(each, group) for each in self._optimizers for group in each.param_groups]
        rules = [optimizer._update_rule(group) for optimizer, group in groups]
        self._settings = [setting for rule in rules for setting in rule.settings]
        if any(isinstance(setting, Tensor) for setting in self._settings):
            return None
        if any(map(operator.attrgetter("_view"), self._grads)):
            return None
        return (
            tuple([None if grad is None else grad._spec for grad in grads]),
            tuple([len(group["params"]) for _, group in groups]),
            tuple([rule.structure() for rule in rules]),
        )

    def _prepare(self) -> None:
        """Arrange to record the next step, now that an eager one has created the state."""
        if self._key is None or self._pool() is None:
            return
        # Recording takes a view again, which may be a transfer that no other rank expects.
        bases = [view.parent for each in self._parameters for _, view in ancestry(each)]
        if world.size > 1 and any(base.is_global for base in bases):
            return
        for optimizer in self._optimizers:
            rules = map(optimizer._update_rule, optimizer.param_groups)
            if not optimizer.state and any(rule.state for rule in rules):
                return
        guards, self._guarded_objects = self._current_guards()
        if guards != self._guards:
            self._recorded.clear()
        self._guards = guards
        if len(self._recorded) < _MOST_RECORDED_STEPS:
            pool_names = _RecordedStep._fields
            self._recorded[self._key] = _RecordedStep(
                *(RecordedFunction(self._capture_pools, r) for r in pool_names)
            )

    def _current_guards(self) -> tuple[object, list[Any]]:
        """Return the guards of the recorded steps, and the objects whose ids they contain."""
        states = [optimizer.state for optimizer in self._optimizers]
        values = [value for each in states for state in each.values() for value in state.values()]
        self._persistent = [
            *self._parameters,
            *[each for each in values if isinstance(each, Tensor)],
        ]
        tensors = self._persistent.copy()
        scaling: tuple[object, ...] = ()
        if (scaler := self._scaler) is not None:
            tensors += scaler._scale, scaler._streak
            scaling = (scaler, scaler._enabled, scaler._growth, scaler._backoff, scaler._interval)
        held = [tensor._data for tensor in tensors]
        held += [parameter for each in states for parameter in each]
        storages = [tensor._storage for tensor in tensors]
        specs = [tensor._spec for tensor in tensors]
        return (self._optimizers, scaling, list(map(id, held)), storages, specs), held


def _are_built_in(optimizers: Sequence[OptimizerBase], scaler: GradScaler | None) -> bool:
    return type(scaler) in (type(None), GradScaler, StaticGradScaler) and all(
        is_built_in(each, "step") and is_built_in(each, "zero_grad") and not each._has_step_hooks()
        for each in optimizers
    )
