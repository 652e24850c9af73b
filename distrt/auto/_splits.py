"""Finds the ways to split a model's parameters, from the sharding rules of the ops that it runs.

A rule says which dimensions of an op's operands and output are one factor. Joining the factors of
all ops on the tape gives the dimensions that have to be split together for nothing to move in
between. In a transformer, the rows of the query, key and value weights and the columns of the
output weight are one such set: the heads. Each set that has a parameter in it is a `Split`.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from distrt._backends import backend_for
from distrt._backends.context import KernelContext
from distrt._core.autograd.backward_plan import OpNode
from distrt._core.autograd.engine import reachable
from distrt._core.autograd.tape import Edge, Node
from distrt._core.dispatch.op import Op
from distrt._core.executor import Executor, GradientSink
from distrt._core.state import override
from distrt._core.tensor import Tensor, pytree
from distrt._layout.rule import BoundRule
from distrt._layout.spec import Spec
from distrt._planning import costs
from distrt._planning.devices import Hardware


class Factor(NamedTuple):
    """One way to divide a node's work."""

    #: The dimension that is split, by the operand's position.
    operands: dict[int, int]
    #: The dimension that is split in the outputs, or None if they are partial sums.
    output: int | None
    size: int
    #: Whether the number of shards has to divide `size`, as with heads.
    must_divide: bool = False
    #: Whether rows are routed to the shards of a table, as tokens are to experts.
    is_routed: bool = False


class Work(NamedTuple):
    """A node of the tape, as plain data. Tensors are numbered."""

    #: None for an operand that depends on no parameter.
    operands: tuple[int | None, ...]
    outputs: tuple[int, ...]
    factors: tuple[Factor, ...]
    #: The time of its forward kernel for the whole batch, on one rank.
    seconds: float = 0.0
    #: Whether it is a product, a convolution or attention.
    has_flops: bool = False


@dataclass(eq=False)
class Split:
    """Dimensions of parameters that are split together."""

    #: The dimension, by the parameter's number.
    dims: dict[int, int] = field(default_factory=dict)
    #: The positions in `Trace.works` of the nodes that read one of the set's dimensions.
    works: list[int] = field(default_factory=list)
    #: Whether it divides a stack of matrices that each serve other rows, as experts do.
    is_stack: bool = False


class Trace(NamedTuple):
    """A forward pass. The first tensors are the model's parameters, in their order."""

    works: list[Work]
    nbytes: list[int]
    #: The tensors that are computed from parameters alone, and so do not shrink with the batch.
    weights: set[int]
    splits: list[Split]


class _BackwardReached(BaseException):
    """Carries the roots of a backward pass, which is not run."""


class _StopAtBackward(Executor):
    def gradient_sink(self) -> GradientSink | None:
        return self  # type: ignore[return-value]

    def scale_seeds(self, seeds: Sequence[tuple[Edge, Tensor]]) -> Sequence[tuple[Edge, Tensor]]:
        raise _BackwardReached([edge[0] for edge, _ in seeds])


def run_until_backward(forward: Callable[[], Any]) -> list[Node]:
    """Call `forward`, stop it if it calls `backward()`, and return the roots of its tape."""
    roots: list[Node]
    try:
        with override(executor=_StopAtBackward()):
            roots = [each._node for each in pytree.flatten(forward())[0] if each._node is not None]
    except _BackwardReached as reached:
        (roots,) = reached.args
    return roots


def trace(parameters: Sequence[Tensor], forward: Callable[[], Any], hardware: Hardware) -> Trace:
    """Call `forward`, and read its ops off the tape. This unfreezes all parameters."""
    for parameter in parameters:
        parameter.requires_grad_(parameter.dtype.is_floating_point)
    roots = run_until_backward(forward)
    numbers: dict[Edge, int] = {(p._node, 0): n for n, p in enumerate(parameters) if p._node}
    nbytes = [parameter._spec.nbytes for parameter in parameters]
    weights, works = set(range(len(parameters))), []
    for node in reachable(roots)[0]:
        operands = tuple(edge and numbers.get(edge) for edge in node.edges)
        outputs = tuple(range(len(nbytes), len(nbytes) + len(node.specs)))
        numbers |= {(node, index): number for index, number in enumerate(outputs)}
        nbytes += [spec.nbytes for spec in node.specs]
        specs = [edge and edge[0].specs[edge[1]] for edge in node.edges]
        if isinstance(node, OpNode):
            specs = [spec and _replicated(spec) for spec in node.signature()[2]]
            work = _of_op(node.op, tuple(specs), _replicated(node.specs[0]), hardware)
        else:
            work = Work((), (), _matching_dims(specs, node))
        works.append(work._replace(operands=operands, outputs=outputs))
        given = [n for n, spec in zip(operands, specs, strict=True) if spec and not spec.is_number]
        if weights.issuperset(given):
            weights.update(outputs)
    return Trace(works, nbytes, weights, _join(works, parameters, weights))


def _replicated(spec: Spec) -> Spec:
    return spec.with_layout(spec.layout.replicated()) if spec.layout.sbp else spec


@functools.cache
def _of_op(op: Op, operands: tuple[Spec | None, ...], output: Spec, hardware: Hardware) -> Work:
    shapes = [None if spec is None or spec.is_number else spec.shape for spec in operands]
    rule = BoundRule(op.rule(*operands), shapes, [output.shape])
    factors = []
    for signature in rule.signatures():
        if signature.factor is not None:
            dims = {n: e._dim for n, e in enumerate(signature.operands) if e._dim is not None}
            sizes = rule.sizes_of(signature.factor)
            factors.append(
                Factor(dims, signature.outputs[0]._dim, math.gcd(*sizes), len(sizes) > 1)
            )
    routing = op.routing(*operands)
    if routing is not None and routing.table is not None:
        entries = (shapes[routing.table] or (1,))[0]
        factors.insert(0, Factor({routing.table: 0}, None, entries, is_routed=True))
    if op.selects:
        return Work((), (), tuple(factors))
    ctx = KernelContext(backend_for(output.layout.device), operands, [output])
    seconds = costs.kernel_seconds(hardware, op, ctx)
    return Work((), (), tuple(factors), seconds, costs.flops(op, ctx) > 0)


def _matching_dims(operands: Sequence[Spec | None], node: Node) -> tuple[Factor, ...]:
    """A node without a rule, such as a cast, is taken to keep the dimensions of equal size."""
    shape = node.specs[0].shape
    alike = {n: s.shape for n, s in enumerate(operands) if s is not None and s.ndim == len(shape)}
    return tuple(
        Factor({n: dim for n, own in alike.items() if own[dim] == size}, dim, size)
        for dim, size in enumerate(shape)
        if all(spec.shape[dim : dim + 1] == (size,) for spec in node.specs)
    )


def _join(works: Sequence[Work], parameters: Sequence[Tensor], weights: set[int]) -> list[Split]:
    sets = DisjointSet((n, dim) for n, each in enumerate(parameters) for dim in range(each.ndim))
    stacked, readers = [], defaultdict(list)
    for position, work in enumerate(works):
        for number in filter(lambda number: number is not None, work.operands):
            readers[number].append(position)
        for factor in work.factors:
            dims = [(work.operands[n], dim) for n, dim in factor.operands.items()]
            dims = [each for each in dims if each[0] is not None]
            is_batched = (
                work.has_flops and factor.output is not None and {0, 1} <= {*factor.operands}
            )
            if factor.is_routed or (is_batched and not weights.isdisjoint(work.operands[:2])):
                stacked += dims
            if dims and factor.output is not None:
                dims += [(number, factor.output) for number in work.outputs]
            for each in dims:
                sets.add(each)
                sets.merge(dims[0], each)

    splits: defaultdict[Hashable, Split] = defaultdict(Split)
    for number, parameter in enumerate(parameters):
        for dim, size in enumerate(parameter.shape):
            if size > 1 and number in readers:
                splits[sets[number, dim]].dims.setdefault(number, dim)
    for root, split in splits.items():
        members = sets.subset(root)
        split.works = sorted({position for number, _ in members for position in readers[number]})
        split.is_stack = not members.isdisjoint(stacked)
    return list(splits.values())
