"""A convolution's sizes, and the tables of offsets that say which pixels each output reads."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distrt._backends.base import Array
from distrt._backends.cpu.tuned.convolution.layouts import Margins
from distrt._backends.cpu.tuned.gemm.memory import offsets

#: Caches the kernel for a geometry. Its tables grow with the batch, so they are kept in this
#: bounded cache and not in the plans, of which a program with varying image sizes has many.
cached_pass = functools.lru_cache(maxsize=128)


class Axis(NamedTuple):
    """A convolution's sizes along the height or the width."""

    image: int
    features: int
    kernel: int
    stride: int
    dilation: int
    #: The padding before the image.
    before: int

    @property
    def after(self) -> int:
        """The padding after the image that is read."""
        last = (self.features - 1) * self.stride + (self.kernel - 1) * self.dilation
        return max(last + 1 - self.before - self.image, 0)

    def readers(self, phase: int) -> list[tuple[int, int]]:
        """Each (tap, shift) with which window `i + shift` reads position `i * stride + phase`."""
        distances = (phase + self.before - tap * self.dilation for tap in range(self.kernel))
        return [
            (tap, distance // self.stride)
            for tap, distance in enumerate(distances)
            if distance % self.stride == 0
        ]

    def phase_size(self, phase: int) -> int:
        return len(range(phase, self.image, self.stride))

    @property
    def phases(self) -> range:
        return range(min(self.stride, self.image))

    @property
    def feature_margins(self) -> tuple[int, int]:
        """The windows beyond each end of the feature map that would read part of the image."""
        before = after = 0
        for phase in self.phases:
            for _, shift in self.readers(phase):
                before = max(before, -shift)
                after = max(after, self.phase_size(phase) + shift - self.features)
        return before, after


class Geometry(NamedTuple):
    """The sizes of one rank's convolution. Channels and features are those of all its groups."""

    batch: int
    channels: int
    features: int
    groups: int
    rows: Axis
    columns: Axis

    @property
    def taps(self) -> int:
        return self.rows.kernel * self.columns.kernel

    @property
    def group_shape(self) -> tuple[int, int]:
        """The features and the channels of one group."""
        return self.features // self.groups, self.channels // self.groups

    @property
    def positions(self) -> int:
        """The pixels of the feature map, over the batch."""
        return self.batch * self.rows.features * self.columns.features

    @property
    def image_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.rows.image, self.columns.image, self.channels

    @property
    def map_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.rows.features, self.columns.features, self.features

    @property
    def image_margins(self) -> Margins:
        return self.rows.before, self.rows.after, self.columns.before, self.columns.after

    @property
    def map_margins(self) -> Margins:
        return *self.rows.feature_margins, *self.columns.feature_margins


def patches(geometry: Geometry) -> tuple[Array, Array]:
    """The offset of each window in the image with its margins, and of each tap in a window."""
    rows, columns, pixel = geometry.rows, geometry.columns, geometry.channels
    height, width = (axis.before + axis.image + axis.after for axis in (rows, columns))
    line = width * pixel
    windows = offsets(
        (geometry.batch, height * line),
        (rows.features, rows.stride * line),
        (columns.features, columns.stride * pixel),
    )
    taps = offsets((rows.kernel, rows.dilation * line), (columns.kernel, columns.dilation * pixel))
    return windows, taps


class Phase(NamedTuple):
    """The pixels of an image that are whole strides apart, and so are read by the same taps.

    Tap `taps[t]` reads `pixels[i]` for the window at `windows[i] + shifts[t]` in the feature map
    with its margins.
    """

    pixels: Array
    windows: Array
    taps: Array
    shifts: Array


def phases(geometry: Geometry) -> Iterator[Phase]:
    rows, columns, channels = geometry.rows, geometry.columns, geometry.channels
    top, bottom, left, right = geometry.map_margins
    batch, height, width, pixel = geometry.map_shape
    height, width = top + height + bottom, left + width + right
    image_line = columns.image * channels
    for row, column in itertools.product(rows.phases, columns.phases):
        row_count, column_count = rows.phase_size(row), columns.phase_size(column)
        pixels = offsets(
            (batch, rows.image * image_line),
            (row_count, rows.stride * image_line),
            (column_count, columns.stride * channels),
        )
        windows = offsets(
            (batch, height * width * pixel), (row_count, width * pixel), (column_count, pixel)
        )
        pairs = list(itertools.product(rows.readers(row), columns.readers(column)))
        taps = [i * columns.kernel + j for (i, _), (j, _) in pairs]
        shifts = [((top + i) * width + left + j) * pixel for (_, i), (_, j) in pairs]
        corner = row * image_line + column * channels
        yield Phase(
            pixels + corner if corner else pixels,
            windows,
            np.array(taps, np.int64),
            np.array(shifts, np.int64),
        )
