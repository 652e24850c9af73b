"""Checking an operand's values so that all ranks get the same verdict."""

from __future__ import annotations

from distrt import _transport as transport
from distrt._backends import Array, backend_for
from distrt._core.op import Bounds
from distrt._core.tasks import Effect, Task, perform
from distrt._core.tensor import Tensor
from distrt._layout.spec import Spec


class BoundsCheck:
    def __init__(self, op: str, bounds: Bounds, spec: Spec) -> None:
        self.operand = bounds.operand
        #: An addend says nothing about a value, so a partial sum is checked once it is reduced.
        self.after_preparation = spec.layout.is_partial
        self._op = op
        self._bounds = bounds
        self._backend = backend_for(spec.layout.device)
        self._find = self._backend.bind(self._offenders)
        self._intent = None
        if self.after_preparation or not spec.layout.is_everywhere:
            self._intent = transport.Intent(f"{op}: checking the values of {spec}")
        self._task = Task(f"check for {op}", self._check, Effect.ALWAYS)

    def __call__(self, tensor: Tensor) -> None:
        perform(self._task, tensor._data, tensor._lineage)

    def _check(self, shard: Array, lineage: int) -> None:
        found = [] if shard is None else self._find(shard)
        if self._intent is not None:
            group = transport.world_group()
            if transport.agree(group, self._intent, lineage, bool(found)):
                reports = transport.gather_objects(group, self._intent, found)
                found = [value for report in reports for value in report]
        if found:
            # The same value is named however the tensor is split.
            value = max(found) if max(found) >= self._bounds.allowed.stop else min(found)
            raise self._bounds.error(f"{self._op}: {self._bounds.message.format(value)}")

    def _offenders(self, shard: Array) -> list[int]:
        """The shard's forbidden value, or its least and greatest if they are out of bounds."""
        if self._bounds.ignored is not None:
            shard = shard[shard.astype("int64", copy=False) != self._bounds.ignored]
        if shard.size == 0:
            return []
        forbidden = self._bounds.forbidden
        if forbidden is not None and bool((shard == forbidden).any()):
            return [forbidden]
        extremes = (int(shard.min()), int(shard.max()))
        return [value for value in extremes if value not in self._bounds.allowed]
