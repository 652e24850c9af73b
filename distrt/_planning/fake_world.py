"""Turns this process into one rank of a fake world, with no MPI, no GPU and no tensor data.

This is the one place that selects the fake transport and the meta back ends.
"""

from __future__ import annotations

import os

from distrt import _transport as transport
from distrt._backends import platform
from distrt._backends.cuda import gpus
from distrt._backends.meta.events import Allocation, Listener, listeners
from distrt._backends.meta.gpu import Gpu
from distrt._backends.meta.platform import MetaPlatform
from distrt._backends.meta.values import block_of
from distrt._core.tensor import Tensor
from distrt._layout.world import world

__all__ = ["Allocation", "Gpu", "Listener", "allocation_of", "begin"]

_USUAL_GPU = Gpu()


def begin(
    world_size: int,
    rank: int,
    gpus_per_node: int,
    listener: Listener,
    *,
    gpu: Gpu | None = _USUAL_GPU,
) -> None:
    """Become `rank` of a fake world. Call it once, before any placement or tensor is made.

    It cannot be undone. Ranks fill one node after another, `gpus_per_node` to each. If `gpu` is
    None they have only CPUs.
    """
    if world.is_fake or world.size > 1:
        raise RuntimeError("begin: this process is a rank already. Start another one.")
    if not 0 <= rank < world_size or gpus_per_node < 1:
        raise ValueError(
            f"begin: there is no rank {rank} among {world_size}, with {gpus_per_node} on a node."
        )
    node, world.local_rank = divmod(rank, gpus_per_node)
    world.rank, world.size, world.is_fake = rank, world_size, True
    world.local_size = min(gpus_per_node, world_size - node * gpus_per_node)
    world.node_count = -(-world_size // gpus_per_node)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(world.local_rank), WORLD_SIZE=str(world_size))

    transport.use_fake({each: each // gpus_per_node for each in range(world_size)})
    gpus.forget_gpus()
    platform.use(MetaPlatform(gpu, gpus_per_node))
    listeners.append(listener)


def allocation_of(tensor: Tensor) -> Allocation | None:
    """The allocation of this rank's shard, if it has one. A view shares its base's."""
    block = block_of(tensor._data)
    return None if block is None else block.allocation
