"""The events that a fake rank reports to the planner: allocations, kernels, copies and steps.

A real job has no listeners, so there the functions of this module do nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from distrt._backends.context import KernelContext
from distrt._layout.spec import Spec


class Allocation:
    """The memory that an array and its views would take."""

    __slots__ = ("device_type", "nbytes", "shape", "spec")

    def __init__(self, nbytes: int, device_type: str, shape: tuple[int, ...] = ()) -> None:
        self.nbytes = nbytes
        #: The shape of the array that it was allocated for, if known.
        self.shape = shape
        self.device_type = device_type
        #: The spec of the tensor whose shard it holds, if known.
        self.spec: Spec | None = None


class Listener:
    """Receives the events. Override the methods that you need; all but `released` may raise."""

    def allocated(self, allocation: Allocation) -> None:
        pass

    def released(self, allocation: Allocation) -> None:
        pass

    def ran(self, op: Any, ctx: KernelContext) -> None:
        """A kernel other than a view's has run, and its results have been allocated."""

    def copied(self, nbytes: int, source: str, target: str, count: int) -> None:
        """`count` casts or copies wrote `nbytes` in all, between devices of these types."""

    def guessed(self, note: str) -> None:
        """The program read a value that does not exist and got a placeholder. Called each time."""

    def stepped(self, optimizer: Any) -> None:
        """An optimizer's step has ended."""

    def exchange(self, value: Any) -> list[Any]:
        """Give `value` to the fake ranks of other placements, and return their values."""
        return []


listeners: list[Listener] = []

_step_depth = 0


def note_copy(nbytes: int, source: str, target: str, count: int = 1) -> None:
    for listener in listeners:
        listener.copied(nbytes, source, target, count)


def note_guess(note: str) -> None:
    for listener in listeners:
        listener.guessed(note)


def from_other_placements(value: Any) -> list[Any]:
    """The `value` of the fake ranks that are planned for other placements. Empty in a real job.

    The fake transport cannot supply these, since it assumes that all ranks are alike.
    """
    return [other for listener in listeners for other in listener.exchange(value)]


@contextlib.contextmanager
def stepping(optimizer: Any) -> Iterator[None]:
    """Wraps an optimizer's step and reports its end. Nested ones (`super().step()`) count once."""
    global _step_depth
    _step_depth += 1
    try:
        yield
    finally:
        _step_depth -= 1
    if not _step_depth:
        for listener in listeners:
            listener.stepped(optimizer)
