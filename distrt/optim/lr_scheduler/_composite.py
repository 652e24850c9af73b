"""Schedulers that run other schedulers, in turn or together."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

from distrt.optim._optimizer import Optimizer
from distrt.optim.lr_scheduler._base import (
    LRScheduler,
)


class _Composite(LRScheduler):
    def _adopt(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler]) -> None:
        name = type(self).__name__
        for scheduler in schedulers:
            if scheduler.optimizer is not optimizer:
                raise ValueError(f"{name}: all the schedulers must belong to this optimizer.")
            if scheduler._needs_metric:
                raise ValueError(
                    f"{name}: {type(scheduler).__name__} needs a metric. Call its step yourself."
                )
        self._schedulers = list(schedulers)

    def state_dict(self) -> dict[str, Any]:
        states = [scheduler.state_dict() for scheduler in self._schedulers]
        return self._state("optimizer", "_schedulers") | {"_schedulers": states}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state = dict(state_dict)
        for scheduler, saved in list(zip(self._schedulers, state.pop("_schedulers"), strict=True)):
            scheduler.load_state_dict(saved)
        super().load_state_dict(state)


class SequentialLR(_Composite):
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
        self._adopt(optimizer, schedulers)
        if len(milestones) != len(schedulers) - 1 or sorted(milestones) != list(milestones):
            raise ValueError(
                f"SequentialLR: {len(schedulers)} schedulers need {len(schedulers) - 1} "
                f"milestones in rising order, not {milestones}."
            )
        self._milestones = list(milestones)
        super().__init__(optimizer)
        for _ in range(last_epoch + 1):
            self.step()

    def step(self) -> None:
        self._refuse_in_graph()
        self.last_epoch += 1
        phase = self._schedulers[bisect.bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch == 0:
            self._set(self.base_lrs)
            phase._start()
        elif self.last_epoch in self._milestones:
            phase._restart()
        else:
            phase.step()
        self._last_lr = phase.get_last_lr()


class ChainedScheduler(_Composite):
    """Steps all of `schedulers` at each step, so that their factors multiply.

    >>> from distrt.optim.lr_scheduler import ChainedScheduler, ConstantLR, ExponentialLR
    >>> optimizer = flow.optim.SGD([flow.ones(1)], lr=1.0)
    >>> schedule = ChainedScheduler([ConstantLR(optimizer, 0.5), ExponentialLR(optimizer, 0.5)])
    >>> schedule.step()
    >>> schedule.get_last_lr()
    [0.25]
    """

    def __init__(
        self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None
    ) -> None:
        if not schedulers:
            raise ValueError("ChainedScheduler: expected at least one scheduler.")
        # The schedulers have made their step 0, which `LRScheduler.__init__` would repeat.
        self._attach(schedulers[0].optimizer if optimizer is None else optimizer)
        self._adopt(self.optimizer, schedulers)
        self.base_lrs = list(schedulers[0].base_lrs)
        self._last_lr = self._current()

    def step(self) -> None:
        for scheduler in self._schedulers:
            scheduler.step()
        self._last_lr = self._current()

    def _start(self) -> None:
        for scheduler in self._schedulers:
            scheduler._start()
        self._last_lr = self._current()
