"""The records that aliases share: write counts, autograd versions and links to parents."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distrt._core.dispatch.reuse import Entry
    from distrt._core.tensor import Tensor
    from distrt._layout.spec import Spec


@dataclass(slots=True, eq=False, weakref_slot=True)
class Memory:
    """Counts the writes to one buffer. All of its aliases share it."""

    writes: int = 0
    #: Whether an array of another library shares it, so that writes can go uncounted.
    is_foreign: bool = False
    #: Whether a view or another alias of it has been made, or its address taken.
    is_shared: bool = False
    #: Copies in other layouts that ops have made and can use again. See `dispatch.reuse`.
    copies: dict[Hashable, Entry] | None = None


@dataclass(slots=True, eq=False)
class Storage:
    """Autograd's version counter. All aliases share it, except those made by `.data`."""

    memory: Memory
    version: int = 0


@dataclass(frozen=True, slots=True)
class ViewStep:
    """How a view is made from its parent."""

    take: Callable[[Tensor], Tensor]
    #: (parent, view) -> a new parent with the view's values in their place. None for the step
    #: between a local and a global tensor.
    put_back: Callable[[Tensor, Tensor], Tensor] | None
    #: Whether the parent had to be redistributed first, which makes the view's shard a copy.
    moves: bool = False
    #: The parent's spec -> how far its first element lies before the view's, by its strides. None
    #: if the two count memory differently, as a local and a global tensor do.
    offset_in: Callable[[Spec], int] | None = None
    #: The class and attributes of the op that takes the view, if it is one.
    call: Hashable = None


@dataclass(slots=True, eq=False)
class View:
    """A view's link to its parent."""

    parent: Tensor
    step: ViewStep
    #: The parent's spec and storage at the time. If it has others now, the link is void.
    parent_spec: Spec
    parent_storage: Storage
    memory: Memory
    #: `memory.writes` when the view was last up to date.
    seen: int
    #: Whether this rank's shard is memory of the parent's shard.
    aliases_parent: bool
    #: Whether that holds for every link up to the base.
    aliases_base: bool
    #: Whether view and parent share their autograd history.
    is_differentiable: bool
    #: The executor that last took the view. A recorder tells its own views by it.
    executor: object

    @property
    def is_stale(self) -> bool:
        """Whether the memory has been written since the view was last brought up to date."""
        return self.seen != self.memory.writes

    @property
    def is_void(self) -> bool:
        """Whether the parent has been given other memory or another spec, which cuts the link."""
        parent = self.parent
        # `x.t_()` and its like make `x` a view of its former self, which is then the parent.
        while parent._spec is not self.parent_spec and parent._storage is self.parent_storage:
            if parent._view is None:
                return True
            parent = self.parent = parent._view.parent
        return parent._storage is not self.parent_storage
