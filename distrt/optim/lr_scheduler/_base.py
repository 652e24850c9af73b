"""The base class of the schedulers, and the checks of their arguments."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar, cast

from distrt._core.tasks import refuse_while_recording
from distrt._core.tensor import Tensor
from distrt.optim._optimizer import Optimizer

T = TypeVar("T")
Number = TypeVar("Number", int, float)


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

    #: Whether `step` takes a metric, so that only the user can call it.
    _needs_metric = False

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        name = type(self).__name__
        self._attach(optimizer)
        for group in optimizer.param_groups:
            if last_epoch != -1 and "initial_lr" not in group:
                raise KeyError(
                    f'{name}: resuming from last_epoch needs "initial_lr" in every parameter '
                    "group. Load the optimizer's state dict first."
                )
            group.setdefault("initial_lr", float(group["lr"]))
        self.base_lrs: list[float] = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._step_count = 0
        self.step()

    def _attach(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"{type(self).__name__}: {type(optimizer).__name__} is not an Optimizer."
            )
        self.optimizer = optimizer

    def get_lr(self) -> list[float]:
        raise NotImplementedError(f'{type(self).__name__} does not define "get_lr".')

    def get_last_lr(self) -> list[float]:
        """The rates that the last `step` set."""
        return self._last_lr

    def step(self) -> None:
        self._refuse_in_graph()
        self._step_count += 1
        self.last_epoch += 1
        self._set(self.get_lr())

    def _refuse_in_graph(self) -> None:
        refuse_while_recording(
            f"{type(self).__name__}.step",
            "changes the learning rate",
            "Call it outside build, or pass the scheduler to add_optimizer.",
        )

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

    def _start(self) -> None:
        """Go to step 0, from the current rates."""
        self.last_epoch, self._step_count = -1, 0
        self.step()

    def _restart(self) -> None:
        """Go to step 0 at a milestone of a `SequentialLR`, from the base rates."""
        self._set(self.base_lrs)
        self._start()

    def _state(self, *left_out: str) -> dict[str, Any]:
        return copy.deepcopy({k: v for k, v in vars(self).items() if k not in left_out})

    def state_dict(self) -> dict[str, Any]:
        """Everything but the optimizer, whose own state dict has the current rates."""
        return self._state("optimizer")

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        vars(self).update(copy.deepcopy(dict(state_dict)))


def positive(scheduler: LRScheduler, name: str, value: Number) -> Number:
    if value <= 0:
        raise ValueError(f"{type(scheduler).__name__}: {name} must be positive, not {value}.")
    return value


def fraction(scheduler: LRScheduler, name: str, value: float, may_be_zero: bool = False) -> float:
    if not 0 <= value <= 1 or (value == 0 and not may_be_zero):
        least = "at least" if may_be_zero else "above"
        raise ValueError(
            f"{type(scheduler).__name__}: {name} must be {least} 0 and at most 1, not {value}."
        )
    return value


def one_of(scheduler: LRScheduler, name: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise ValueError(
            f"{type(scheduler).__name__}: {name} must be one of {list(choices)}, not {value!r}."
        )
    return value


def per_group(scheduler: LRScheduler, name: str, value: T | Iterable[T]) -> list[T]:
    """An argument that is one value for all parameter groups, or a list with one for each."""
    count = len(scheduler.optimizer.param_groups)
    if isinstance(value, Tensor) or callable(value) or not isinstance(value, Iterable):
        return [cast(T, value)] * count
    values = list(value)
    if len(values) != count:
        raise ValueError(
            f"{type(scheduler).__name__}: got {len(values)} {name} for {count} parameter groups."
        )
    return values


def attributes_of(function: object) -> dict[str, Any] | None:
    """What a state dict holds of a user's function: its attributes, if it is a callable object."""
    if inspect.isroutine(function) or not hasattr(function, "__dict__"):
        return None
    return dict(vars(function))


def restore_attributes(function: object, attributes: Mapping[str, Any] | None) -> None:
    if attributes:
        vars(function).update(attributes)
