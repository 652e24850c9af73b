"""Schedules whose rate falls and rises. Two of them move the momentum the opposite way."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distrt.optim._optimizer import Group, Optimizer
from distrt.optim.lr_scheduler._base import (
    LRScheduler,
    attributes_of,
    fraction,
    one_of,
    per_group,
    positive,
    restore_attributes,
)

PerGroup = float | Sequence[float]


def _linear(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


def _cosine(start: float, end: float, progress: float) -> float:
    return _linear(end, start, (1 + math.cos(math.pi * progress)) / 2)


_CURVES = {"cos": _cosine, "linear": _linear}


def _count(scheduler: LRScheduler, name: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(
            f"{type(scheduler).__name__}: {name} must be a positive integer, not {value!r}."
        )
    return int(value)


class CosineAnnealingWarmRestarts(LRScheduler):
    """Takes the rate down to `eta_min` along half a cosine wave, and then starts again.

    The first period has `T_0` steps, and each later one is `T_mult` times as long as the last.

    >>> optimizer = flow.optim.SGD([flow.ones(1)], lr=1.0)
    >>> schedule = flow.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, T_0=2)
    >>> for _ in range(2):
    ...     schedule.step()
    ...     print(schedule.get_last_lr())
    [0.5]
    [1.0]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        self.T_0 = _count(self, "T_0", T_0)
        self.T_mult = _count(self, "T_mult", T_mult)
        self.eta_min = float(eta_min)
        self._seek(last_epoch)
        super().__init__(optimizer, last_epoch)

    def _seek(self, epoch: float) -> None:
        """Set `T_i`, the length of the period that holds `epoch`, and the position `T_cur`."""
        self.T_i: int = self.T_0
        self.T_cur: float = epoch % self.T_0 if self.T_mult == 1 and epoch > 0 else epoch
        self._skip_finished_periods()

    def _skip_finished_periods(self) -> None:
        while self.T_cur >= self.T_i:
            self.T_cur -= self.T_i
            self.T_i *= self.T_mult

    def get_lr(self) -> list[float]:
        return [_cosine(base, self.eta_min, self.T_cur / self.T_i) for base in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """Go to the next step, or to `epoch`, which may be a fraction."""
        self._refuse_in_graph()
        if epoch is None:
            self.last_epoch += 1
            self.T_cur += 1
            self._skip_finished_periods()
        elif 0 <= epoch < math.inf:
            self.last_epoch = math.floor(epoch)
            self._seek(epoch)
        else:
            raise ValueError(f"step: epoch must be finite and at least 0, not {epoch}.")
        self._set(self.get_lr())

    def _start(self) -> None:
        self.step(0)


class _CyclesMomentum(LRScheduler):
    """A schedule that can also set each group's momentum, or else the first of its betas."""

    def _rates(self, name: str, value: PerGroup) -> list[float]:
        return list(map(float, per_group(self, f"values of {name}", value)))

    def _momentum_limits(self, base: PerGroup, peak: PerGroup) -> dict[str, list[float]]:
        if not self.optimizer.defaults.keys() & {"momentum", "betas"}:
            raise ValueError(
                f"{type(self).__name__}: {type(self.optimizer).__name__} has neither momentum nor "
                "betas. Pass cycle_momentum=False."
            )
        return {
            "base_momentum": self._rates("base_momentum", base),
            "max_momentum": self._rates("max_momentum", peak),
        }

    def _write_to_groups(self, settings: Mapping[str, Sequence[float]]) -> None:
        for key, values in settings.items():
            for group, value in zip(self.optimizer.param_groups, values, strict=True):
                group[key] = value

    def _set_momentum(self, group: Group, momentum: float) -> None:
        if "betas" in self.optimizer.defaults:
            group["betas"] = (momentum, *group["betas"][1:])
        else:
            group["momentum"] = momentum


class CyclicLR(_CyclesMomentum):
    """Moves the rate linearly from `base_lr` up to `max_lr` and back, again and again.

    The mode "triangular2" halves the height after each cycle, and "exp_range" multiplies it by
    `gamma` at each step. A `scale_fn` of the cycle or the step replaces the mode.

    >>> optimizer = flow.optim.SGD([flow.ones(1)])
    >>> schedule = flow.optim.lr_scheduler.CyclicLR(optimizer, 1.0, 2.0, step_size_up=2)
    >>> schedule.step()
    >>> schedule.get_last_lr()
    [1.5]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: PerGroup,
        max_lr: PerGroup,
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.8,
        max_momentum: PerGroup = 0.9,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        base_lrs, self.max_lrs = self._rates("base_lr", base_lr), self._rates("max_lr", max_lr)
        down = step_size_up if step_size_down is None else step_size_down
        if down < 0:
            raise ValueError(f"CyclicLR: step_size_down must be at least 0, not {down}.")
        self.total_size = positive(self, "step_size_up", step_size_up) + down
        self.step_ratio = step_size_up / self.total_size
        if scale_fn is None:
            one_of(self, "mode", mode, ("triangular", "triangular2", "exp_range"))
            scale_mode = "iterations" if mode == "exp_range" else "cycle"
        self.mode, self.gamma, self._scale_fn_custom = mode, gamma, scale_fn
        self.scale_mode = one_of(self, "scale_mode", scale_mode, ("cycle", "iterations"))
        self.cycle_momentum = cycle_momentum
        limits = self._momentum_limits(base_momentum, max_momentum) if cycle_momentum else {}
        self.base_momentums = limits.get("base_momentum", [])
        self.max_momentums = limits.get("max_momentum", [])
        if last_epoch == -1:
            self._write_to_groups(limits)
            self._set(base_lrs)
        super().__init__(optimizer, last_epoch)
        # An earlier scheduler may have left another "initial_lr" in the groups.
        self.base_lrs = base_lrs
        self._set(self.get_lr())

    def scale_fn(self, x: float) -> float:
        """The height of the wave, from 0 to 1, in the cycle or at the step `x`."""
        if self._scale_fn_custom is not None:
            return self._scale_fn_custom(x)
        if self.mode == "exp_range":
            return math.pow(self.gamma, x)
        return math.pow(0.5, x - 1) if self.mode == "triangular2" else 1.0

    def get_lr(self) -> list[float]:
        finished, steps = divmod(self.last_epoch, self.total_size)
        position, peak = steps / self.total_size, self.step_ratio
        height = position / peak if position <= peak else (1 - position) / (1 - peak)
        height *= self.scale_fn(finished + 1 if self.scale_mode == "cycle" else self.last_epoch)
        groups = self.optimizer.param_groups
        for group, high, low in zip(groups, self.max_momentums, self.base_momentums, strict=False):
            if self.cycle_momentum:
                self._set_momentum(group, _linear(high, low, height))
        pairs = zip(self.base_lrs, self.max_lrs, strict=True)
        return [_linear(low, high, height) for low, high in pairs]

    def state_dict(self) -> dict[str, Any]:
        """Saves the attributes of a `scale_fn` that is an object, and nothing for a function."""
        attributes = attributes_of(self._scale_fn_custom)
        return self._state("optimizer", "_scale_fn_custom") | {"_scale_fn_custom": attributes}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state = dict(state_dict)
        restore_attributes(self._scale_fn_custom, state.pop("_scale_fn_custom"))
        super().load_state_dict(state)


class OneCycleLR(_CyclesMomentum):
    """Raises the rate to `max_lr` for the first `pct_start` of the steps, and then anneals it.

    It starts at `max_lr / div_factor`, and ends at that over `final_div_factor`. With
    `three_phase` it first falls back to the start as fast as it rose. Step it after every batch.

    >>> optimizer = flow.optim.SGD([flow.ones(1)])
    >>> schedule = flow.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=4, pct_start=0.5)
    >>> schedule.step()
    >>> schedule.get_last_lr(), optimizer.param_groups[0]["momentum"]
    ([1.0], 0.85)
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: PerGroup,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.85,
        max_momentum: PerGroup = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR: pass total_steps, or epochs and steps_per_epoch.")
            total_steps = _count(self, "epochs", epochs)
            total_steps *= _count(self, "steps_per_epoch", steps_per_epoch)
        self.total_steps = _count(self, "total_steps", total_steps)
        #: The step at which the rate is greatest, which may be a fraction.
        self._peak = fraction(self, "pct_start", pct_start, may_be_zero=True) * total_steps - 1
        self._curve = one_of(self, "anneal_strategy", anneal_strategy, _CURVES)
        self._is_three_phase, self.cycle_momentum = three_phase, cycle_momentum
        peaks = self._rates("max_lr", max_lr)
        starts = [peak / positive(self, "div_factor", div_factor) for peak in peaks]
        ends = [start / positive(self, "final_div_factor", final_div_factor) for start in starts]
        limits = self._momentum_limits(base_momentum, max_momentum) if cycle_momentum else {}
        if last_epoch == -1:
            self._write_to_groups({"initial_lr": starts, "max_lr": peaks, "min_lr": ends} | limits)
        super().__init__(optimizer, last_epoch)

    def _turning_points(self) -> list[tuple[float, str, str]]:
        """The steps that bound the phases, with the groups' keys for rate and momentum there."""
        back_down = [(2 * self._peak, "initial_lr", "max_momentum")] * self._is_three_phase
        return [
            (0, "initial_lr", "max_momentum"),
            (self._peak, "max_lr", "base_momentum"),
            *back_down,
            (self.total_steps - 1, "min_lr", "max_momentum"),
        ]

    def get_lr(self) -> list[float]:
        step, curve = self.last_epoch, _CURVES[self._curve]
        phases = list(itertools.pairwise(self._turning_points()))
        start, end = next((phase for phase in phases if step <= phase[1][0]), phases[-1])
        (first, old_lr, old_momentum), (last, new_lr, new_momentum) = start, end
        progress = (step - first) / (last - first) if last != first else 1.0
        groups = self.optimizer.param_groups[: len(self.base_lrs)]
        for group in groups if self.cycle_momentum else ():
            self._set_momentum(group, curve(group[old_momentum], group[new_momentum], progress))
        return [curve(group[old_lr], group[new_lr], progress) for group in groups]

    def step(self) -> None:
        if self.last_epoch >= self.total_steps:
            raise ValueError(
                f"OneCycleLR: tried to step {self.last_epoch + 1} times, but total_steps is "
                f"{self.total_steps}."
            )
        super().step()
