"""Numba kernels that replace plain formulas on large shards.

To add one, write a factory `(op, ctx) -> kernel | None` and give it a row in `_FACTORIES`. Its
module is imported on first need, so Numba is too. Replicas must get the same bits: a factory
decides from the op and the specs alone, and a kernel's arithmetic depends neither on the number of
threads nor on where or in what order a shard lies in memory.
"""

from __future__ import annotations

import functools
import importlib
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from distrt._backends.base import Array, Fusion, Kernel, Stage
from distrt._layout import dtypes
from distrt._layout.dtypes import DType

if TYPE_CHECKING:
    from distrt._backends.context import KernelContext

#: From an op's name to the module and the name of its factory.
_FACTORIES = {
    "adam_step": "steps.adam",
    "attention_backward": "attention.backward",
    "average_pool": "pools.average_pool",
    "batch_norm": "batch_norms.forward",
    "batch_norm_backward": "batch_norms.backward",
    "batch_norm_stats": "batch_norms.block_moments",
    "convolution": "convolution.forward",
    "convolution_backward_weight": "convolution.weight",
    "cross_entropy": "softmax.cross_entropy",
    "cross_entropy_backward": "softmax.cross_entropy_backward",
    "cross_entropy_blocks": "softmax.cross_entropy_blocks",
    "dropout": "dropout.dropout",
    "embedding_backward": "embedding.backward",
    "batch_norm_backward_reduce": "batch_norms.gradient_sums",
    "attention_dropout_mask": "dropout.kept_weights",
    "layer_norm": "norms.layer_norm",
    "log_softmax": "softmax.softmax",
    "log_softmax_backward": "softmax.softmax_backward",
    "max_pool": "pools.max_pool",
    "max_pool_backward": "pools.max_pool_backward",
    "norm_backward": "norms.backward",
    "batch_norm_backward_elemt": "batch_norms.normalize_backward",
    "rms_norm": "norms.rms_norm",
    "scaled_dot_product_attention": "attention.forward",
    "sgd_step": "steps.sgd",
    "softmax": "softmax.softmax",
    "softmax_backward": "softmax.softmax_backward",
    "transposed_convolution": "convolution.transposed",
}
#: The matrix products, which all have one factory.
_PRODUCTS = frozenset({"addmm", "einsum", "linear", "matmul", "mm"})
#: As `_FACTORIES`, for runs of ops in a graph.
_FUSED_FACTORIES = {
    ("add", "relu_backward", "batch_norm_backward"): "batch_norms.fused_backward",
    ("batch_norm", "add", "relu"): "batch_norms.fused_forward",
    ("batch_norm", "relu"): "batch_norms.fused_forward",
    ("relu_backward", "batch_norm_backward"): "batch_norms.fused_backward",
}

#: With fewer elements than this, an op gains too little to pay for importing Numba.
MIN_ELEMENTS = 1 << 14
ENABLED = os.environ.get("DISTRT_TUNED_KERNELS", "1") != "0"

_CASTS = {
    (source._numpy, target)
    for half in (dtypes.float16, dtypes.bfloat16)
    for source, target in ((half, dtypes.float32), (dtypes.float32, half))
}


def is_offered(op: Any, ctx: KernelContext) -> bool:
    """Whether one of `_FACTORIES` would be asked. This loads nothing.

    A plan asks this to predict memory. Products need the same with or without their tuned kernel.
    """
    return op.name in _FACTORIES and _qualifies(op, ctx)


def kernel_for(op: Any, ctx: KernelContext) -> Kernel | None:
    if op.name in _PRODUCTS and _qualifies(op, ctx):
        return _load("matmul.product")(op, ctx)
    return _load(_FACTORIES[op.name])(op, ctx) if is_offered(op, ctx) else None


def _fused_kernel(path: str, stages: Sequence[Stage]) -> Kernel | None:
    return _load(path)(stages) if all(_qualifies(each.op, each.ctx) for each in stages) else None


FUSIONS = [
    Fusion(names, functools.partial(_fused_kernel, path))
    for names, path in _FUSED_FACTORIES.items()
]


def _weight_gradient(stages: Sequence[Stage]) -> Kernel | None:
    """Under autocast, a weight's gradient is rounded where BLAS leaves it, and stays float32."""
    product, widening = stages
    op, ctx, half = product.op, product.ctx, product.ctx.outputs[0].dtype
    if not (half._is_half and widening.ctx.outputs[0].dtype is dtypes.float32):
        return None
    if product.is_kept or not (op.sums_over_rows(ctx) and _qualifies(op, ctx)):
        return None

    def kernel(operands: Sequence[Array], _: object) -> list[Array]:
        multiply = kernel_for(op, ctx) or functools.partial(op.kernel, ctx)
        out = multiply(*(cast(each, dtypes.float32) for each in operands[:2]), None)
        _load("casts.round_in_place")(out, half)
        return [None, out]

    return kernel


#: Building these loads nothing, so a plan can ask them too.
PRODUCT_FUSIONS = [Fusion(("einsum", "cast"), _weight_gradient, may_delay=False)]


def _qualifies(op: Any, ctx: KernelContext) -> bool:
    """No factory sees float64, an empty shard, or shards that are all small."""
    specs = [spec for spec in (*ctx.operands, *ctx.outputs) if spec and not spec.is_number]
    sizes = [math.prod(spec.local_shape or ()) for spec in specs]
    if not ENABLED or max(sizes, default=0) < MIN_ELEMENTS or not min(sizes):
        return False
    if op.name == "batch_norm_stats":
        specs.pop()  # they are float64 whatever they are taken of
    return all(spec.dtype is not dtypes.float64 for spec in specs)


def _has_tuned_cast(array: Array, dtype: DType) -> bool:
    return array.size >= MIN_ELEMENTS and ENABLED and (array.dtype, dtype) in _CASTS


def cast(array: Array, dtype: DType) -> Array:
    if _has_tuned_cast(array, dtype):
        return _load("casts.cast")(array, dtype)
    return array.astype(dtype._numpy)


def copy(target: Array, source: Array) -> None:
    """`target[...] = source`, for arrays of one shape that do not overlap."""
    casts = target.dtype != source.dtype and target.flags.c_contiguous
    if casts and _has_tuned_cast(source, dtypes.from_numpy(target.dtype)):
        _load("casts.cast_into")(target, source)
    else:
        target[...] = source


@functools.cache
def _load(path: str) -> Any:
    module, name = path.split(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
