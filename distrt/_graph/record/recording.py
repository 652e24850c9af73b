"""A recording: the programs that replay `build` for one signature of its inputs.

The instructions are split where the last backward pass ends. The forward-backward program runs
first, for each micro-batch. The epilogue, which may read and write `.grad`, runs after the
gradients have been accumulated, reduced and unscaled. The values that pass from the first to the
second are called live-out.
"""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from distrt._backends import Array, backend_for, backend_of
from distrt._core.autograd.tape import Leaf, version_of
from distrt._core.state import override, state
from distrt._core.tensor import Tensor, pytree, storage_of, wrap
from distrt._core.tensor.mutation import write
from distrt._core.tensor.views import refresh
from distrt._core.trace.reasons import ImplicitTransferError
from distrt._graph.passes import optimised
from distrt._graph.passes.pipelining import Phases, Ranks, split_into_phases
from distrt._graph.passes.weights import prepare_weights_once
from distrt._graph.program import Instruction, Program, Value, listing
from distrt._graph.record.attributes import tensor_guards
from distrt._graph.record.recorder import Recorder, mark_written
from distrt._graph.replay.capture import CapturePools, Runner
from distrt._graph.replay.epilogue import for_earlier_batches
from distrt._graph.replay.forward_backward import ForwardBackward
from distrt._graph.replay.gradients import GradientAccumulator, GradientHook, HookContext
from distrt._graph.replay.interpreter import Resumable
from distrt._graph.replay.micro_batches import Weighting
from distrt._layout.spec import Spec
from distrt._ops.backward import backward
from distrt._ops.creation.filled import filled


class _Output(NamedTuple):
    spec: Spec
    lineage: int
    value: Value | None


class MicroBatch(NamedTuple):
    """What a replay needs to know about its micro-batch and the call that it belongs to."""

    is_last: bool
    #: Micro-batches that are in flight together have different slots, and so separate buffers.
    slot: int
    gradients: GradientAccumulator
    #: A cache for the values that all micro-batches of the call share.
    shared: dict[ForwardBackward, list[Array]]


def _own_copy(tensor: Tensor) -> Tensor:
    """Return a row-major copy, so that the same ops are views in every replay."""
    shard = refresh(tensor)._data
    if shard is not None:
        shard = backend_for(tensor._spec.layout.device).bind(shard.copy)(order="C")
    return wrap(shard, tensor._spec.contiguous(), tensor._lineage)


def _copied_out_of_pool(value: Value, shard: Array) -> Array:
    """Return `shard` in memory that the next micro-batch will not overwrite."""
    if value.owner.is_external or not value.is_on_device:
        return shard
    return backend_of(shard).bind(shard.copy)(order="K")


def _present(values: Sequence[Any]) -> list[Any]:
    """Drop the Nones, which stand for tensors of which this rank has no shard."""
    return [value for value in values if value is not None]


class Recording:
    """Records `build` on example inputs, compiles the result, and replays it."""

    def __init__(
        self,
        build: Callable[[list[Tensor]], Any],
        examples: Sequence[Tensor],
        specs: Sequence[Spec],
        constants: Sequence[Tensor],
        scales_seeds: bool,
        weighting: Weighting,
        stages: Sequence[Ranks],
        pools: CapturePools,
    ) -> None:
        """`build` sees copies of `examples`, which have the strides of `specs`.

        `constants` are tensors that it may read and that are the same for all micro-batches.
        `stages` has the ranks of each pipeline stage. It is empty or has at least two.
        """
        self._stages, self._capture_pools = stages, pools
        self._hook = GradientHook()
        recorder = Recorder(
            self._hook, scales_seeds, weighting=weighting, is_pipelined=bool(stages)
        )
        inputs = [
            wrap(_own_copy(x)._data, spec, 0).requires_grad_(x.requires_grad)
            for x, spec in zip(examples, specs, strict=True)
        ]
        input_values = [recorder.declare(tensor) for tensor in inputs]
        recorder.constants = [*constants, *(tensor for tensor in inputs if not tensor.ndim)]
        with recorder.watching():
            tensors, self._skeleton = pytree.flatten(build(inputs))
            recorder.will_read(tensors)
            self._outputs = [
                _Output(t._spec, t._lineage, recorder.value_of(refresh(t)._data)) for t in tensors
            ]
        self._written_inputs = [index for index, x in enumerate(inputs) if version_of(x)]
        self._input_leaves = [tensor._leaf for tensor in inputs]
        recorder.constants = ()
        del tensors, inputs

        self.has_backward = recorder.backward_end is not None
        self.seed_scales = [spec for spec, _ in recorder.seed_scales]
        self.needs_correction = recorder.needs_correction
        #: The samples of the mean, if its gradients are the only ones and need correcting.
        self.samples: int | None = None
        if recorder.needs_correction and len(self.seed_scales) == 1:
            self.samples = recorder.means[0][1]
        self._written = list(dict.fromkeys(recorder.written))
        self.depends_on_peer_shapes = recorder.depends_on_peer_shapes
        self._implicit_transfer_error = recorder.implicit_transfer_error
        self._grads = {leaf: value for leaf, (_, value) in recorder.gradients.items()}
        temporary = dict.fromkeys(filter(recorder.is_temporary, self._grads))
        self._hook.expect(recorder.ready_gradients, temporary, [s for s, _ in recorder.means])
        #: The leaves from outside `build` that get a gradient.
        self.leaves = frozenset(self._grads.keys() - temporary.keys())
        #: Whether `build` writes to any of those gradients after backward.
        self.writes_gradients = any(version_of(recorder.gradients[x][0]) for x in self.leaves)
        recorder.gradients.clear()
        read = recorder.tensors_read()
        self._guarded, self._guards = list(map(weakref.ref, read)), tensor_guards(read)
        self._memory_read = {storage_of(tensor).memory for tensor in read}
        self._memory_written = recorder.written_memory
        self._changed = [(index, input_values[index]) for index in self._written_inputs]
        self._compile(
            recorder, _present(input_values), _present([v for _, v in recorder.seed_scales])
        )

    def _compile(self, recorder: Recorder, inputs: list[Value], seed_scales: list[Value]) -> None:
        cut = recorder.backward_end or len(recorder.instructions)
        forward_backward, epilogue = recorder.instructions[:cut], recorder.instructions[cut:]
        grads = _present(list(self._grads.values()))
        if not set(grads).isdisjoint(value for each in forward_backward for value in each.reads):
            raise RuntimeError("nn.Graph: build may use .grad only after its last backward().")
        backward = set(forward_backward[recorder.backward_start or 0 :])
        preparing, forward_backward = prepare_weights_once(
            forward_backward,
            epilogue,
            self.has_backward,
            bool(self.seed_scales),
            has_hooks=any(leaf.after_accumulation for leaf in self.leaves),
        )
        phases = Phases([], [], forward_backward, [], may_overlap=False)
        if self._stages:
            start = sum(each not in backward for each in forward_backward)
            phases = split_into_phases(
                forward_backward, epilogue, [*inputs, *seed_scales], start, self._stages
            )
            forward_backward, epilogue = (
                [*phases.shared, *phases.early, *phases.scheduled],
                [*phases.late, *epilogue],
            )
        self.may_overlap = phases.may_overlap
        outputs = _present([output.value for output in self._outputs])
        computed = {
            *inputs,
            *seed_scales,
            *(value for each in forward_backward for value in each.results),
        }
        changed = _present([value for _, value in self._changed])
        wanted = [*outputs, *changed, *(value for each in epilogue for value in each.reads)]
        live_out = list(dict.fromkeys(value for value in wanted if value in computed))
        kept = inputs if self._written_inputs else []

        used = {*outputs, *(value for each in epilogue for value in each.reads)}
        self._grads = {leaf: value for leaf, value in self._grads.items() if value in used}
        grads = _present(list(self._grads.values()))

        def after_backward(instructions: list[Instruction], kept: list[Value]) -> Runner:
            program = Program([*live_out, *grads], instructions, outputs, kept)
            return Runner(optimised(program), self._capture_pools, "epilogue")

        self._forward_backward = ForwardBackward(
            preparing, phases, [*inputs, *seed_scales], live_out, kept, self._capture_pools
        )
        self._live_out = live_out
        owners = [value.owner for value in live_out if not value.owner.is_external]
        #: Whether the live-out values may be copied. They may not if the epilogue writes to memory
        #: that two of them share.
        self._can_copy_live_out = all(owners.count(v) < 2 for each in epilogue for v in each.writes)
        self._last_epilogue = after_backward(epilogue, [*grads, *kept])
        self._earlier_epilogue = after_backward(
            for_earlier_batches(epilogue, live_out, grads), kept
        )
        writes = {v for each in self._earlier_epilogue.program.instructions for v in each.writes}
        self._overwritten_grads = writes.intersection(grads)
        self._persistent = set(grads)

    def is_current(self) -> bool:
        """Whether the tensors that it reads still have the memory and the layouts that they had."""
        tensors: list[Any] = list(map(operator.call, self._guarded))
        alive = [tensor is not None for tensor in tensors]
        if not all(alive):
            tensors = list(itertools.compress(tensors, alive))
            self._guarded = list(itertools.compress(self._guarded, alive))
            self._guards = list(itertools.compress(self._guards, alive))
        return tensor_guards(tensors) == self._guards

    def writes_to_strided(self, inputs: Sequence[Tensor]) -> bool:
        return not all(inputs[index]._spec.is_contiguous for index in self._written_inputs)

    def hidden_aliases(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the inputs that share memory with a tensor outside, while either is written."""
        return [
            tensor
            for index, tensor in enumerate(inputs)
            if tensor._storage is not None
            and tensor._storage.memory
            in (self._memory_read if index in self._written_inputs else self._memory_written)
        ]

    def begin(
        self, inputs: Sequence[Tensor], seed_scales: Sequence[Tensor], micro_batch: MicroBatch
    ) -> Resumable[Callable[[], Any]]:
        """Run the forward-backward program, and return a function that runs the epilogue."""
        if self._implicit_transfer_error is not None and state.forbids_implicit:
            raise ImplicitTransferError(self._implicit_transfer_error)
        shards = _present([refresh(tensor)._data for tensor in (*inputs, *seed_scales)])
        self._check_aliases(inputs)
        # Ranks may have recorded in different calls, so the inputs' lineages are mixed in here and
        # not during recording.
        lineage = hash(tuple([tensor._lineage for tensor in inputs]))
        arguments = self._forward_backward.inputs_for(shards, micro_batch.shared)
        yield
        last, runner = micro_batch.is_last, self._forward_backward.slot(micro_batch.slot)
        captures = last or self._can_copy_live_out
        is_pooled = captures and runner.may_use_pool
        try:
            live_out, own = yield from self._hook.running(
                runner.running(arguments, captures=captures),
                HookContext(micro_batch.gradients, last, lineage, is_pooled),
            )
        finally:
            mark_written(self._written)
        if is_pooled and not last:
            live_out = list(map(_copied_out_of_pool, self._live_out, live_out))
        changed = [
            (inputs[index], value and live_out[self._live_out.index(value)], inputs[index]._lineage)
            for index, value in self._changed
        ]

        def end() -> Any:
            correction = micro_batch.gradients.correction
            own.update({leaf: correction(grad) for leaf, grad in own.items() if grad is not None})
            results = self._end(live_out, own, last, lineage, is_pooled and last)
            with override(grad_enabled=False):
                for original, shard, history in changed:
                    write("nn.Graph", original, wrap(shard, original._spec.contiguous(), history))
            pairs = zip(inputs, self._input_leaves, strict=True)
            grads = {x: grad for x, leaf in pairs if leaf and (grad := own.get(leaf)) is not None}
            if grads:
                backward(list(grads), list(grads.values()), retain_graph=not last)
            return pytree.unflatten(self._skeleton, results)

        return end

    def _check_aliases(self, inputs: Sequence[Tensor]) -> None:
        memories = [storage_of(tensor).memory for tensor in inputs] if self._written_inputs else []
        if any(memories.count(memories[index]) > 1 for index in self._written_inputs):
            raise RuntimeError(
                "nn.Graph: build writes to an input that shares its memory with another input. "
                "Pass a clone."
            )

    def _end(
        self,
        live_out: Sequence[Array],
        own: dict[Leaf, Tensor | None],
        last: bool,
        history: int,
        is_pooled: bool,
    ) -> list[Tensor]:
        grads = []
        for leaf, value in self._grads.items():
            if value is not None:
                grad = own.get(leaf, leaf.grad)
                grad = filled(leaf.specs[0], 0) if grad is None else refresh(grad)
                is_overwritten = not last and value in self._overwritten_grads
                grads.append(_own_copy(grad)._data if is_overwritten else grad._data)
        epilogue = self._last_epilogue if last else self._earlier_epilogue
        is_pooled = is_pooled or epilogue.may_use_pool
        shards = iter(epilogue([*live_out, *grads]))
        if epilogue.program.instructions:
            mark_written(self._written)

        results, owners = [], set()
        for spec, lineage, value in self._outputs:
            shard = None if value is None else next(shards)
            result = wrap(shard, spec, lineage and hash((lineage, history)))
            # Each result must own its memory, so that no later call or other result changes it.
            is_shared = value is not None and (
                value.owner.is_external or value.owner in self._persistent or value.owner in owners
            )
            if is_shared or (is_pooled and value and value.is_on_device) or not spec.is_contiguous:
                result = _own_copy(result)
            owners.add(value and value.owner)
            results.append(result)
        return results

    def listing(self) -> Iterator[str]:
        return listing([*self._forward_backward.programs, self._last_epilogue.program])
