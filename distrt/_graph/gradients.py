"""Collecting the gradients that the replays of one call produce."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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

    def __init__(self) -> None:
        self._sums: dict[Leaf, Tensor] = {}
        self._sink = leaf_gradients()

    def add(self, leaf: Leaf, grad: Tensor, *, is_last: bool) -> None:
        """With `is_last`, the leaf's transfer may start while the replay goes on."""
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

    def expect(self, deliveries: Sequence[Delivery]) -> None:
        self._deliveries = deliveries
        self._final = {delivery.leaf: number for number, delivery in enumerate(deliveries)}

    @contextmanager
    def going_to(self, gradients: Gradients, last: bool) -> Iterator[None]:
        self._gradients, self._is_last_batch = gradients, last
        try:
            yield
        finally:
            del self._gradients

    def deliver(self, number: int, shard: Array) -> None:
        delivery = self._deliveries[number]
        grad = wrap(shard, delivery.spec, delivery.lineage)
        is_last = self._is_last_batch and self._final[delivery.leaf] == number
        self._gradients.add(
            delivery.leaf, grad if delivery.is_unclaimed else claimed(grad), is_last=is_last
        )
