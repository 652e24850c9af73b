"""Notices when a Python value that a recording has frozen is changed, or is drawn at random."""

from __future__ import annotations

import pickle
import random
import sys
import warnings
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from distrt._graph.record.snapshot import Identity, Path, Snapshot, label


class PythonValues:
    """Compares the values that `build` may read with those after the graph's previous call.

    What `build` itself changes while it is recorded, such as a counter, does not count.
    """

    def __init__(self) -> None:
        self._snapshot: Snapshot | None = None
        #: The first and the present value of each path at which they differ.
        self._changes: dict[Path, tuple[Hashable, Hashable]] = {}
        #: The part of a recording's cache key that comes from the values. A value that returns to
        #: an earlier one therefore finds its recording again.
        self.key: Hashable = frozenset()
        #: The name of a value that has changed before this call, if any has.
        self.changed: str | None = None

    def update(self, holders: Sequence[Any], skipped: Collection[tuple[int, str]]) -> bool:
        """Look for changes. Returns whether an object was replaced, which outdates all keys."""
        old, self.changed = self._snapshot, None
        if old is not None and old.holders == holders and old.is_current():
            return False
        new = self._take_snapshot(holders, skipped)
        if old is None:
            return False
        is_replaced = False
        for path in new.values | old.values:
            before, now = old.values.get(path), new.values.get(path)
            if before != now:
                self.changed = self.changed or label(path)
                is_replaced |= isinstance(before, Identity) or isinstance(now, Identity)
                first, _ = self._changes.pop(path, (before, None))
                if now != first:
                    self._changes[path] = first, now
        if is_replaced:
            self._changes.clear()
        self.key = frozenset(self._changes.items())
        return is_replaced

    def _take_snapshot(
        self, holders: Sequence[Any], skipped: Collection[tuple[int, str]]
    ) -> Snapshot:
        self._snapshot = Snapshot(holders, skipped, self._snapshot.names if self._snapshot else ())
        return self._snapshot

    def accept_changes(self, skipped: Collection[tuple[int, str]]) -> str | None:
        """Take the present values as unchanged, because `build` has just run.

        Returns the name of a place in which it has left a new tensor, if there is one.
        """
        old = self._snapshot
        assert old is not None
        new = self._take_snapshot(old.holders, skipped)
        known = {old.values[path] for path in old.tensors}
        return next((label(path) for path in new.tensors if new.values[path] not in known), None)

    @contextmanager
    def warning_of_draws(self) -> Iterator[None]:
        """Warn if the block draws from a generator of Python's, NumPy's or PyTorch's."""
        assert self._snapshot is not None
        generators = [random, np.random, *self._snapshot.generators]
        if "torch" in sys.modules:
            generators.append(sys.modules["torch"])
        before = list(map(_state_of, generators))
        yield
        if list(map(_state_of, generators)) != before:
            warnings.warn(
                "nn.Graph: build draws from Python's random or from a NumPy generator, or from "
                "PyTorch's outside a module. Replays do not run Python code, so they all repeat "
                "that one draw. Use flow.rand or its like in build, or draw outside build and pass "
                "the result as a tensor.",
                stacklevel=2,
            )


def _state_of(generator: Any) -> object:
    if isinstance(generator, random.SystemRandom):
        return None
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "get_rng_state"):
        return generator.get_rng_state().tolist()
    # NumPy's states hold arrays, which `==` does not compare as a whole.
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps(generator.get_state(legacy=False))
