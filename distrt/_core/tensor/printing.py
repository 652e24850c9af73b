"""How tensors print. This never communicates, so one rank may print alone."""

from __future__ import annotations

import numpy as np

from distrt._backends import backend_for
from distrt._core.tensor import Tensor
from distrt._core.tensor.views import ancestry, refresh
from distrt._layout import dtypes
from distrt._layout.sbp import P
from distrt._layout.world import world

_PREFIX = "tensor("


def describe(tensor: Tensor) -> str:
    spec, layout = tensor._spec, tensor._spec.layout
    details = []
    if layout.placement is not None:
        details += [f"shape={spec.shape}", f"placement={layout.placement}", f"sbp={layout.sbp}"]
    elif tensor.is_cuda:
        details.append(f"device='{layout.device}'")
    if layout.placement is None and (tensor.is_meta or (spec.numel == 0 and spec.ndim != 1)):
        details.append(f"shape={spec.shape}")
    if spec.dtype not in dtypes.DEFAULTS.values():
        details.append(f"dtype={spec.dtype}")
    if tensor.grad_fn is not None:
        details.append(f"grad_fn={tensor.grad_fn}")
    elif tensor.requires_grad:
        details.append("requires_grad=True")
    return f"{_PREFIX}{', '.join([_values(tensor), *details])})"


def _values(tensor: Tensor) -> str:
    spec, layout = tensor._spec, tensor._spec.layout
    if tensor.is_meta:
        return "<no values yet>"
    if spec.box is None:
        return f"<no data on rank {world.rank}>"
    if any(view.is_stale and view.step.moves for _, view in ancestry(tensor)):
        return "<a view whose base has been written; its next use fetches the values>"
    if tensor._view is not None and not tensor._view.aliases_base:
        refresh(tensor)
    backend = backend_for(layout.device)
    array = backend.readable("print", backend.to_host(tensor._data))
    array = array.astype(dtypes.widened(spec.dtype)._numpy, copy=False)

    is_addend = any(s is P and n > 1 for s, n in zip(layout.sbp, layout.mesh_shape, strict=True))
    is_piece = spec.local_shape != spec.shape
    label = ""
    if is_addend or is_piece:
        where = ", ".join(f"{indices.start}:{indices.stop}" for indices in spec.box)
        what = ["addend"] * is_addend + [f"piece [{where}]"] * is_piece
        label = f"rank {world.rank}'s {' of '.join(what)}:\n{' ' * len(_PREFIX)}"
    return label + np.array2string(array, separator=", ", precision=4, prefix=_PREFIX)
