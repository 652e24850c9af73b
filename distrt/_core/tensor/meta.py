"""Meta tensors, which have a spec but no memory and no values yet, as on PyTorch's meta device.

Other tensors pay nothing for them. A meta tensor's class is a subclass in which reading `_data`
raises, so every use of its values is an error that names it, on every rank. The first write that
replaces all of its values gives it and its aliases a shard, and their ordinary classes back.
"""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any, NoReturn

from distrt._backends import Array, backend_for

if TYPE_CHECKING:
    from distrt._core.tensor import Tensor


class NoValuesError(RuntimeError):
    """The values of a meta tensor were asked for."""


class MissingShard:
    """What a meta tensor and its aliases have in common. It is in the slot of their shard."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def missing_shard(tensor: Tensor) -> MissingShard:
    return ordinary_class(tensor)._data.__get__(tensor)


def ordinary_class(tensor: Tensor) -> Any:
    """The class that `tensor` has once it has values."""
    return type(tensor).__base__ if tensor.is_meta else type(tensor)


def make_meta(tensor: Tensor, missing: MissingShard) -> Tensor:
    """Drop the shard of `tensor`, and make it an alias of the others that wait for `missing`."""
    tensor._data = missing
    missing.tensors[id(tensor)] = tensor
    ordinary: type = tensor.__class__
    tensor.__class__ = _meta_class(ordinary)
    return tensor


def allocate(tensor: Tensor) -> None:
    """Give a meta tensor and its aliases an uninitialised shard, which the caller then fills."""
    spec, shard = tensor._spec, None
    if spec.local_shape is not None:
        shard = backend_for(spec.layout.device).empty(spec.local_shape, spec.dtype)
    for each in list(missing_shard(tensor).tensors.values()):
        each._data = shard


def share_shard(tensor: Tensor, source: Tensor) -> None:
    """`tensor._data = source._data`, where `source` may be a meta tensor."""
    if source.is_meta:
        make_meta(tensor, missing_shard(source))
    else:
        tensor._data = source._data


def _refuse(tensor: Tensor) -> NoReturn:
    raise NoValuesError(
        f"{missing_shard(tensor).name} has no values, because it was made on the meta device. Fill "
        "it first, with load_pretrained, load_state_dict, flow.checkpoint.load or copy_."
    )


@functools.cache
def _meta_class(ordinary: type) -> type:
    def set_shard(tensor: Tensor, shard: Array) -> None:
        del missing_shard(tensor).tensors[id(tensor)]
        tensor.__class__ = ordinary
        tensor._data = shard

    members = {"__slots__": (), "is_meta": True, "_data": property(_refuse, set_shard)}
    return type(f"Meta{ordinary.__name__}", (ordinary,), members)
