"""`backward`, `grad` and Tensor's autograd methods, which check arguments and start the engine."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

from distrt._core.autograd import hooks
from distrt._core.autograd.engine import deposit_gradients, run_backward
from distrt._core.autograd.grad_layout import check_gradient
from distrt._core.autograd.tape import Edge, edge_to
from distrt._core.dispatch.dispatcher import apply
from distrt._core.state import override
from distrt._core.tasks import refuse_while_recording
from distrt._core.tensor import Tensor, leaf_of
from distrt._core.tensor.views import refresh
from distrt._layout.spec import Spec, make_spec
from distrt._ops.arguments import tensor_argument
from distrt._ops.creation.filled import Full

Tensors = Tensor | Sequence[Tensor]
OptionalTensors = Tensor | Sequence[Tensor | None] | None
T = TypeVar("T", bound=Tensor)


def _listed(op: str, tensors: Tensors) -> list[Tensor]:
    found = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if not found:
        raise ValueError(f"{op}: the sequence of tensors is empty.")
    return [tensor_argument(op, tensor, "each element") for tensor in found]


def _edge(op: str, role: str, position: int, tensor: Tensor) -> Edge:
    edge = edge_to(refresh(tensor))
    if edge is None:
        raise RuntimeError(
            f"{op}: {role} {position} ({tensor._spec}) does not require grad and has no grad_fn."
        )
    return edge


@functools.lru_cache(maxsize=256)
def _gradient_spec(spec: Spec) -> Spec:
    return make_spec(spec.shape, spec.dtype, spec.layout.reduced())


def _seeds(op: str, outputs: Tensors, gradients: OptionalTensors) -> list[tuple[Edge, Tensor]]:
    tensors = _listed(op, outputs)
    if gradients is None:
        gradients = [None] * len(tensors)
    given: list[Any] = list(gradients) if isinstance(gradients, list | tuple) else [gradients]
    if len(given) != len(tensors):
        raise RuntimeError(f"{op}: got {len(tensors)} tensors but {len(given)} gradients.")
    seeds = []
    for position, (tensor, gradient) in enumerate(zip(tensors, given, strict=True)):
        edge, spec = _edge(op, "output", position, tensor), tensor._spec
        if gradient is not None:
            check_gradient(op, gradient, spec)
        elif spec.numel == 1:
            gradient = apply(Full, 1, spec=_gradient_spec(spec))
        else:
            raise RuntimeError(
                f"{op}: a gradient is implied only for scalar outputs, and this one has shape "
                f"{spec.shape}. Pass its gradient."
            )
        seeds.append((edge, gradient))
    return seeds


def backward(
    tensors: Tensors,
    grad_tensors: OptionalTensors = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensors | None = None,
) -> None:
    """Add the gradients of `tensors` to the `.grad` of the leaves, or of `inputs` alone.

    Each `.grad` has its leaf's placement, sbp and dtype.

    >>> x = flow.ones(2, requires_grad=True)
    >>> flow.autograd.backward((x * x).sum())
    >>> x.grad.tolist()
    [2.0, 2.0]
    """
    keep = create_graph if retain_graph is None else retain_graph
    if inputs is not None or create_graph:
        refuse_while_recording(
            "backward", "has inputs= or create_graph=", "Use flow.autograd.grad."
        )
    if inputs is None:
        seeds = _seeds("backward", tensors, grad_tensors)
        run_backward(seeds, retain_graph=keep, create_graph=create_graph)
        return
    targets = list(dict.fromkeys(_listed("backward", inputs)))
    found = _gradients("backward", tensors, targets, grad_tensors, keep, create_graph)
    with override(grad_enabled=create_graph, autocast=()):
        pairs = zip(targets, found, strict=True)
        roots = [tensor._node for tensor in _listed("backward", tensors) if tensor._node]
        deposit_gradients(roots, [(leaf_of(x), grad) for x, grad in pairs if grad is not None])


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: OptionalTensors = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool = False,
    *,
    materialize_grads: bool = False,
) -> tuple[Tensor | None, ...]:
    """The gradients of `outputs` with respect to `inputs`, in their layouts. No `.grad` changes.

    >>> x = flow.ones(2, requires_grad=True)
    >>> flow.autograd.grad((x * x).sum(), x)[0].tolist()
    [2.0, 2.0]
    """
    if not only_inputs:
        raise NotImplementedError("grad: only_inputs=False is not supported. Use backward().")
    targets = _listed("grad", inputs)
    keep = create_graph if retain_graph is None else retain_graph
    found = _gradients("grad", outputs, targets, grad_outputs, keep, create_graph)
    for position, target in enumerate(targets):
        if found[position] is None and materialize_grads:
            found[position] = target.new_zeros(target.shape)
        elif found[position] is None and not allow_unused:
            raise RuntimeError(
                f"grad: input {position} ({target._spec}) has not been used in the graph. "
                "Pass allow_unused=True to get None for it."
            )
    return tuple(found)


def _gradients(
    op: str,
    outputs: Tensors,
    inputs: Sequence[Tensor],
    grad_outputs: OptionalTensors,
    retain_graph: bool,
    create_graph: bool,
) -> list[Tensor | None]:
    seeds = _seeds(op, outputs, grad_outputs)
    edges = [_edge(op, "input", position, tensor) for position, tensor in enumerate(inputs)]
    found = run_backward(
        seeds, retain_graph=retain_graph, create_graph=create_graph, capture=set(edges)
    )
    return [found.get(edge) for edge in edges]


def _backward_method(
    self: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    """`flow.autograd.backward` of this tensor."""
    backward(self, gradient, retain_graph, create_graph, inputs=inputs)


def _requires_grad_(self: T, requires_grad: bool = True) -> T:
    """Set `requires_grad`, and return the tensor."""
    self.requires_grad = requires_grad
    return self


def _detach_(self: T) -> T:
    """Cut the tensor off from its history."""
    view = refresh(self)._view
    if view is not None and view.is_differentiable and self.requires_grad:
        raise RuntimeError("detach_: a view shares its base's history. Use detach().")
    self._node = None
    return self


class BackwardMethods:
    backward = _backward_method
    requires_grad_ = _requires_grad_
    detach_ = _detach_
    retain_grad = hooks.retain_grad
    register_hook = hooks.register_hook
    register_post_accumulate_grad_hook = hooks.register_post_accumulate_grad_hook
