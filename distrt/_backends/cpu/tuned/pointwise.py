"""ReLU, its gradient and sums, where NumPy's are slow or would leave threads idle.

Most programs have these ops, so Numba is imported only when one of them is taken.
"""

from __future__ import annotations

import math
from typing import Any

from distrt._backends.base import Array, Kernel
from distrt._backends.cpu import tuned
from distrt._backends.cpu.tuned.arrays import map_elements
from distrt._backends.site import Site

#: NumPy adds and compares float32 as fast as one thread can, so those need more than most ops.
_FLOAT32_FACTOR = 16


def is_uniform(site: Site) -> bool:
    """Whether the operands are floats with the shape and the dtype of the result."""
    dtype = site.outputs[0].dtype
    return dtype.is_floating_point and all(
        spec and not spec.is_number and spec.dtype is dtype and spec.local_shape == site.shape
        for spec in site.operands
    )


def elementwise(op: Any, site: Site) -> Kernel | None:
    dtype = site.outputs[0].dtype
    numpy_is_fast = op.name != "relu_backward" and not dtype._is_half
    if not is_uniform(site) or (
        numpy_is_fast and math.prod(site.shape) < _FLOAT32_FACTOR * tuned.MIN_ELEMENTS
    ):
        return None
    from distrt._backends.cpu.tuned import channel_loops

    compiled = getattr(channel_loops, op.name)

    def kernel(*shards: Array) -> Array:
        if numpy_is_fast and shards[0].strides != shards[-1].strides:
            return op.kernel(site, *shards)  # which needs no copy in the other's order
        return map_elements(compiled, len(shards), dtype, shards)

    return kernel
