"""The per-thread state that ops run under: grad mode, autocast, the executor and so on.

Code reads the fields of `state` directly, and changes them for a block with `override`.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from distrt._core.executor import EAGER, Executor, GradientSink
from distrt._layout.dtypes import DType
from distrt._layout.layout import Layout

if TYPE_CHECKING:
    from distrt._core.dispatch.autocast import CachedCast
    from distrt._core.distributed.ddp_reducer import Averagings
    from distrt._core.distributed.lineages import LineageTrace
    from distrt._core.random import Generator, Key
    from distrt._core.tensor import Tensor
    from distrt._core.trace.origins import Origin
    from distrt._layout.spec import Spec

#: The low-precision dtype of each device type that autocast is on for, sorted by type.
Scope = tuple[tuple[str, DType], ...]


class _State(threading.local):
    def __init__(self) -> None:
        self.grad_enabled = True
        self.autocast: Scope = ()
        #: Casts of weights, while an autocast scope with caching is open.
        self.cast_cache: dict[tuple[int, DType], CachedCast] | None = None
        #: Where creation ops put their results inside `global_mode`.
        self.default_layout: Layout | None = None
        #: Whether bounds checks only record their errors, which the ranks share and raise later.
        self.defers_checks = False
        #: Supplies the keys of random draws in place of the generators, so that recomputation can
        #: record and repeat them.
        self.key_source: Callable[[Generator, Layout], Key] | None = None
        #: Whether backward is running a forward pass again, which must not count as a new batch.
        self.is_recomputing = False
        #: Identifies the present run of a function that backward runs again, inside one.
        self.recomputed_run: int | None = None
        #: Whether a transfer that the user did not ask for is an error.
        self.forbids_implicit = False
        #: Whether a backward pass, or the reduction of its gradients, is running.
        self.in_backward = False
        #: The origin that `origins.with_origin` passes down to the transfers inside.
        self.origin: Origin | None = None
        #: Takes leaves' gradients in place of `.grad`, inside `engine.gradients_to`.
        self.gradient_sink: GradientSink | None = None
        #: The DDP reductions of the outermost backward pass that fills in `.grad`.
        self.ddp_averagings: Averagings | None = None
        #: The open `with` blocks of `modes.Mode` objects, the innermost last.
        self.entered_modes: list[override] = []
        #: While set, collects each mean loss that divides by a tensor, with that count.
        self.counted_means: list[tuple[Tensor, Tensor]] | None = None
        #: While set, collects the specs of the global tensors that `to_local` is called on.
        self.made_local: set[Spec] | None = None
        #: Runs the tasks. A graph replaces it with a recorder while `build` runs.
        self.executor: Executor = EAGER
        #: Set while a graph on several ranks records its optimizers' step.
        self.lineage_trace: LineageTrace | None = None


state = _State()


class override:
    """Sets fields of `state` for the length of a `with` block."""

    __slots__ = ("_previous", "_values")

    def __init__(self, **values: Any) -> None:
        self._values = values

    def __enter__(self) -> None:
        fields = state.__dict__
        self._previous = {name: fields[name] for name in self._values}
        fields.update(self._values)

    def __exit__(self, *exception: object) -> None:
        state.__dict__.update(self._previous)
