"""The interface through which a graph records eager code.

Code that runs a `Task`, reads or writes a shard, draws a random key or starts a backward pass tells
`state.executor`. The default executor runs each task at once and ignores the notifications. While
a graph records, the executor is a `Recorder` (`_graph/record/recorder.py`) instead. Inside a custom
op's function it is an `Isolation` (`_ops/custom/isolation.py`), which checks what that does.

Callers use the methods and flags below, and do not ask which executor they have. The exception is
the path of a cached op, in `_core/dispatch`, which inlines `EAGER`'s methods to save the calls.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from distrt._core.launch import quiet_context

if TYPE_CHECKING:
    from distrt._backends import Array
    from distrt._core.autograd.tape import Edge, Leaf
    from distrt._core.random import Generator, GeneratorState, Key
    from distrt._core.tasks import Task
    from distrt._core.tensor import Tensor
    from distrt._core.tensor.storage import Memory
    from distrt._layout.layout import Layout


class GradientSink(Protocol):
    """Takes each leaf's gradient, in any sbp, as backward finishes it."""

    def add(self, leaf: Leaf, grad: Tensor) -> None: ...

    def finish(self) -> None: ...


class Executor:
    """Runs tasks eagerly. A subclass overrides the methods in order to record them."""

    #: Whether code may compute on shards without a `Task`, or reuse a cached result.
    allows_shortcuts = True
    #: Whether a tensor may get new memory. A replay refers to the memory that was recorded.
    allows_rebinding = True
    #: Whether this run's effects will be undone, as those of a graph's `build` are.
    is_dry_run = False
    #: Whether `gradient_sink` accepts a gradient on another placement than its leaf's.
    moves_gradients = False
    #: The memory that a replay writes. It is complete once the recording has ended.
    written_memory: Container[Memory] = frozenset()

    # Tasks and shards

    def perform(self, task: Task, arguments: Sequence[Any]) -> Any:
        """Run `task` on shards and numbers, and return its result."""
        return quiet_context().run(task.run, *arguments)

    def will_read(self, operands: Sequence[Any]) -> None:
        """Called before tensors' shards are read. Operands that are not tensors are ignored."""

    def will_write(self, tensors: Sequence[Tensor]) -> None:
        """Called before the tasks that write to `tensors` in place."""

    def has_written(self, tensors: Sequence[Tensor]) -> None:
        """Called after those tasks."""

    def constant(self, array: Array) -> Array:
        """Return a host array's current values, in a form that a task may keep referring to."""
        return array

    def check_recordable(self, op: str, reason: str, remedy: str) -> None:
        """Called before work that a replay could not repeat. A recorder raises here."""

    def has_computed(self, shard: Array) -> bool:
        """Whether `shard` is part of a run being recorded, so that each replay has another."""
        return False

    # Communication

    def will_exchange_shapes(self) -> None:
        """Called when a result depends on the shapes of other ranks' local tensors."""

    def will_transfer_implicitly(self, message: Callable[[], str]) -> None:
        """Called for a transfer that would raise `message()` if implicit ones were forbidden."""

    # Random numbers

    def next_key(self, generator: Generator, layout: Layout) -> Key:
        """Advance `generator` by one draw, and return the key for that draw."""
        return generator._next_key(layout)

    def set_generator_state(self, generator: Generator, new: GeneratorState) -> None:
        generator._state = new
        generator._restarts += 1

    # Backward

    def gradient_sink(self) -> GradientSink | None:
        """Return where a backward pass sends the leaves' gradients, or None for their `.grad`."""
        return None

    def scale_seeds(self, seeds: Sequence[tuple[Edge, Tensor]]) -> Sequence[tuple[Edge, Tensor]]:
        """Apply the loss scale and the micro-batch's weight to a backward pass's seeds."""
        return seeds

    def will_set_grad(self, leaf: Leaf, grad: Tensor | None) -> None:
        """Called before the user assigns to a leaf's `.grad`."""


EAGER = Executor()
