"""`flow.placement`: the ranks that hold a global tensor, like PyTorch's `DeviceMesh`."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from distrt._layout.device import DEVICE_TYPES
from distrt._layout.world import world

#: A rank's position in a mesh, one index per axis.
Coordinate = tuple[int, ...]


class Placement:
    """The ranks that hold a global tensor, and the type of device that they hold it on.

    The ranks form a mesh of one or more axes, and a tensor on it has one sbp per axis. Making a
    placement does not communicate. Placements are immutable, and equal if their types and meshes
    are.

    Args:
        type: "cpu" or "cuda". On "cuda" each rank uses its own GPU.
        ranks: An int, a sequence, a nested sequence or an array of ranks. A flat list is sorted.
            A nested one, such as `[[0, 1], [2, 3]]`, is a mesh that keeps its arrangement.

    Raises:
        ValueError: The type is unknown, the ranks are empty or ragged, or a rank appears twice or
            is not in the job.
        TypeError: The ranks are not integers.

    Example:
        >>> flow.placement("cpu", ranks=[0])
        distrt.placement(type="cpu", ranks=[0])
        >>> flow.placement("cpu", ranks=[[0]]).ranks.shape
        (1, 1)
    """

    __slots__ = ("_coordinates", "_hash", "_ranks", "_shape", "_type")

    def __init__(self, type: str, ranks: Any) -> None:
        if type not in DEVICE_TYPES:
            raise ValueError(f'placement: the type must be "cpu" or "cuda", not {type!r}.')
        mesh = _parse_mesh(ranks)
        self._type = type
        self._shape: tuple[int, ...] = mesh.shape
        self._ranks: tuple[int, ...] = tuple(mesh.ravel().tolist())
        self._hash = hash((type, self._shape, self._ranks))
        self._coordinates: dict[int, Coordinate] = {}
        for rank, coordinate in zip(self._ranks, np.ndindex(self._shape), strict=True):
            if not 0 <= rank < world.size:
                raise ValueError(
                    f"placement: there is no rank {rank}. "
                    f"This job's ranks are 0 to {world.size - 1}."
                )
            if rank in self._coordinates:
                raise ValueError(f"placement: rank {rank} appears twice in {mesh.tolist()}.")
            self._coordinates[rank] = coordinate

    @classmethod
    def all(cls, type: str) -> Placement:
        """The placement of all ranks of the job, as a mesh of one axis.

        Args:
            type: "cpu" or "cuda".

        Returns:
            A placement of the ranks from 0 to `flow.env.get_world_size() - 1`.

        Raises:
            ValueError: The type is unknown.

        Example:
            >>> flow.placement.all("cpu").ranks
            array([0])
        """
        return _first_ranks(type, world.size)

    @property
    def type(self) -> str:
        """The device type, "cpu" or "cuda"."""
        return self._type

    @property
    def ranks(self) -> np.ndarray[Any, np.dtype[np.int64]]:
        """The ranks, as a new array with the shape of the mesh."""
        return np.array(self._ranks, np.int64).reshape(self._shape)

    def _with_type(self, device_type: str) -> Placement:
        return self if device_type == self._type else Placement(device_type, self.ranks)

    def _same_mesh(self, other: Placement) -> bool:
        return self is other or (self._shape == other._shape and self._ranks == other._ranks)

    def _covers_world(self) -> bool:
        return len(self._ranks) == world.size

    def _ranks_along(self, axes: Iterable[int], coordinate: Coordinate) -> tuple[int, ...]:
        """The ranks that differ from `coordinate` only on `axes`, in mesh order."""
        return _ranks_along(self, tuple(axes), coordinate)

    def _describe(self) -> str:
        return _description(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Placement) and self._type == other._type and self._same_mesh(other)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f'distrt.placement(type="{self._type}", ranks={self.ranks.tolist()})'

    def __reduce__(self) -> tuple[builtins.type[Placement], tuple[Any, ...]]:
        return Placement, (self._type, self.ranks.tolist())


@functools.lru_cache(maxsize=16)
def _first_ranks(type: str, count: int) -> Placement:
    return Placement(type, range(count))


@functools.lru_cache(maxsize=256)
def _ranks_along(placement: Placement, axes: tuple[int, ...], at: Coordinate) -> tuple[int, ...]:
    line = tuple(slice(None) if axis in axes else index for axis, index in enumerate(at))
    return tuple(placement.ranks[line].ravel().tolist())


@functools.lru_cache(maxsize=256)
def _description(placement: Placement) -> str:
    """The text for messages. Ranks also hash it to compare their plans.

    It must therefore identify every rank, and not depend on NumPy's print options.
    """
    ranks, first = placement._ranks, placement._ranks[0]
    if len(ranks) > 16 and ranks == tuple(range(first, first + len(ranks))):
        return f"{placement.type} [{first}..{ranks[-1]}] as {'x'.join(map(str, placement._shape))}"
    return f"{placement.type} {placement.ranks.tolist()}"


def _parse_mesh(ranks: Any) -> np.ndarray[Any, Any]:
    try:
        mesh = np.array(ranks, ndmin=1)
    except ValueError:
        raise ValueError(
            f"placement: the ranks {ranks!r} are ragged. Every row of a mesh has the same length."
        ) from None
    if mesh.size == 0:
        raise ValueError("placement: the ranks are empty. Name at least one.")
    if mesh.dtype.kind not in "iu":
        raise TypeError(f"placement: ranks are integers, but got {ranks!r}.")
    return np.sort(mesh) if mesh.ndim == 1 else mesh
