"""Layouts to test on, and tensors in them."""

import contextlib
import itertools
import math
from typing import NamedTuple
from unittest import mock

import numpy as np

import distrt as flow
from distrt import _transport as transport
from distrt._backends import backend_for
from distrt._core.tensor import wrap
from distrt._layout import dtypes
from distrt._layout.boxes import whole_box, within
from distrt._layout.layout import global_layout
from distrt._layout.spec import make_spec

B, P, S = flow.sbp.broadcast, flow.sbp.partial_sum, flow.sbp.split
RANK, WORLD = flow.env.get_rank(), flow.env.get_world_size()


def everywhere(device="cpu"):
    return flow.placement.all(device)


def only_on(*counts):
    """The test is not collected on other rank counts, where it would say nothing new."""

    def decorate(test):
        test.__test__ = WORLD in counts
        return test

    return decorate


def placements(device="cpu"):
    """The world; with 3 ranks also a part of it, and with 4 a 2x2 mesh."""
    others = {3: [[0, 2]], 4: [[[0, 1], [2, 3]]]}.get(WORLD, [])
    return [everywhere(device), *(flow.placement(device, ranks) for ranks in others)]


def sbps(ndim, placement):
    """Every sbp that a tensor with `ndim` dimensions can have on `placement`."""
    choices = [B, P, *map(S, range(ndim))]
    return list(itertools.product(choices, repeat=placement.ranks.ndim))


def addends(array, count):
    """`count` arrays whose sum is exactly `array` in any order, and which look nothing like it."""
    rng = np.random.default_rng(array.size + count)
    owner = rng.integers(count, size=array.shape)
    parts = np.stack(
        [np.where(owner == index, array, array.dtype.type(0)) for index in range(count)]
    )
    if array.dtype.itemsize < 4:
        return parts
    noise = rng.integers(-3, 4, size=parts.shape)
    noise[0] -= noise.sum(axis=0)
    with np.errstate(all="ignore"):
        is_exact = (np.abs(array) < 512) & (array * 1024 % 1 == 0) & (array != 0)
    return np.where(is_exact, parts + noise.astype(array.dtype), parts)


def shard_of(array, layout, rank):
    """What `rank` holds of `array`, with partial sums spread over the ranks."""
    box = layout.box(array.shape, rank)
    if box is None:
        return None
    coordinate = layout.placement._coordinates[rank]
    partial = [axis for axis, entry in enumerate(layout.sbp) if entry is P]
    if partial:
        counts = [layout.mesh_shape[axis] for axis in partial]
        index = np.ravel_multi_index([coordinate[axis] for axis in partial], counts)
        array = addends(array, math.prod(counts))[index, ...]
    return array[within(box, whole_box(array.shape))].copy()


def make(values, sbp, placement=None, *, requires_grad=False):
    """A global tensor with `values`, made without communication. Lists of floats give float32."""
    array = np.asarray(values)
    if array.dtype == np.float64 and not isinstance(values, np.ndarray):
        array = array.astype(np.float32)
    layout = global_layout(placement or everywhere(), sbp if isinstance(sbp, tuple) else (sbp,))
    shard = shard_of(array, layout, RANK)
    if shard is not None:
        shard = backend_for(layout.device).from_host(shard)
    tensor = wrap(shard, make_spec(array.shape, dtypes.from_numpy(array.dtype), layout))
    return tensor.requires_grad_(requires_grad)


def assert_same_on_all_ranks(value):
    """For what must not depend on the rank, such as a broadcast tensor's `to_local()`."""
    values = transport.current.gather_objects(
        transport.world_group(), transport.CollectiveDescriptor("test"), value
    )
    for other in values:
        np.testing.assert_array_equal(other, values[0])


class Transfer(NamedTuple):
    kind: str
    #: The bytes that this rank ends up with, or for an exchange, receives.
    nbytes: int
    description: str


@contextlib.contextmanager
def transfers():
    """A list of the transfers of tensor data that this rank takes part in with others."""
    found = []

    def spy(name, size, kind=None):
        real = getattr(transport.current, name)

        def call(group, descriptor, lineage, backend, *arguments):
            if group.size > 1:
                found.append(Transfer(kind or name, size(*arguments), descriptor.description))
            return real(group, descriptor, lineage, backend, *arguments)

        return mock.patch.object(transport.current, name, call)

    with (
        spy("all_reduce", lambda array: array.nbytes),
        spy("start_all_reduce", lambda array, *_: array.nbytes, "all_reduce"),
        spy("all_gather", lambda piece, out, counts: out.nbytes),
        spy("reduce_scatter", lambda parts: sum(part.nbytes for part in parts)),
        spy("start_all_gather", lambda piece, out, *_: out.nbytes, "all_gather"),
        spy("start_reduce_scatter", lambda each, *_: sum(p.nbytes for p in each), "reduce_scatter"),
        spy("exchange", lambda sends, receives: sum(array.nbytes for _, array in receives)),
    ):
        yield found
