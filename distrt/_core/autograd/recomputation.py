"""Activation checkpointing: drops a function's saved tensors, and recomputes them in backward.

The nodes stay on the tape, so hooks, buckets and the order of backward are the same as without
recomputation. The second run makes a twin of each node, which hands over its saved tensors.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from distrt._core.autograd.tape import Leaf, Node, check_unchanged, next_order, version_of
from distrt._core.random import Generator, Key, key_source
from distrt._core.state import override, state
from distrt._core.tensor import Tensor, pytree
from distrt._core.tensor.views import refresh
from distrt._layout.layout import Layout

_OP = "checkpoint"
_MODES = ("autocast", "default_layout", "defers_checks")


def run_recomputed(function: Callable[..., Any], arguments: Any, same_draws: bool) -> Any:
    """Call `function` with `arguments`, which are (args, kwargs), and drop what it saves.

    With `same_draws`, the second run gets the same random numbers as the first.
    """
    if not state.grad_enabled:
        return function(*arguments[0], **arguments[1])
    return _Segment(function, arguments, same_draws).run_first(arguments)


def _run(function: Callable[..., Any], arguments: Any) -> tuple[Any, list[Node]]:
    """Return the function's result, and the new nodes that it depends on, oldest first."""
    began = next_order()
    with override(recomputed_run=began):
        result = function(*arguments[0], **arguments[1])
    roots = [refresh(tensor)._node for tensor in pytree.flatten(result)[0]]
    nodes = list(dict.fromkeys(node for node in roots if node and node.order > began))
    seen = set(nodes)
    for node in nodes:
        for edge in node.edges:
            if edge is not None and edge[0].order > began and edge[0] not in seen:
                seen.add(edge[0])
                nodes.append(edge[0])
    return result, sorted(nodes, key=attrgetter("order"))


def _saving(nodes: list[Node]) -> list[Node]:
    """The nodes that have saved tensors, or had them before they were dropped."""
    return [node for node in nodes if node.restore or node.saved_tensors()]


def _parameters_before(last: Node, nodes: list[Node]) -> list[Tensor]:
    """The parameters that can affect what the node `last` saves.

    Later ones are left out, since a hook may step them before the recomputation runs.
    """
    sources = [edge[0] for node in nodes if node.order <= last.order for edge in node.edges if edge]
    found = [leaf.tensor() for leaf in sources if isinstance(leaf, Leaf) and leaf.tensor]
    return [tensor for tensor in found if tensor is not None]


class _Segment:
    """The part of the tape that one call to the function has recorded.

    Its nodes refer to it until they are restored, so it refers to them weakly.
    """

    def __init__(self, function: Callable[..., Any], arguments: Any, same_draws: bool) -> None:
        self._function = function
        self._inputs, self._skeleton = pytree.flatten(arguments)
        self._modes = {name: getattr(state, name) for name in _MODES}
        self._keys: list[Key] | None = [] if same_draws else None
        self._versions = [(weakref.ref(refresh(x)), version_of(x)) for x in self._inputs]

    def run_first(self, arguments: Any) -> Any:
        with override(key_source=functools.partial(self._record_key, key_source())):
            result, all_nodes = _run(self._function, arguments)
        nodes = _saving(all_nodes)
        # An op may save only a cast or a view of a parameter, or nothing.
        parameters = _parameters_before(nodes[-1], all_nodes) if nodes else []
        self._versions += [(weakref.ref(x), version_of(x)) for x in parameters]
        self._nodes = list(map(weakref.ref, nodes))
        self._signatures = [node.signature() for node in nodes]
        for node in nodes:
            # Saved tensors that outlive this call, such as buffers, must not change before the
            # second run.
            self._versions += [(weakref.ref(x), version) for x, version in node.saved_tensors()]
            node.release()
            node.restore = self._run_again
        return result

    def _record_key(self, take: Callable[..., Key], generator: Generator, layout: Layout) -> Key:
        key = take(generator, layout)
        if self._keys is not None:
            self._keys.append(key)
        return key

    def _run_again(self) -> None:
        for saved, version in self._versions:
            if (tensor := saved()) is not None:
                check_unchanged(_OP, tensor, version)
        keys = iter(self._keys or ())

        def repeat_key(generator: Generator, layout: Layout) -> Key:
            if (key := next(keys, None)) is None:
                raise _differs("it draws more random numbers")
            return key

        with (
            _no_new_hooks(self._inputs),
            override(
                **self._modes,
                grad_enabled=True,
                cast_cache=None,
                is_recomputing=True,
                key_source=None if self._keys is None else repeat_key,
            ),
        ):
            twins = _saving(_run(self._function, pytree.unflatten(self._skeleton, self._inputs))[1])
        if next(keys, None) is not None:
            raise _differs("it draws fewer random numbers")
        self._compare(twins)
        for reference, twin in zip(self._nodes, twins, strict=True):
            if (node := reference()) is not None:
                # A nested segment has dropped its tensors again.
                node.restore = twin.restore and functools.partial(_restore_from, twin, reference)
                _hand_over(twin, node)

    def _compare(self, twins: list[Node]) -> None:
        for signature, twin in zip(self._signatures, twins, strict=False):
            if signature != twin.signature():
                raise _differs(f"the first op that differs is {twin.name()}, to {twin.specs[0]}")
        if len(twins) != len(self._signatures):
            raise _differs(f"{len(twins)} of its ops save tensors, not {len(self._signatures)}")


@contextmanager
def _no_new_hooks(inputs: Sequence[Tensor]) -> Iterator[None]:
    """Discard the hooks that the second run adds to `inputs`: the first run's are still there."""
    nodes = {x._node: x._node.hooks for x in inputs if x._node is not None}
    for node, hooks in nodes.items():
        node.hooks = hooks and {output: dict(each) for output, each in hooks.items()}
    try:
        yield
    finally:
        for node, hooks in nodes.items():
            node.hooks = hooks


def _hand_over(twin: Node, node: Node) -> None:
    node.take_saved(twin)
    # A second derivative passes through the twins, which are the saved tensors' history.
    if not state.grad_enabled:
        twin.release()


def _restore_from(twin: Node, reference: weakref.ref[Node]) -> None:
    while twin.restore:
        twin.restore()
    if (node := reference()) is not None:
        node.restore = None
        _hand_over(twin, node)


def _differs(how: str) -> RuntimeError:
    return RuntimeError(
        f"{_OP}: the function does something else when backward runs it again: {how}. Change "
        "nothing that it depends on, such as a module's training mode, before backward."
    )
