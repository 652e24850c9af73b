"""Mean losses whose divisor is a count that depends on the batch, and their micro-batches.

The mean of a batch is the total of its micro-batches' sums over the total of their counts, and
that total is known only after most backward passes have run. So each micro-batch is differentiated
as if every one of its samples counted, and the accumulated gradients are corrected once, at the
end. Gradient accumulation in `nn.Graph` and `Pipeline` both work in this way.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Sequence

from distrt._backends import backend_for
from distrt._core.autograd.backward_plan import OpNode
from distrt._core.autograd.engine import reachable
from distrt._core.autograd.tape import Gradients, LambdaNode, Node, edge_to
from distrt._core.state import override, state
from distrt._core.tensor import Tensor
from distrt._core.trace.origins import explicit_transfers
from distrt._layout.layout import Layout
from distrt._ops.elementwise.arithmetic import Mul, Neg
from distrt._ops.elementwise.division import Div
from distrt._ops.layout_copies import placed
from distrt._ops.reductions.sums import Sum
from distrt._ops.shaping.views import Reshape

_explicit = explicit_transfers("micro-batches are weighted by the labels that count")


class MeanNode(Node):
    """The node of `total / count`, a mean of `samples` losses of which some may not count."""

    __slots__ = ("_divisor", "count", "samples")

    def __init__(self, total: Tensor, count: Tensor, samples: int, divisor: Tensor) -> None:
        super().__init__((edge_to(total),), (total._spec,))
        self.count, self.samples = count, max(samples, 1)
        self._divisor: Tensor | int = divisor

    def name(self) -> str:
        return "div"

    def backward(self, gradients: Gradients) -> Gradients:
        assert gradients[0] is not None
        return (gradients[0] / self._divisor,)

    def count_every_sample(self) -> None:
        """Make backward divide by the number of samples, in place of the count."""
        self._divisor = self.samples


def counted_mean(total: Tensor, count: Tensor, samples: int, *, zero_if_empty: bool) -> Tensor:
    """`total / count`. With `zero_if_empty`, its gradient is zero where the count is."""
    with override(grad_enabled=False):
        mean = total / count
    if state.counted_means is not None:
        state.counted_means.append((mean.clone(), count))
    if total.requires_grad and state.grad_enabled:
        divisor = count.masked_fill(count == 0, math.inf) if zero_if_empty else count
        mean._node = MeanNode(total, count, samples, divisor)
    return mean


def means_behind(
    losses: Sequence[Node], constants: Collection[Tensor] = ()
) -> tuple[list[MeanNode], bool]:
    """Find the counted means that a backward pass from `losses` would go through.

    Returns them, and whether there is one loss that is such a mean times a constant: a number, or
    one of the tensors `constants`.
    """
    nodes, leaves = reachable(losses)
    means = [node for node in nodes if isinstance(node, MeanNode)]
    if len(means) != 1 or len(losses) != 1:
        return means, False
    # The ranks' local counts differ, so they cannot correct a gradient that the ranks share.
    specs = (spec for node in (*nodes, *leaves) for spec in node.specs)
    if means[0].count.is_local and any(spec.layout.placement is not None for spec in specs):
        return means, False
    node = losses[0]
    while node is not means[0] and _only_scales(node, constants):
        (node,) = (edge[0] for edge in node.edges if edge is not None)
    return means, node is means[0]


def _only_scales(node: Node, constants: Collection[Tensor]) -> bool:
    """Whether the node multiplies one number by a constant, as a cast or a move does by one."""
    if node.specs[0].numel != 1 or sum(edge is not None for edge in node.edges) != 1:
        return False
    if not isinstance(node, OpNode):
        return isinstance(node, LambdaNode)
    op, _, specs, needs = node.signature()
    if not (issubclass(op, Mul | Neg | Sum | Reshape) or (issubclass(op, Div) and needs[0])):
        return False
    factors = sum(spec is not None and not spec.is_number for spec in specs) - 1
    return factors == sum(any(x is y for y in constants) for x, _ in node.saved_tensors())


class Correction:
    """Multiplies gradients by the factor that turns an estimate of the total count into it."""

    def __init__(self, op: str, estimate: Tensor | float, counts: Sequence[Tensor]) -> None:
        total = sum(counts[1:], counts[0])
        self._op, self._factor = op, estimate / total.masked_fill(total == 0, 1)
        self._copies: dict[Layout, Tensor] = {self._factor._spec.layout: self._factor}

    @_explicit
    def __call__(self, grad: Tensor) -> Tensor:
        place = grad._spec.layout.replicated()
        if self._factor.is_local and grad.is_global:
            raise RuntimeError(
                f"{self._op}: the parameters are global, so a loss_fn that returns (sum, count) "
                "must return global tensors."
            )
        if place not in self._copies:
            self._copies[place] = placed(self._op, self._factor, place)
        return grad * self._copies[place]


@_explicit
def warn_if_counts_differ(
    op: str, counts: Sequence[Sequence[Tensor]], rows: Sequence[float], remedy: str
) -> bool:
    """Warn, and return True, if weighting by `rows` does not give the whole batch's means.

    `counts` has, for each micro-batch, the count of each of its means.
    """
    for of_one_mean in zip(*counts, strict=False):
        per_row = [count.item() / size for count, size in zip(of_one_mean, rows, strict=True)]
        first = of_one_mean[0]
        # `distrt plan` reads placeholders.
        is_known = backend_for(first._spec.layout.device).has_values(first._data)
        if is_known and not math.isclose(min(per_row), max(per_row), rel_tol=1e-5):
            warnings.warn(
                f"{op}: a mean loss has different counts in the micro-batches, because of ignored "
                "labels or weights. They are weighted by rows, so the result is not the whole "
                f"batch's: that needs a loss that is one such mean times a constant. {remedy}",
                stacklevel=2,
            )
            return True
    return False
