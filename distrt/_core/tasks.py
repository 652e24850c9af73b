"""`Task`, the unit of work on shards: a kernel call, a copy or a transfer.

Every task is run by the current `Executor`, which is how a graph can record all of them.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from distrt._backends import Kernel
from distrt._core.state import state

if TYPE_CHECKING:
    from distrt._backends.context import KernelContext
    from distrt._core.dispatch.op import Op
    from distrt._layout.dtypes import DType
    from distrt._layout.layout import Layout
    from distrt._layout.spec import Spec


class Effect(enum.Enum):
    """A task's side effects, which decide whether a graph may drop or move it."""

    #: Only the result matters. Under `mutation.update` the result may be an overwritten operand.
    NONE = enum.auto()
    #: The task writes into its first argument.
    WRITE = enum.auto()
    #: The task communicates or may raise, so it runs even if nothing reads its result.
    ALWAYS = enum.auto()


@dataclass(slots=True)
class _Timing:
    #: Set at start-up if the job keeps a timeline. It takes the arguments of `timed`.
    wrap: Callable[[str, Kernel, str], Kernel] | None = None


timing = _Timing()


@dataclass(slots=True)
class _Replacement:
    #: Set in a perturbed run of `distrt verify`. It returns a task's new kernel, or None.
    kernel_for: Callable[[Task], Kernel | None] | None = None


replacement = _Replacement()


def timed(name: str, run: Kernel, category: str = "compute") -> Kernel:
    """Wrap `run` so that each call adds a span to the job's timeline, if there is one."""
    return run if timing.wrap is None else timing.wrap(name, run, category)


@dataclass(frozen=True, slots=True, eq=False)
class Task:
    """A function of shards and numbers, with what a graph's passes need to know about it."""

    name: str
    run: Kernel
    effect: Effect = Effect.NONE
    #: What `run` was built from, if it is an op's kernel.
    source: tuple[Op, KernelContext, Sequence[DType | None]] | None = None
    #: The spec of its result, if it is a cast or a copy.
    cast: Spec | None = None
    #: The source and target layouts, if it is a transfer. Every rank performs a transfer's task,
    #: even one that is in neither placement.
    move: tuple[Layout, Layout] | None = None
    #: Whether it changes a layout without a transfer: it slices the shard, or changes its device.
    is_local_move: bool = False

    def __post_init__(self) -> None:
        if replacement.kernel_for is not None and (run := replacement.kernel_for(self)):
            # A graph must neither fuse nor capture it in place of the op's own kernel.
            for name, value in ("run", run), ("source", None), ("effect", Effect.ALWAYS):
                object.__setattr__(self, name, value)
        # Transfers add their own spans to the timeline.
        may_transfer = self.effect is Effect.ALWAYS and self.source is None
        if timing.wrap is not None and not may_transfer and self.move is None:
            object.__setattr__(self, "run", timed(self.name, self.run))


def perform(task: Task, *arguments: Any) -> Any:
    """Run `task` on shards and numbers, through the current executor."""
    return state.executor.perform(task, arguments)


_READ_OUTSIDE = (
    "Do this outside build, on what the graph returns. Branches on values and shapes that depend "
    "on them need eager mode."
)


def refuse_while_recording(
    op: str, reason: str = "reads a tensor's values", remedy: str = _READ_OUTSIDE
) -> None:
    """Raise if a graph is recording, because a replay could not repeat what `op` does."""
    state.executor.check_recordable(op, reason, remedy)
