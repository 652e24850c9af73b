"""What a fake rank tells those who watch it."""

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
        #: Of the array that it was made for, where that is known.
        self.shape = shape
        self.device_type = device_type
        #: Of the tensor whose shard it is, where that is known.
        self.spec: Spec | None = None


class Listener:
    """Override what you want to hear of. Any method but `released` may raise."""

    def allocated(self, allocation: Allocation) -> None:
        pass

    def released(self, allocation: Allocation) -> None:
        pass

    def ran(self, op: Any, ctx: KernelContext) -> None:
        """An op's kernel, other than a view's. Its results have been allocated."""

    def copied(self, nbytes: int, source: str, target: str) -> None:
        """A cast or a copy that wrote `nbytes`, between devices of these types."""

    def guessed(self, note: str) -> None:
        """A placeholder stood in for values that the program needed. Called every time."""

    def stepped(self, optimizer: Any) -> None:
        """An optimizer's step has ended."""

    def exchange(self, value: Any) -> list[Any]:
        """What ranks of other placements have in place of `value`, as far as that is known."""
        return []


listeners: list[Listener] = []

_step_depth = 0


def note_copy(nbytes: int, source: str, target: str) -> None:
    for listener in listeners:
        listener.copied(nbytes, source, target)


def note_guess(note: str) -> None:
    for listener in listeners:
        listener.guessed(note)


def from_other_placements(value: Any) -> list[Any]:
    """For what a fake rank cannot tell from its own part. Nothing in a real job."""
    return [other for listener in listeners for other in listener.exchange(value)]


@contextlib.contextmanager
def stepping(optimizer: Any) -> Iterator[None]:
    """Around an optimizer's step. One inside another's, as `super().step()` is, does not count."""
    global _step_depth
    _step_depth += 1
    try:
        yield
    finally:
        _step_depth -= 1
    if not _step_depth:
        for listener in listeners:
            listener.stepped(optimizer)
