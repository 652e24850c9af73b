"""Interpolation modes, and the weights of the two that distrt computes itself."""

from __future__ import annotations

import dataclasses
import enum
import math

import numpy as np

from distrt._core.tensor.host import HostArray
from distrt._ops.spatial.resampling import Terms


class InterpolationMode(enum.Enum):
    """How a resize computes pixels. BOX, HAMMING and LANCZOS are for Pillow images alone.

    >>> flow.utils.data.transforms.InterpolationMode("bicubic").name
    'BICUBIC'
    """

    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    BOX = "box"
    HAMMING = "hamming"
    LANCZOS = "lanczos"


PILLOW_CODES = {
    InterpolationMode.NEAREST: 0,
    InterpolationMode.NEAREST_EXACT: 0,
    InterpolationMode.LANCZOS: 1,
    InterpolationMode.BILINEAR: 2,
    InterpolationMode.BICUBIC: 3,
    InterpolationMode.BOX: 4,
    InterpolationMode.HAMMING: 5,
}
#: How far each filter that `weights` knows reaches, in pixels of the coarser image.
SUPPORTS = {InterpolationMode.BILINEAR: 1, InterpolationMode.BICUBIC: 2}


def interpolation_mode(op: str, value: object) -> InterpolationMode:
    """The mode that is given as itself, by its value, or as one of Pillow's constants."""
    for mode, code in PILLOW_CODES.items():
        if value in (mode, mode.value, code):
            return mode
    raise TypeError(f"{op}: interpolation must be an InterpolationMode, not {value!r}.")


def weights(mode: InterpolationMode, size: int, count: int) -> tuple[HostArray, HostArray]:
    """For each of `count` outputs, the first of `size` inputs that it reads, and a row of weights.

    The filter widens when it shrinks an image. Each step rounds as the same step does in Pillow.
    """
    scale = size / count
    width = max(scale, 1.0)
    support = SUPPORTS[mode] * width
    centers = (np.arange(count) + 0.5) * scale
    starts = np.maximum((centers - support + 0.5).astype(np.int64), 0)
    stops = np.minimum((centers + support + 0.5).astype(np.int64), size)
    positions = starts + np.arange(2 * math.ceil(support) + 1)[:, None]
    x = np.abs((positions - centers + 0.5) * (1.0 / width))
    if mode is InterpolationMode.BILINEAR:
        taps = 1.0 - x
    else:
        taps = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)
    taps *= (positions < stops) & (x < SUPPORTS[mode])
    return starts, (taps / taps.sum(axis=0)).T


@dataclasses.dataclass(frozen=True)
class Antialiased:
    """`weights` as a filter of one dimension of a tensor."""

    mode: str
    outputs: int

    def count(self, size: int) -> int:
        return self.outputs

    def terms(self, size: int) -> list[Terms]:
        starts, rows = weights(InterpolationMode(self.mode), size, self.outputs)
        return [
            [(position, weight) for position, weight in enumerate(row, start) if weight]
            for start, row in zip(starts.tolist(), rows.tolist(), strict=True)
        ]
