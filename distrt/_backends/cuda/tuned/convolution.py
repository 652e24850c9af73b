"""The three convolution primitives, through cuDNN and with the channels innermost."""

from __future__ import annotations

import functools
import math
from typing import Any

from distrt._backends.base import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.cuda.copies import dense
from distrt._backends.cuda.cudnn import Problem, Routine, nhwc, packed
from distrt._layout import dtypes

#: cuDNN's node for each op, and its names for the op's first two operands.
_FORWARD = "conv_fprop", "image", "weight"
_TRANSPOSED = "conv_dgrad", "loss", "filter"
_WEIGHT = "conv_wgrad", "image", "loss"


def _routine(names: tuple[str, ...], op: Any, ctx: KernelContext) -> Routine | None:
    dtype = ctx.outputs[0].dtype
    shapes = [spec.local_shape or () for spec in ctx.operands[:2] if spec is not None]
    if not dtype.is_floating_point or not all(map(math.prod, shapes)):
        return None
    if len(op.windows) != 2 or any(window.after < 0 for window in op.windows):
        return None
    node, *keywords = names
    # cuDNN finds the number of groups from the channels of the image and of the weight.
    operands = [nhwc(shape, dtype._numpy) for shape in shapes]
    options = (
        ("pre_padding", tuple(window.before for window in op.windows)),
        ("post_padding", tuple(window.after for window in op.windows)),
        ("stride", tuple(window.stride for window in op.windows)),
        ("dilation", tuple(window.dilation for window in op.windows)),
    )
    inputs = tuple(zip(keywords, operands, strict=True))
    problem = Problem(node, inputs, (nhwc(ctx.shape, dtype._numpy),), options)
    return Routine(ctx, problem, is_tunable=True)


def _plain(op: Any, ctx: KernelContext, *shards: Array | None) -> Array:
    if ctx.outputs[0].dtype._is_half:
        cast = ctx.backend.cast
        shards = tuple(None if each is None else cast(each, dtypes.float32) for each in shards)
    return op.kernel(ctx, *shards)


def _images(names: tuple[str, ...], op: Any, ctx: KernelContext) -> Kernel | None:
    """The feature map of a convolution, or the image of a transposed one."""
    routine = _routine(names, op, ctx)
    if routine is None:
        return None
    empty, dtype = ctx.xp.empty, ctx.outputs[0].dtype._numpy
    batch, channels, height, width = ctx.shape

    def kernel(x: Array, weight: Array, bias: Array | None) -> Array:
        pixels = empty((batch, height, width, channels), dtype)
        if not routine(packed(x), packed(weight), pixels):
            return _plain(op, ctx, x, weight, bias)
        if bias is not None:
            pixels += bias
        return pixels.transpose(0, 3, 1, 2)

    return kernel


forward = functools.partial(_images, _FORWARD)
transposed = functools.partial(_images, _TRANSPOSED)


def weight(op: Any, ctx: KernelContext) -> Kernel | None:
    routine = _routine(_WEIGHT, op, ctx)
    if routine is None:
        return None
    empty, dtype = ctx.xp.empty, ctx.outputs[0].dtype._numpy
    features, channels, height, width = ctx.shape
    orders_agree = channels == 1 or height * width == 1
    shape = ctx.shape if orders_agree else (features, height, width, channels)

    def kernel(image: Array, feature_map: Array) -> Array:
        out = empty(shape, dtype)
        if not routine(packed(image), packed(feature_map), out):
            return _plain(op, ctx, image, feature_map)
        # Optimizers and gradient buckets want the parameter's own order.
        return out if orders_agree else dense(out.transpose(0, 3, 1, 2))

    return kernel
