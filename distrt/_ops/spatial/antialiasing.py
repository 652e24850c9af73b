"""The filters of antialiased resizing, which widen when they shrink an image."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from distrt._core.tensor.host import HostArray
from distrt._ops.spatial.resampling import Terms

#: How far each mode's filter reaches, in pixels of the coarser image.
SUPPORTS = {"bilinear": 1, "bicubic": 2, "lanczos": 3}


def weights(mode: str, size: int, count: int, step: float) -> tuple[HostArray, HostArray]:
    """For each of `count` outputs, the first of `size` inputs that it reads, and a row of weights.

    `step` is the distance between outputs, in inputs. Each line rounds as Pillow's code does.
    """
    width = max(step, 1.0)
    support = SUPPORTS[mode] * width
    centers = (np.arange(count) + 0.5) * step
    starts = np.maximum((centers - support + 0.5).astype(np.int64), 0)
    stops = np.minimum((centers + support + 0.5).astype(np.int64), size)
    positions = starts + np.arange(2 * math.ceil(support) + 1)[:, None]
    x = np.abs((positions - centers + 0.5) * (1.0 / width))
    if mode == "bilinear":
        taps = 1.0 - x
    elif mode == "bicubic":
        taps = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)
    else:
        taps = np.sinc(x) * np.sinc(x / 3)
    taps *= (positions < stops) & (x < SUPPORTS[mode])
    sums = taps.sum(axis=0)
    return starts, (taps / np.where(sums, sums, 1)).T


@dataclass(frozen=True)
class Antialiased:
    """`weights` as a filter of one dimension of a tensor."""

    mode: str
    output_size: int
    step: float

    def count(self, size: int) -> int:
        return self.output_size

    def terms(self, size: int) -> list[Terms]:
        starts, rows = weights(self.mode, size, self.output_size, self.step)
        return [
            [(position, weight) for position, weight in enumerate(row, start) if weight]
            for start, row in zip(starts.tolist(), rows.tolist(), strict=True)
        ]
