"""Record and replay for distrt's own fixed work, such as an optimizer's step."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from distrt._core.dispatch import deferred_errors
from distrt._core.distributed.lineages import LineageTrace
from distrt._core.state import override
from distrt._core.tasks import Effect
from distrt._core.tensor import Tensor, wrap
from distrt._graph.passes import optimised
from distrt._graph.program import Instruction, Program, Value
from distrt._graph.record.recorder import Recorder, mark_written
from distrt._graph.replay.capture import CapturePools, Runner
from distrt._layout.world import world

#: The function to record. It takes numbers, which it may only pass on to ops, and returns local
#: tensors.
Work = Callable[[Sequence[float]], Sequence[Tensor]]


class RecordedFunction:
    """Records one real run of a function, and replays its tasks on other inputs and numbers.

    A replay makes the same transfers as the function and leaves the same lineages, so the ranks
    need not agree on when to replay. Its results are valid until the next run in the same pool.
    """

    def __init__(self, pools: CapturePools, pool_name: str) -> None:
        self._capture_pools, self._pool_name = pools, pool_name
        self._is_recorded = False
        #: Stays None if a replay could not reproduce the lineages. The function itself then runs.
        self._runner: Runner | None = None

    def __call__(
        self,
        work: Work,
        inputs: Sequence[Tensor],
        numbers: Sequence[float] = (),
        persistent: Sequence[Tensor] = (),
    ) -> Sequence[Tensor]:
        """Run or replay `work`. `persistent` lists the other global tensors that it uses.

        Only `inputs` may have different memory from call to call.
        """
        # A single rank has nobody to compare lineages with.
        traced = [*inputs, *persistent] if world.size > 1 else []
        if not self._is_recorded:
            return self._record(work, inputs, numbers, traced)
        if self._runner is None:
            return work(numbers)
        if self._reads_on_host:
            deferred_errors.raise_pending()
        of_transfers = self._lineages.advance(traced, numbers)
        shards = [tensor._data for tensor in inputs if tensor._data is not None]
        try:
            results = self._runner([*shards, *numbers, *of_transfers])
        finally:
            mark_written(self._written)
        return list(map(wrap, results, self._specs))

    def _record(
        self,
        work: Work,
        inputs: Sequence[Tensor],
        numbers: Sequence[float],
        traced: Sequence[Tensor],
    ) -> Sequence[Tensor]:
        recorder = Recorder(None, scales_seeds=False, is_dry_run=False)
        given = [value for value in map(recorder.declare, inputs) if value is not None]
        marked = [recorder.declare_number(number) for number in numbers]
        self._lineages = lineages = _Lineages(traced, marked)
        try:
            with override(executor=recorder, lineage_trace=lineages.trace if traced else None):
                results = work(marked)
        finally:
            lineages.end_recording(traced, recorder.instructions)
        self._is_recorded = True
        if not lineages.is_complete:
            return results
        outputs = [recorder.value_of(tensor._data) for tensor in results]
        program = Program(
            [*given, *(number.value for number in marked), *lineages.of_transfers],
            recorder.instructions,
            [value for value in outputs if value is not None],
            kept=given,
        )
        self._specs = [tensor._spec for tensor in results]
        self._written = list(dict.fromkeys(recorder.written))
        #: Whether `work` reads from the device, and so would raise a deferred check's error.
        self._reads_on_host = any(map(_is_download, recorder.instructions))
        self._runner = Runner(optimised(program), self._capture_pools, self._pool_name)
        return results


class _Lineages:
    """Computes, for each replay, the lineages of the transfers and of the written tensors."""

    def __init__(self, tensors: Sequence[Tensor], numbers: Sequence[float]) -> None:
        """Starts the recording, by giving the tensors lineages that the trace recognises."""
        self.trace = LineageTrace([tensor._lineage for tensor in tensors], numbers)
        for tensor, lineage in zip(tensors, self.trace.inputs, strict=True):
            tensor._lineage = lineage
        #: The program's inputs that replace the transfers' recorded lineages, with their slots.
        self.of_transfers: dict[Value, int] = {}
        #: The slot of the new lineage of each tensor that gets one, by the tensor's position.
        self._of_tensors: dict[int, int] = {}
        #: Whether the trace knows where all of these lineages came from.
        self.is_complete = True

    def end_recording(self, tensors: Sequence[Tensor], instructions: Sequence[Instruction]) -> None:
        for position, tensor in enumerate(tensors):
            if (slot := self._slot(tensor._lineage)) is not None and slot != position:
                self._of_tensors[position] = slot
            tensor._lineage = int(tensor._lineage)
        for each in instructions:
            # A transfer's last argument is its lineage.
            *operands, lineage = each.arguments or [None]
            is_transfer = each.task.effect is Effect.ALWAYS and isinstance(lineage, int)
            if tensors and is_transfer and (slot := self._slot(lineage)) is not None:
                value = Value(lineage)
                self.of_transfers[value] = slot
                each.arguments = [*operands, value]

    def _slot(self, lineage: int) -> int | None:
        slot = self.trace.slot_of(lineage)
        # A local tensor's lineage is always 0, and needs no slot.
        if slot is None and lineage:
            self.is_complete = False
        return slot

    def advance(self, tensors: Sequence[Tensor], numbers: Sequence[float]) -> list[int]:
        """Gives the tensors the lineages that they have after a run. Returns the transfers'."""
        if not (self._of_tensors or self.of_transfers):
            return []
        values = self.trace.evaluate([tensor._lineage for tensor in tensors], numbers)
        for position, slot in self._of_tensors.items():
            tensors[position]._lineage = values[slot]
        return [values[slot] for slot in self.of_transfers.values()]


def _is_download(instruction: Instruction) -> bool:
    return any(value.is_on_device for value in instruction.reads) and any(
        not value.is_on_device for value in instruction.results
    )
