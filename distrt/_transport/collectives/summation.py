"""All-reduce and reduce-scatter in host memory, and helpers that the GPU routes share.

Addends travel as bytes and are added in group order. So the bits of a sum do not depend on the
member, the size of the array or the MPI library.
"""

from collections.abc import Sequence

from distrt._backends import Array, Backend
from distrt._layout import dtypes
from distrt._transport.collectives import wire
from distrt._transport.groups import CollectiveDescriptor, Group

#: If the other members together hold at most this many bytes, an all-reduce takes one phase.
ONE_PHASE_BYTES = 1 << 17


def sum_over(
    group: Group, descriptor: CollectiveDescriptor, backend: Backend, array: Array
) -> Array:
    """All-reduce `array` into a new array."""
    out = empty_like(backend, array)
    if array.nbytes * (group.size - 1) <= ONE_PHASE_BYTES:
        _sum_whole(group, descriptor, backend, array, out)
        return out
    flat, flat_out = array.reshape(-1), out.reshape(-1)
    step = max(wire.CHUNK_BYTES // array.itemsize, 1)
    for start in range(0, flat.size, step):
        slab = slice(start, start + step)
        _sum_in_parts(group, descriptor, backend, flat[slab], flat_out[slab])
    return out


def _sum_whole(
    group: Group, descriptor: CollectiveDescriptor, backend: Backend, array: Array, out: Array
) -> None:
    """All-gather the arrays and add them on every member. This takes one phase."""
    if group.size > wire.LARGEST_DIRECT_GROUP:
        rows = _scratch(backend, group.size, array)
        bounds = wire.boundaries([array.size] * group.size)
        wire.all_gatherv(group, descriptor, backend, rows.reshape(-1), bounds, array)
        backend.add_up(list(rows), out.reshape(-1))
    else:
        collect_and_add(group, descriptor, backend, [array] * group.size, out)


def _sum_in_parts(
    group: Group, descriptor: CollectiveDescriptor, backend: Backend, flat: Array, out: Array
) -> None:
    """Reduce-scatter and then all-gather, which moves fewer bytes in two phases."""
    bounds = [flat.size * index // group.size for index in range(group.size + 1)]
    own = out[bounds[group.index] : bounds[group.index + 1]]
    if group.size > wire.LARGEST_DIRECT_GROUP:
        rows = _scratch(backend, group.size, own)
        specs = (
            wire.byte_spec(flat, bounds),
            wire.byte_spec(rows, wire.boundaries([own.size] * group.size)),
        )
        request = group.communicator().Ialltoallv(*specs)
        wire.finish(group.ranks, descriptor, [request], 2 * flat.nbytes, specs)
        backend.add_up(list(rows), own)
    else:
        parts = [flat[bounds[index] : bounds[index + 1]] for index in range(group.size)]
        collect_and_add(group, descriptor, backend, parts, own)
    wire.all_gatherv(group, descriptor, backend, out, bounds)


def collect_and_add(
    group: Group, descriptor: CollectiveDescriptor, backend: Backend, parts: list[Array], out: Array
) -> None:
    """Send `parts[i]` to member i, and put the sum of what is sent to this member in `out`."""
    # One of the first two addends arrives in `out`: the first addition consumes it.
    addends = [out]
    if group.size > 2:
        addends += [row.reshape(out.shape) for row in _scratch(backend, group.size - 2, out)]
    addends.insert(group.index, parts[group.index])
    sends, receives = [], []
    for index, peer in group.others:
        sends.append((peer, parts[index]))
        receives.append((peer, addends[index]))
    wire.move(group.ranks, descriptor, sends, receives)
    backend.add_up(addends, out)


def empty_like(backend: Backend, array: Array) -> Array:
    return backend.empty(array.shape, dtypes.from_numpy(array.dtype))


def split(flat: Array, count: int) -> list[Array]:
    return [flat[flat.size * i // count : flat.size * (i + 1) // count] for i in range(count)]


def add_into(backend: Backend, addends: Sequence[Array], index: int) -> None:
    """Replace `addends[index]` with the sum. The first addend may be overwritten too."""
    if index < 2:
        backend.add_up(addends, addends[index])
    else:
        backend.add_up(addends, addends[0])
        addends[index][...] = addends[0]


def _scratch(backend: Backend, rows: int, like: Array) -> Array:
    return backend.empty((rows, like.size), dtypes.from_numpy(like.dtype))
