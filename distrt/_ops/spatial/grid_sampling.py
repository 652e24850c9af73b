"""`grid_sample`, which reads images at given coordinates, and `affine_grid`, which makes some.

Both are composed of other ops. Sampling is one gather of the pixels around every coordinate,
followed by their weighted sum.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Autocast
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import autocast_as
from distrt._layout import dtypes
from distrt._ops.arguments import integers, tensor_argument
from distrt._ops.elementwise import where
from distrt._ops.indexing.gather_scatter import UnsafeGather
from distrt._ops.reductions.base import require_floats
from distrt._ops.shaping import stack
from distrt._ops.shaping.padding import pad
from distrt._ops.shaping.parts import replicated_constant
from distrt._ops.spatial.interpolation import cubic_weights

_MODES = ("bilinear", "nearest", "bicubic")
_PADDING_MODES = ("zeros", "border", "reflection")


def _padded(position: Tensor, size: int, padding_mode: str, align_corners: bool) -> Tensor:
    """`position`, in pixels, moved to the place in the image that `padding_mode` reads for it."""
    if padding_mode == "zeros":
        return position
    if padding_mode == "reflection" and size > 1:
        mirror, span = (0.0, size - 1) if align_corners else (-0.5, size)
        phase = (position - mirror).abs().fmod(2 * span)
        position = where(phase > span, 2 * span - phase, phase) + mirror
    # Unlike `clamp`, this gives no gradient to a position that is exactly on the border.
    return where(position > 0, where(position < size - 1, position, size - 1), 0)


def _neighbours(
    coordinate: Tensor, size: int, mode: str, padding_mode: str, align_corners: bool
) -> tuple[Tensor, Tensor]:
    """The pixels of one dimension that each coordinate reads, and their weights.

    `coordinate` is (batch, points), and both results are (batch, neighbours, points).
    """
    position = (coordinate + 1) * ((size - 1 if align_corners else size) / 2)
    if not align_corners:
        position = position - 0.5
    if mode != "bicubic":
        position = _padded(position, size, padding_mode, align_corners)
    if mode == "nearest":
        nearest = position.round().unsqueeze(1)
        # The weights are ones, through which the grid gets a gradient of zero.
        return nearest.detach(), nearest.clamp(1, 1)
    left = position.detach().floor()
    fraction = position - left
    if mode == "bilinear":
        return stack([left, left + 1], 1), stack([1 - fraction, fraction], 1)
    pixels = stack([left - 1, left, left + 1, left + 2], 1)
    return _padded(pixels, size, padding_mode, align_corners), stack(cubic_weights(fraction), 1)


def _check(input: Tensor, grid: Tensor, mode: str, padding_mode: str) -> None:
    op = "grid_sample"
    for name, value, known in (
        ("mode", mode, _MODES),
        ("padding_mode", padding_mode, _PADDING_MODES),
    ):
        if value not in known:
            raise ValueError(f"{op}: {name} must be one of {', '.join(known)}, not {value!r}.")
    x, points = tensor_argument(op, input)._spec, tensor_argument(op, grid, "grid")._spec
    if (
        x.ndim not in (4, 5)
        or points.ndim != x.ndim
        or (points.shape[0], points.shape[-1]) != (x.shape[0], x.ndim - 2)
    ):
        raise RuntimeError(
            f"{op}: the input and the grid must be (N, C, H, W) and (N, h, w, 2), or "
            f"(N, C, D, H, W) and (N, d, h, w, 3), but are {x.shape} and {points.shape}."
        )
    if 0 in x.shape[2:]:
        raise RuntimeError(f"{op}: the input's shape {x.shape} has an empty spatial dimension.")
    if mode == "bicubic" and x.ndim == 5:
        raise RuntimeError(f"{op}: mode 'bicubic' takes images, not the volumes {x.shape}.")
    require_floats(op, input)
    if points.dtype is not x.dtype:
        raise RuntimeError(
            f"{op}: the input is {x.dtype}, but the grid is {points.dtype}. Cast one with .to()."
        )


@autocast_as(Autocast.WIDEST)
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Images or volumes, interpolated at the (x, y) or (x, y, z) in the last dimension of `grid`.

    Coordinates run from -1 to 1 between the outer edges of the corner pixels, or with
    `align_corners` between their centres. `mode` is "bilinear", "nearest" or "bicubic", and
    `padding_mode` is "zeros", "border" or "reflection". A split batch or split channels stay split.

    >>> image, centre = flow.tensor([[[[1.0, 3.0]]]]), flow.zeros(1, 1, 1, 2)
    >>> flow.nn.functional.grid_sample(image, centre).tolist()
    [[[[2.0]]]]
    """
    _check(input, grid, mode, padding_mode)
    batch, channels, *sizes = input.shape
    coordinates = grid.to(dtypes.widened(grid.dtype)).flatten(1, -2).unbind(-1)
    # A neighbour outside the image reads a zero after the last pixel. A weight of zero would give
    # NaN beside an infinite pixel.
    outside = math.prod(sizes)
    indices, weights = [], []
    for dim, (coordinate, size) in enumerate(zip(coordinates[::-1], sizes, strict=True)):
        pixels, weight = _neighbours(coordinate, size, mode, padding_mode, bool(align_corners))
        pixels = where((pixels >= 0) & (pixels < size), pixels, -1).long()
        indices.append(where(pixels < 0, outside, pixels * math.prod(sizes[dim + 1 :])))
        weights.append(weight)
    index, weight = indices[0], weights[0]
    for inner_index, inner_weight in zip(indices[1:], weights[1:], strict=True):
        index = (index.unsqueeze(2) + inner_index.unsqueeze(1)).flatten(1, 2)
        weight = (weight.unsqueeze(2) * inner_weight.unsqueeze(1)).flatten(1, 2)
    index = index.clamp(max=outside).flatten(1).unsqueeze(1).expand(-1, channels, -1)
    values: Tensor = apply(UnsafeGather, pad(input.flatten(2), (0, 1)), index, dim=2)
    sums = (values.unflatten(2, weight.shape[1:]) * weight.unsqueeze(1)).sum(2)
    return sums.to(input.dtype).reshape(batch, channels, *grid.shape[1:-1])


@autocast_as(None)
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid with which `grid_sample` applies the affine maps `theta` and gives the shape `size`.

    `theta` is (batch, 2, 3) for images, and (batch, 3, 4) for volumes.

    >>> flow.nn.functional.affine_grid(flow.eye(2, 3)[None], (1, 1, 1, 2)).tolist()
    [[[[-0.5, 0.0], [0.5, 0.0]]]]
    """
    op, size = "affine_grid", integers("affine_grid", [size])
    shape, ndim = tensor_argument(op, theta, "theta")._spec.shape, len(size) - 2
    if not theta.dtype.is_floating_point:
        raise ValueError(f"{op}: theta must be floating point, not {theta.dtype}.")
    if ndim not in (2, 3) or min(size) < 1 or shape != (size[0], ndim, ndim + 1):
        raise ValueError(
            f"{op}: theta must be (N, 2, 3) for a positive size (N, C, H, W), or (N, 3, 4) for "
            f"(N, C, D, H, W), but it is {shape} for {size}."
        )
    axes = [
        (2 * np.arange(count) + 1 - count) / (max(count - 1, 1) if align_corners else count)
        for count in size[2:]
    ]
    points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(size[2:])], -1)
    identity = replicated_constant(theta, points.reshape(-1, ndim + 1).astype(theta.dtype._numpy))
    return (identity @ theta.transpose(1, 2)).unflatten(1, size[2:])
