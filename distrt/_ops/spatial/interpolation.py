"""Resizing sequences, images and volumes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Autocast
from distrt._core.tensor import Tensor
from distrt._ops.arguments import tensor_argument
from distrt._ops.spatial.antialiasing import SUPPORTS, Antialiased
from distrt._ops.spatial.average_pooling import adaptive_average
from distrt._ops.spatial.resampling import Filter, Resample, Terms
from distrt._ops.spatial.windows import Sizes, per_dimension, spatial_size

Real = TypeVar("Real", float, Tensor)

#: The numbers of spatial dimensions that each mode takes.
_MODES = {
    "nearest": (1, 2, 3),
    "nearest-exact": (1, 2, 3),
    "area": (1, 2, 3),
    "linear": (1,),
    "bilinear": (2,),
    "bicubic": (2,),
    "lanczos": (2,),
    "trilinear": (3,),
}
#: The slope of the cubic convolution kernel at a distance of 1.
_CUBIC_SLOPE = -0.75


class Interpolate(Resample):
    autocast = Autocast.FLOAT32


@dataclass(frozen=True)
class Nearest:
    """The filter of nearest-neighbour interpolation."""

    output_size: int
    #: The distance between outputs, in inputs.
    step: float
    #: Whether positions are those of the pixels' centres, and not of their starts.
    centred: bool

    def count(self, size: int) -> int:
        return self.output_size

    def terms(self, size: int) -> list[Terms]:
        # In float32, so that a position on the border of two pixels goes to PyTorch's side.
        outputs = np.arange(self.output_size, dtype=np.float32) + np.float32(self.centred / 2)
        positions = outputs * np.float32(self.step)
        return [[(min(int(position), size - 1), 1.0)] for position in positions]


@dataclass(frozen=True)
class Smooth:
    """The filter of linear or cubic interpolation."""

    output_size: int
    step: float
    align_corners: bool
    cubic: bool

    def count(self, size: int) -> int:
        return self.output_size

    def terms(self, size: int) -> list[Terms]:
        outputs = range(self.output_size)
        if self.align_corners:
            positions = [index * (size - 1) / max(self.output_size - 1, 1) for index in outputs]
        else:
            positions = [(index + 0.5) * self.step - 0.5 for index in outputs]
        return [self._around(position, size) for position in positions]

    def _around(self, position: float, size: int) -> Terms:
        left = math.floor(position)
        if self.cubic:
            terms = list(enumerate(cubic_weights(position - left), left - 1))
        else:
            terms = [(at, 1 - abs(position - at)) for at in (left, left + 1)]
        return [(min(max(at, 0), size - 1), weight) for at, weight in terms]


def cubic_weights(fraction: Real) -> list[Real]:
    """The weights of the four pixels around a position that is `fraction` past the second one."""

    def near(distance: Real) -> Real:
        return (distance - 1) * ((_CUBIC_SLOPE + 2) * distance * distance - distance - 1)

    def far(distance: Real) -> Real:
        return _CUBIC_SLOPE * (distance - 1) * (distance - 2) * (distance - 2)

    return [far(fraction + 1), near(fraction), near(1 - fraction), far(2 - fraction)]


def _output_sizes(
    sizes: Sequence[int], size: Sizes | None, scale_factor: float | Sequence[float] | None
) -> tuple[tuple[int, ...], Sequence[float] | None]:
    """The output's spatial sizes, and the scale factor of each if they come from one."""
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate: give exactly one of size and scale_factor.")
    given = size if scale_factor is None else scale_factor
    if isinstance(given, list | tuple) and len(given) != len(sizes):
        raise ValueError(
            f"interpolate: {given} needs one value for each of the input's spatial sizes {sizes}."
        )
    if scale_factor is None:
        return per_dimension("interpolate", "size", size, len(sizes), 1), None
    factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * len(sizes)
    made = tuple(int(each * float(factor)) for each, factor in zip(sizes, factors, strict=True))
    if min(made) < 1:
        raise RuntimeError(
            f"interpolate: scale_factor {scale_factor} would make the sizes {sizes} into {made}."
        )
    return made, factors


def _filter(
    mode: str, size: int, made: int, factor: float | None, align_corners: bool, antialias: bool
) -> Filter:
    if made == size and (antialias or mode != "bicubic"):
        return Nearest(made, 1.0, centred=False)
    step = size / made if factor is None else 1 / float(factor)
    if align_corners:
        step = (size - 1) / (made - 1) if made > 1 else 0.0
    if antialias:
        return Antialiased(mode, made, step)
    if mode.startswith("nearest"):
        return Nearest(made, step, centred=mode == "nearest-exact")
    return Smooth(made, step, align_corners, cubic=mode == "bicubic")


def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the dimensions after the batch and the channels, to `size` or by `scale_factor`.

    The modes are nearest, nearest-exact, area, linear, bilinear, bicubic, lanczos and trilinear.
    With `antialias`, an image is filtered as Pillow does it, so that shrinking skips no pixels.

    >>> flow.nn.functional.interpolate(flow.tensor([[[0.0, 4.0]]]), 4, mode="linear").tolist()
    [[[0.0, 1.0, 3.0, 4.0]]]
    """
    spec = tensor_argument("interpolate", input)._spec
    if mode not in _MODES:
        raise NotImplementedError(f"interpolate: mode {mode!r} is not one of {', '.join(_MODES)}.")
    if spec.ndim - 2 not in _MODES[mode]:
        raise NotImplementedError(
            f"interpolate: mode {mode!r} takes a batch, channels and "
            f"{' or '.join(map(str, _MODES[mode]))} more dimensions, but the shape is {spec.shape}."
        )
    if antialias and mode not in SUPPORTS:
        raise ValueError(f"interpolate: antialias is for {', '.join(SUPPORTS)}, not {mode!r}.")
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError("interpolate: mode 'lanczos' needs antialias, and takes no align_corners.")
    copies = mode.startswith("nearest")
    if align_corners is not None and (copies or mode == "area"):
        raise ValueError(f"interpolate: mode {mode!r} takes no align_corners.")
    if recompute_scale_factor and size is not None:
        raise ValueError("interpolate: recompute_scale_factor needs a scale_factor, not a size.")
    if not copies and not spec.dtype.is_floating_point:
        raise NotImplementedError(
            f"interpolate: mode {mode!r} takes floating point, not {spec.dtype}. Use .float()."
        )
    sizes = spatial_size("interpolate", input, spec.ndim - 2)
    made, factors = _output_sizes(sizes, size, scale_factor)
    if mode == "area":
        return adaptive_average("interpolate", len(sizes), input, made)
    kept = [None] * len(sizes) if factors is None or recompute_scale_factor else factors
    filters = tuple(
        _filter(mode, *each, bool(align_corners), antialias)
        for each in zip(sizes, made, kept, strict=True)
    )
    return apply(Interpolate, input, filters=filters, sizes=sizes)
