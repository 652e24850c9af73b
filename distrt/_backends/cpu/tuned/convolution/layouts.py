"""Reordering and padding images into the channels-last layout that the convolutions read."""

from __future__ import annotations

import numpy as np

from distrt._backends.base import Array
from distrt._backends.cpu.tuned import parallel
from distrt._backends.cpu.tuned.gemm.memory import empty, swapped
from distrt._backends.cpu.tuned.gemm.pointers import loop

#: The padding before and after an image's rows, and before and after its columns.
Margins = tuple[int, int, int, int]


def channels_last(images: Array) -> Array:
    """Images in any memory order, as a contiguous (batch, height, width, channels)."""
    pixels = images.transpose(0, 2, 3, 1)
    if images.flags.c_contiguous and not pixels.flags.c_contiguous:
        return swapped(images.reshape(*images.shape[:2], -1)).reshape(pixels.shape)
    return np.ascontiguousarray(pixels)


@loop
def _pad(start: int, stop: int, out: Array, x: Array, top: int, left: int) -> None:
    """The last dimension of each array is a whole row of pixels."""
    height = out.shape[1]
    for line in range(start, stop):
        sample, row = divmod(line, height)
        target = out[sample, row]
        if 0 <= row - top < x.shape[1]:
            source, inside = x[sample, row - top], target[left:]
            target[:left] = 0
            for i in range(len(source)):
                inside[i] = source[i]
            inside[len(source) :] = 0
        else:
            target[:] = 0


def padded(pixels: Array, margins: Margins) -> Array:
    if not any(margins):
        return pixels
    top, bottom, left, right = margins
    batch, height, width, channels = pixels.shape
    out = empty(batch, top + height + bottom, (left + width + right) * channels)
    lines = pixels.reshape(batch, height, -1)
    parallel.run(_pad, batch * out.shape[1], out.size, out, lines, top, left * channels)
    return out
