"""Learning rate schedules. Call a scheduler's `step` after the optimizer's.

All but `LambdaLR` modify the optimizer's current rate, so several can act on one optimizer.
"""

from __future__ import annotations

import bisect
import copy
import math
import types
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from distrt._core.tensor import Tensor
from distrt.optim._optimizer import Optimizer

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "SequentialLR",
    "StepLR",
]


class LRScheduler:
    """The base class. A subclass defines `get_lr`: each group's rate at the step `last_epoch`.

    >>> class Harmonic(flow.optim.lr_scheduler.LRScheduler):
    ...     def get_lr(self):
    ...         return [lr / (self.last_epoch + 1) for lr in self.base_lrs]
    >>> schedule = Harmonic(flow.optim.SGD([flow.ones(1)], lr=1.0))
    >>> schedule.step()
    >>> schedule.get_last_lr()
    [0.5]
    """

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        name = type(self).__name__
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{name}: {type(optimizer).__name__} is not an Optimizer.")
        for group in optimizer.param_groups:
            if last_epoch != -1 and "initial_lr" not in group:
                raise KeyError(
                    f'{name}: resuming from last_epoch needs "initial_lr" in every parameter '
                    "group. Load the optimizer's state dict first."
                )
            group.setdefault("initial_lr", float(group["lr"]))
        self.optimizer = optimizer
        self.base_lrs: list[float] = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._step_count = 0
        self.step()

    def get_lr(self) -> list[float]:
        raise NotImplementedError(f'{type(self).__name__} does not define "get_lr".')

    def get_last_lr(self) -> list[float]:
        """The rates that the last `step` set."""
        return self._last_lr

    def step(self) -> None:
        self._step_count += 1
        self.last_epoch += 1
        self._set(self.get_lr())

    def _current(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _set(self, rates: Iterable[float]) -> None:
        # Groups that were added after the scheduler have no base rate, and may be left out.
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate
        self._last_lr = self._current()

    def _restart(self) -> None:
        """Go to step 0, from the base rates."""
        self._set(self.base_lrs)
        self.last_epoch, self._step_count = -1, 0
        self.step()

    def _state(self, *left_out: str) -> dict[str, Any]:
        return copy.deepcopy({k: v for k, v in vars(self).items() if k not in left_out})

    def state_dict(self) -> dict[str, Any]:
        """Everything but the optimizer, whose own state dict has the current rates."""
        return self._state("optimizer")

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        vars(self).update(copy.deepcopy(dict(state_dict)))


class _ByFactor(LRScheduler):
    def _factor(self, epoch: int) -> float:
        """What the rate is multiplied by on reaching `epoch`."""
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        # The rates of a resumed optimizer already include the step that construction makes.
        is_resuming = self._step_count == 1 and self.last_epoch > 0
        factor = 1.0 if is_resuming else self._factor(self.last_epoch)
        return [rate * factor for rate in self._current()]


def _positive(scheduler: LRScheduler, name: str, value: int) -> int:
    if value <= 0:
        raise ValueError(f"{type(scheduler).__name__}: {name} must be positive, not {value}.")
    return value


def _fraction(scheduler: LRScheduler, name: str, value: float, may_be_zero: bool = False) -> float:
    if not 0 <= value <= 1 or (value == 0 and not may_be_zero):
        least = "at least" if may_be_zero else "above"
        raise ValueError(
            f"{type(scheduler).__name__}: {name} must be {least} 0 and at most 1, not {value}."
        )
    return value


class StepLR(_ByFactor):
    """Multiplies the rate by `gamma` every `step_size` steps.

    >>> schedule = flow.optim.lr_scheduler.StepLR(flow.optim.SGD([flow.ones(1)], lr=1.0), 1, 0.5)
    >>> schedule.step()
    >>> schedule.get_last_lr()
    [0.5]
    """

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size = _positive(self, "step_size", step_size)
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma if epoch and epoch % self.step_size == 0 else 1.0


class MultiStepLR(_ByFactor):
    """Multiplies the rate by `gamma` at each of the steps `milestones`.

    >>> schedule = flow.optim.lr_scheduler.MultiStepLR(flow.optim.SGD([flow.ones(1)], lr=1.0), [1])
    >>> schedule.step()
    >>> schedule.get_last_lr()
    [0.1]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones = sorted(map(int, milestones))
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma ** Counter(self.milestones)[epoch]


class ExponentialLR(_ByFactor):
    """Multiplies the rate by `gamma` at every step.

    >>> schedule = flow.optim.lr_scheduler.ExponentialLR(flow.optim.SGD([flow.ones(1)], 1.0), 0.5)
    >>> schedule.step()
    >>> schedule.get_last_lr()
    [0.5]
    """

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma if epoch else 1.0


class LinearLR(_ByFactor):
    """Scales the rate by a factor that goes linearly from `start_factor` to `end_factor`.

    >>> schedule = flow.optim.lr_scheduler.LinearLR(flow.optim.SGD([flow.ones(1)], lr=1.0), 0.5)
    >>> schedule.step()
    >>> schedule.get_last_lr()
    [0.6]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.start_factor = _fraction(self, "start_factor", start_factor)
        self.end_factor = _fraction(self, "end_factor", end_factor, may_be_zero=True)
        self.total_iters = total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        if epoch == 0 or epoch > self.total_iters:
            return self.start_factor if epoch == 0 else 1.0
        slope = (self.end_factor - self.start_factor) / self.total_iters
        return max(self.start_factor + slope * epoch, 0) / (self.start_factor + slope * (epoch - 1))


class ConstantLR(_ByFactor):
    """Scales the rate by `factor` for the first `total_iters` steps.

    >>> optimizer = flow.optim.SGD([flow.ones(1)], lr=1.0)
    >>> flow.optim.lr_scheduler.ConstantLR(optimizer, 0.5).get_last_lr()
    [0.5]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.factor = _fraction(self, "factor", factor, may_be_zero=True)
        self.total_iters = total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        # Multiplying cannot restore a rate of 0.
        if self.factor == 0 and self.last_epoch == self.total_iters > 0:
            return list(self.base_lrs)
        return super().get_lr()

    def _factor(self, epoch: int) -> float:
        if epoch == 0:
            return self.factor
        return 1 / self.factor if epoch == self.total_iters else 1.0


class CosineAnnealingLR(LRScheduler):
    """Takes the rate down to `eta_min` along half a cosine wave of `T_max` steps, and up again.

    >>> optimizer = flow.optim.SGD([flow.ones(1)], lr=1.0)
    >>> schedule = flow.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=2)
    >>> schedule.step()
    >>> schedule.get_last_lr()
    [0.5]
    """

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_max = _positive(self, "T_max", T_max)
        self.eta_min = eta_min
        super().__init__(optimizer, last_epoch)

    def _height(self, epoch: int) -> float:
        return (1 + math.cos(math.pi * epoch / self.T_max)) / 2

    def get_lr(self) -> list[float]:
        epoch, floor = self.last_epoch, self.eta_min
        if self._step_count == 1:
            return self._current()
        height = self._height(epoch)
        if (epoch - 1) % (2 * self.T_max) == self.T_max:
            # At the bottom of the wave there is no height left to scale.
            pairs = zip(self._current(), self.base_lrs, strict=False)
            return [rate + (base - floor) * height for rate, base in pairs]
        ratio = height / self._height(epoch - 1)
        return [floor + (rate - floor) * ratio for rate in self._current()]


class LambdaLR(LRScheduler):
    """Sets the rate to the initial one times `lr_lambda(step)`. A list has a function per group.

    >>> optimizer = flow.optim.SGD([flow.ones(1)], lr=1.0)
    >>> flow.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 4).get_last_lr()
    [0.25]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        count = len(optimizer.param_groups)
        self.lr_lambdas = [lr_lambda] * count if callable(lr_lambda) else list(lr_lambda)
        if len(self.lr_lambdas) != count:
            raise ValueError(
                f"LambdaLR: got {len(self.lr_lambdas)} functions for {count} parameter groups."
            )
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [base * function(self.last_epoch) for base, function in pairs]

    def state_dict(self) -> dict[str, Any]:
        """Saves the attributes of lambdas that are objects, and nothing for plain functions."""
        attributes = [
            None if isinstance(f, types.FunctionType | types.MethodType) else dict(vars(f))
            for f in self.lr_lambdas
        ]
        return self._state("optimizer", "lr_lambdas") | {"lr_lambdas": attributes}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state = dict(state_dict)
        for function, attributes in list(
            zip(self.lr_lambdas, state.pop("lr_lambdas"), strict=True)
        ):
            if attributes is not None:
                vars(function).update(attributes)
        super().load_state_dict(state)


class SequentialLR(LRScheduler):
    """Runs `schedulers` in turn. At each milestone the next one starts, from the initial rate.

    >>> from distrt.optim.lr_scheduler import ConstantLR, ExponentialLR, SequentialLR
    >>> optimizer = flow.optim.SGD([flow.ones(1)], lr=1.0)
    >>> phases = [ConstantLR(optimizer, 0.25), ExponentialLR(optimizer, 0.5)]
    >>> schedule = SequentialLR(optimizer, phases, milestones=[1])
    >>> for _ in range(3):
    ...     print(schedule.get_last_lr())
    ...     schedule.step()
    [0.25]
    [1.0]
    [0.5]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        if any(scheduler.optimizer is not optimizer for scheduler in schedulers):
            raise ValueError("SequentialLR: all the schedulers must belong to this optimizer.")
        if len(milestones) != len(schedulers) - 1 or sorted(milestones) != list(milestones):
            raise ValueError(
                f"SequentialLR: {len(schedulers)} schedulers need {len(schedulers) - 1} "
                f"milestones in rising order, not {milestones}."
            )
        self._schedulers = list(schedulers)
        self._milestones = list(milestones)
        super().__init__(optimizer)
        for _ in range(last_epoch + 1):
            self.step()

    def step(self) -> None:
        self.last_epoch += 1
        phase = self._schedulers[bisect.bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch == 0 or self.last_epoch in self._milestones:
            phase._restart()
        else:
            phase.step()
        self._last_lr = phase.get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        phases = [scheduler.state_dict() for scheduler in self._schedulers]
        return self._state("optimizer", "_schedulers") | {"_schedulers": phases}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state = dict(state_dict)
        for scheduler, saved in list(zip(self._schedulers, state.pop("_schedulers"), strict=True)):
            scheduler.load_state_dict(saved)
        super().load_state_dict(state)


#: The name under which many PyTorch programs subclass it.
_LRScheduler = LRScheduler
