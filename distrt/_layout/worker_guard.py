"""Stops a DataLoader worker process from using global tensors or GPUs, which it cannot reach."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distrt._layout.layout import Layout


@dataclass(slots=True)
class WorkerState:
    is_worker: bool = False


worker_state = WorkerState()

NO_GPU = (
    "a DataLoader worker cannot use a GPU. Return CPU tensors from the dataset, and give the "
    'loader a "cuda" placement or move each batch in the main process.'
)


def check_reachable(op: str, layout: Layout) -> None:
    """In a worker, raise unless `layout` is local and on the CPU. A job of one rank raises too."""
    if not worker_state.is_worker:
        return
    if layout.placement is not None:
        raise RuntimeError(
            f"{op}: a DataLoader worker cannot use a global tensor ({layout}). Give the dataset "
            "local tensors or NumPy arrays, and the loader a placement."
        )
    if layout.device.type != "cpu":
        raise RuntimeError(f"{op}: {NO_GPU}")
