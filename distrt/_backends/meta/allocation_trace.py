"""Records the allocations of a transfer's first run, and replays them for later runs.

Among thousands of ranks a transfer packs thousands of pieces, which is slow even without data.
"""

from __future__ import annotations

from typing import Any

from distrt._backends.base import Array, Kernel
from distrt._backends.meta.arrays import MetaArray
from distrt._backends.meta.events import Allocation, Listener, listeners, note_copy
from distrt._backends.meta.memory import Block


def _listed(arrays: Any) -> list[Array]:
    return [] if arrays is None else list(arrays) if isinstance(arrays, list | tuple) else [arrays]


class _AllocationTrace(Listener):
    """The results, peak scratch memory and copied bytes of one run of a transfer."""

    def __init__(self) -> None:
        self._made: set[Allocation] = set()
        self._live = self._peak = self._copied = self._copies = 0

    def record(self, run: Kernel, shards: Any, lineage: int) -> Any:
        listeners.append(self)
        try:
            result = run(shards, lineage)
        finally:
            listeners.remove(self)
        self._returns_list = isinstance(result, list)
        results = _listed(result)
        self._views = [(a.backend, a.shape, a.dtype, a.is_contiguous) for a in results]
        self._kept = results[0].block.allocation if results else None
        self._scratch = self._peak - self._live
        return result

    def allocated(self, allocation: Allocation) -> None:
        self._made.add(allocation)
        self._live += allocation.nbytes
        self._peak = max(self._peak, self._live)

    def released(self, allocation: Allocation) -> None:
        if allocation in self._made:
            self._made.remove(allocation)
            self._live -= allocation.nbytes

    def copied(self, nbytes: int, source: str, target: str, count: int) -> None:
        self._copied += nbytes
        self._copies += count

    def replay(self, device_type: str, bool_guess: bool) -> Any:
        results = []
        if self._kept is not None:
            block = Block(self._kept.nbytes, device_type, self._kept.shape)
            block.bool_guess = bool_guess
            results = [MetaArray(*view, block) for view in self._views]
        if self._scratch:
            Block(self._scratch, device_type)
        if self._copies:
            note_copy(self._copied, device_type, device_type, self._copies)
        return results if self._returns_list else results[0] if results else None


def with_allocation_replay(run: Kernel, device_type: str) -> Kernel:
    """Wrap `run(shards, lineage)`, whose results must all be views of one new allocation."""
    traces: dict[tuple[bool, ...], _AllocationTrace] = {}

    def replay(shards: Any, lineage: int) -> Any:
        arrays = _listed(shards)
        if not all(type(array) is MetaArray for array in arrays):
            return run(shards, lineage)
        key = tuple([array.is_contiguous for array in arrays])
        if key in traces:
            return traces[key].replay(device_type, bool(arrays) and arrays[0].block.bool_guess)
        trace = _AllocationTrace()
        result = trace.record(run, shards, lineage)
        traces[key] = trace
        return result

    return replay
