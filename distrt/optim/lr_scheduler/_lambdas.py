"""Schedules that a function of the user's defines."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distrt.optim._optimizer import Optimizer
from distrt.optim.lr_scheduler._base import (
    LRScheduler,
    attributes_of,
    per_group,
    restore_attributes,
)


class _ByLambdas(LRScheduler):
    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        self.lr_lambdas: list[Callable[[int], float]] = per_group(self, "functions", lr_lambda)
        if not all(map(callable, self.lr_lambdas)):
            raise TypeError(
                f"{type(self).__name__}: lr_lambda must be a function or a list of functions, not "
                f"{lr_lambda!r}."
            )
        super().__init__(optimizer, last_epoch)

    def _scaled(self, rates: Sequence[float]) -> list[float]:
        pairs = zip(rates, self.lr_lambdas, strict=False)
        return [rate * function(self.last_epoch) for rate, function in pairs]

    def state_dict(self) -> dict[str, Any]:
        """Saves the attributes of lambdas that are objects, and nothing for plain functions."""
        attributes = list(map(attributes_of, self.lr_lambdas))
        return self._state("optimizer", "lr_lambdas") | {"lr_lambdas": attributes}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state = dict(state_dict)
        for function, saved in list(zip(self.lr_lambdas, state.pop("lr_lambdas"), strict=True)):
            restore_attributes(function, saved)
        super().load_state_dict(state)


class LambdaLR(_ByLambdas):
    """Sets the rate to the initial one times `lr_lambda(step)`. A list has a function per group.

    >>> optimizer = flow.optim.SGD([flow.ones(1)], lr=1.0)
    >>> flow.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 4).get_last_lr()
    [0.25]
    """

    def get_lr(self) -> list[float]:
        return self._scaled(self.base_lrs)


class MultiplicativeLR(_ByLambdas):
    """Multiplies the rate by `lr_lambda(step)` at every step. A list has a function per group.

    >>> optimizer = flow.optim.SGD([flow.ones(1)], lr=1.0)
    >>> schedule = flow.optim.lr_scheduler.MultiplicativeLR(optimizer, lambda step: 0.5)
    >>> schedule.step()
    >>> schedule.get_last_lr()
    [0.5]
    """

    def get_lr(self) -> list[float]:
        return self._current() if self._step_count == 1 else self._scaled(self._current())

    def _restart(self) -> None:
        # As in PyTorch, it goes on from the rate that the previous scheduler left.
        self.last_epoch = -1
        self.step()
