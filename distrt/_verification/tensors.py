"""Finds the tensors in a call's arguments and results, and remembers what is known of each."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from distrt._core.autograd.tape import version_of
from distrt._core.optimizers import OptimizerBase
from distrt._core.tensor import Tensor
from distrt._core.tensor.storage import Memory
from distrt._core.trace.calls import Site
from distrt._graph.record.bridged import is_pytorch_tensor
from distrt._verification.sketches import Sketch
from distrt.nn import Module

_DEEPEST = 4


def find(value: Any, depth: int = 0) -> Iterator[Tensor | Module | OptimizerBase]:
    """The tensors, modules and optimizers in `value`. It calls none of the user's code."""
    # A constructor is given a tensor or a module that has no fields yet.
    if isinstance(value, Tensor):
        if hasattr(value, "_spec") and not value.is_meta:
            yield value
    elif isinstance(value, OptimizerBase) or (
        isinstance(value, Module) and "_member_names" in vars(value)
    ):
        yield value
    elif is_pytorch_tensor(type(value)):
        yield from find(getattr(value, "wrapped", None))
    elif isinstance(value, dict | list | tuple) and depth < _DEEPEST:
        items = dict.values(value) if isinstance(value, dict) else value
        for item in items:
            if not isinstance(item, int | float | str):
                yield from find(item, depth + 1)


def members(module: Module) -> Iterator[tuple[str, Tensor]]:
    """The module's parameters and buffers, with names such as "GPT.head.weight"."""
    for name, member in (*module.named_parameters(), *module.named_buffers()):
        if not member.is_meta:
            yield f"{type(module._unwrapped()).__name__}.{name}", member


def place(site: Site) -> str:
    return f"{site.filename}:{site.lineno}"


def state_of(tensor: Tensor) -> Hashable:
    """Changes whenever the tensor is written, or its memory is lent to another library."""
    return tensor._spec, id(tensor._data), version_of(tensor), _writes_to(tensor)


def _writes_to(tensor: Tensor) -> tuple[int, bool]:
    storage = tensor._storage
    return (0, False) if storage is None else (storage.memory.writes, storage.memory.is_foreign)


@dataclass(eq=False)
class History:
    """What is known of one tensor."""

    reference: weakref.ref[Tensor]
    #: The line that made or last changed it, the time of that, and its `state_of` then.
    origin: Site
    made_at: int
    state: Hashable
    #: The sketch of this rank's shard in that state, once it has been taken.
    sketch: Sketch | None = None
    #: For a parameter or a buffer: the line where it was first seen, and its number there. Unlike
    #: its name, this does not depend on how the script divides a model into stages.
    identity: tuple[Site, int] | None = None
    name: str = ""
    #: Its state when it got a gradient, if it has got one in this step.
    state_at_gradient: Hashable = None

    @property
    def member_name(self) -> str:
        """What to call it if it is a parameter or a buffer, and otherwise ""."""
        return self.name or (f"a parameter from {place(self.identity[0])}" if self.identity else "")


class Histories:
    """The histories of all living tensors that the script has handled."""

    def __init__(self) -> None:
        self._by_id: dict[int, History] = {}
        self._clock = itertools.count()
        self._identities: Counter[Site] = Counter()
        #: The line of the latest write to each memory, and `_writes_to` after it. All aliases learn
        #: of a write from this, as a global tensor does of one through `to_local`.
        self._writers = weakref.WeakKeyDictionary[Memory, tuple[Site, tuple[int, bool]]]()

    def of(self, tensor: Tensor, site: Site) -> History:
        """The history of `tensor`, which the script handles at `site`, brought up to date."""
        key, state = id(tensor), state_of(tensor)
        history = self._by_id.get(key)
        if history is None:
            reference = weakref.ref(tensor, lambda _: self._by_id.pop(key, None))
            history = self._by_id[key] = History(reference, site, next(self._clock), state)
        elif history.state != state:
            history.origin, history.state, history.sketch = (
                self._writer(tensor) or site,
                state,
                None,
            )
            history.made_at = next(self._clock)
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
            self._writers[tensor._storage.memory] = site, _writes_to(tensor)

    def _writer(self, tensor: Tensor) -> Site | None:
        found = tensor._storage and self._writers.get(tensor._storage.memory)
        return found[0] if found and found[1] == _writes_to(tensor) else None
