"""Convolution's kernel factories, which choose an algorithm and prepare float32 operands for it.

An algorithm is a module with the functions `feature_map` (forward), `image` (the input's gradient)
and `weight` (the weight's gradient). Each takes a `Geometry` and returns a kernel. Images and
feature maps are contiguous in (batch, height, width, channels), and weights have PyTorch's shape.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from distrt._backends.base import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.cpu import tuned
from distrt._backends.cpu.tuned.convolution import depthwise, direct, winograd
from distrt._backends.cpu.tuned.convolution.geometry import Axis, Geometry
from distrt._backends.cpu.tuned.convolution.layouts import channels_last
from distrt._layout import dtypes


def _suits(op: Any, ctx: KernelContext) -> bool:
    return len(op.windows) == 2 and ctx.dtype == np.float32


def _geometry(
    op: Any, image: Sequence[int], weight: Sequence[int], map_: Sequence[int]
) -> Geometry:
    rows, columns = (
        Axis(size, count, window.kernel, window.stride, window.dilation, window.before)
        for window, size, count in zip(op.windows, image[2:], map_[2:], strict=True)
    )
    return Geometry(image[0], image[1], map_[1], image[1] // weight[1], rows, columns)


def _method(geometry: Geometry) -> ModuleType:
    return next((method for method in (winograd, depthwise) if method.suits(geometry)), direct)


def _shapes(ctx: KernelContext) -> list[tuple[int, ...]]:
    """The local shapes of the first two operands and of the result."""
    return [spec.local_shape or () for spec in (*ctx.operands[:2], *ctx.outputs) if spec]


def _wide(array: Array) -> Array:
    return array if array.dtype == np.float32 else tuned.cast(array, dtypes.float32)


def _on_images(prepare: Callable[[Geometry], Kernel], geometry: Geometry) -> Kernel:
    def kernel(images: Array, weight: Array, bias: Array | None) -> Array:
        weight = np.ascontiguousarray(_wide(weight))
        bias = None if bias is None else np.ascontiguousarray(_wide(bias))
        return prepare(geometry)(channels_last(_wide(images)), weight, bias).transpose(0, 3, 1, 2)

    return kernel


def forward(op: Any, ctx: KernelContext) -> Kernel | None:
    if not _suits(op, ctx):
        return None
    geometry = _geometry(op, *_shapes(ctx))
    return _on_images(_method(geometry).feature_map, geometry)


def transposed(op: Any, ctx: KernelContext) -> Kernel | None:
    if not _suits(op, ctx):
        return None
    geometry = _geometry(op, *reversed(_shapes(ctx)))
    features, channels = geometry.group_shape
    if channels < 4 and features >= 16 * channels:
        # Vectors of so few channels are nearly empty, and the formula's patches are small.
        return None
    return _on_images(_method(geometry).image, geometry)


def weight(op: Any, ctx: KernelContext) -> Kernel | None:
    if not _suits(op, ctx):
        return None
    image_shape, map_shape, shape = _shapes(ctx)
    geometry = _geometry(op, image_shape, shape, map_shape)
    prepare = _method(geometry).weight

    def kernel(image: Array, feature_map: Array) -> Array:
        operands = channels_last(_wide(image)), channels_last(_wide(feature_map))
        return prepare(geometry)(*operands).reshape(shape)

    return kernel
