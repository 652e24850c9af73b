"""Tensor hooks, `retain_grad`, and the accumulation of gradients into `.grad`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from distrt._backends import Array, Backend, backend_for
from distrt._backends.plans import plan_cache
from distrt._core.autograd.grad_layout import check_gradient, conform_grad
from distrt._core.autograd.tape import Edge, Leaf
from distrt._core.state import state
from distrt._core.tasks import Effect, Task, perform
from distrt._core.tensor import Tensor, leaf_of, storage_of
from distrt._core.tensor.conversion import convert
from distrt._core.tensor.views import refresh

#: The key of the hook that `retain_grad` adds.
RETAIN = object()


class RemovableHandle:
    """Adds `hook` to `hooks`, and takes it out again on `remove()` or at the end of a `with`."""

    def __init__(self, hooks: dict[Any, Any], hook: Callable[..., Any]) -> None:
        self._hooks = hooks
        self._key = object()
        hooks[self._key] = hook

    def remove(self) -> None:
        self._hooks.pop(self._key, None)

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _hooks(op: str, tensor: Tensor) -> dict[Any, Any]:
    node = refresh(tensor)._node
    if node is None:
        raise RuntimeError(f"{op}: the tensor does not require grad.")
    return node.hooks_of(tensor._output)


def register_hook(tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Call `hook(grad)` when the gradient is ready. A tensor that it returns replaces it.

    >>> x = flow.ones(2, requires_grad=True)
    >>> handle = x.register_hook(lambda grad: grad * 3)
    >>> x.sum().backward()
    >>> x.grad.tolist()
    [3.0, 3.0]
    """
    return RemovableHandle(_hooks("register_hook", tensor), hook)


def register_post_accumulate_grad_hook(
    tensor: Tensor, hook: Callable[[Tensor], None]
) -> RemovableHandle:
    """Call `hook(tensor)` after a gradient has been added to this leaf's `.grad`.

    >>> x = flow.ones(2, requires_grad=True)
    >>> handle = x.register_post_accumulate_grad_hook(lambda leaf: print(leaf.grad.tolist()))
    >>> x.sum().backward()
    [1.0, 1.0]
    """
    if not isinstance(tensor._node, Leaf):
        raise RuntimeError("register_post_accumulate_grad_hook: needs a leaf that requires grad.")
    reference = weakref.ref(tensor)

    def call() -> None:
        if (leaf := reference()) is not None:
            hook(leaf)

    return RemovableHandle(tensor._node.after_accumulation, call)


def retain_grad(tensor: Tensor) -> None:
    """Fill in `.grad` during backward, although this tensor is not a leaf.

    >>> y = flow.ones(2, requires_grad=True) * 2
    >>> y.retain_grad()
    >>> (y * 3).sum().backward()
    >>> y.grad.tolist()
    [3.0, 3.0]
    """
    hooks = _hooks("retain_grad", tensor)
    if not tensor.is_leaf:
        holder = leaf_of(tensor)
        hooks[RETAIN] = lambda grad: accumulate(holder, grad)


def follow_retained_grad(tensor: Tensor, previous: Edge | None) -> None:
    """After an in-place write, move the `retain_grad` hook to the tensor's new node."""
    if previous and previous[0].hooks and previous[0].hooks_of(previous[1]).pop(RETAIN, None):
        retain_grad(tensor)


def run_hooks(edge: Edge, grad: Tensor, *, retains: bool = True) -> Tensor:
    """Pass a finished gradient through its tensor's hooks."""
    node, output = edge
    hooks = dict(node.hooks.get(output, ())) if node.hooks else {}
    retain = hooks.pop(RETAIN, None)
    for hook in hooks.values():
        replacement = hook(claimed(grad))
        if replacement is not None:
            check_gradient("hook", replacement, node.specs[output])
            grad = conform_grad(claimed(replacement), node.specs[output])
    if retains and retain is not None:
        retain(claimed(grad))
    return grad


def deposit(leaf: Leaf, grad: Tensor) -> None:
    """Accumulate a finished gradient, and call the hooks that wait for that."""
    accumulate(leaf, grad)
    if leaf.after_accumulation:
        for hook in list(leaf.after_accumulation.values()):
            hook()


def accumulate(leaf: Leaf, grad: Tensor) -> None:
    """Add `grad` to `leaf.grad`, which has the leaf's layout and memory of its own."""
    spec = leaf.specs[0]
    if leaf.grad is None:
        # A gradient without a storage has no aliases, so it can become `.grad` without a copy.
        is_unclaimed = grad._storage is None and grad._spec.strides == spec.strides
        # Backward may still need it for other tensors, and a hook could write to it before then.
        is_unclaimed = is_unclaimed and not leaf.after_accumulation
        if not is_unclaimed or grad._spec.layout is not spec.layout:
            grad = convert("backward", grad, layout=spec.layout, copy=True)
            # A spec's strides need not match the shard's memory, and `.grad` reports its leaf's.
            grad._spec = spec.dense()
        leaf.grad = claimed(grad)
    elif grad.requires_grad or leaf.grad.requires_grad:
        leaf.grad = convert("backward", leaf.grad + grad, layout=spec.layout)
    else:
        leaf.grad.add_(grad)


def add_in_place(grad: Tensor, other: Tensor) -> None:
    """`grad += other` without a temporary, for gradients in one layout. `grad` has no aliases."""
    state.executor.will_read([grad, other])
    refresh(other)
    if grad._data is not None:
        perform(_addition(backend_for(grad._spec.layout.device)), grad._data, other._data)
    grad._lineage = hash((grad._lineage, other._lineage))


@plan_cache(64)
def _addition(backend: Backend) -> Task:
    def add(total: Array, addend: Array) -> None:
        backend.add_up([total, addend], total)

    return Task("add in place", backend.bind(add), Effect.WRITE)


def claimed(grad: Tensor) -> Tensor:
    """Mark a gradient that other code may hold, so that no leaf takes it without a copy."""
    storage_of(grad)
    return grad
