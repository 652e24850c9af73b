"""`copy.deepcopy` and `pickle` of tensors. Neither communicates."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from distrt._backends import backend_for
from distrt._core.distributed import zero
from distrt._core.state import override
from distrt._core.tensor import Tensor, alias, become, meta, wrap
from distrt._core.tensor.conversion import convert_member
from distrt._core.tensor.views import ancestry, refresh
from distrt._layout import dtypes
from distrt._layout.device import Device
from distrt._layout.layout import global_layout, local_layout
from distrt._layout.placement import Placement
from distrt._layout.sbp import from_code
from distrt._layout.spec import make_spec
from distrt._layout.world import world


def _readable(op: str, tensor: Tensor) -> Tensor:
    if not tensor.is_leaf:
        raise RuntimeError(
            f"{op}: only leaf tensors support deepcopy and pickle, and this one was computed from "
            "a tensor that requires grad. Use .detach()."
        )
    if any(view.is_stale and view.step.moves for _, view in ancestry(tensor)):
        raise RuntimeError(
            f"{op}: this view's base has been written, and fetching the new values would "
            "communicate. Call .clone() on all ranks instead."
        )
    return refresh(tensor)


def shallow_copy(tensor: Tensor) -> Tensor:
    result = become(object.__new__(meta.ordinary_class(tensor)), alias(tensor))
    result.requires_grad = tensor.requires_grad
    zero.copy_settings(tensor, result)
    vars(result).update(vars(tensor))
    return result


def deep_copy(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    with override(grad_enabled=False):
        values = convert_member("deepcopy", _readable("deepcopy", tensor), copy=True)
    values._lineage = tensor._lineage
    result = memo[id(tensor)] = become(object.__new__(meta.ordinary_class(tensor)), values)
    result.requires_grad = tensor.requires_grad
    zero.copy_settings(tensor, result)
    result.grad = copy.deepcopy(tensor.grad, memo)
    vars(result).update(copy.deepcopy(vars(tensor), memo))
    return result


def reduce(tensor: Tensor, protocol: object) -> tuple[Any, ...]:
    """`Tensor.__reduce_ex__`. It stores plain data, so pickles do not depend on private classes."""
    spec = _readable("pickle", tensor)._spec
    layout = spec.layout
    record: dict[str, Any] = {
        "shape": spec.shape,
        "dtype": spec.dtype._name,
        "device": layout.device.type,
        "requires_grad": tensor.requires_grad,
        "bytes": None,
    }
    if tensor._data is not None:
        backend = backend_for(layout.device)
        if backend.has_values(tensor._data):
            record["bytes"] = backend.to_host(tensor._data).tobytes()
    if layout.placement is not None:
        record["ranks"] = layout.placement.ranks.tolist()
        record["sbp"] = [entry._code for entry in layout.sbp]
        record["rank"] = world.rank
        record["lineage"] = tensor._lineage
        record["strides"] = spec.dense().strides
    record |= zero.pickled_fields(tensor)
    return rebuild, (type(tensor), record), vars(tensor) or None


def rebuild(tensor_type: type[Tensor], record: dict[str, Any]) -> Tensor:
    """The inverse of `reduce`. Pickles name it, so _compat.py keeps its old path."""
    backend = backend_for(Device(record["device"]))
    layout = local_layout(backend.device)
    if "ranks" in record:
        if record["rank"] != world.rank or np.max(record["ranks"]) >= world.size:
            raise RuntimeError(
                f"pickle: this is rank {record['rank']}'s shard of a global tensor on the ranks "
                f"{record['ranks']}, and does not belong on rank {world.rank} of {world.size}. "
                "Use flow.save and flow.load to store a whole tensor."
            )
        placement = Placement(record["device"], record["ranks"])
        layout = global_layout(placement, tuple(map(from_code, record["sbp"])))
    dtype = dtypes.from_name(record["dtype"])
    spec = make_spec(record["shape"], dtype, layout, record.get("strides"))
    shard = None
    if spec.local_shape is not None:
        shard = backend.from_bytes(record["bytes"], spec.local_shape, dtype)
    result = become(object.__new__(tensor_type), wrap(shard, spec, record.get("lineage", 0)))
    zero.restore_pickled(result, record)
    result.requires_grad = record["requires_grad"]
    return result
