"""Interpolation modes, and their counterparts in Pillow."""

from __future__ import annotations

import enum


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
#: The modes that blend pixels and that distrt computes itself.
SMOOTH_MODES = (InterpolationMode.BILINEAR, InterpolationMode.BICUBIC)


def interpolation_mode(op: str, value: object) -> InterpolationMode:
    """The mode that is given as itself, by its value, or as one of Pillow's constants."""
    for mode, code in PILLOW_CODES.items():
        if value in (mode, mode.value, code):
            return mode
    raise TypeError(f"{op}: interpolation must be an InterpolationMode, not {value!r}.")
