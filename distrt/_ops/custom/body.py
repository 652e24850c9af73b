"""Calls a custom op's function on one rank's shards, and differentiates it there.

The function records a tape of local tensors, which is separate from the caller's. Backward runs
that tape if it has the same shards as forward had. Otherwise it calls the function again.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from distrt._backends import Array, backend_for
from distrt._core.autograd.engine import reachable, run_backward
from distrt._core.autograd.tape import Edge, edge_to, leaf_of
from distrt._core.dispatch.op import Opaque, Result
from distrt._core.state import state
from distrt._core.tensor import Tensor, alias
from distrt._core.tensor.views import refresh
from distrt._layout.device import Device
from distrt._ops.custom.isolation import Isolation, local_operand


class NoGradientError(RuntimeError):
    """The function computes with an operand's array, and has no backward for that."""


class _Tape(NamedTuple):
    """One run of a function: its operands, and the history of each output."""

    inputs: Sequence[Tensor]
    edges: Sequence[Edge | None]
    has_read_values: bool


class Body(Opaque):
    """The work of one call, which is the op's last operand. A graph keeps it for its replays."""

    def __init__(self, name: str, operands: Sequence[Tensor]) -> None:
        self.name = name
        self._grad_enabled = state.grad_enabled
        self._needs = [state.grad_enabled and tensor.requires_grad for tensor in operands]
        # A tape would hold on to the gathered copy of a ZeRO-3 parameter.
        is_gathered = any(tensor._spec.gather_axis is not None for tensor in operands)
        self._keeps_tape = any(self._needs) and not is_gathered
        #: The shards and the tape of the latest run.
        self._kept: tuple[Sequence[Array], _Tape] | None = None

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def evaluate(self, inputs: Sequence[Tensor], shards: Sequence[Array]) -> Sequence[Tensor]:
        """The outputs, from `inputs`, which are local tensors of `shards`."""
        raise NotImplementedError

    def run(self, shards: Sequence[Array], wanted: Sequence[Result], device: Device) -> list[Array]:
        """The outputs' shards, which must have the `wanted` shapes, in the wanted dtypes."""
        self._kept = None
        operands = list(map(local_operand, shards))
        isolation = Isolation(self.name)
        outputs, tape = self.record(isolation, operands, shards, self._needs, self._grad_enabled)
        for number, (output, result) in enumerate(zip(outputs, wanted, strict=True)):
            if output.shape != result.shape or output.device != device:
                raise RuntimeError(
                    f"{self.name}: output {number} has the shape {tuple(output.shape)} on "
                    f"{output.device}, but for shards of the shapes "
                    f"{', '.join(str(shard.shape) for shard in shards)} the rule gives "
                    f"{result.shape} on {device}."
                )
        if self._keeps_tape:
            self._kept = shards, tape
        # These are copies, since an output may be an operand or a buffer that the function reuses.
        cast, pairs = backend_for(device).cast, zip(outputs, wanted, strict=True)
        return [cast(output._data, result.dtype) for output, result in pairs]

    def record(
        self,
        isolation: Isolation,
        operands: Sequence[Tensor],
        shards: Sequence[Array],
        needs: Sequence[bool],
        grad_enabled: bool,
    ) -> tuple[list[Tensor], _Tape]:
        """Evaluate the function, with a history for the operands in `needs`."""
        with isolation.entered(grad_enabled):
            inputs = [
                alias(tensor).requires_grad_() if need and not tensor.requires_grad else tensor
                for tensor, need in zip(operands, needs, strict=True)
            ]
            returned = self.evaluate(inputs, shards)
            isolation.will_read(returned)
            outputs = list(map(refresh, returned))
        isolation.check_history(outputs)
        return outputs, _Tape(inputs, list(map(edge_to, outputs)), isolation.has_read_values)

    def take_tape(self, shards: Sequence[Array]) -> _Tape | None:
        """Hand over the tape of the latest run, if that run was on `shards`."""
        if self._kept is None or not all(map(operator.is_, self._kept[0], shards)):
            return None
        (_, tape), self._kept = self._kept, None
        return tape


class Forward(Body):
    """Calls `function`, which takes the operands and returns the checked outputs."""

    def __init__(
        self, name: str, operands: Sequence[Tensor], function: Callable[..., Sequence[Tensor]]
    ) -> None:
        super().__init__(name, operands)
        self._function = function

    def evaluate(self, inputs: Sequence[Tensor], shards: Sequence[Array]) -> Sequence[Tensor]:
        return self._function(*inputs)


class Backward(Body):
    """Gives the `needed` operands' gradients of another body, from those of its `used` outputs.

    Its operands are that body's, followed by those gradients. It can be differentiated in turn.
    """

    def __init__(
        self, forward: Body, operands: Sequence[Tensor], used: Sequence[int], needed: Sequence[int]
    ) -> None:
        super().__init__(f"{forward.name}_backward", operands)
        self._forward, self._used, self._needed = forward, used, needed

    def evaluate(self, inputs: Sequence[Tensor], shards: Sequence[Array]) -> Sequence[Tensor]:
        count, creates_graph = len(inputs) - len(self._used), state.grad_enabled
        # A second derivative needs a history that starts at these inputs.
        tape = None if creates_graph else self._forward.take_tape(shards[:count])
        if tape is None:
            needs = [index in self._needed for index in range(count)]
            assert isinstance(state.executor, Isolation)
            _, tape = self._forward.record(
                state.executor, inputs[:count], shards[:count], needs, grad_enabled=True
            )
        self._check_reached(tape)
        edges = [tape.edges[index] for index in self._used]
        seeds = [(edge, grad) for edge, grad in zip(edges, inputs[count:], strict=True) if edge]
        leaves = [tape.inputs[index] for index in self._needed]
        targets: dict[Edge, Tensor] = {(leaf_of(leaf), 0): leaf for leaf in leaves}
        found = run_backward(
            seeds, retain_graph=creates_graph, create_graph=creates_graph, capture=targets
        )
        return [
            found[edge] if edge in found else tensor.new_zeros(tensor.shape)
            for edge, tensor in targets.items()
        ]

    def _check_reached(self, tape: _Tape) -> None:
        """Raise if an operand has no path to the outputs, and may have been read as an array."""
        if not tape.has_read_values or any(tensor.numel() == 0 for tensor in tape.inputs):
            return
        _, leaves = reachable([edge[0] for edge in tape.edges if edge])
        missed = [index for index in self._needed if tape.inputs[index]._node not in leaves]
        if missed and isinstance(self._forward, Backward):
            raise NoGradientError(
                f"backward: a second derivative cannot pass through {self._forward.name}, because "
                "autograd cannot follow the arrays or numbers that it computes with. Write that "
                "backward with tensor ops, or with another flow.autograd.Function."
            )
        if missed:
            raise NoGradientError(
                f"backward: {self._forward.name} has no gradient for operand {missed[0]}, because "
                "autograd cannot follow the arrays or numbers that it computes with. Put the "
                "kernel into a flow.autograd.Function, or detach the operand before the call."
            )
