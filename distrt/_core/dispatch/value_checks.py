"""Bounds checks on indices and labels, which fail on every rank if they fail on one."""

from __future__ import annotations

import numpy as np

from distrt import _transport as transport
from distrt._backends import Array, backend_for
from distrt._backends.context import KernelContext
from distrt._core.dispatch import deferred_errors
from distrt._core.dispatch.kernels import build_kernel
from distrt._core.dispatch.op import Bounds, Op
from distrt._core.state import state
from distrt._core.tasks import Effect, Task, perform
from distrt._core.tensor import Tensor, wrap
from distrt._layout.spec import Spec

_INT64 = np.iinfo(np.int64)


class CheckBounds(Op):
    """Records bad values in a row of an `ErrorBuffer`, and replaces them with a harmless one."""

    code: int
    first: int
    last: int
    ignored: int | None
    forbidden: int | None

    @property
    def harmless(self) -> int:
        return min(max(self.first, int(self.forbidden == 0)), self.last)

    def refused(self, values: Array) -> Array:
        refused = (values < self.first) | (values > self.last)
        if self.forbidden is not None:
            refused |= values == self.forbidden
        return refused if self.ignored is None else refused & (values != self.ignored)

    def kernel(self, ctx: KernelContext, row: Array, shard: Array) -> Array:
        xp, values = ctx.xp, shard.astype("int64", copy=False)
        refused = self.refused(values)
        if values.size:
            least = xp.where(refused, values, _INT64.max).min()
            greatest = xp.where(refused, values, _INT64.min).max()
            found = xp.stack([xp.full((), self.code, "int64"), least, greatest])
            row[...] = xp.where(refused.any() & (row[0] == 0), found, row)
        return xp.where(refused, self.harmless, values)


class BoundsCheck:
    """Checks one operand against its op's `Bounds`.

    On the CPU it raises at once. Waiting for the result would stall a GPU or a pipeline, so there
    the error is recorded and raised later: see `deferred_errors`.
    """

    def __init__(self, op: str, bounds: Bounds, spec: Spec) -> None:
        self.operand = bounds.operand
        #: An addend says nothing about a value, so a partial sum is checked once it is reduced.
        self.after_preparation = spec.layout.is_partial
        self._op = op
        self._bounds = bounds
        self._backend = backend_for(spec.layout.device)
        self._find = self._backend.bind(self._offenders)
        self._descriptor = None
        if self.after_preparation or not spec.layout.is_everywhere:
            self._descriptor = transport.CollectiveDescriptor(
                f"{op}: checking the values of {spec}"
            )
        self._task = Task(f"check for {op}", self._check, Effect.ALWAYS)
        self._check_op = CheckBounds(
            deferred_errors.register(f"{op} {bounds[1:]}", self._error),
            bounds.allowed.start,
            bounds.allowed.stop - 1,
            bounds.ignored,
            bounds.forbidden,
        )
        self._deferred_tasks: dict[Spec, Task] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        """Check `tensor`, and return the tensor to use, whose values are all allowed."""
        if (self._backend.on_host and not state.defers_checks) or not self._bounds.allowed:
            perform(self._task, tensor._data, tensor._lineage)
            return tensor
        errors, shard = deferred_errors.error_buffer(self._backend), tensor._data
        if shard is not None:
            row = errors.private_row if self._descriptor is None else errors.shared_row
            shard = perform(self._deferred_task(tensor._spec), row, shard)
        if self._descriptor is not None and not state.defers_checks:
            errors.share(hash((self._descriptor.digest, tensor._lineage)))
        return wrap(shard, tensor._spec, tensor._lineage)

    def _deferred_task(self, spec: Spec) -> Task:
        if spec not in self._deferred_tasks:
            ctx = KernelContext(self._backend, [None, spec], [spec])
            kernel = build_kernel(self._check_op, ctx, [None, None])
            self._deferred_tasks[spec] = Task(self._task.name, kernel, Effect.WRITE)
        return self._deferred_tasks[spec]

    def _check(self, shard: Array, lineage: int) -> None:
        found = [] if shard is None else self._find(shard)
        if self._descriptor is not None:
            group = transport.world_group()
            if transport.current.agree(group, self._descriptor, lineage, bool(found)):
                reports = transport.current.gather_objects(group, self._descriptor, found)
                found = [value for report in reports for value in report]
        if found:
            raise self._error(min(found), max(found))

    def _offenders(self, shard: Array) -> list[int]:
        """The least and the greatest of the shard's refused values, if it has any."""
        if not self._backend.has_values(shard):
            return []
        values = shard.astype("int64", copy=False)
        refused = values[self._check_op.refused(values)]
        return [int(refused.min()), int(refused.max())] if refused.size else []

    def _error(self, least: int, greatest: int) -> Exception:
        # The same value is named however the tensor is split.
        value = greatest if greatest >= self._bounds.allowed.stop else least
        return self._bounds.error(f"{self._op}: {self._bounds.message.format(value)}")
