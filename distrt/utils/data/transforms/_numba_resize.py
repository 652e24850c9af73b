"""Resizes RGB images with Numba kernels, giving exactly the same bytes as Pillow.

Only the pixels that later crops keep are computed, and flips cost nothing. That takes half to a
third of the time of Pillow's own crop and resize, and the loader's speed target depends on it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from distrt._backends.cpu import tuned
from distrt._core.tensor.host import HostArray
from distrt._layout.world import world
from distrt._ops.spatial.antialiasing import weights
from distrt.utils.data._pillow import pillow
from distrt.utils.data.transforms._filters import PILLOW_CODES, SMOOTH_MODES, InterpolationMode

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]
#: Whether a resize from one (height, width) to another changes the height first. Each pass rounds
#: to bytes, so the order shows in the values.
Order = Callable[[Size, Size], bool]

#: The pass orders that Pillow's releases have used, newest first.
_ORDERS: list[Order] = [
    lambda old, new: old[0] - new[0] > max(2 * (old[1] - new[1]), 0),
    lambda old, new: old[0] > max(100 * old[1], new[0]),
    lambda old, new: False,
]
#: Test resizes, as (old size, new size), that tell those orders apart.
_PROBES = [
    ((23, 47), (31, 19)),
    ((40, 30), (20, 20)),
    ((41, 30), (20, 20)),
    ((20, 9), (21, 30)),
    ((300, 3), (50, 5)),
    ((301, 3), (50, 5)),
]


def can_resize(image: Image, mode: InterpolationMode) -> bool:
    return image.mode == "RGB" and all(image.size) and mode in SMOOTH_MODES and is_available()


def is_available() -> bool:
    """Loads the kernels on the first call. A plan loads too few images to repay that."""
    return tuned.ENABLED and not world.is_fake and _pillows_order() is not None


@functools.cache
def _pillows_order() -> Order | None:
    """Find the pass order that reproduces the installed Pillow's bytes.

    Returns None if there is none, as with Pillow-SIMD, which rounds differently.
    """
    noise = np.random.default_rng(0).integers(256, size=(301, 47, 3), dtype=np.uint8)
    source = pillow("Compose").fromarray(noise)
    tables = np.tile(np.arange(256, dtype=np.float32), (3, 1))

    def agrees(order: Order, old: Size, new: Size, mode: InterpolationMode) -> bool:
        image = source.crop((0, 0, old[1], old[0]))
        ours = look_up(resize(image, new, mode, range(new[0]), range(new[1]), order), tables)
        theirs = np.asarray(image.resize(new[::-1], PILLOW_CODES[mode]))
        return np.array_equal(ours.transpose(1, 2, 0), theirs)

    for order in _ORDERS:
        if all(agrees(order, *probe, mode) for probe in _PROBES for mode in SMOOTH_MODES):
            return order
    return None


@functools.cache
def _kernels() -> Any:
    from distrt._backends.cpu.tuned import images

    return images


@functools.lru_cache(maxsize=1024)
def _fixed_point(mode: InterpolationMode, size: int, count: int) -> tuple[HostArray, HostArray]:
    starts, taps = weights(mode.value, size, count, size / count)
    scaled = taps * (1 << _kernels().PRECISION) + np.copysign(0.5, taps)
    return starts, scaled.astype(np.int32, order="C")


def _chosen(mode: InterpolationMode, size: int, count: int, kept: range) -> list[HostArray]:
    part = slice(kept.start, kept.stop if kept.stop >= 0 else None, kept.step)
    return [table[part].copy() for table in _fixed_point(mode, size, count)]


def resize(
    image: Image,
    size: Size,
    mode: InterpolationMode,
    rows: range,
    columns: range,
    order: Order | None = None,
) -> HostArray:
    """Resize an RGB image, and return only `rows` and `columns`, as (rows, columns, 4) bytes."""
    order = order or _pillows_order()
    assert order is not None
    width, height = image.size
    starts, taps = _chosen(mode, height, size[0], rows)
    first, last = sorted((starts[0], starts[-1]))
    pixels = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint32).reshape(height, width)
    pixels = pixels[first : last + taps.shape[1]]
    passes = [
        (_kernels().resize_height, [starts - first, taps]),
        (_kernels().resize_width, _chosen(mode, width, size[1], columns)),
    ]
    for kernel, table in passes if order((height, width), size) else reversed(passes):
        # Numba would compile each kernel again for a writable array.
        pixels.flags.writeable = False
        pixels = kernel(pixels, *table)
    return pixels.view(np.uint8).reshape(len(rows), len(columns), 4)


def look_up(pixels: HostArray, tables: HostArray) -> HostArray:
    """Map the bytes from `resize` through one table per channel, into (3, height, width)."""
    planes = np.empty((3, *pixels.shape[:2]), tables.dtype)
    _kernels().look_up(planes.reshape(3, -1), pixels.reshape(-1, 4), tables)
    return planes
