"""Observes a fake rank as a plan does, and also notes what each module's call costs and keeps."""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from distrt._backends.context import KernelContext
from distrt._backends.meta.events import Allocation
from distrt._backends.meta.values import block_of
from distrt._core.dispatch.autocast import casts_in_cache
from distrt._core.state import state
from distrt._core.tensor import pytree
from distrt._core.trace.events import Transfer
from distrt._layout.sbp import B
from distrt._layout.world import world
from distrt._planning import fake_world
from distrt._planning.observer import JobConfig, Observer
from distrt.auto._recomputation import Call, Integers
from distrt.auto._strategy import Strategy
from distrt.nn._forward_wrappers import wrapped
from distrt.nn._module import Module


class _Span(NamedTuple):
    """One call of a module. A moment is the number of allocations and releases before it."""

    name: str
    start: int
    end: int
    seconds: float
    inputs: set[Allocation]
    outputs: set[Allocation]


class Profiler(Observer):
    def __init__(self, job: JobConfig, strategy: Strategy, sample_dim: int) -> None:
        # The run ends before the observer has seen enough steps to stop it, and has one placement.
        super().__init__(job, stop=lambda: None, exchange=lambda value, ranks: [])
        mesh = strategy.placement
        self._device_type = mesh.type
        # A mesh axis that splits the samples, or that ZeRO shards along, also moves gradients.
        tensor_axes = [
            axis
            for axis, entry in enumerate(strategy.batch_sbp)
            if entry is B or (entry._dim != sample_dim and axis != strategy.zero_axis)
            if any(sbp[axis] is not B for sbp in strategy.sbp.values())
        ]
        self._tensor_group = set(mesh._ranks_along(tensor_axes, mesh._coordinates[world.rank]))
        #: The change in memory at each moment, and the moments of each allocation.
        self._changes: list[int] = []
        self._allocated_at: dict[Allocation, int] = {}
        self._released_in_backward_at: dict[Allocation, int] = {}
        self._released_early: set[Allocation] = set()
        self._used_casts: set[Allocation] = set()
        self._spans: list[_Span] = []
        self._first_moment = 0
        #: Within `profiling`, the times that no stage of ZeRO changes: that of the kernels, without
        #: copies, and that of the activations' transfers.
        self.compute_seconds = self.blocking_seconds = 0.0
        self._computed = self._blocked = 0.0

    def ran(self, op: Any, ctx: KernelContext) -> None:
        before = self._clock.computing
        super().ran(op, ctx)
        self._computed += self._clock.computing - before

    def _find_parameters(self) -> None:
        """The trial marks them itself, which is much quicker than searching."""

    def allocated(self, allocation: Allocation) -> None:
        super().allocated(allocation)
        if allocation.device_type == self._device_type:
            self._allocated_at[allocation] = len(self._changes)
            self._changes.append(allocation.nbytes)

    def released(self, allocation: Allocation) -> None:
        # The process had arrays before this run.
        if allocation in self._trackers[allocation.device_type].live:
            super().released(allocation)
        if allocation in self._allocated_at:
            if state.in_backward:
                self._released_in_backward_at[allocation] = len(self._changes)
            else:
                self._released_early.add(allocation)
            self._changes.append(-allocation.nbytes)

    def transferred(self, event: Transfer) -> None:
        super().transferred(event)
        if not event.in_background and self._tensor_group.issuperset(event.ranks):
            self._blocked += self._load(event, world.rank).seconds

    @contextlib.contextmanager
    def profiling(self, modules: Mapping[str, Module]) -> Iterator[None]:
        """The block has the forward and backward passes of the steady step."""
        self._first_moment = len(self._changes)
        self._computed = self._blocked = 0.0
        with contextlib.ExitStack() as stack:
            for name, module in modules.items():
                stack.enter_context(wrapped(module, functools.partial(self._call, name, module)))
            yield
        self.compute_seconds, self.blocking_seconds = self._computed, self._blocked

    def _call(
        self, name: str, module: Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        start, began = len(self._changes), self._computed + self._blocked
        result = forward(*args, **kwargs)
        if state.grad_enabled and not state.in_backward:
            seconds = self._computed + self._blocked - began
            inputs, outputs = _allocations((args, kwargs)), _allocations(result)
            self._spans.append(_Span(name, start, len(self._changes), seconds, inputs, outputs))
            # ZeRO casts a weight when it prefetches it, during some earlier module. Only
            # recomputing the module that uses the cast frees it, so it counts as made there.
            for cast in (_casts(module) - self._used_casts) & self._allocated_at.keys():
                self._allocated_at[cast] = max(self._allocated_at[cast], start)
                self._used_casts.add(cast)
        return result

    def memory_over_time(self) -> Integers:
        """The bytes in use after each moment. Those before the steady step count as none."""
        memory = np.cumsum(self._changes, dtype=np.int64)
        memory[: self._first_moment] = 0
        return memory

    def calls(self) -> list[Call]:
        """The modules' calls, each with what it keeps for backward."""
        freed_at = self._released_in_backward_at
        saved = sorted(freed_at, key=self._allocated_at.__getitem__)
        moments = [self._allocated_at[each] for each in saved]
        calls = []
        for span in self._spans:
            made = saved[bisect.bisect_left(moments, span.start) :]
            made = made[: bisect.bisect_left(moments, span.end) - (len(saved) - len(made))]
            own = [each for each in made if each not in span.outputs]
            # Recomputation keeps the arguments, also those that nothing else would keep.
            kept = span.inputs & self._released_early
            nbytes = sum(each.nbytes for each in own) - sum(each.nbytes for each in kept)
            needed_at = min(map(freed_at.__getitem__, own), default=span.end)
            calls.append(Call(span.name, span.start, span.end, needed_at, span.seconds, nbytes))
        return calls


def _allocations(value: Any) -> set[Allocation]:
    return set(filter(None, map(fake_world.allocation_of, pytree.flatten(value)[0])))


def _casts(module: Module) -> set[Allocation]:
    """The copies of the module's weights in autocast's cache."""
    blocks = [block_of(cast) for weight in module.parameters() for cast in casts_in_cache(weight)]
    return {block.allocation for block in blocks if block is not None}
