"""Decides where in a program the gradient-ready hooks run."""

from __future__ import annotations

from distrt._core.autograd.tape import Leaf
from distrt._core.distributed import buckets
from distrt._graph.program import Instruction


def leaf_is_on_device(leaf: Leaf) -> bool:
    return leaf.specs[0].layout.device.type != "cpu"


class GradientHookQueue:
    """Delays the hooks of gradients on a device, so that they run in groups.

    A hook is a host task, so each one would end a CUDA graph. A group is emitted when backward
    ends, or when its gradients fill a bucket whose transfer can then start. That depends on global
    metadata alone, so transfers keep one order on all ranks.
    """

    def __init__(self) -> None:
        self._waiting: list[Instruction] = []
        self._counts: list[Instruction] = []
        self._nbytes = 0
        self._is_full = False

    def add_count(self, hook: Instruction) -> None:
        """Queue the hook for a mean loss's count, which runs before the next gradient's."""
        self._counts.append(hook)

    def add(self, leaf: Leaf, hook: Instruction, is_communicated: bool) -> list[Instruction]:
        """Queue `hook`, and return the hooks that must be emitted now."""
        if not leaf_is_on_device(leaf):
            return self._after_counts([hook])
        self._waiting.append(hook)
        # A full group waits for one more gradient, since a bucket may list a layer's bias before
        # its weight.
        is_due, self._is_full = self._is_full, False
        if is_communicated:
            self._nbytes += leaf.specs[0].nbytes
            limit = (leaf.reducer and leaf.reducer.bucket_bytes) or buckets.BUCKET_BYTES
            if self._nbytes >= limit:
                self._nbytes, self._is_full = 0, True
        return self.take() if is_due else []

    def take(self) -> list[Instruction]:
        waiting, self._waiting = self._waiting, []
        return self._after_counts(waiting)

    def _after_counts(self, hooks: list[Instruction]) -> list[Instruction]:
        counts, self._counts = self._counts, []
        return [*counts, *hooks]
