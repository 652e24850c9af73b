"""Turns this process into one rank of a fake world, with no MPI, no GPU and no tensor data.

This is the one place that selects the fake transport and the meta back ends.
"""

from __future__ import annotations

import os
from collections.abc import Iterable

from distrt import _transport as transport
from distrt._backends import backend_for, platform
from distrt._backends.cuda import gpus
from distrt._backends.meta.events import Allocation, Listener, listeners
from distrt._backends.meta.gpu import Gpu
from distrt._backends.meta.platform import MetaPlatform
from distrt._backends.meta.values import block_of
from distrt._core.dispatch import deferred_errors
from distrt._core.distributed.zero_prefetch import forget_passes
from distrt._core.tensor import Tensor
from distrt._core.trace.origins import tracking
from distrt._layout.layout import HOST
from distrt._layout.spec import forget_global_specs, make_spec
from distrt._layout.world import world

__all__ = ["Allocation", "Gpu", "Listener", "allocation_of", "begin", "listeners", "take_over"]

_USUAL_GPU = Gpu()
_inherited: list[object] = []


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
    _become(world_size, rank, gpus_per_node, gpu)
    listeners.append(listener)


def take_over(rank: int, gpus_per_node: int, gpu: Gpu | None, tensors: Iterable[Tensor]) -> None:
    """Turn the fork of a real or fake rank into `rank` of a fake world of the same size.

    The fork has called `isolate`. `tensors` are all that exist, and those on a GPU or a placement
    lose their values. Nothing of the parent's is freed, since a fork must not call CUDA.
    """
    _inherited.extend([*gpus.in_use.values(), deferred_errors.forget_buffers(), forget_passes()])
    listeners.clear()
    tracking.count, tracking.listeners = 0, []
    _become(world.size, rank, gpus_per_node, gpu)
    forget_global_specs()
    for tensor in tensors:
        old = tensor._spec
        if old.layout is HOST or tensor.is_meta:
            continue
        _inherited.append(tensor._data)
        spec = make_spec(old.shape, old.dtype, old.layout, old.strides)
        tensor._spec, tensor._data = spec.gathered_along(old.gather_axis), None
        if spec.local_shape is not None:
            tensor._data = backend_for(spec.layout.device).empty(spec.local_shape, spec.dtype)


def _become(world_size: int, rank: int, gpus_per_node: int, gpu: Gpu | None) -> None:
    node, world.local_rank = divmod(rank, gpus_per_node)
    world.rank, world.size, world.is_fake = rank, world_size, True
    world.local_size = min(gpus_per_node, world_size - node * gpus_per_node)
    world.node_count = -(-world_size // gpus_per_node)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(world.local_rank), WORLD_SIZE=str(world_size))

    transport.use_fake({each: each // gpus_per_node for each in range(world_size)})
    gpus.forget_gpus()
    platform.use(MetaPlatform(gpu, gpus_per_node))


def allocation_of(tensor: Tensor) -> Allocation | None:
    """The allocation of this rank's shard, if it has one. A view shares its base's."""
    block = None if tensor.is_meta else block_of(tensor._data)
    return None if block is None else block.allocation
