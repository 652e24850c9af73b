"""Layouts, which say where a tensor's data is.

A local tensor's layout is a device. A global tensor's layout is a placement with one sbp per mesh
axis, and prints as in "(S0, B) on cpu [[0, 1], [2, 3]]". Both kinds are one class, so local and
global tensors take the same path through an op.
"""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakValueDictionary

from distrt._layout import sbp as sbps
from distrt._layout.boxes import Box, cut, whole_box
from distrt._layout.device import CPU, Device
from distrt._layout.placement import Placement
from distrt._layout.sbp import B, P, Sbp
from distrt._layout.worker_guard import check_reachable
from distrt._layout.world import world


class Layout:
    """A device, or a placement with one sbp per mesh axis.

    Layouts are interned, so they can be compared with `is`. Get one from `local_layout`,
    `global_layout` or `parse_layout`, and not from the constructor.
    """

    __slots__ = ("__weakref__", "device", "is_partial", "placement", "sbp")

    def __init__(self, device: Device, placement: Placement | None, sbp: tuple[Sbp, ...]) -> None:
        #: A global layout's device has no index: each rank uses its own GPU.
        self.device = device
        self.placement = placement
        #: Empty for a local tensor.
        self.sbp = sbp
        self.is_partial = P in sbp

    @property
    def mesh_shape(self) -> tuple[int, ...]:
        return () if self.placement is None else self.placement._shape

    @property
    def is_everywhere(self) -> bool:
        """Whether the tensor is local, or is replicated on every rank of the job."""
        if self.placement is None:
            return True
        return self.placement._covers_world() and all(
            entry is B or size == 1 for entry, size in zip(self.sbp, self.mesh_shape, strict=True)
        )

    def with_sbp(self, sbp: Sequence[Sbp]) -> Layout:
        return self if self.placement is None else global_layout(self.placement, tuple(sbp))

    def replicated(self) -> Layout:
        """This layout, broadcast along every mesh axis."""
        return self.with_sbp([B] * len(self.sbp))

    def reduced(self) -> Layout:
        """This layout with every partial sum replaced by broadcast."""
        return self.with_sbp([B if entry is P else entry for entry in self.sbp])

    def whole_along(self, axis: int) -> Layout:
        """This layout, broadcast along one mesh axis."""
        return self.with_sbp([B if a == axis else entry for a, entry in enumerate(self.sbp)])

    def parts(self, dim: int) -> tuple[int, ...]:
        """The sizes of the mesh axes that split `dim`, outermost first. Empty if none does."""
        return tuple(
            size for entry, size in zip(self.sbp, self.mesh_shape, strict=True) if entry._dim == dim
        )

    def box(self, shape: Sequence[int], rank: int) -> Box | None:
        """The part of a tensor of `shape` that `rank` holds, or None outside the placement."""
        box = list(whole_box(shape))
        if self.placement is not None:
            coordinate = self.placement._coordinates.get(rank)
            if coordinate is None:
                return None
            for entry, parts, index in zip(self.sbp, self.mesh_shape, coordinate, strict=True):
                if entry._dim is not None:
                    box[entry._dim] = cut(box[entry._dim], parts, index)
        return tuple(box)

    def is_first(self, kind: Sbp, rank: int) -> bool:
        """Whether `rank` has index 0 on every mesh axis whose sbp is `kind`.

        `is_first(B, rank)` picks one rank from each set of replicas. It is false for a rank outside
        the placement.
        """
        if self.placement is None:
            return True
        coordinate = self.placement._coordinates.get(rank)
        return coordinate is not None and all(
            index == 0 for entry, index in zip(self.sbp, coordinate, strict=True) if entry is kind
        )

    @property
    def includes_this_rank(self) -> bool:
        return self.placement is None or world.rank in self.placement._coordinates

    def __repr__(self) -> str:
        if self.placement is None:
            return f"local on {self.device}"
        return f"{sbps.describe(self.sbp)} on {self.placement._describe()}"


_interned: WeakValueDictionary[object, Layout] = WeakValueDictionary()


def local_layout(device: Device) -> Layout:
    return _interned.setdefault(device, Layout(device, None, ()))


def global_layout(placement: Placement, sbp: tuple[Sbp, ...]) -> Layout:
    layout = _interned.get((placement, sbp))
    return layout or _interned.setdefault(
        (placement, sbp), Layout(Device(placement.type), placement, sbp)
    )


def broadcast_layout(placement: Placement) -> Layout:
    return global_layout(placement, (B,) * len(placement._shape))


HOST = local_layout(CPU)


def parse_layout(op: str, placement: object, sbp: object, shape: Sequence[int] | None) -> Layout:
    """Validate a user's `placement=` and `sbp=`. `shape` is the tensor's, if that is known."""
    if placement is None or sbp is None:
        missing = "placement" if placement is None else "sbp"
        raise ValueError(
            f"{op}: a global tensor needs a placement and an sbp. Pass {missing}= too."
        )
    if not isinstance(placement, Placement):
        raise TypeError(f"{op}: placement must be a flow.placement, not {placement!r}.")
    entries = tuple(sbp) if isinstance(sbp, list | tuple) else (sbp,)
    for entry in entries:
        if not isinstance(entry, Sbp):
            raise TypeError(
                f"{op}: an sbp is flow.sbp.broadcast, flow.sbp.partial_sum or flow.sbp.split(dim), "
                f"not {entry!r}."
            )
        if shape is not None and entry._dim is not None and entry._dim >= len(shape):
            raise ValueError(
                f"{op}: split({entry._dim}) needs a dimension {entry._dim}, "
                f"but the shape is {tuple(shape)}."
            )
    axes = len(placement._shape)
    if isinstance(sbp, Sbp) and sbp is B:
        entries *= axes
    if len(entries) != axes:
        raise ValueError(
            f"{op}: {placement._describe()} has {axes} mesh {'axis' if axes == 1 else 'axes'}, "
            f"but the sbp is {sbps.describe(entries)}. Give one sbp per axis."
        )
    layout = global_layout(placement, entries)
    check_reachable(op, layout)
    return layout
