"""The backward pass: runs the tape's nodes, and hands each leaf's gradient to a sink.

Nodes run from the newest to the oldest. That order is the same on all ranks, so their transfers
match. The default sink reduces gradients across ranks in buckets and adds them to `.grad`. Graphs
and pipelines supply their own.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter

from distrt._core.autograd.grad_layout import conform_grad, grad_of_addends, sum_if_known
from distrt._core.autograd.hooks import add_in_place, claimed, deposit, run_hooks
from distrt._core.autograd.tape import Edge, Leaf, Node
from distrt._core.distributed import zero
from distrt._core.distributed.buckets import Buckets
from distrt._core.distributed.ddp_reducer import Averagings
from distrt._core.executor import GradientSink
from distrt._core.state import override, state
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._core.trace import reasons
from distrt._core.trace.origins import Origin, Use, current_origin, tracking, with_origin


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
    with override(
        grad_enabled=create_graph,
        autocast=(),
        default_layout=None,
        in_backward=True,
        # The pass may set this, and the end of the block restores it.
        ddp_averagings=state.ddp_averagings,
    ):
        return (_TrackedPass if tracking.count else _Pass)(seeds, capture).run(retain_graph)


def gradients_to(sink: GradientSink) -> override:
    """A block in which backward passes, nested ones too, send leaves' gradients to `sink`."""
    return override(gradient_sink=sink)


class _Pass:
    """One backward pass. A leaf is finished as soon as the last node that uses it has run."""

    def __init__(self, seeds: Sequence[tuple[Edge, Tensor]], capture: Collection[Edge] | None):
        self._capture = capture
        self._captured: dict[Edge, Tensor] = {}
        #: The gradients that have reached each node so far, one for each of its outputs.
        self._pending: dict[Node, list[Tensor | None]] = {}
        #: Partial gradients that wait for more of their kind, so that one reduction serves all.
        self._addends: dict[Edge, Tensor] = {}
        #: The nodes that have such gradients, or whose own outputs are partial sums.
        self._partial: set[Node] = set()
        self._sink_moves = False
        self._nodes, self._uses = reachable([edge[0] for edge, _ in seeds])
        if capture is not None:
            self._leaves: GradientSink = Buckets(lambda leaf, grad: self._observe((leaf, 0), grad))
        elif (given := state.executor.gradient_sink()) is not None:
            self._leaves, self._sink_moves = given, state.executor.moves_gradients
            seeds = state.executor.scale_seeds(seeds)
        elif state.gradient_sink is not None:
            self._leaves = state.gradient_sink
        else:
            self._leaves = sink = _LeafGradients(state.ddp_averagings, self._nodes)
            state.ddp_averagings = sink.averagings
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
        self._leaves.finish()
        # The sink may refer to this pass, and that cycle would keep the gradients alive.
        del self._leaves
        return self._captured

    def _run_node(self, node: Node, retain_graph: bool) -> None:
        if is_partial := node in self._partial:
            for output in range(len(node.specs)):
                self._merge_addends((node, output))
        grads = self._pending.pop(node, None)
        if grads is None:
            return
        if node.hooks or self._capture:
            grads = [g if g is None else self._observe((node, i), g) for i, g in enumerate(grads)]
        wanted = None
        if self._wanted is not None:
            wanted = [edge is not None and edge[0] in self._wanted for edge in node.edges]
            if not any(wanted):
                return
        if is_partial:
            pairs = zip(grads, node.specs, strict=True)
            grads = [grad if grad is None else grad_of_addends(grad, spec) for grad, spec in pairs]
        results = node.backward(grads) if wanted is None else node.backward_for(grads, wanted)
        if not retain_graph:
            node.release()
        for edge, grad in zip(node.edges, results, strict=True):
            if edge is not None and grad is not None:
                if edge[0] in self._pending and isinstance(edge[0], Leaf):
                    self._add_earlier_to(grad, edge[0], [*grads, *results])
                self._send(edge, grad)

    def _add_earlier_to(self, grad: Tensor, leaf: Leaf, of_node: Sequence[Tensor | None]) -> None:
        """Under ZeRO, add the leaf's pending gradient into `grad`, if nothing else can see `grad`.

        That saves a third whole gradient of a tied weight. `of_node` has the gradients that the
        node took and returned, since it may have passed one on.
        """
        (earlier,) = self._pending[leaf]
        if earlier is None or state.grad_enabled or not zero.shards_gradient(leaf):
            return
        is_new = grad._storage is None and sum(each is grad for each in of_node) == 1
        spec = grad._spec
        fits = spec.is_contiguous and spec is earlier._spec.contiguous()
        # Half precision is added in float32, which takes temporaries anyway.
        if is_new and fits and not spec.dtype._is_half:
            add_in_place(grad, earlier)
            del self._pending[leaf]

    def _send(self, edge: Edge, grad: Tensor) -> None:
        """Add `grad` to the pending gradient at the end of `edge`."""
        node, output = edge
        if self._wanted is not None and node not in self._wanted:
            return
        if self._sink_moves and isinstance(node, Leaf) and node.is_away_from(grad):
            self._leaves.add(node, grad)
            return
        spec = node.specs[output]
        if spec.layout.placement is None or isinstance(node, Leaf):
            self._add(edge, grad)
            return
        if spec.layout.is_partial:
            self._partial.add(node)
        if not grad._spec.layout.is_partial:
            self._add(edge, grad)
        else:
            self._add_addend(edge, conform_grad(grad, spec, reduces=False))
        if self._addends and not self._has_user_left(node):
            self._merge_addends(edge)

    def _add_addend(self, edge: Edge, grad: Tensor) -> None:
        """Add a partial gradient to the others of its tensor, without a transfer."""
        self._partial.add(edge[0])
        terms = [self._addends.pop(edge), grad] if edge in self._addends else [grad]
        for term in map(sum_if_known, terms):
            if term._spec.layout.is_partial:
                self._addends[edge] = self._addends[edge] + term if edge in self._addends else term
            else:
                self._add(edge, term)

    def _merge_addends(self, edge: Edge) -> None:
        if edge in self._addends:
            self._add(edge, self._addends.pop(edge))

    def _has_user_left(self, node: Node) -> bool:
        """Whether a node that has yet to run may send `node` another gradient."""
        oldest = self._oldest_users.get(node)
        return oldest is not None and bool(self._nodes) and oldest <= self._nodes[-1].order

    @functools.cached_property
    def _oldest_users(self) -> dict[Node, int]:
        """For each node, the `order` of the last node to run that has an edge to it."""
        users = reversed(self._nodes)
        return {edge[0]: user.order for user in users for edge in user.edges if edge is not None}

    def _add(self, edge: Edge, grad: Tensor) -> None:
        node, output = edge
        grad = conform_grad(grad, node.specs[output])
        grads = self._pending.get(node)
        if grads is None:
            grads = self._pending[node] = [None] * len(node.specs)
        earlier = grads[output]
        grads[output] = grad if earlier is None else earlier + grad

    def _observe(self, edge: Edge, grad: Tensor) -> Tensor:
        grad = run_hooks(edge, grad, retains=self._capture is None)
        if self._capture is not None and edge in self._capture:
            self._captured[edge] = convert("grad", grad, layout=edge[0].specs[edge[1]].layout)
        return grad

    def _finish_leaf(self, leaf: Node) -> None:
        grads = self._pending.pop(leaf, None)
        if grads is not None:
            assert isinstance(leaf, Leaf) and grads[0] is not None
            self._leaves.add(leaf, grads[0])


class _TrackedPass(_Pass):
    """A pass that attributes each node's transfers to the forward line that made the node."""

    def __init__(self, seeds: Sequence[tuple[Edge, Tensor]], capture: Collection[Edge] | None):
        self._call = current_origin()
        #: The nodes whose gradient still has to move, to reverse an explicit move in forward.
        self._moving_back: set[Node] = set()
        #: The origins of the addends that wait. An implicit one outweighs an explicit one.
        self._senders: dict[Edge, Origin] = {}
        super().__init__(seeds, capture)

    def _run_node(self, node: Node, retain_graph: bool) -> None:
        origin = reasons.of_node(node, self._call, node in self._moving_back)
        self._moving_back.discard(node)
        edges = [edge for edge in node.edges if edge is not None]
        for source, _ in edges:
            if isinstance(source, Leaf) and source not in self._moving_back:
                source.use = Use(origin, self._call)
        with_origin(origin, super()._run_node, node, retain_graph)
        for source, output in edges if origin.explicit else ():
            grad = self._pending[source][output] if source in self._pending else None
            grad = self._addends.get((source, output), grad)
            if grad is not None and grad._spec.layout is not source.specs[output].layout.reduced():
                self._moving_back.add(source)

    def _send(self, edge: Edge, grad: Tensor) -> None:
        if isinstance(edge[0], Leaf) and edge[0] in self._pending:
            # Adding a partial sum to a broadcast gradient reduces it here, and not in a bucket.
            with_origin(reasons.of_leaf(edge[0]), super()._send, edge, grad)
        else:
            super()._send(edge, grad)

    def _add_addend(self, edge: Edge, grad: Tensor) -> None:
        if edge not in self._senders or not current_origin().explicit:
            self._senders[edge] = current_origin()
        super()._add_addend(edge, grad)

    def _merge_addends(self, edge: Edge) -> None:
        if edge in self._senders:
            with_origin(self._senders.pop(edge), super()._merge_addends, edge)


def leaf_gradients() -> GradientSink:
    """A sink that reduces the gradients of one backward pass, and adds them to `.grad`."""
    return _LeafGradients(None)


def deposit_gradients(roots: Sequence[Node], gradients: Iterable[tuple[Leaf, Tensor]]) -> None:
    """Add to `.grad` what a pass from `roots` has captured. That pass has run the leaves' hooks."""
    sink = _LeafGradients(state.ddp_averagings, reachable(roots)[0], runs_hooks=False)
    with override(in_backward=True):
        for leaf, grad in gradients:
            sink.add(leaf, grad)
        sink.finish()


class _LeafGradients:
    """The default sink. It gives DDP's gradients to their reducer, and the others to buckets.

    A nested backward pass shares the `outer` one's DDP averagings, and leaves it to finish them.
    """

    def __init__(
        self, outer: Averagings | None, nodes: Sequence[Node] = (), runs_hooks: bool = True
    ) -> None:
        self.averagings = outer or Averagings()
        self.averagings.begin_pass(nodes)
        self._is_outermost = outer is None
        self._runs_hooks = runs_hooks
        self._buckets = Buckets(_deliver if runs_hooks else deposit)

    def add(self, leaf: Leaf, grad: Tensor) -> None:
        reducer = leaf.reducer
        if reducer is None:
            self._buckets.add(leaf, grad)
            return
        if leaf.hooks and self._runs_hooks:
            grad = run_hooks((leaf, 0), grad)
        self.averagings.add(reducer, leaf, grad)

    def finish(self) -> None:
        self._buckets.finish()
        if self._is_outermost:
            self.averagings.finish()


def _deliver(leaf: Leaf, grad: Tensor) -> None:
    deposit(leaf, run_hooks((leaf, 0), grad) if leaf.hooks else grad)


def reachable(roots: Sequence[Node]) -> tuple[list[Node], dict[Node, int]]:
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
