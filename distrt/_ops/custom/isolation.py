"""Runs a custom op's function apart from its caller's modes, and refuses what would go wrong.

The function sees only local tensors. It runs eagerly even while a graph records, and neither
autocast nor `global_mode` reaches it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from distrt._backends import Array, backend_for, backend_of
from distrt._core.autograd.engine import reachable
from distrt._core.autograd.tape import Node, next_order
from distrt._core.executor import Executor
from distrt._core.state import override, state
from distrt._core.tensor import Tensor, storage_of, wrap
from distrt._core.tensor.storage import Memory, Storage
from distrt._layout import dtypes
from distrt._layout.layout import local_layout
from distrt._layout.spec import make_spec

_PASS_IT = "Pass it as an argument, and add it to the rule."


class _OperandMemory(Memory):
    """The memory of an operand's shard, which the function may only read."""


def local_operand(shard: Array) -> Tensor:
    """A read-only local tensor of `shard`, in the row-major order that kernels expect."""
    backend = backend_for(backend_of(shard).device)
    array = shard.view() if shard.flags.c_contiguous else shard.copy(order="C")
    if backend.on_host:
        array.flags.writeable = False
    spec = make_spec(array.shape, dtypes.from_numpy(array.dtype), local_layout(backend.device))
    tensor = wrap(array, spec)
    tensor._storage = Storage(_OperandMemory())
    return tensor


class Isolation(Executor):
    """The executor for one run of the function of the op `name`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._outer = state.executor
        self._began = next_order()
        self._is_differentiated = False
        #: Whether the function has read values or arrays that autograd cannot follow.
        self.has_read_values = False

    def entered(self, grad_enabled: bool) -> override:
        self._is_differentiated = grad_enabled
        return override(
            executor=self,
            grad_enabled=grad_enabled,
            key_source=self._refuse_draw,
            autocast=(),
            cast_cache=None,
            default_layout=None,
            gradient_sink=None,
            ddp_averagings=None,
            counted_means=None,
            lineage_trace=None,
        )

    def will_read(self, operands: Sequence[Any]) -> None:
        for tensor in operands:
            if not isinstance(tensor, Tensor):
                continue
            if tensor.is_global:
                self._refuse(f"uses a global tensor ({tensor._spec}). {_PASS_IT}")
            if self._outer.has_computed(tensor._data):
                self._refuse(
                    f"uses a tensor ({tensor._spec}) that each call of the graph makes anew. "
                    + _PASS_IT
                )
            self._check_node(tensor._node)

    def will_write(self, tensors: Sequence[Tensor]) -> None:
        self.will_read(tensors)
        if any(isinstance(storage_of(tensor).memory, _OperandMemory) for tensor in tensors):
            self._refuse(
                "writes to an operand, whose shard may be a copy. Use the out-of-place form, or "
                "clone the operand first."
            )

    def has_computed(self, shard: Array) -> bool:
        return self._outer.has_computed(shard)

    def check_recordable(self, op: str, reason: str, remedy: str) -> None:
        # Grad mode is off inside an `autograd.Function`, which supplies its own gradient.
        self.has_read_values |= state.grad_enabled

    def check_history(self, outputs: Sequence[Tensor]) -> None:
        """Raise if the outputs depend on a tensor that requires grad but is not an operand."""
        inner, leaves = reachable([output._node for output in outputs if output._node])
        for node in (*leaves, *inner):
            self._check_node(node)

    def _check_node(self, node: Node | None) -> None:
        if self._is_differentiated and node is not None and node.order < self._began:
            self._refuse(
                f"uses a tensor ({node.specs[0]}) that requires grad, but would get no gradient. "
                + _PASS_IT
            )

    def _refuse_draw(self, *_: object) -> NoReturn:
        self._refuse(
            "draws random numbers, which would depend on how its operands are split. Draw them "
            "outside, and pass them as an operand."
        )

    def _refuse(self, what: str) -> NoReturn:
        raise RuntimeError(f"{self._name}: the function of a custom op {what}")
