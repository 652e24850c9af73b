"""`KernelContext`, which tells a kernel its back end and the specs of its shards."""

from __future__ import annotations

from collections.abc import Sequence

from distrt._backends.base import Array, Backend
from distrt._layout.dtypes import widened
from distrt._layout.sbp import B
from distrt._layout.spec import Spec


class KernelContext:
    """The `ctx` argument of a kernel. There is one for each plan on each rank.

    The operands' specs are those after any cast and redistribution.
    """

    def __init__(
        self, backend: Backend, operands: Sequence[Spec | None], outputs: Sequence[Spec]
    ) -> None:
        self.backend = backend
        self.xp = backend.xp
        self.operands = operands
        self.outputs = outputs
        first = outputs[0]
        assert first.box is not None and first.local_shape is not None
        #: This rank's part of the first output: its global indices, and its local shape.
        self.box = first.box
        self.shape = first.local_shape
        #: The NumPy dtype in which to compute the first output: float32 for half precision.
        self.dtype = widened(first.dtype)._numpy

    @property
    def has_replicas(self) -> bool:
        """Whether another rank computes the same result, and so has to get the same bits."""
        return any(
            entry is B and size > 1
            for spec in self.outputs
            for entry, size in zip(spec.layout.sbp, spec.layout.mesh_shape, strict=True)
        )

    def shape_of(self, operand: int) -> tuple[int, ...]:
        """The shape of this rank's shard of an operand."""
        spec = self.operands[operand]
        assert spec is not None and spec.local_shape is not None
        return spec.local_shape

    def held(self, operand: int, dim: int) -> range:
        """The global indices that this rank holds in dimension `dim` of an operand."""
        spec = self.operands[operand]
        assert spec is not None and spec.box is not None
        return spec.box[dim]

    def indices(self, dim: int) -> Array:
        """The global int64 index along `dim` of the first output, shaped to broadcast with it."""
        indices = self.xp.arange(self.box[dim].start, self.box[dim].stop, dtype="int64")
        return indices.reshape([len(indices) if d == dim else 1 for d in range(len(self.box))])
