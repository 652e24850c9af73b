"""Broadcasts rank 0's local parameters and buffers, for DistributedDataParallel."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from distrt import _transport as transport
from distrt._backends import Array, Backend, backend_for
from distrt._core.distributed import buckets
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._core.tensor.mutation import overwrite_each
from distrt._core.tensor.views import refresh
from distrt._core.trace import events
from distrt._core.trace.origins import tracking
from distrt._layout import dtypes, strides
from distrt._layout.device import CPU
from distrt._layout.spec import Spec
from distrt._layout.world import world

#: Each tensor starts at a multiple of this many bytes, which suits every dtype.
_ALIGNMENT = 16


def broadcast_in_buckets(what: str, tensors: Sequence[Tensor]) -> None:
    """`broadcast` in several transfers, so that the flat buffer does not double the memory."""
    start = nbytes = 0
    for end, tensor in enumerate(tensors, 1):
        nbytes += tensor._spec.nbytes
        if nbytes >= buckets.BUCKET_BYTES or end == len(tensors):
            broadcast(what, tensors[start:end])
            start, nbytes = end, 0


def broadcast(what: str, tensors: Sequence[Tensor]) -> None:
    """Overwrite `tensors` with rank 0's values, in one transfer for all dtypes and devices.

    Autograd does not see the writes, so a backward pass that is yet to run may use the tensors.
    """
    if world.size == 1 or not tensors:
        return
    descriptor, places, length = _plan_buffer(what, tuple([tensor._spec for tensor in tensors]))
    backends = [backend_for(tensor._spec.layout.device) for tensor in tensors]
    staging = backends[0] if len(set(backends)) == 1 else backend_for(CPU)
    flat = staging.empty((length,), dtypes.uint8)
    slots = [
        flat[place].view(tensor.dtype._numpy).reshape(tensor._spec.shape)
        for place, tensor in zip(places, tensors, strict=True)
    ]
    if world.rank == 0:
        shards = [refresh(tensor)._data for tensor in tensors]
        staging.copy_each(slots, list(map(_on_backend, backends, [staging] * len(shards), shards)))
    timing = events.UNTIMED
    if tracking.listeners:
        origin = events.explicit_origin(
            "DistributedDataParallel", "the replicas take rank 0's values"
        )
        payload = events.local_payload("broadcast", sum(tensor._spec.nbytes for tensor in tensors))
        timing = events.Timing(origin, payload, staging)
    with timing:
        transport.current.broadcast(transport.world_group(), descriptor, 0, staging, flat, 0)
    for tensor in tensors:
        spec = tensor._spec
        if not spec.is_contiguous and strides.overlaps_itself(spec.shape, spec.strides):
            # An expanded tensor cannot be written.
            tensor.data = convert(what, tensor.data, copy=True)
    if world.rank == 0:
        return
    for backend in dict.fromkeys(backends):
        rows = [row for row, own in enumerate(backends) if own is backend]
        arrays = [_on_backend(staging, backend, slots[row]) for row in rows]
        overwrite_each(what, backend, [tensors[row].data for row in rows], arrays)


def _on_backend(origin: Backend, backend: Backend, array: Array) -> Array:
    return array if origin is backend else backend.from_host(origin.to_host(array))


@functools.lru_cache(maxsize=256)
def _plan_buffer(
    what: str, specs: Sequence[Spec]
) -> tuple[transport.CollectiveDescriptor, list[slice], int]:
    places, length = [], 0
    for spec in specs:
        places.append(slice(length, length + spec.nbytes))
        length += spec.nbytes + -spec.nbytes % _ALIGNMENT
    shapes = buckets.fingerprint([spec.contiguous() for spec in specs])
    description = f"{what}: {len(specs)} tensors of {length} bytes (shapes {shapes}) from rank 0"
    return transport.CollectiveDescriptor(description), places, length
