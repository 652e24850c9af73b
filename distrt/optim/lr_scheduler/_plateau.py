"""The schedule that follows a metric instead of the step count."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import SupportsFloat

from distrt.optim._optimizer import Optimizer
from distrt.optim.lr_scheduler._base import (
    LRScheduler,
    one_of,
    per_group,
)


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` when a metric has not improved for over `patience` steps.

    The metric must be the same on all ranks, as a global tensor is. Under DDP, average it first.

    >>> optimizer = flow.optim.SGD([flow.ones(1)], lr=1.0)
    >>> schedule = flow.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
    >>> for loss in (3.0, 3.0, 3.5):
    ...     schedule.step(loss)
    >>> schedule.get_last_lr()
    [0.1]
    """

    _needs_metric = True

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        self._attach(optimizer)
        if not 0 <= factor < 1:
            raise ValueError(
                f"ReduceLROnPlateau: factor must be at least 0 and below 1, not {factor}."
            )
        self.mode = one_of(self, "mode", mode, ("min", "max"))
        self.threshold_mode = one_of(self, "threshold_mode", threshold_mode, ("rel", "abs"))
        self.factor, self.patience, self.threshold = factor, patience, threshold
        self.cooldown, self.eps = cooldown, eps
        self.min_lrs: list[float] = per_group(self, "values of min_lr", min_lr)
        #: The least rate of groups that are added later.
        self.default_min_lr = None if isinstance(min_lr, Iterable) else min_lr
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0
        self._last_lr = self._current()

    @property
    def in_cooldown(self) -> bool:
        return self.cooldown_counter > 0

    def step(self, metrics: SupportsFloat) -> None:  # type: ignore[override]
        """Note the latest metric. All ranks call this if it is a global tensor."""
        self._refuse_in_graph()
        metric, rates, floors = float(metrics), self._current(), self._floors()
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if self._improves(metric):
            self.best, self.num_bad_epochs = metric, 0
        if self.in_cooldown:
            self.cooldown_counter -= 1
            self.num_bad_epochs = 0
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            rates = list(map(self._reduced, rates, floors))
        self._set(rates)

    def _floors(self) -> list[float]:
        added = len(self.optimizer.param_groups) - len(self.min_lrs)
        if self.default_min_lr is not None:
            return self.min_lrs + [self.default_min_lr] * added
        return per_group(self, "values in min_lrs", self.min_lrs)

    def _improves(self, metric: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return metric < bar if self.mode == "min" else metric > bar

    def _reduced(self, rate: float, floor: float) -> float:
        lower = max(rate * self.factor, floor)
        return lower if rate - lower > self.eps else rate
