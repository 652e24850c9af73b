"""Counts a script's training steps, and stops it after the last one that is wanted."""

from __future__ import annotations

from collections.abc import Callable

from distrt._core.optimizers import OptimizerBase
from distrt._core.tensor import Tensor
from distrt._verification.records import StepEnd

#: An optimizer that rarely steps is waited for until another has taken this many times the steps.
_PATIENCE = 5
#: Up to this many steps that a gradient scaler skips are made up for.
_MOST_SKIPPED = 32


class Steps:
    """A step ends when every optimizer has stepped.

    In a script without an optimizer, it ends with the first forward op after the script has
    written to a leaf that has got a gradient. `ended` is told of each step's end, and whether the
    step is the last.
    """

    def __init__(self, wanted: int, ended: Callable[[StepEnd, bool], None]) -> None:
        #: The number of the step that is under way, from 1.
        self.current = 1
        self._wanted, self._ended = wanted, ended
        self._counts: dict[OptimizerBase, int] = {}
        self._has_gradients = self._has_updated = False
        self._skipped: set[int] = set()

    def add_optimizer(self, optimizer: OptimizerBase) -> None:
        self._counts.setdefault(optimizer, 0)

    def optimizer_stepped(self, optimizer: OptimizerBase) -> None:
        self._counts[optimizer] = self._counts.get(optimizer, 0) + 1
        fewest, most = min(self._counts.values()), max(self._counts.values())
        if (finished := max(fewest, most - 1)) >= self.current:
            wanted = self._wanted + min(len(self._skipped), _MOST_SKIPPED)
            self._end(fewest >= wanted or finished >= _PATIENCE * wanted)

    def scaler_will_step(self, optimizer: OptimizerBase, overflowed: Tensor) -> None:
        if overflowed.item():
            self._skipped.add(self.current)
            self.optimizer_stepped(optimizer)

    def gradient_computed(self) -> None:
        self._has_gradients = True

    def leaf_written(self) -> None:
        self._has_updated = self._has_gradients and not self._counts

    def forward_op_ran(self) -> None:
        if self._has_updated:
            self._has_gradients = self._has_updated = False
            self._end(self.current >= self._wanted)

    def _end(self, is_last: bool) -> None:
        end = StepEnd(self.current, self.current in self._skipped)
        self.current += 1
        self._ended(end, is_last)
