"""Makes tensors from NumPy arrays, and reads their values back: `numpy`, `tolist`, `item`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import xxhash

from distrt import _transport as transport
from distrt._backends import backend_for
from distrt._core.dispatch import deferred_errors
from distrt._core.dispatch.preparation import preparation
from distrt._core.state import state
from distrt._core.tasks import Task, perform, refuse_while_recording
from distrt._core.tensor import Tensor, storage_of, wrap
from distrt._core.tensor.views import refresh
from distrt._core.trace.origins import explicit_transfers
from distrt._layout import dtypes
from distrt._layout.boxes import whole_box, within
from distrt._layout.layout import HOST, Layout, broadcast_layout, global_layout
from distrt._layout.placement import Placement
from distrt._layout.sbp import P
from distrt._layout.spec import make_spec
from distrt._layout.worker_guard import check_reachable
from distrt._layout.world import world

HostArray = np.ndarray[Any, Any]

_COMPARE = transport.CollectiveDescriptor("tensor: comparing the ranks' data")


def from_whole(array: HostArray, layout: Layout, lineage: int = 0) -> Tensor:
    """A tensor with a copy of this rank's part of `array`, which all ranks hold alike."""
    spec = make_spec(array.shape, dtypes.from_numpy(array.dtype), layout)
    backend = backend_for(layout.device)
    if spec.box is None:
        return wrap(None, spec, lineage)
    part = array[within(spec.box, whole_box(spec.shape))]
    if not layout.is_first(P, world.rank):
        part = np.zeros_like(part)
    part = state.executor.constant(part)
    upload = Task("constant", lambda: backend.from_host(part.copy(order="C")))
    return wrap(perform(upload), spec, lineage)


def digest(array: HostArray) -> int:
    """A hash of the bytes of `array`, to be the lineage of a global tensor that is made from it."""
    if world.is_fake:
        return 1
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return xxhash.xxh3_64_intdigest(raw.data) >> 8


def agreed_digest(op: str, array: HostArray) -> int:
    """The `digest` of `array`. Raises on every rank unless all of them hold the same one."""
    mine = (f"{array.dtype.name} {array.shape}", digest(array))
    reports = transport.current.gather_objects(transport.world_group(), _COMPARE, mine)
    for rank, report in enumerate(reports):
        if report != reports[0]:
            raise RuntimeError(
                f"{op}: the data of a global tensor must be the same on every rank, but rank "
                f"{rank}'s ({report[0]}) differs from rank 0's ({reports[0][0]}).\nTo join each "
                "rank's own data use .to_global(), and to shard rank 0's use flow.distribute()."
            )
    return mine[1]


# Only the parts of `whole_value` that may communicate are wrapped, which keeps `item` fast.
_explicit = explicit_transfers("reading a value gives every rank all of it")
_refresh_view = _explicit(refresh)


def whole_value(op: str, tensor: Tensor) -> HostArray:
    """The global value on the host, only to be read. All ranks call this if data has to move."""
    refuse_while_recording(op)
    state.executor.will_read([tensor])
    check_reachable(op, tensor._spec.layout)
    if tensor._view is not None:
        _refresh_view(tensor)
    spec = tensor._spec
    if tensor.is_cuda:
        deferred_errors.raise_pending()
    backend = backend_for(spec.layout.device)
    if spec.layout.is_everywhere:
        return backend.readable(op, backend.to_host(tensor._data))
    return backend.readable(op, _gather_on_hosts(op, tensor))


@_explicit
def _gather_on_hosts(op: str, tensor: Tensor) -> HostArray:
    spec = tensor._spec
    whole: HostArray = preparation(op, spec, spec.dtype, _on_every_host(spec.layout)).shard(tensor)
    return whole


@functools.lru_cache(maxsize=256)
def _on_every_host(layout: Layout) -> Layout:
    """The layout in which every rank has the whole tensor on the CPU.

    A mesh that already covers the world is kept, so that data moves only along its axes.
    """
    if layout.placement is not None and layout.placement._covers_world():
        return global_layout(layout.placement._with_type("cpu"), layout.replicated().sbp)
    return broadcast_layout(Placement.all("cpu"))


def numpy(input: Tensor, *, force: bool = True) -> HostArray:
    """The values as a NumPy array; bfloat16 comes back as float32.

    A local CPU tensor shares its memory with the array. A global tensor gives its whole value on
    every rank, so all ranks call this, unless it is broadcast on the whole world. It works on
    any device and with or without `requires_grad`, so `force` changes nothing.

    >>> flow.ones(2).numpy()
    array([1., 1.], dtype=float32)
    """
    array = whole_value("numpy", input)
    if input.dtype is dtypes.bfloat16:
        return array.astype(np.float32)
    if input._spec.layout is HOST:
        storage_of(input).memory.is_foreign = True
        return array.view()
    return array.copy() if input._spec.layout.is_everywhere and input.is_cpu else array


def tolist(input: Tensor) -> Any:
    """The values as nested lists. For a global tensor this communicates as `numpy` does.

    >>> flow.ones(2).tolist()
    [1.0, 1.0]
    """
    return _plain(whole_value("tolist", input)).tolist()


def item(input: Tensor) -> Any:
    """The only element as a Python number. For a global tensor this communicates as `numpy` does.

    >>> flow.ones(2).sum().item()
    2.0
    """
    if input._spec.numel != 1:
        raise RuntimeError(
            f"item: a tensor of shape {input._spec.shape} has {input._spec.numel} elements, so it "
            "cannot be converted to one number."
        )
    return _plain(whole_value("item", input)).item()


def _plain(array: HostArray) -> HostArray:
    return array.astype(np.float32) if array.dtype == dtypes.bfloat16._numpy else array
