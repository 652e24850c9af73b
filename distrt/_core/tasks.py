"""Work on shards. All of it passes through here, which is what lets a graph record it."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from distrt._backends import Kernel
from distrt._core.launch import launch
from distrt._core.state import state
from distrt._transport.watchdog.status import user_line

if TYPE_CHECKING:
    from distrt._backends.context import KernelContext
    from distrt._core.autograd.tape import Leaf
    from distrt._core.dispatch.op import Op
    from distrt._core.random import Generator, GeneratorState, Key
    from distrt._core.tensor import Tensor
    from distrt._layout.dtypes import DType
    from distrt._layout.layout import Layout
    from distrt._layout.spec import Spec


class Effect(enum.Enum):
    #: Only its result matters. Under `mutation.update` that may be an operand, overwritten.
    NONE = enum.auto()
    #: It writes into its first argument.
    WRITE = enum.auto()
    #: Other ranks take part, or it may raise, so it runs even if nothing reads its result.
    ALWAYS = enum.auto()


@dataclass(slots=True)
class _Timing:
    #: Set at start-up if the job keeps a timeline. It takes the arguments of `timed`.
    wrap: Callable[[str, Kernel, str], Kernel] | None = None


timing = _Timing()


def timed(name: str, run: Kernel, category: str = "compute") -> Kernel:
    """`run` itself, unless the job keeps a timeline: then each call leaves a span there."""
    return run if timing.wrap is None else timing.wrap(name, run, category)


@dataclass(frozen=True, slots=True, eq=False)
class Task:
    name: str
    run: Kernel
    effect: Effect = Effect.NONE
    #: What `run` was built from, if it is an op's kernel.
    source: tuple[Op, KernelContext, Sequence[DType | None]] | None = None
    #: The spec of its result, if it is a cast or a copy.
    cast: Spec | None = None
    #: From where and to where, if it is a transfer. All ranks perform those, outsiders too.
    move: tuple[Layout, Layout] | None = None

    def __post_init__(self) -> None:
        # Transfers report themselves.
        if timing.wrap is not None and self.effect is not Effect.ALWAYS and self.move is None:
            object.__setattr__(self, "run", timed(self.name, self.run))


class GradientSink(Protocol):
    """Takes each leaf's gradient, in any sbp, as backward finishes it."""

    def add(self, leaf: Leaf, grad: Tensor) -> None: ...

    def finish(self) -> None: ...


class Recorder(GradientSink, Protocol):
    """What the core tells a graph while its `build` runs."""

    #: Set when the result depends on the shapes of other ranks' local tensors.
    depends_on_others: bool
    #: Whether it takes a leaf's gradient on another placement, to move all micro-batches' at once.
    moves_gradients: bool
    #: Whether the run that it watches is undone afterwards.
    undoes: bool
    #: The error for the first recorded transfer that the user did not ask for.
    refusal: str | None

    def perform(self, task: Task, arguments: Sequence[Any]) -> Any: ...

    def will_read(self, operands: Sequence[Any]) -> None: ...

    def will_write(self, tensor: Tensor) -> None: ...

    def has_written(self, tensor: Tensor) -> None: ...

    def next_key(self, generator: Generator, layout: Layout) -> Key: ...

    def set_key_state(self, generator: Generator, new: GeneratorState) -> None: ...

    def will_set_grad(self, leaf: Leaf, grad: Tensor | None) -> None: ...

    def weigh(self, seed: Tensor) -> Tensor:
        """The gradient that starts a backward pass, times the loss scale and the batch's share."""


def perform(task: Task, *arguments: Any) -> Any:
    recorder = state.recorder
    return launch(task.run, *arguments) if recorder is None else recorder.perform(task, arguments)


_READ_OUTSIDE = (
    "Do this outside build, on what the graph returns. Branches on values and shapes that depend "
    "on them need eager mode."
)


def refuse_while_recording(
    op: str, reason: str = "reads a tensor's values", remedy: str = _READ_OUTSIDE
) -> None:
    """For what a replay could not repeat."""
    if state.recorder is not None:
        place, code = user_line(sys._getframe())
        raise RuntimeError(
            f"{op} {reason}, which nn.Graph cannot record, at {place}: {code}\n{remedy}"
        )
