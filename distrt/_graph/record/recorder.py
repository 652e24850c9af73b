"""The recorder, which turns one eager run into a list of instructions.

The run of `build` is a dry run: its writes, gradients and random draws are undone afterwards, and
every result that the user sees comes from a replay.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from distrt._backends import Array, backend_of
from distrt._core.autograd.hooks import claimed
from distrt._core.autograd.tape import Edge, Leaf, Node
from distrt._core.distributed import zero
from distrt._core.executor import EAGER, Executor, GradientSink
from distrt._core.launch import launch
from distrt._core.random import Generator, GeneratorState, Key
from distrt._core.state import override
from distrt._core.tasks import Effect, Task, refuse_while_recording
from distrt._core.tensor import Tensor, storage_of
from distrt._core.tensor.conversion import convert
from distrt._core.tensor.storage import Memory, Storage
from distrt._core.tensor.views import ancestry, refresh
from distrt._core.trace import events, origins
from distrt._core.trace.origins import explicit_transfers
from distrt._core.trace.reasons import SUMMED
from distrt._graph.passes.hoisting import KEY, SEED
from distrt._graph.passes.pipelining import ends_of
from distrt._graph.program import Instruction, Value
from distrt._graph.record.gradient_hooks import GradientHookQueue, leaf_is_on_device
from distrt._graph.replay.gradients import GradientHook, ReadyGradient
from distrt._graph.replay.micro_batches import Weighting
from distrt._layout.layout import Layout
from distrt._layout.spec import Spec, make_spec
from distrt._layout.world import world
from distrt._ops.creation.filled import filled
from distrt._ops.losses.means import means_behind
from distrt._transport.watchdog.status import user_line


class _KeyHalf(int):
    """Half of a random key, tagged with the value that replaces it in a replay."""

    value: Value


class InputNumber(float):
    """A number, such as a learning rate, tagged with the input that replaces it in a replay."""

    value: Value


class Recorder(Executor):
    """The executor that appends an instruction for each task that it runs.

    It identifies shards by `id`. A shard that no recorded task made is external to the program.
    """

    allows_shortcuts = False
    allows_rebinding = False

    def __init__(
        self,
        hook: GradientHook | None,
        scales_seeds: bool,
        *,
        weighting: Weighting = Weighting.NONE,
        is_dry_run: bool = True,
        is_pipelined: bool = False,
    ) -> None:
        self.instructions: list[Instruction] = []
        #: How many instructions there were when the first backward pass began.
        self.backward_start: int | None = None
        #: How many instructions there were when the last backward pass ended.
        self.backward_end: int | None = None
        self.ready_gradients: list[ReadyGradient] = []
        #: For each backward pass, the input that multiplies its first gradient.
        self.seed_scales: list[tuple[Spec, Value | None]] = []
        #: The spec of the count, and the number of samples, of each mean loss in a micro-batch.
        self.means: list[tuple[Spec, int]] = []
        #: Whether a mean's backward divides by its samples, so that its gradients need correcting.
        self.needs_correction = False
        #: The tensors that are the same for all micro-batches.
        self.constants: Sequence[Tensor] = ()
        #: The placeholder for each leaf's `.grad` after backward, and its value.
        self.gradients: dict[Leaf, tuple[Tensor, Value | None]] = {}
        self.written: list[Storage] = []
        self.written_memory: set[Memory] = set()
        self.depends_on_peer_shapes = False
        self.moves_gradients = self._is_pipelined = is_pipelined
        self._began = Node((), ()).order
        self.implicit_transfer_error: str | None = None
        self._hook, self._scales_seeds, self.is_dry_run = hook, scales_seeds, is_dry_run
        self._weighting = weighting
        self._hook_queue = GradientHookQueue()
        self._values: dict[int, tuple[weakref.ref[Any], Value]] = {}
        self._read: dict[int, weakref.ref[Tensor]] = {}
        self._being_written: set[Value] = set()
        self._old_contents: dict[Value, Array] = {}
        self._old_grads: dict[Leaf, Tensor | None] = {}
        self._old_keys: dict[Generator, GeneratorState] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record what the block does, and then undo it, whether or not it raises."""
        try:
            with override(executor=self), origins.tracked():
                yield
                self._store_replaced_gradients()
        finally:
            for value, contents in reversed(self._old_contents.items()):
                backend_of(contents).bind(value.constant.__setitem__)(..., contents)
            for leaf, grad in self._old_grads.items():
                leaf.grad = grad
            for generator, before in self._old_keys.items():
                generator._state = before
            self._old_contents.clear()
            mark_written(self.written)

    # Values

    def declare(self, tensor: Tensor) -> Value | None:
        """Make a tensor's shard an input."""
        return None if tensor._data is None else self._name(tensor._data, Value(tensor._data))

    def declare_number(self, number: float) -> InputNumber:
        """Make a number an input of the program. Ops must be given the returned object."""
        marked = InputNumber(number)
        marked.value = Value(marked)
        return marked

    def value_of(self, shard: Array) -> Value | None:
        if shard is None:
            return None
        reference, value = self._values.get(id(shard), (None, None))
        if reference is None or reference() is not shard:
            value = self._name(shard, Value.holding(shard))
        return value

    def has_computed(self, shard: Array) -> bool:
        reference, value = self._values.get(id(shard), (None, None))
        is_named = reference is not None and reference() is shard
        return is_named and value is not None and value.owner.constant is None

    def _name(self, shard: Array, value: Value) -> Value:
        self._values[id(shard)] = (weakref.ref(shard), value)
        return value

    def tensors_read(self) -> list[Tensor]:
        """Return the tensors that were read and are still alive, including all older ones."""
        return [tensor for ref in self._read.values() if (tensor := ref()) is not None]

    # Tasks

    def perform(self, task: Task, arguments: Sequence[Any]) -> Any:
        recorded = [self._argument(argument) for argument in arguments]
        result = launch(task.run, *map(_plain, arguments))
        if task.effect is Effect.ALWAYS:
            task = dataclasses.replace(
                task, run=events.replayed(task.run, origins.current_origin())
            )
        instruction = Instruction(task, recorded, returns_many=isinstance(result, list))
        shards = result if instruction.returns_many else [] if result is None else [result]
        sources = [(a, v) for a, v in zip(arguments, recorded, strict=True) if _is_array(a)]
        instruction.results = [self._result(shard, sources) for shard in shards]
        if task.effect is Effect.WRITE:
            instruction.writes = [recorded[0].owner]
        else:
            # A kernel under `mutation.update` may write to its operands, and then returns them.
            owners = (value.owner for value in instruction.results)
            instruction.writes = [owner for owner in owners if owner in self._being_written]
        if self._is_pipelined and (ends := ends_of(instruction)) and ends[0] != ends[1]:
            # Run a stage's hooks before backward leaves it, so that its gradients are not kept
            # while the micro-batch passes through the earlier stages.
            self.instructions += self._hook_queue.take()
        self.instructions.append(instruction)
        return result

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, _KeyHalf | InputNumber):
            return argument.value
        return self.value_of(argument) if _is_array(argument) else argument

    def _result(self, shard: Array, sources: Sequence[tuple[Array, Value]]) -> Value:
        value = Value(shard)
        # Try identity first: a foreach task returns its operands, and comparing the memory of all
        # pairs would be slow.
        origin = next((origin for source, origin in sources if shard is source), None)
        if origin is None:
            origin = next((origin for source, origin in sources if _overlap(shard, source)), None)
        if origin is not None:
            value.root = origin.owner
        return self._name(shard, value)

    def will_read(self, operands: Sequence[Any]) -> None:
        for operand in operands:
            if not isinstance(operand, Tensor):
                continue
            self._read[id(operand)] = weakref.ref(operand)
            chain = [view for _, view in ancestry(operand)]
            if chain and not chain[0].aliases_base and chain[0].executor is not self:
                # The view predates the recording and its shard is a copy, so every replay must take
                # it again.
                for view in chain:
                    if view.executor is not self:
                        view.seen, view.executor = -1, self
                self.will_read([chain[-1].parent])
                refresh(operand)

    def will_write(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            self.will_read([tensor])
            for target in (refresh(tensor), *(view.parent for _, view in ancestry(tensor))):
                if (value := self.value_of(target._data)) is not None:
                    self._begin_write(value.owner)

    def _begin_write(self, owner: Value) -> None:
        self._being_written.add(owner)
        shard = owner.constant
        if self.is_dry_run and shard is not None and owner not in self._old_contents:
            self._old_contents[owner] = backend_of(shard).bind(shard.copy)()

    def has_written(self, tensors: Sequence[Tensor]) -> None:
        self._being_written.clear()
        self.written += map(storage_of, tensors)
        self.written_memory.update(storage_of(tensor).memory for tensor in tensors)

    def constant(self, array: Array) -> Array:
        # The caller may change the array later, and every replay must see the present values.
        return array.copy(order="C")

    def check_recordable(self, op: str, reason: str, remedy: str) -> None:
        place, code = user_line(sys._getframe())
        raise RuntimeError(
            f"{op} {reason}, which nn.Graph cannot record, at {place}: {code}\n{remedy}"
        )

    # Communication

    def will_exchange_shapes(self) -> None:
        self.depends_on_peer_shapes = True

    def will_transfer_implicitly(self, message: Callable[[], str]) -> None:
        if self.implicit_transfer_error is None:
            self.implicit_transfer_error = message()

    # Random numbers

    def next_key(self, generator: Generator, layout: Layout) -> Key:
        self._old_keys.setdefault(generator, generator._state)
        task = Task(KEY, functools.partial(generator._next_key, layout), Effect.ALWAYS)
        halves = [_KeyHalf(half) for half in task.run()]
        for half in halves:
            half.value = Value(half)
        self.instructions.append(Instruction(task, (), [half.value for half in halves], True))
        return Key(*halves)

    def set_generator_state(self, generator: Generator, new: GeneratorState) -> None:
        self._old_keys.setdefault(generator, generator._state)
        self.perform(Task(SEED, lambda: setattr(generator, "_state", new), Effect.ALWAYS), ())

    # Backward

    def is_temporary(self, leaf: Leaf) -> bool:
        """Whether `build` created the leaf, so that each replay has a different one."""
        return leaf.order > self._began

    def will_set_grad(self, leaf: Leaf, grad: Tensor | None) -> None:
        if not self.is_temporary(leaf) and (grad is None or leaf not in self.gradients):
            refuse_while_recording(
                "grad", "is cleared, or set before backward()", "Call zero_grad outside build."
            )

    def gradient_sink(self) -> GradientSink:
        return self

    def scale_seeds(self, seeds: Sequence[tuple[Edge, Tensor]]) -> Sequence[tuple[Edge, Tensor]]:
        if self.backward_start is None:
            self.backward_start = len(self.instructions)
        if self._weighting is not Weighting.NONE:
            self._report_counts([edge[0] for edge, _ in seeds])
        return [(edge, self._scaled(seed)) for edge, seed in seeds] if self._scales_seeds else seeds

    def _report_counts(self, losses: Sequence[Node]) -> None:
        """Record the hooks that pass on the counts of the mean losses behind `losses`."""
        assert self._hook is not None
        means, is_scaled_mean = means_behind(losses, self.constants)
        if is_scaled_mean and self._weighting is Weighting.COUNTS:
            means[0].count_every_sample()
            self.needs_correction = True
        for mean in means:
            arguments = [len(self.means), self.value_of(refresh(mean.count)._data)]
            self.means.append((mean.count._spec, mean.samples))
            self._hook_queue.add_count(Instruction(self._hook.count_task, arguments))

    def _scaled(self, seed: Tensor) -> Tensor:
        spec = make_spec((), seed.dtype, seed._spec.layout.replicated())
        with override(executor=EAGER):
            scale = filled(spec, 1)
        self.seed_scales.append((spec, self.declare(scale)))
        return seed * scale

    @explicit_transfers(SUMMED, "backward")
    def add(self, leaf: Leaf, grad: Tensor) -> None:
        """Record the gradient-ready hook for `leaf`. This implements `GradientSink`."""
        assert self._hook is not None
        self.will_read([grad])
        lineage, spec = refresh(grad)._lineage, leaf.specs[0]
        is_communicated = world.size > 1 and bool(
            leaf.reducer or grad._spec.layout is not spec.layout
        )
        fits = grad._spec.layout is spec.layout and grad._spec.strides == spec.strides
        if (
            leaf_is_on_device(leaf)
            and not is_communicated
            and not (fits and self._is_unclaimed(grad))
        ):
            # Make the copy for `.grad` here, so that it is captured and precedes any later write.
            grad = convert("backward", grad, layout=spec.layout, copy=True)
            grad._spec = spec.dense()
        number = len(self.ready_gradients)
        # Otherwise a CUDA graph's pool would reserve every whole gradient, once per micro-batch
        # slot and even under ZeRO.
        releases_operands = self._is_pipelined or zero.shards_gradient(leaf)
        ready = ReadyGradient(
            leaf, grad._spec, lineage, self._is_unclaimed(grad), releases_operands, leaf.use
        )
        self.ready_gradients.append(ready)
        arguments = [number, self.value_of(claimed(grad)._data)]
        hook = Instruction(self._hook.gradient_task, arguments, releases_operands=releases_operands)
        self.instructions += self._hook_queue.add(leaf, hook, is_communicated)

    def _is_unclaimed(self, grad: Tensor) -> bool:
        value = self.value_of(grad._data)
        return grad._storage is None and not (value and value.owner.is_external)

    def finish(self) -> None:
        """End a backward pass, and give each leaf a placeholder `.grad` for the epilogue."""
        self.instructions += self._hook_queue.take()
        self.backward_end = len(self.instructions)
        for ready in self.ready_gradients:
            for leaf in ready.leaf.reduced_with():
                if leaf not in self.gradients:
                    with override(executor=EAGER):
                        stand_in = filled(leaf.specs[0], 0)
                    self._old_grads[leaf], leaf.grad = leaf.grad, stand_in
                    self.gradients[leaf] = (stand_in, self.declare(stand_in))

    def _store_replaced_gradients(self) -> None:
        """Record `p.grad = f(p.grad)` as an in-place write to the gradient."""
        for leaf, (stand_in, _) in self.gradients.items():
            if leaf.grad is not None and leaf.grad is not stand_in:
                stand_in.copy_(convert("grad", leaf.grad.detach(), copy=True))


def mark_written(storages: Sequence[Storage]) -> None:
    """Tell the aliases of some memory, such as views and cached casts, that it has changed."""
    for storage in storages:
        storage.version += 1
        storage.memory.writes += 1


def _plain(argument: Any) -> Any:
    if isinstance(argument, InputNumber):
        return float(argument)
    return int(argument) if isinstance(argument, _KeyHalf) else argument


def _is_array(argument: Any) -> bool:
    # A NumPy scalar has a shape too, but no place of its own in memory.
    return hasattr(argument, "shape") and not isinstance(argument, np.generic)


def _overlap(first: Array, second: Array) -> bool:
    return type(first) is type(second) and backend_of(first).xp.may_share_memory(first, second)
