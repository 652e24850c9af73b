"""Chooses the dtypes of an op's operands under autocast, and caches the casts of weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from distrt._backends import Array, Backend, backend_for
from distrt._core.autograd.tape import Leaf
from distrt._core.dispatch.op import Autocast
from distrt._core.launch import launch
from distrt._core.state import Scope, state
from distrt._core.tasks import Task, perform
from distrt._core.tensor import Tensor, storage_of
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.spec import Spec


def autocast_specs(
    policy: Autocast | None, scope: Scope, specs: Sequence[Spec | None]
) -> list[Spec | None]:
    """Return `specs` with the dtypes that an op with the given `policy` gets inside `scope`."""
    low = dict(scope)
    eligible = {
        index: spec
        for index, spec in enumerate(specs)
        if policy is not None
        and spec is not None
        and not spec.is_number
        and spec.layout.device.type in low
        and spec.dtype.is_floating_point
        and spec.dtype is not dtypes.float64
    }
    result = list(specs)
    for index, spec in eligible.items():
        dtype = low[spec.layout.device.type]
        mixed = any(other.dtype is not dtype for other in eligible.values())
        if policy is Autocast.FLOAT32 or (policy is Autocast.WIDEST and mixed):
            dtype = dtypes.float32
        result[index] = spec.with_dtype(dtype)
    return result


def describe_scope() -> str:
    if not state.autocast:
        return "autocast off"
    return "autocast to " + " and ".join(f"{dtype._name} on {on}" for on, dtype in state.autocast)


class CachedCast(NamedTuple):
    #: The shard that was cast. The weight may have been given another since.
    source: Array
    writes: int
    result: Array


def cached_cast(tensor: Tensor, dtype: DType, cast: Task) -> Array:
    """`cast(shard)`, from the cache if `tensor` is a weight that has not been written since."""
    cache = state.cast_cache
    if cache is None or not state.executor.allows_shortcuts or not isinstance(tensor._node, Leaf):
        return perform(cast, tensor._data)
    memory = storage_of(tensor).memory
    if memory.is_foreign:
        return perform(cast, tensor._data)
    key = (id(tensor._node), dtype)
    entry = cache.get(key)
    if entry is None or entry.source is not tensor._data or entry.writes != memory.writes:
        shard, backend = tensor._data, backend_for(tensor._spec.layout.device)
        if is_device_filter(backend, shard.shape):
            result = empty_weight(backend, shard.shape, dtype, is_channels_last=True)
            launch(backend.bind(backend.assign), result, shard)
        else:
            result = perform(cast, shard)
        entry = cache[key] = CachedCast(shard, memory.writes, result)
    return entry.result


def casts_in_cache(weight: Tensor) -> list[Array]:
    """The copies of `weight` that `cached_cast` has made in the present scope's dtypes."""
    cache = state.cast_cache or {}
    keys = [(id(weight._node), dtype) for _, dtype in state.autocast]
    return [cache[key].result for key in keys if key in cache]


def is_device_filter(backend: Backend, shape: tuple[int, ...]) -> bool:
    """Whether a GPU's convolutions would have to reorder a row-major weight of this shape."""
    return not backend.on_host and len(shape) == 4 and shape[1] > 1 and shape[2] * shape[3] > 1


def empty_weight(
    backend: Backend, shape: tuple[int, ...], dtype: DType, is_channels_last: bool
) -> Array:
    """Allocate the cast copy of a weight, in channels-last order if asked."""
    if not is_channels_last:
        return backend.empty(shape, dtype)
    features, channels, height, width = shape
    return backend.empty((features, height, width, channels), dtype).transpose((0, 3, 1, 2))
