"""Sequence numbers that let ranks recognise the same event without communicating."""

from __future__ import annotations

import itertools
from collections import Counter

from distrt import _transport as transport


class _Counters:
    """Each counts something that all ranks concerned do in the same order."""

    def __init__(self) -> None:
        self._conversions = itertools.count(1)
        self._backward_passes: Counter[transport.Group] = Counter()
        #: DDP wrappers by the name of the wrapper that they copy; "" counts the original ones.
        self._wrappers: Counter[str] = Counter()

    def next_conversion(self) -> int:
        """Numbers the calls of `local_to_global`, to tell tensors with equal specs apart."""
        return next(self._conversions)

    def next_backward_pass(self, group: transport.Group) -> int:
        """Numbers the backward passes that start an asynchronous reduction in `group`."""
        self._backward_passes[group] += 1
        return self._backward_passes[group]

    def next_ddp_name(self, original: str = "") -> str:
        """Names a new DDP wrapper "1", "2", ..., and a copy of the wrapper "2" "2.1", "2.2", ..."""
        self._wrappers[original] += 1
        return f"{original}.{self._wrappers[original]}".lstrip(".")


counters = _Counters()
