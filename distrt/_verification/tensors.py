"""Finds the tensors in a call's arguments and results, and remembers what is known of each."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from distrt._core.autograd.tape import version_of
from distrt._core.optimizers import OptimizerBase
from distrt._core.tensor import Tensor
from distrt._core.trace.calls import Site
from distrt._graph.record.bridged import is_pytorch_tensor
from distrt._verification.sketches import Sketch
from distrt.nn import Module

_DEEPEST = 4


def find(value: Any, depth: int = 0) -> Iterator[Tensor | Module | OptimizerBase]:
    """The tensors, modules and optimizers in `value`. It calls none of the user's code."""
    if isinstance(value, Tensor):
        # A constructor is given a tensor that has no fields yet.
        if hasattr(value, "_spec") and not value.is_meta:
            yield value
    elif isinstance(value, Module | OptimizerBase):
        yield value
    elif is_pytorch_tensor(type(value)):
        yield from find(getattr(value, "wrapped", None))
    elif isinstance(value, dict | list | tuple) and depth < _DEEPEST:
        items = dict.values(value) if isinstance(value, dict) else value
        for item in items:
            if not isinstance(item, int | float | str):
                yield from find(item, depth + 1)


def state_of(tensor: Tensor) -> Hashable:
    """Changes whenever the tensor is written, or its memory is lent to another library."""
    memory = tensor._storage and tensor._storage.memory
    shared = (0, False) if memory is None else (memory.writes, memory.is_foreign)
    return tensor._spec, id(tensor._data), version_of(tensor), shared


@dataclass(eq=False)
class History:
    """What is known of one tensor."""

    reference: weakref.ref[Tensor]
    #: The line that made or last changed it, and its `state_of` then.
    origin: Site
    state: Hashable
    #: The sketch of this rank's shard in that state, once it has been taken.
    sketch: Sketch | None = None
    #: For a parameter or a buffer: the line where it was first seen, and its number there. Unlike
    #: its name, this does not depend on how the script divides a model into stages.
    identity: tuple[Site, int] | None = None
    name: str = ""
    #: Its state when it got a gradient, if it has got one in this step.
    state_at_gradient: Hashable = None


class Histories:
    """The histories of all living tensors that the script has handled."""

    def __init__(self) -> None:
        self._by_id: dict[int, History] = {}
        self._identities: Counter[Site] = Counter()
        #: The line and the count of the latest write, by the id of the memory. All aliases learn of
        #: a write from this, as a global tensor does of one through `to_local`.
        self._writes: dict[int, tuple[Site, int]] = {}

    def of(self, tensor: Tensor, site: Site) -> History:
        """The history of `tensor`, which the script handles at `site`, brought up to date."""
        key, state = id(tensor), state_of(tensor)
        history = self._by_id.get(key)
        if history is None:
            reference = weakref.ref(tensor, lambda _: self._by_id.pop(key, None))
            history = self._by_id[key] = History(reference, site, state)
        elif history.state != state:
            history.origin, history.state, history.sketch = (
                self._writer(tensor) or site,
                state,
                None,
            )
        elif tensor.is_global and tensor._storage and tensor._storage.memory.is_foreign:
            # Nothing counts the writes of another library.
            history.sketch = None
        return history

    def identify(self, tensor: Tensor, site: Site, name: str = "") -> History:
        """`of` for a parameter or a buffer."""
        history = self.of(tensor, site)
        if history.identity is None:
            history.identity = site, self._identities[site]
            self._identities[site] += 1
        history.name = max(history.name, name, key=len)
        return history

    def note_write(self, tensor: Tensor, site: Site) -> None:
        """`site` has changed `tensor`, unless a line that it has run did."""
        if tensor._storage is not None and self._writer(tensor) is None:
            memory = tensor._storage.memory
            self._writes[id(memory)] = site, memory.writes

    def _writer(self, tensor: Tensor) -> Site | None:
        if tensor._storage is None:
            return None
        memory = tensor._storage.memory
        site, writes = self._writes.get(id(memory), (None, 0))
        return site if writes == memory.writes else None
