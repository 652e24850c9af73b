"""Schedules that follow a fixed curve by scaling the optimizer's current rate."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from distrt.optim._optimizer import Optimizer
from distrt.optim.lr_scheduler._base import (
    LRScheduler,
    fraction,
    positive,
)


class _ByFactor(LRScheduler):
    def _factor(self, epoch: int) -> float:
        """What the rate is multiplied by on reaching `epoch`."""
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        # The rates of a resumed optimizer already include the step that construction makes.
        is_resuming = self._step_count == 1 and self.last_epoch > 0
        factor = 1.0 if is_resuming else self._factor(self.last_epoch)
        return [rate * factor for rate in self._current()]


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
        self.step_size = positive(self, "step_size", step_size)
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
        self.start_factor = fraction(self, "start_factor", start_factor)
        self.end_factor = fraction(self, "end_factor", end_factor, may_be_zero=True)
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
        self.factor = fraction(self, "factor", factor, may_be_zero=True)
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


class PolynomialLR(_ByFactor):
    """Scales the rate by `(1 - step / total_iters) ** power`, until that is 0.

    >>> schedule = flow.optim.lr_scheduler.PolynomialLR(flow.optim.SGD([flow.ones(1)], 1.0), 2, 2)
    >>> schedule.step()
    >>> schedule.get_last_lr()
    [0.25]
    """

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self.total_iters = total_iters
        self.power = power
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        left = self.total_iters - epoch
        return math.pow(left / (left + 1), self.power) if epoch and left >= 0 else 1.0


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
        self.T_max = positive(self, "T_max", T_max)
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
