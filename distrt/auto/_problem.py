"""What a search is asked: the model, its step, and the choices that are open."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from distrt._core.tensor import pytree
from distrt._layout.placement import Placement
from distrt._layout.sbp import Sbp, split
from distrt._layout.spec import Spec
from distrt.nn._module import Module


class SearchError(RuntimeError):
    """The search has no result. All ranks raise a `RuntimeError` with its message."""


class Problem(NamedTuple):
    model: Module
    #: Called with the items of a batch.
    forward: Callable[..., Any]
    batch: Sequence[Any]
    placement: Placement
    #: Whether a step calls `backward()` on what `forward` returns. A graph's `build` calls its own.
    calls_backward: bool = False
    #: Whether a step ends with Adam's.
    trains: bool = True
    #: The number of batches in a step, whose gradients are accumulated.
    micro_batches: int = 1
    #: Whether the ranks stay in the arrangement of `placement`.
    keeps_mesh: bool = False
    #: The stage and the mesh axis of ZeRO, if the user has chosen them.
    zero: tuple[int, int] | None = None
    #: The batch's dimension of samples. It is 1 for sequences whose positions come first.
    sample_dim: int = 0

    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the batch's largest tensor, with the samples first."""
        shape = max((spec.shape for spec in self._batch_specs()), key=math.prod, default=(1,))
        return (shape[1], shape[0], *shape[2:]) if self.sample_dim else shape

    def batch_sbp(self, sbp: Iterable[Sbp]) -> tuple[Sbp, ...]:
        """The batch's real sbp, for one that counts the dimensions as `batch_shape` does."""
        swapped = {split(0): split(1), split(1): split(0)} if self.sample_dim else {}
        return tuple(swapped.get(entry, entry) for entry in sbp)

    def has_positions(self) -> bool:
        """Whether the batch holds sequences of one length, of token ids or of feature vectors."""
        specs = self._batch_specs()
        lengths = {spec.shape[1:2] for spec in specs}
        is_sequence = any(spec.ndim > 2 or not spec.dtype.is_floating_point for spec in specs)
        return is_sequence and len(lengths) == 1 and lengths != {()}

    def _batch_specs(self) -> list[Spec]:
        return [tensor._spec for tensor in pytree.flatten(self.batch)[0] if tensor.ndim]
