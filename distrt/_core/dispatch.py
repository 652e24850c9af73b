"""The path of one op: look up its plan, run it, record it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from distrt._core.gradients import OpNode
from distrt._core.op import Op, ViewOp
from distrt._core.plan import Plan
from distrt._core.state import Scope, state
from distrt._core.storage import ViewStep
from distrt._core.tasks import perform
from distrt._core.tensor import Tensor, wrap
from distrt._core.views import link, refresh
from distrt._layout.spec import Spec


@functools.lru_cache(maxsize=16384)
def _plan(
    op_type: type[Op], scope: Scope, attributes: tuple[tuple[str, Any], ...], *operands: Spec | type
) -> Plan:
    op = op_type(**dict(attributes))
    plan = Plan(op, scope, operands)
    if plan.is_view:
        assert isinstance(op, ViewOp)
        take = functools.partial(apply, op_type, **dict(attributes))
        plan.view_step = ViewStep(take, op.put_back, moves=bool(plan.preparations))
    return plan


def apply(op_type: type[Op], /, *operands: Any, **attributes: Any) -> Any:
    """Run an op. Returns its output, or a tuple if it infers a sequence of them."""
    if state.recorder is not None:
        state.recorder.will_read(operands)
    specs: list[Spec | type] = []
    shards = []
    lineages = []
    requires_grad = False
    for operand in operands:
        if isinstance(operand, Tensor):
            if operand._view is not None:
                refresh(operand)
            if operand._node is not None:
                requires_grad = True
            specs.append(operand._spec)
            shards.append(operand._data)
            lineages.append(operand._lineage)
        else:
            specs.append(type(operand))
            shards.append(operand)
    plan = _plan(op_type, state.autocast, tuple(attributes.items()) if attributes else (), *specs)

    prepared: Sequence[Any] = operands
    if plan.preparations or plan.checks:
        prepared = _prepare(plan, operands, shards)
    data = None if plan.task is None else perform(plan.task, *shards)
    lineage = plan.stamp and hash((plan.stamp, *lineages))

    if plan.has_one_output:
        result: Any = wrap(data, plan.outputs[0], lineage)
        outputs = (result,)
        if plan.view_step is not None:
            link(result, operands[0], plan.view_step)
    else:
        result = outputs = _wrap_all(plan, data, lineage)
    if requires_grad and state.grad_enabled:
        _record(plan, prepared, outputs)
    return result


def _prepare(plan: Plan, operands: Sequence[Any], shards: list[Any]) -> list[Any]:
    """The operands after their casts and moves. Their shards replace those in `shards`."""
    prepared = list(operands)
    for index, step in plan.preparations:
        prepared[index] = step(operands[index])
        shards[index] = prepared[index]._data
    for check in plan.checks:
        check((prepared if check.after_preparation else operands)[check.operand])
    return prepared


def _wrap_all(plan: Plan, data: Any, lineage: int) -> Any:
    if len(plan.outputs) == 1:
        data = [data]
    return tuple(
        wrap(None if plan.task is None else data[index], spec, lineage and lineage ^ index)
        for index, spec in enumerate(plan.outputs)
    )


def _record(plan: Plan, operands: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    edges = [
        (operand._node, operand._output)
        if differentiable and isinstance(operand, Tensor) and operand._node is not None
        else None
        for operand, differentiable in zip(operands, plan.differentiable, strict=True)
    ]
    needs = tuple([edge is not None for edge in edges])
    if True in needs:
        outputs[0]._node = OpNode(plan.recipe(needs), edges, operands, outputs)
