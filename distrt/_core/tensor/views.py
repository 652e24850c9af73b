"""Keeping views and their bases in step.

Usually a view's shard is memory of its base's shard. It is a copy when the base had to move first,
or when a shard's memory order did not allow a reshape. Either way the view keeps a link to its
parent: it is taken again when it is read after a write, and its own writes are carried back.
"""

from __future__ import annotations

from distrt._backends import backend_for
from distrt._core.autograd.tape import edge_to
from distrt._core.state import override, state
from distrt._core.tensor import Tensor, storage_of
from distrt._core.tensor.storage import View, ViewStep


def link(view: Tensor, parent: Tensor, step: ViewStep) -> None:
    """Record that `view` was just made from `parent`, which is up to date."""
    storage = view._storage = parent._storage or storage_of(parent)
    storage.memory.is_shared = True
    aliases = not step.moves and _shares_memory(view, parent)
    view._view = View(
        parent,
        step,
        parent._spec,
        storage,
        storage.memory,
        storage.memory.writes,
        aliases,
        aliases and (parent._view is None or parent._view.aliases_base),
        state.grad_enabled or parent._node is None,
        state.executor,
    )


def _shares_memory(view: Tensor, parent: Tensor) -> bool:
    shard, source = view._data, parent._data
    if shard is None or source is None or source.flags.c_contiguous or shard.size == 0:
        return True
    return backend_for(view._spec.layout.device).xp.may_share_memory(shard, source)


def refresh(tensor: Tensor) -> Tensor:
    """Bring a view's values and history up to date. Call this before reading `_data` or `_node`.

    This communicates if making the view did.
    """
    stale = []
    current = tensor
    while (view := current._view) is not None and view.seen != view.memory.writes:
        if view.is_void:
            current._view = None
            break
        stale.append((current, view))
        current = view.parent
    for current, view in reversed(stale):
        _retake(current, view)
    return tensor


def _retake(tensor: Tensor, view: View) -> None:
    """Take a stale view from its parent again, if its shard is a copy or its history is old."""
    parent, node = view.parent, tensor._node
    recorded = None if node is None or not view.is_differentiable else node.edges[0]
    rebase = view.is_differentiable and recorded != edge_to(parent)
    if rebase or not view.aliases_base:
        with override(grad_enabled=rebase, autocast=()):
            fresh = view.step.take(parent)
        assert fresh._view is not None
        tensor._data = fresh._data
        view.aliases_parent = fresh._view.aliases_parent
        if rebase:
            tensor._node, tensor._output = fresh._node, fresh._output
    view.seen = view.memory.writes


def ancestry(tensor: Tensor) -> list[tuple[Tensor, View]]:
    """`tensor` and each view above it with their links, from `tensor` towards the base."""
    chain = []
    while (view := tensor._view) is not None and not view.is_void:
        chain.append((tensor, view))
        tensor = view.parent
    return chain
