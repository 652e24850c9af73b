"""Remembers the placement that each module was last put on, so that a pipeline can find its stages.

A module's own tensors cannot always tell: it may have none, or share all of them with a module
that was put somewhere else afterwards.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from distrt._core.tensor import Tensor
from distrt._layout.placement import Placement
from distrt._layout.sbp import Sbp

if TYPE_CHECKING:
    from distrt.nn._module import Module


class ModulePlacement(NamedTuple):
    placement: Placement
    #: What the module's own parameters and buffers were given, by name.
    sbps: dict[str, tuple[Sbp, ...]]


def own_tensors(owner: Module) -> Iterator[tuple[str, Tensor]]:
    members = itertools.chain(owner._parameters.items(), owner._buffers.items())
    return ((name, tensor) for name, tensor in members if tensor is not None)


class _ModulePlacements:
    def __init__(self) -> None:
        # By id, because a module may define equality, or be unhashable.
        self._by_id: dict[int, ModulePlacement | None] = {}

    def get(self, module: Module) -> ModulePlacement | None:
        return self._by_id.get(id(module))

    def record(self, module: Module, placement: Placement | None) -> None:
        """`module` has just been put on `placement`, or with None made local."""
        for owner in module.modules():
            if id(owner) not in self._by_id:
                weakref.finalize(owner, self._by_id.pop, id(owner))
            sbps = {name: tensor._spec.layout.sbp for name, tensor in own_tensors(owner)}
            self._by_id[id(owner)] = None if placement is None else ModulePlacement(placement, sbps)

    def record_device_type(self, module: Module, device_type: str) -> None:
        for owner in module.modules():
            if old := self.get(owner):
                placement = old.placement._with_type(device_type)
                self._by_id[id(owner)] = old._replace(placement=placement)


module_placements = _ModulePlacements()
