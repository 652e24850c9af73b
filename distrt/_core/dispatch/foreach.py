"""Foreach ops: one in-place op on many tensors, run as one task for each device or placement.

Optimizers and gradient clipping use them. The operands form a table, in which a row has the
operands of one call to the op, such as a parameter with its state and its gradient.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from distrt._backends import Array, backend_for
from distrt._backends.plans import plan_cache
from distrt._core.dispatch.dispatcher import _plan
from distrt._core.dispatch.op import Op
from distrt._core.dispatch.plan import Plan
from distrt._core.distributed.lineages import derive
from distrt._core.state import state
from distrt._core.tasks import Task, perform
from distrt._core.tensor import Tensor, storage_of
from distrt._core.tensor.mutation import update
from distrt._core.tensor.views import refresh
from distrt._layout import strides
from distrt._layout.layout import Layout
from distrt._layout.spec import Spec

#: A column of that table: the same operand of every row.
Column = Sequence[Tensor]


def with_gradients(parameters: Column) -> tuple[Column, Column]:
    """Those of `parameters` that have a gradient, and their gradients."""
    grads = [None if each._leaf is None else each._leaf.grad for each in parameters]
    present = [grad for grad in grads if grad is not None]
    if len(present) < len(grads):
        parameters = [p for p, grad in zip(parameters, grads, strict=True) if grad is not None]
    return parameters, present


def foreach_update(
    op_type: type[Op],
    targets: Sequence[Column],
    operands: Sequence[Column],
    shared: Callable[[Layout], Sequence[Any]],
    **attributes: Any,
) -> None:
    """Run `mutation.update` on every row, in as few tasks as possible.

    Args:
        op_type: The op's class.
        targets: The columns that the op writes.
        operands: The columns that it only reads.
        shared: Returns the further operands that all rows of one device or placement share. It
            takes the layout of a row's first target, replicated.
        **attributes: Values for the op's fields.
    """
    columns = [*targets, *operands]
    places = _places(tuple([tensor._spec for tensor in columns[0]]))
    for place, rows in places.items():
        own = columns if len(places) == 1 else _chosen(columns, rows)
        _update_place(op_type, own, len(targets), shared(place), attributes)


@functools.lru_cache(maxsize=256)
def _places(specs: Sequence[Spec]) -> dict[Layout, list[int]]:
    places: dict[Layout, list[int]] = {}
    for row, spec in enumerate(specs):
        places.setdefault(spec.layout.replicated(), []).append(row)
    return places


def _chosen(columns: Sequence[Column], rows: Sequence[int]) -> list[Column]:
    return [[column[row] for row in rows] for column in columns]


def _update_place(
    op_type: type[Op],
    columns: Sequence[Column],
    written: int,
    shared: Sequence[Any],
    attributes: dict[str, Any],
) -> None:
    count = len(columns[0])
    tensors = list(itertools.chain.from_iterable(columns))
    targets = tensors[: written * count]
    plan = _foreach_plan(
        op_type,
        tuple(attributes.items()),
        count,
        written,
        tuple([tensor._spec for tensor in tensors]),
        tuple([each._spec if isinstance(each, Tensor) else type(each) for each in shared]),
    )
    alone = plan.alone
    if [tensor for tensor in tensors if tensor._view is not None]:
        # A write to a view may have to be carried to its base before the next one is made.
        alone = alone | {index % count for index, each in enumerate(targets) if each._view}
        for tensor in tensors[len(targets) :]:
            refresh(tensor)
    if alone:
        for row in sorted(alone):
            own = tensors[row::count]
            # `update` computes the same lineages, but not through `derive`, so a recorded step
            # could not repeat them.
            lineages = _new_lineages([plan.stamps[row]], own, written, shared)
            update(op_type, own[:written], *own[written:], *shared, **attributes)
            _set_lineages(own, lineages)
        if rest := [row for row in range(count) if row not in alone]:
            _update_place(op_type, _chosen(columns, rest), written, shared, attributes)
        return

    executor = state.executor
    executor.will_write(targets)
    executor.will_read(tensors)
    executor.will_read(shared)
    values = [refresh(each)._data if isinstance(each, Tensor) else each for each in shared]
    # Ranks outside the placement read the shards too, so that a meta tensor raises on all.
    shards = [tensor._data for tensor in tensors]
    if plan.task is not None:
        perform(plan.task, *shards, *values)
    _set_lineages(targets, _new_lineages(plan.stamps, tensors, written, shared))
    for target in targets:
        storage = target._storage or storage_of(target)
        storage.version += 1
        storage.memory.writes += 1
    executor.has_written(targets)


def _new_lineages(
    stamps: Sequence[int], tensors: Column, written: int, shared: Sequence[Any]
) -> Sequence[int]:
    """The targets' lineages after the op. `tensors` has the columns, one after another."""
    if not stamps[0]:
        return ()
    operands = [tensor._lineage for tensor in tensors]
    operands += [each._lineage for each in shared if isinstance(each, Tensor)]
    operands += [each for each in shared if each is not None and not isinstance(each, Tensor)]
    return derive(functools.partial(_hash_rows, stamps, len(tensors), written), operands)


def _hash_rows(stamps: Sequence[int], end: int, written: int, operands: Sequence[Any]) -> list[int]:
    """The same lineages as `apply` gives, since a row may run alone on some ranks only."""
    count = len(stamps)
    own = [operands[start : start + count] for start in range(0, end, count)]
    # NaN hashes by its address, which differs between ranks.
    common = [itertools.repeat(each if each == each else 0) for each in operands[end:]]
    rows = list(map(hash, zip(stamps, *own, *common, strict=False)))
    return [lineage ^ index for index in range(written) for lineage in rows]


def _set_lineages(tensors: Column, lineages: Sequence[int]) -> None:
    for tensor, lineage in zip(tensors, lineages, strict=False):
        tensor._lineage = lineage


class _ForeachPlan:
    """The plans of all rows. `specs` has those of the columns, one column after another."""

    def __init__(
        self,
        op_type: type[Op],
        attributes: tuple[tuple[str, Any], ...],
        count: int,
        written: int,
        specs: Sequence[Spec],
        shared: Sequence[Spec | type],
    ) -> None:
        plans = [
            _plan(op_type, (), attributes, *specs[row::count], *shared) for row in range(count)
        ]
        self.stamps = [plan.stamp for plan in plans]
        #: The rows that must run one at a time because something moves, such as a broadcast
        #: parameter whose state is split.
        self.alone = {row for row, plan in enumerate(plans) if not _is_in_place(plan)}
        #: None on a rank outside the placement.
        self.task: Task | None = None
        if not self.alone and (tasks := [plan.task for plan in plans if plan.task]):
            self.task = _foreach_task(tasks, specs[0].layout, len(specs) // count, written)


_foreach_plan = plan_cache(256)(_ForeachPlan)


def _is_in_place(plan: Plan) -> bool:
    return not plan.preparations and all(
        target is not None
        and (target.dtype, target.layout) == (output.dtype, output.layout)
        and not strides.overlaps_itself(target.shape, target.strides)
        for target, output in zip(plan.specs, plan.outputs, strict=False)
    )


def _foreach_task(tasks: Sequence[Task], layout: Layout, columns: int, written: int) -> Task:
    backend, count = backend_for(layout.device), len(tasks)
    sources = [task.source for task in tasks if task.source]
    tuned = backend.foreach_kernel(sources[0][0], [ctx for _, ctx, _ in sources], columns)
    kernels = [task.run for task in tasks]
    end = columns * count

    def run(*arguments: Any) -> list[Array]:
        shared = arguments[end:]
        # Each row's results are stored at once, so that only one row's take memory.
        for row in range(count) if tuned is None else tuned(arguments[:end], *shared):
            own = arguments[row:end:count]
            results = kernels[row](*own, *shared)
            for target, result in zip(own, [results] if written == 1 else results, strict=False):
                if result is not target:
                    backend.assign(target, result)
            results = result = None
        return list(arguments[: written * count])

    return Task(tasks[0].name, backend.bind(run))
