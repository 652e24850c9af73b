"""Collecting the gradients that the replays of one call produce."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from distrt._backends import Array
from distrt._core.engine import leaf_gradients
from distrt._core.hooks import claimed
from distrt._core.tape import Leaf
from distrt._core.tensor import Tensor, wrap
from distrt._layout.spec import Spec


class Gradients:
    """Sums each leaf's gradients where they are, and reduces the sum once, as backward would."""

    def __init__(self, adjust: Callable[[Leaf, Tensor], Tensor] | None) -> None:
        self.adjust = adjust
        self._sums: dict[Leaf, Tensor] = {}
        self._sink = leaf_gradients()

    def add(self, leaf: Leaf, grad: Tensor, *, is_last: bool) -> None:
        """With `is_last`, the leaf's transfer may start while the replay goes on."""
        if self.adjust is not None:
            grad = self.adjust(leaf, grad)
        if leaf in self._sums:
            grad = self._sums.pop(leaf) + grad
        if is_last:
            self._sink.add(leaf, grad)
        else:
            self._sums[leaf] = grad

    def finish(self) -> None:
        for leaf in list(self._sums):
            self._sink.add(leaf, self._sums.pop(leaf))
        self._sink.finish()


@dataclass(frozen=True)
class Delivery:
    """A leaf's gradient, as one backward pass finishes it."""

    leaf: Leaf
    spec: Spec
    lineage: int
    #: Whether nothing else refers to its memory, so that it can become the leaf's `.grad`.
    is_unclaimed: bool


class Deliveries:
    """The other end of a recording's "gradient" instructions."""

    def expect(self, deliveries: Sequence[Delivery], temporary: Collection[Leaf]) -> None:
        """The `temporary` leaves, such as inputs, are other tensors in each replay."""
        self._deliveries, self._temporary = deliveries, temporary
        self._final = {delivery.leaf: number for number, delivery in enumerate(deliveries)}

    @contextmanager
    def going_to(
        self, gradients: Gradients, last: bool, lineage: int
    ) -> Iterator[dict[Leaf, Tensor | None]]:
        """For one replay. The dict then holds its gradients of the temporary leaves."""
        self._lasting, self._own, self._is_last_batch = gradients, Gradients(gradients.adjust), last
        self._lineage = lineage
        found: dict[Leaf, Tensor | None] = {}
        try:
            yield found
            self._own.finish()
        finally:
            del self._lasting, self._own
            for leaf in self._temporary:
                found[leaf], leaf.grad = leaf.grad, None

    def deliver(self, number: int, shard: Array) -> None:
        delivery = self._deliveries[number]
        grad = wrap(
            shard, delivery.spec, delivery.lineage and hash((delivery.lineage, self._lineage))
        )
        is_last = self._is_last_batch and self._final[delivery.leaf] == number
        gradients = self._own if delivery.leaf in self._temporary else self._lasting
        gradients.add(
            delivery.leaf, grad if delivery.is_unclaimed else claimed(grad), is_last=is_last
        )
