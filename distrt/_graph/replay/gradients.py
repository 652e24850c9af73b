"""The gradient-ready hook of a replay, and the accumulation of gradients over micro-batches."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from distrt._backends import Array, backend_of
from distrt._core.autograd.engine import leaf_gradients
from distrt._core.autograd.grad_layout import conform_grad
from distrt._core.autograd.hooks import claimed
from distrt._core.autograd.tape import Leaf
from distrt._core.distributed import zero
from distrt._core.distributed.buckets import Buckets
from distrt._core.tasks import Effect, Task
from distrt._core.tensor import Tensor, wrap
from distrt._core.trace.origins import Use, explicit_transfers, tracking, with_origin
from distrt._core.trace.reasons import of_bucket
from distrt._graph.program import GRADIENT_READY
from distrt._graph.replay.interpreter import Resumable
from distrt._layout.placement import Placement
from distrt._layout.spec import Spec
from distrt._ops.losses.means import Correction

_explicit = explicit_transfers("a parameter's gradients are added up", "backward", in_backward=True)


class GradientAccumulator:
    """Sums each leaf's gradients locally, and reduces the sum once, as eager backward would."""

    def __init__(
        self,
        adjust: Callable[[Leaf, Tensor], Tensor] | None,
        transient_leaves: Collection[Leaf | None] = (),
        samples: int | None = None,
    ) -> None:
        """`transient_leaves` are those whose `.grad` is cleared before the call returns.

        `samples` is given if backward divides by that number in place of the batch's count.
        """
        self.adjust = adjust
        self._transient_leaves = transient_leaves
        #: A parameter that several stages share has one sum on each stage's placement.
        self._sums: dict[Leaf, dict[Placement | None, Tensor]] = {}
        self._sink = leaf_gradients()
        #: For each micro-batch that has begun backward, the counts of its mean losses.
        self.counts: list[list[Tensor]] = []
        self._samples = samples
        #: Reduces the gradients that ZeRO shards, which must wait here if they need correcting.
        self._sharding = self._sink if samples is None else Buckets(self._add_to_sum)

    @functools.cached_property
    def correction(self) -> Callable[[Tensor], Tensor]:
        """What turns a gradient into the whole batch's, once the last backward pass has begun."""
        if self._samples is None:
            return lambda grad: grad
        return Correction("nn.Graph", self._samples, [count for (count,) in self.counts])

    def can_stay_in_pool(self, leaf: Leaf, spec: Spec, may_keep: bool) -> bool:
        """Whether the leaf's next gradient may stay in memory that the replay will reuse.

        `may_keep` says that the memory is not reused before the call ends.
        """
        if spec.layout.placement in self._sums.get(leaf, ()) and not _is_sharded_at_once(leaf):
            return True
        return may_keep and leaf in self._transient_leaves and not _has_hooks(leaf)

    @_explicit
    def add(self, leaf: Leaf, grad: Tensor, *, is_last: bool) -> None:
        """Add one gradient. With `is_last`, its reduction may start while the replay goes on."""
        if self.adjust is not None:
            grad = self.adjust(leaf, grad)
        if _is_sharded_at_once(leaf) and not leaf.is_away_from(grad):
            # ZeRO splits this gradient so that no rank has to hold all of it.
            self._sharding.add(leaf, grad)
            return
        self._add_to_sum(leaf, grad)
        if is_last and len(self._sums[leaf]) == 1 and not leaf.is_away_from(grad):
            (total,) = self._sums.pop(leaf).values()
            self._sink.add(leaf, self.correction(total))

    def _add_to_sum(self, leaf: Leaf, grad: Tensor) -> None:
        sums, place = self._sums.setdefault(leaf, {}), grad._spec.layout.placement
        sums[place] = sums[place] + grad if place in sums else grad

    @_explicit
    def finish(self) -> None:
        if self._sharding is not self._sink:
            self._sharding.finish()
        for leaf in list(self._sums):
            parts = [_moved_to_leaf(leaf, grad) for grad in self._sums.pop(leaf).values()]
            self._sink.add(leaf, self.correction(functools.reduce(operator.add, parts)))
        self._sink.finish()


def _moved_to_leaf(leaf: Leaf, grad: Tensor) -> Tensor:
    if not tracking.count:
        return conform_grad(grad, leaf.specs[0])
    origin = of_bucket([leaf])._replace(reason="a shared parameter's gradients go to where it is")
    return with_origin(origin, conform_grad, grad, leaf.specs[0])


def _is_sharded_at_once(leaf: Leaf) -> bool:
    return zero.shards_gradient(leaf) and not _has_hooks(leaf)


def _has_hooks(leaf: Leaf) -> bool:
    return bool(leaf.hooks or leaf.after_accumulation)


@dataclass(frozen=True)
class ReadyGradient:
    """What the recorder knew about a leaf's gradient when backward finished it."""

    leaf: Leaf
    spec: Spec
    lineage: int
    #: Whether nothing else refers to its memory, so that it can become the leaf's `.grad`.
    is_unclaimed: bool
    #: Whether a captured replay reuses its memory as soon as the hook has run.
    is_released_early: bool
    use: Use | None


class HookContext(NamedTuple):
    """The micro-batch for which the hook is running, and where its gradients go."""

    gradients: GradientAccumulator
    is_last_batch: bool
    lineage: int
    #: Whether the shards may lie in a CUDA graph's pool, where later work overwrites them.
    is_pooled: bool


class GradientHook:
    """Implements the instructions that pass on a recording's gradients and its losses' counts."""

    def __init__(self) -> None:
        self.gradient_task = Task(GRADIENT_READY, self._on_ready, Effect.ALWAYS)
        self.count_task = Task("count", self._on_count, Effect.ALWAYS)

    def expect(
        self,
        ready_gradients: Sequence[ReadyGradient],
        temporary: Collection[Leaf],
        count_specs: Sequence[Spec],
    ) -> None:
        """Store the recorded gradients. `temporary` leaves, such as inputs, differ per replay."""
        self._ready_gradients, self._temporary = ready_gradients, temporary
        self._count_specs = count_specs
        self._final = {ready.leaf: number for number, ready in enumerate(ready_gradients)}
        #: The running replay's context, and its accumulator for the temporary leaves.
        self._current: tuple[HookContext, GradientAccumulator] | None = None

    def running(
        self, run: Resumable[list[Array]], context: HookContext
    ) -> Resumable[tuple[list[Array], dict[Leaf, Tensor | None]]]:
        """Drive one replay. Returns its results, and the gradients of the temporary leaves."""
        own = GradientAccumulator(context.gradients.adjust)
        while True:
            self._current = context, own
            try:
                next(run)
            except StopIteration as stop:
                results = stop.value
                break
            finally:
                self._current = None
            yield
        found: dict[Leaf, Tensor | None] = {}
        try:
            own.finish()
        finally:
            for leaf in self._temporary:
                found[leaf], leaf.grad = leaf.grad, None
        return results, found

    def _on_count(self, number: int, shard: Array) -> None:
        assert self._current is not None
        counts = self._current[0].gradients.counts
        if number == 0:
            counts.append([])
        if shard is not None:
            shard = backend_of(shard).bind(shard.copy)()
        counts[-1].append(wrap(shard, self._count_specs[number], 0))

    def _on_ready(self, number: int, shard: Array) -> None:
        assert self._current is not None
        (gradients, is_last_batch, history, is_pooled), own = self._current
        ready = self._ready_gradients[number]
        leaf, spec = ready.leaf, ready.spec
        leaf.use = ready.use
        if leaf in self._temporary:
            gradients, is_last_batch = own, False
        may_keep = is_last_batch and not ready.is_released_early
        is_in_pool = is_pooled and shard is not None and spec.layout.device.type != "cpu"
        if is_in_pool and not gradients.can_stay_in_pool(leaf, spec, may_keep):
            shard = backend_of(shard).bind(shard.copy)(order="K")
        grad = wrap(shard, spec, ready.lineage and hash((ready.lineage, history)))
        is_last = is_last_batch and self._final[leaf] == number
        # Only some ranks may have copied the shard above. The recorded flag decides whether `.grad`
        # gets a copy, since otherwise the ranks' lineages would differ.
        gradients.add(leaf, grad if ready.is_unclaimed else claimed(grad), is_last=is_last)
