"""Tracks the tensors that a graph and its modules hold as attributes.

A recording refers directly to the tensors that it found there, so guards check that they have not
been replaced. An attribute that `build` itself assigns, such as a running mean or a cache, is
treated differently: it becomes one more input and one more output of the recording. Its value may
also be a container or an object with tensors in it.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from distrt._core.tensor import Tensor, storage_of
from distrt._graph.record.packing import tensor_ids


class _Mark(enum.Enum):
    ABSENT = enum.auto()
    UNCHANGED = enum.auto()


def tensor_guards(tensors: Iterable[Tensor]) -> list[tuple[object, ...]]:
    """Return what must stay the same about each tensor for a recording to keep using its shard."""
    return [(t._spec, t._storage or storage_of(t), t._node is None) for t in tensors]


class Attributes:
    """Guards, reads and writes the attributes of the holders: a graph and its modules."""

    def __init__(self) -> None:
        #: (holder, name) for each attribute that `build` has been seen to assign.
        self.assigned: list[tuple[Any, str]] = []
        #: The types of all attributes at the last call, and which of them are tensors.
        self._types: list[type] = []
        self._is_tensor: list[bool] = []

    def assigned_ids(self) -> set[tuple[int, str]]:
        return {(id(holder), name) for holder, name in self.assigned}

    def guards(self, holders: Sequence[object]) -> list[object]:
        """Return a list that changes if a tensor, a hook or a holder is replaced.

        The attributes that `build` assigns are left out.
        """
        spaces = list(map(vars, holders))
        hooks = [found.all() for space in spaces if (found := space.get("_module_hooks"))]
        if skipped := self.assigned_ids():
            spaces = [
                {name: value for name, value in space.items() if (id(holder), name) not in skipped}
                for holder, space in zip(holders, spaces, strict=True)
            ]
        # This runs in every call, and a large model has thousands of attributes.
        values = list(itertools.chain.from_iterable(map(dict.values, spaces)))
        if (types := list(map(type, values))) != self._types:
            self._types, self._is_tensor = types, [issubclass(each, Tensor) for each in types]
        return [*holders, *hooks, *tensor_guards(itertools.compress(values, self._is_tensor))]

    @staticmethod
    def scalars(holders: Sequence[object]) -> list[Tensor]:
        """Return the attributes that are tensors of one element."""
        values = (value for holder in holders for value in vars(holder).values())
        return [value for value in values if isinstance(value, Tensor) and value.numel() == 1]

    def read(self) -> list[Any]:
        return [vars(holder).get(name, _Mark.ABSENT) for holder, name in self.assigned]

    def write(self, values: Sequence[Any]) -> None:
        for (holder, name), value in zip(self.assigned, values, strict=False):
            if value is _Mark.ABSENT:
                if name in vars(holder):
                    delattr(holder, name)
            elif value is not _Mark.UNCHANGED:
                vars(holder)[name] = value

    def dry_run(
        self, holders: Sequence[object], values: Sequence[Any], build: Callable[[], Any]
    ) -> tuple[Any, list[Any]]:
        """Run `build` with the assigned attributes set to `values`, and then restore them.

        Returns what `build` returned and what it assigned. An attribute that it assigns for the
        first time is added to `assigned`, and the caller must then record again.
        """
        original = self.read()
        self.write(values)
        before = [dict(vars(holder)) for holder in holders]
        # Lineages are cleared because ranks may record in different calls, and their recordings
        # must still agree.
        tensors = [
            value for found in before for value in found.values() if isinstance(value, Tensor)
        ]
        lineages = [tensor._lineage for tensor in tensors]
        for tensor in tensors:
            tensor._lineage = 0
        try:
            returned = build()
            after = zip(self.read(), values, strict=True)
            return returned, [_Mark.UNCHANGED if new is old else new for new, old in after]
        finally:
            for tensor, lineage in zip(tensors, lineages, strict=True):
                tensor._lineage = lineage
            known, held = self.assigned_ids(), set(map(id, tensors))
            for holder, found in zip(holders, before, strict=True):
                for name in {**found, **vars(holder)}:
                    old, new = found.get(name, _Mark.ABSENT), vars(holder).get(name)
                    if new is old or (id(holder), name) in known:
                        continue
                    if _is_state(old, held) or _is_state(new, held):
                        self.assigned.append((holder, name))
                        original.append(old)
            self.write(original)


def _is_state(value: object, held: set[int]) -> bool:
    """Whether `value` is or has a tensor. A list of its module's own parameters does not count."""
    return isinstance(value, Tensor) or not tensor_ids(value) <= held
