"""The tape: the graph of nodes that the forward pass records and the backward pass runs."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

from distrt._core.trace.origins import Use, current_origin, tracking
from distrt._layout.spec import Spec

if TYPE_CHECKING:
    from distrt._core.distributed.ddp_reducer import Reducer
    from distrt._core.distributed.zero import Partition
    from distrt._core.tensor import Tensor

Gradients = Sequence["Tensor | None"]
#: A node and the number of one of its outputs.
Edge = tuple["Node", int]

_sequence_numbers = itertools.count()


def next_order() -> int:
    """A number above the `order` of all nodes so far, and below that of all later ones."""
    return next(_sequence_numbers)


class Node:
    """One step of a computation. It turns its outputs' gradients into its operands'.

    A gradient may be returned in any layout and dtype, and still broadcast: the engine conforms it
    to the spec at the other end of its edge (`grad_layout.conform_grad`).
    """

    __slots__ = ("__weakref__", "edges", "hooks", "order", "origin", "restore", "specs")

    def __init__(self, edges: Sequence[Edge | None], specs: Sequence[Spec]) -> None:
        #: One per operand; None where no gradient is needed.
        self.edges = edges
        #: The specs of the outputs.
        self.specs = specs
        #: Backward runs nodes from the newest to the oldest, which is the same order on all ranks.
        self.order = next(_sequence_numbers)
        #: By output number and then by handle: functions that see, and may replace, a gradient.
        self.hooks: dict[int, dict[Any, Callable[[Tensor], Tensor | None]]] | None = None
        #: Set while recomputation has dropped the saved tensors. Calling it recomputes them.
        self.restore: Callable[[], None] | None = None
        #: The user's line that made the node, if origins were being tracked.
        self.origin = current_origin() if tracking.count else None

    def name(self) -> str:
        raise NotImplementedError

    def backward(self, gradients: Gradients) -> Gradients:
        raise NotImplementedError

    def backward_for(self, gradients: Gradients, wanted: Sequence[bool]) -> Gradients:
        """`backward`, which may leave out the gradients of the operands that are not wanted."""
        return self.backward(gradients)

    def release(self) -> None:
        """Drop the tensors that were saved for `backward`."""

    def signature(self) -> object:
        """A value that is equal for nodes that could use each other's saved tensors."""
        return self.name(), list(self.specs)

    def saved_tensors(self) -> Sequence[tuple[Tensor, int]]:
        """The tensors that were saved for `backward`, each with its version at that time."""
        return ()

    def take_saved(self, twin: Self) -> None:
        """Take the saved tensors of `twin`, this node's counterpart in a recomputation."""

    def hooks_of(self, output: int) -> dict[Any, Callable[[Tensor], Tensor | None]]:
        if self.hooks is None:
            self.hooks = {}
        return self.hooks.setdefault(output, {})

    def __repr__(self) -> str:
        return f"<{self.name()} backward>"


class Leaf(Node):
    """Holds a tensor's `.grad`. It refers to the tensor weakly, so there is no cycle."""

    __slots__ = (
        *("after_accumulation", "grad", "partition", "prefetch_bytes"),
        *("reducer", "tensor", "use"),
    )

    def __init__(self, spec: Spec, tensor: Tensor | None = None) -> None:
        super().__init__((), (spec,))
        self.tensor = None if tensor is None else weakref.ref(tensor)
        self.grad: Tensor | None = None
        self.after_accumulation: dict[Any, Callable[[], None]] = {}
        #: Set if every rank has a copy of this local tensor, and their gradients are averaged.
        self.reducer: Reducer | None = None
        #: Set under ZeRO's stages 1 and 2. Read it through `distributed.zero`.
        self.partition: Partition | None = None
        #: The setting of `enable_zero`, which bounds the memory of transfers in the background.
        self.prefetch_bytes = 0
        #: Set by a backward pass that tracks origins.
        self.use: Use | None = None

    def name(self) -> str:
        return "leaf"

    def is_away_from(self, grad: Tensor) -> bool:
        """Whether `grad` is still on another placement, which the tensor was moved to."""
        return grad._spec.layout.placement != self.specs[0].layout.placement

    def reduced_with(self) -> Sequence[Leaf]:
        """The leaves whose gradients DDP averages together with this one's, itself included."""
        group = () if self.reducer is None else self.reducer.leaves()
        return group if self in group else (self,)


def leaf_of(tensor: Tensor) -> Leaf:
    if tensor._leaf is None:
        tensor._leaf = Leaf(tensor._spec, tensor)
    return tensor._leaf


class LambdaNode(Node):
    """A node with one output, whose backward is a function that saves no tensors."""

    __slots__ = ("_function", "_name")

    def __init__(
        self,
        name: str,
        edges: Sequence[Edge | None],
        spec: Spec,
        function: Callable[[Tensor], Gradients],
    ) -> None:
        super().__init__(edges, (spec,))
        self._name = name
        self._function = function

    def name(self) -> str:
        return self._name

    def backward(self, gradients: Gradients) -> Gradients:
        assert gradients[0] is not None
        return self._function(gradients[0])


def edge_to(tensor: Tensor) -> Edge | None:
    return None if tensor._node is None else (tensor._node, tensor._output)


def version_of(tensor: Tensor) -> int:
    """The tensor's version, which every in-place write that autograd sees increases."""
    return tensor._replacements + (0 if tensor._storage is None else tensor._storage.version)


def check_unchanged(op: str, tensor: Tensor, version: int) -> None:
    """Raise if `tensor`, which `op` saved at `version`, has been written since."""
    if version_of(tensor) != version:
        raise RuntimeError(
            f"backward: {op} needs a tensor ({tensor._spec}) that has been modified by an inplace "
            "operation since. Use the out-of-place form, or clone the tensor before writing to it."
        )


def already_released(op: str) -> RuntimeError:
    return RuntimeError(
        f"backward: this goes through {op} a second time, but its saved tensors were freed by the "
        "first. Pass retain_graph=True to the earlier call."
    )
