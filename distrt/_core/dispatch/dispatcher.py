"""Runs one op: looks up its cached plan, prepares the operands, calls the kernel and records it.

Every op comes through here, so all that depends only on specs is left to `plan.Plan`. The package's
docstring follows `x @ w` from start to end.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, TypeVar

from distrt._backends.plans import plan_cache
from distrt._core.autograd.backward_plan import OpNode
from distrt._core.autograd.tape import Edge
from distrt._core.dispatch.op import Op, ViewOp
from distrt._core.dispatch.plan import Plan
from distrt._core.dispatch.reuse import known_sum
from distrt._core.executor import EAGER
from distrt._core.launch import quiet_context
from distrt._core.state import Scope, state
from distrt._core.tensor import Tensor, wrap
from distrt._core.tensor.storage import ViewStep
from distrt._core.tensor.views import link, refresh
from distrt._layout.spec import Spec

Other = TypeVar("Other")
_ABSENT: Any = NoneType


@plan_cache(16384)
def _plan(
    op_type: type[Op], scope: Scope, attributes: tuple[tuple[str, Any], ...], *operands: Spec | type
) -> Plan:
    """The cached plan of a call. An operand that is not a tensor is represented by its type."""
    op = op_type(**dict(attributes))
    plan = Plan(op, scope, operands)
    if plan.is_view:
        assert isinstance(op, ViewOp)
        take = functools.partial(apply, op_type, **dict(attributes))
        moves, call = bool(plan.preparations), (op_type, attributes)
        plan.view_step = ViewStep(take, op.put_back, moves, op.offset_in, call)
    return plan


def apply(op_type: type[Op], /, *operands: Any, **attributes: Any) -> Any:
    """Run an op on local or global tensors. For global ones, all ranks call this.

    Args:
        op_type: The op's class.
        *operands: Tensors, numbers or None, in the order that the op's `kernel` takes them.
        **attributes: Values for the op's fields. They are part of the plan's cache key.

    Returns:
        The output, or a tuple of outputs if the op's `infer` returns a sequence.
    """
    executor = state.executor
    if executor is not EAGER:
        executor.will_read(operands)
    specs: list[Spec | type] = []
    shards = []
    # A lineage is a hash of the ops that made a tensor. Ranks compare it before a transfer.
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
    if plan.prepares:
        for index in plan.partial_sums:
            if (total := known_sum(op_type.name, operands[index])) is not None:
                replaced = [total if each is operands[index] else each for each in operands]
                return apply(op_type, *replaced, **attributes)
        if plan.kept_split:
            prepared = _gather(plan, operands, shards, requires_grad and state.grad_enabled)
        else:
            prepared = _prepare(plan, operands, shards)
    if plan.task is None:
        data = None
    elif executor is EAGER:
        data = quiet_context().run(plan.task.run, *shards)
    else:
        data = executor.perform(plan.task, shards)
    for index in plan.shared_numbers:
        # NaN hashes by its address, which differs between ranks.
        number = operands[index]
        lineages.append(number if number == number else 0)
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


def binary_fast_path(
    op_type: type[Op], general: Callable[[Tensor, Other], Tensor], *, with_none: bool = False
) -> Callable[[Tensor, Other], Tensor]:
    """Return a faster form of `general`, which for two tensors must be `apply(op_type, a, b)`.

    Programs call operators such as `+` and `@` most of all. The returned function is `apply`
    without its loops, for a plan that is only a kernel call. It falls back on `general` for
    anything else, such as an operand that has to move. `with_none` passes None as a third operand.
    """

    def run(input: Tensor, other: Other) -> Tensor:
        if not (isinstance(other, Tensor) and input._view is other._view is None):
            return general(input, other)
        if state.executor is not EAGER:
            return general(input, other)
        if with_none:
            plan = _plan(op_type, state.autocast, (), input._spec, other._spec, _ABSENT)
        else:
            plan = _plan(op_type, state.autocast, (), input._spec, other._spec)
        kernel = plan.plain_kernel
        if kernel is None:
            return general(input, other)
        if with_none:
            data = quiet_context().run(kernel, input._data, other._data, None)
        else:
            data = quiet_context().run(kernel, input._data, other._data)
        lineage = plan.stamp and hash((plan.stamp, input._lineage, other._lineage))
        result = wrap(data, plan.outputs[0], lineage)
        if (input._node is not None or other._node is not None) and state.grad_enabled:
            _record(plan, (input, other, None) if with_none else (input, other), (result,))
        return result

    return run


def _prepare(plan: Plan, operands: Sequence[Any], shards: list[Any]) -> list[Any]:
    """Check, cast and redistribute the operands. Returns them, and updates `shards` to match."""
    prepared = list(operands)
    for index, step in plan.preparations:
        prepared[index] = step(prepared[index])
        shards[index] = prepared[index]._data
    return prepared


def _gather(plan: Plan, operands: Sequence[Any], shards: list[Any], records: bool) -> list[Any]:
    """`_prepare` for a call with a ZeRO-3 parameter, which is stored split and gathered for use.

    The gathered copies go into `shards` for the kernel. The returned operands, which the tape
    saves, are still split, so that backward gathers them again.
    """
    stored = list(operands)
    for index, step in plan.shard_casts:
        stored[index] = step(stored[index])
        shards[index] = stored[index]._data
    prepared = _prepare(plan, stored, shards)
    if records and not plan.op.selects:
        for index, keep in plan.kept_split:
            prepared[index] = stored[index] if keep is None else keep(stored[index])
    return prepared


def _wrap_all(plan: Plan, data: Any, lineage: int) -> Any:
    if len(plan.outputs) == 1:
        data = [data]
    return tuple(
        wrap(None if plan.task is None else data[index], spec, lineage and lineage ^ index)
        for index, spec in enumerate(plan.outputs)
    )


def _record(plan: Plan, operands: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    """Put the call on the tape, if a differentiable operand requires grad."""
    edges: list[Edge | None] = [None] * len(operands)
    needs = 0
    for index in plan.differentiable:
        operand = operands[index]
        if operand._node is not None:
            edges[index] = (operand._node, operand._output)
            needs |= 1 << index
    if needs:
        backward_plan = plan.backward_plans.get(needs) or plan.add_backward_plan(needs)
        outputs[0]._node = OpNode(backward_plan, edges, operands, outputs)
