"""The backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from operator import attrgetter

from distrt._core.buckets import Buckets
from distrt._core.convert import convert
from distrt._core.hooks import RETAIN, claimed, deposit
from distrt._core.preparation import preparation
from distrt._core.state import override
from distrt._core.tape import Edge, Leaf, Node
from distrt._core.tensor import Tensor
from distrt._core.views import refresh
from distrt._layout.spec import Spec


def run_backward(
    seeds: Sequence[tuple[Edge, Tensor]],
    *,
    retain_graph: bool,
    create_graph: bool,
    capture: Collection[Edge] | None = None,
) -> dict[Edge, Tensor]:
    """Propagate the gradients `seeds`, and add what reaches each leaf to its `.grad`.

    With `capture`, run only what leads to those edges, and return their gradients instead.
    """
    with override(grad_enabled=create_graph, autocast=(), default_layout=None):
        return _Pass(seeds, capture).run(retain_graph)


class _Pass:
    def __init__(self, seeds: Sequence[tuple[Edge, Tensor]], capture: Collection[Edge] | None):
        self._capture = capture
        self._captured: dict[Edge, Tensor] = {}
        self._pending: dict[Node, list[Tensor | None]] = {}
        self._buckets = Buckets(self._deliver)
        self._nodes, self._uses = _reachable([edge[0] for edge, _ in seeds])
        self._wanted = None if capture is None else _leading_to(capture, self._nodes)
        for edge, grad in seeds:
            self._send(edge, claimed(grad))

    def run(self, retain_graph: bool) -> dict[Edge, Tensor]:
        for node in list(self._pending):
            if self._uses.get(node) == 0:
                self._finish_leaf(node)
        nodes, uses = self._nodes, self._uses
        while nodes:
            node = nodes.pop()
            self._run_node(node, retain_graph)
            for edge in node.edges:
                if edge is not None and edge[0] in uses:
                    uses[edge[0]] -= 1
                    if uses[edge[0]] == 0:
                        self._finish_leaf(edge[0])
        self._buckets.finish()
        return self._captured

    def _run_node(self, node: Node, retain_graph: bool) -> None:
        grads = self._pending.pop(node, None)
        if grads is None:
            return
        if node.hooks or self._capture:
            grads = [g if g is None else self._observe((node, i), g) for i, g in enumerate(grads)]
        if self._wanted is not None and not any(e and e[0] in self._wanted for e in node.edges):
            return
        results = node.backward(grads)
        if not retain_graph:
            node.release()
        for edge, grad in zip(node.edges, results, strict=True):
            if edge is not None and grad is not None:
                self._send(edge, grad)

    def _send(self, edge: Edge, grad: Tensor) -> None:
        node, output = edge
        if self._wanted is not None and node not in self._wanted:
            return
        grad = fit(grad, node.specs[output])
        grads = self._pending.get(node)
        if grads is None:
            grads = self._pending[node] = [None] * len(node.specs)
        earlier = grads[output]
        grads[output] = grad if earlier is None else earlier + grad

    def _observe(self, edge: Edge, grad: Tensor) -> Tensor:
        """Pass a finished gradient through its tensor's hooks."""
        node, output = edge
        hooks = dict(node.hooks.get(output, ())) if node.hooks else {}
        retain = hooks.pop(RETAIN, None)
        for hook in hooks.values():
            replacement = hook(claimed(grad))
            if replacement is not None:
                check_gradient("hook", replacement, node.specs[output])
                grad = fit(claimed(replacement), node.specs[output])
        if self._capture is None:
            if retain is not None:
                retain(claimed(grad))
        elif edge in self._capture:
            self._captured[edge] = convert("grad", grad, layout=node.specs[output].layout)
        return grad

    def _finish_leaf(self, leaf: Node) -> None:
        grads = self._pending.pop(leaf, None)
        if grads is not None:
            assert isinstance(leaf, Leaf) and grads[0] is not None
            self._buckets.add(leaf, grads[0])

    def _deliver(self, leaf: Leaf, grad: Tensor) -> None:
        if leaf.hooks or self._capture:
            grad = self._observe((leaf, 0), grad)
        if self._capture is None:
            deposit(leaf, grad)


def _reachable(roots: Sequence[Node]) -> tuple[list[Node], dict[Node, int]]:
    """The inner nodes from oldest to newest, and the number of edges into each leaf."""
    uses: dict[Node, int] = {root: 0 for root in roots if isinstance(root, Leaf)}
    inner = [root for root in dict.fromkeys(roots) if root not in uses]
    seen = set(inner)
    for node in inner:
        for edge in node.edges:
            if edge is None:
                continue
            source = edge[0]
            if isinstance(source, Leaf):
                uses[source] = uses.get(source, 0) + 1
            elif source not in seen:
                seen.add(source)
                inner.append(source)
    inner.sort(key=attrgetter("order"))
    return inner, uses


def _leading_to(targets: Collection[Edge], oldest_first: Sequence[Node]) -> set[Node]:
    found = {node for node, _ in targets}
    for node in oldest_first:
        if any(edge and edge[0] in found for edge in node.edges):
            found.add(node)
    return found


def check_gradient(op: str, grad: object, spec: Spec, *, may_be_broadcast: bool = False) -> None:
    """Raise unless `grad`, which a user supplied, can be the gradient of a tensor of `spec`."""
    if not isinstance(grad, Tensor):
        raise TypeError(f"{op}: a gradient must be a tensor, not {type(grad).__name__}.")
    given = grad._spec
    fits = given.shape == spec.shape
    if may_be_broadcast and given.ndim >= spec.ndim:
        sizes = zip(reversed(spec.shape), reversed(given.shape), strict=False)
        fits = all(size in (1, other) for size, other in sizes)
    if not fits or given.layout.placement != spec.layout.placement:
        raise RuntimeError(
            f"{op}: the gradient is {given}, but its tensor is {spec}. They need the same shape, "
            "and the same placement if they are global."
        )


def fit(grad: Tensor, spec: Spec) -> Tensor:
    """`grad` with the shape, dtype and place of `spec`, and split wherever `spec` is.

    Following the forward splits keeps a broadcast gradient from making every rank do all the work.
    A partial gradient of a broadcast tensor stays partial until something needs its value.
    """
    while grad._spec is not spec and (step := _fitting_step(grad._spec, spec)) is not None:
        grad = step(grad)
    return grad


@functools.lru_cache(maxsize=8192)
def _fitting_step(given: Spec, wanted: Spec) -> Callable[[Tensor], Tensor] | None:
    if given.shape != wanted.shape:
        return lambda grad: grad._sum_to_shape(wanted.shape)
    have, want = given.layout, wanted.layout
    if have.placement != want.placement or have.device != want.device:
        layout = want.reduced()
    else:
        layout = want.with_sbp(
            [w if w._dim is not None else h for h, w in zip(have.sbp, want.sbp, strict=True)]
        )
    if given.dtype is not wanted.dtype:
        moved = None if layout is have else layout
        return lambda grad: convert("backward", grad, wanted.dtype, moved)
    if layout is have:
        return None
    step = preparation("backward", given, given.dtype, layout)
    return lambda grad: step(refresh(grad))
