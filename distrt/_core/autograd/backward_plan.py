"""The tape's node for an op, and the cached plan that says what that node saves.

An op's gradient methods name the values that they need as parameters (see `Op`). A `BackwardPlan`
reads those signatures once, so that each call saves only the tensors that backward will use.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from distrt._core.autograd.tape import (
    Edge,
    Gradients,
    Node,
    already_released,
    check_unchanged,
    version_of,
)
from distrt._core.dispatch.op import Op
from distrt._core.state import state
from distrt._core.tensor import Tensor, alias, bare_alias
from distrt._layout.spec import Spec

#: Where an argument is in the list [*operands, rest, out, specs, needs].
Position = int | slice
#: A gradient method, and where its further arguments are.
Call = tuple[Callable[..., Any], list[Position]]
_EXTRAS = {"rest": -4, "out": -3, "specs": -2, "needs": -1}


@functools.cache
def _operand_positions(op_type: type[Op]) -> dict[str, Position]:
    parameters = list(inspect.signature(op_type.kernel).parameters.values())[2:]
    return {
        parameter.name: slice(index, -4) if parameter.kind is parameter.VAR_POSITIONAL else index
        for index, parameter in enumerate(parameters)
    }


@functools.cache
def _argument_positions(op_type: type[Op], method: str) -> list[Position]:
    known = _operand_positions(op_type) | _EXTRAS
    return [
        known[name] for name in list(inspect.signature(getattr(op_type, method)).parameters)[2:]
    ]


def differentiable_operands(op_type: type[Op], count: int) -> list[bool]:
    if hasattr(op_type, "grads"):
        return [True] * count
    names = list(_operand_positions(op_type))
    return [i < len(names) and hasattr(op_type, f"grad_{names[i]}") for i in range(count)]


class BackwardPlan:
    """What to save and call in order to differentiate one `Plan` for the operands in `needs`."""

    def __init__(self, op: Op, specs: Sequence[Spec | None], needs: tuple[bool, ...]) -> None:
        self.op, self.name = op, op.name
        self.signature = (type(op), vars(op), list(specs), needs)
        #: Whether one method, `grads`, returns the gradients of all operands.
        self.is_joint = hasattr(op, "grads")
        #: Which of the outputs' gradients the methods take.
        self.incoming: Position = slice(None) if op.differentiates_all else 0
        if self.is_joint:
            methods: list[str | None] = ["grads"]
        else:
            names = list(_operand_positions(type(op)))
            methods = [f"grad_{names[index]}" if need else None for index, need in enumerate(needs)]
        self.calls: list[Call | None] = [
            None if method is None else (getattr(op, method), _argument_positions(type(op), method))
            for method in methods
        ]
        #: The list that `Position` indexes, before a node has saved any tensors in it.
        self.blank: list[Any] = [*[None] * len(specs), None, None, specs, needs]
        used = [False] * len(self.blank)
        for call in filter(None, self.calls):
            for position in call[1]:
                indices = range(len(used))[position]
                for index in indices if isinstance(indices, range) else [indices]:
                    used[index] = True
        self.saved_operands = [index for index in range(len(specs)) if used[index]]
        self.saves_output = used[_EXTRAS["out"]]
        self.saves_rest = used[_EXTRAS["rest"]]


class OpNode(Node):
    """The node of one call to an op."""

    __slots__ = ("_plan", "_saved", "_versions")

    def __init__(
        self,
        plan: BackwardPlan,
        edges: Sequence[Edge | None],
        operands: Sequence[Any],
        outputs: Sequence[Tensor],
    ) -> None:
        Node.__init__(self, edges, (outputs[0]._spec,))
        self._plan = plan
        saved = plan.blank.copy()
        self._versions: list[tuple[Tensor, int]] = []
        for index in plan.saved_operands:
            saved[index] = operand = operands[index]
            if isinstance(operand, Tensor):
                self._versions.append((operand, version_of(operand)))
        if len(outputs) > 1 and (plan.saves_rest or plan.saves_output):
            saved[-4] = outputs[1:]
            self._versions += [(output, version_of(output)) for output in outputs[1:]]
        if plan.saves_output:
            # An alias, because the output itself refers to this node and would make a cycle.
            out = bare_alias(outputs[0])
            self._versions.append((out, version_of(out)))
            saved[-3] = out if len(outputs) == 1 else (out, *outputs[1:])
        self._saved: list[Any] | None = saved

    @property
    def op(self) -> Op:
        return self._plan.op

    def name(self) -> str:
        return self._plan.name

    def backward_for(self, gradients: Gradients, wanted: Sequence[bool]) -> Gradients:
        calls = self._plan.calls
        if not self._plan.is_joint:
            calls = [call if want else None for call, want in zip(calls, wanted, strict=True)]
        return self.backward(gradients, calls)

    def backward(self, gradients: Gradients, calls: Sequence[Call | None] = ()) -> Gradients:
        while self.restore:
            self.restore()
        plan, saved = self._plan, self._saved
        if saved is None:
            raise already_released(plan.name)
        for tensor, version in self._versions:
            check_unchanged(plan.name, tensor, version)
        if plan.saves_output and state.grad_enabled:
            saved = saved.copy()
            saved[-3] = self._with_history(saved[-3])
        grad = gradients[plan.incoming]
        results: list[Any] = []
        for call in calls or plan.calls:
            results.append(call and call[0](grad, *map(saved.__getitem__, call[1])))
        return results[0] if plan.is_joint else results

    def _with_history(self, out: Any) -> Any:
        """Attach the saved output to this node again, so that a second derivative passes here."""
        if isinstance(out, tuple):
            return (self._with_history(out[0]), *out[1:])
        out = alias(out)
        out._node = self
        return out

    def signature(self) -> tuple[type[Op], object, Sequence[Spec | None], Sequence[bool]]:
        return self._plan.signature

    def saved_tensors(self) -> Sequence[tuple[Tensor, int]]:
        return self._versions

    def take_saved(self, twin: OpNode) -> None:
        self._saved, self._versions = twin._saved, twin._versions

    def release(self) -> None:
        if self._versions:
            self._saved = None
            self._versions = []


def share_node(outputs: Sequence[Tensor]) -> None:
    """Give all floating point outputs of an op the node that `apply` has given to the first."""
    if (node := outputs[0]._node) is not None:
        node.specs = [output._spec for output in outputs]
        for number, output in enumerate(outputs):
            output._node = node if output.dtype.is_floating_point else None
            output._output = number
