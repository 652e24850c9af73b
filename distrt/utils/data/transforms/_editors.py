"""One interface to crop, flip, resize and pad, for Pillow images and for tensors.

A geometric transform is written once against an `Editor`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from distrt._core.state import override
from distrt._core.tensor import Tensor
from distrt._core.tensor.host import HostArray, from_whole
from distrt._layout import dtypes
from distrt._layout.layout import HOST
from distrt._ops.shaping.padding import pad
from distrt._ops.spatial.interpolation import interpolate
from distrt.utils.data._pillow import is_image, pillow
from distrt.utils.data.transforms import _numba_resize
from distrt.utils.data.transforms._filters import PILLOW_CODES, SMOOTH_MODES, InterpolationMode

if TYPE_CHECKING:
    from PIL.Image import Image

#: Left, top, right and bottom.
Margins = tuple[int, int, int, int]
Fill = float | Sequence[float]
PaddingMode = Literal["constant", "edge", "reflect", "symmetric"]


class PillowEditor:
    """Edits a Pillow image lazily: it notes a resize, crops and flips, which `result` applies."""

    layout = HOST

    def __init__(self, image: Image) -> None:
        self._restart(image)

    def _restart(self, image: Image) -> None:
        self._image = image
        self._resize: tuple[tuple[int, int], InterpolationMode] | None = None
        #: The rows and columns of the resized image that are kept. A flip reverses the range.
        self._rows, self._columns = range(image.height), range(image.width)

    @property
    def size(self) -> tuple[int, int]:
        return len(self._rows), len(self._columns)

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        self._rows = self._rows[top : top + height]
        self._columns = self._columns[left : left + width]

    def hflip(self) -> None:
        self._columns = self._columns[::-1]

    def vflip(self) -> None:
        self._rows = self._rows[::-1]

    def resize(self, size: tuple[int, int], mode: InterpolationMode, antialias: bool) -> None:
        if size != self.size:
            self._image, self._resize = self.result(), (size, mode)
            self._rows, self._columns = range(size[0]), range(size[1])

    def pad(self, margins: Margins, fill: Fill, mode: PaddingMode) -> None:
        image, (left, top, right, bottom) = self.result(), margins
        padded = image.crop((-left, -top, image.width + right, image.height + bottom))
        if mode == "constant":
            padded.paste(_colour(image, fill), (0, 0, *padded.size))
            padded.paste(image, (left, top))
        else:
            values = np.asarray(image)
            values = values[_sources(image.height, top, bottom, mode)]
            values = values[:, _sources(image.width, left, right, mode)]
            padded.frombytes(values.tobytes(), "raw", "1;8" if image.mode == "1" else image.mode)
        self._restart(padded)

    def result(self) -> Image:
        image, rows, columns = self._image, self._rows, self._columns
        if self._resize is not None:
            size, mode = self._resize
            image = image.resize(size[::-1], PILLOW_CODES[mode])
        if self.size != (image.height, image.width):
            top, left = min(rows[0], rows[-1]), min(columns[0], columns[-1])
            image = image.crop((left, top, left + len(columns), top + len(rows)))
        if columns.step < 0:
            image = image.transpose(pillow("transforms").Transpose.FLIP_LEFT_RIGHT)
        if rows.step < 0:
            image = image.transpose(pillow("transforms").Transpose.FLIP_TOP_BOTTOM)
        return image

    def fused_pixels(self) -> HostArray | None:
        """The result as `_numba_resize.resize` gives it, if that can do the work."""
        if self._resize is None or not _numba_resize.can_resize(self._image, self._resize[1]):
            return None
        return _numba_resize.resize(self._image, *self._resize, self._rows, self._columns)


class TensorEditor:
    """Edits a tensor whose last two dimensions are the height and the width, on any layout."""

    def __init__(self, op: str, tensor: Tensor) -> None:
        if tensor.ndim < 2:
            raise TypeError(
                f"{op}: an image has the shape (..., height, width), not {tuple(tensor.shape)}."
            )
        self._op, self._tensor, self.layout = op, tensor, tensor._spec.layout

    @property
    def size(self) -> tuple[int, int]:
        return self._tensor.shape[-2], self._tensor.shape[-1]

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        self._tensor = self._tensor[..., top : top + height, left : left + width]

    def hflip(self) -> None:
        self._tensor = self._tensor.flip(-1)

    def vflip(self) -> None:
        self._tensor = self._tensor.flip(-2)

    def resize(self, size: tuple[int, int], mode: InterpolationMode, antialias: bool) -> None:
        if size == self.size:
            return
        if mode not in SMOOTH_MODES and not mode.value.startswith("nearest"):
            raise NotImplementedError(f"{self._op}: {mode} is for Pillow images, not tensors.")
        x, dtype = self._tensor, self._tensor.dtype
        added = (None,) * (4 - x.ndim)
        if mode in SMOOTH_MODES and dtype is not dtypes.float64:
            x = x.float()
        with override(autocast=()):
            batch = x.flatten(0, -4) if x.ndim > 4 else x[added]
            blurs = bool(antialias) and mode in SMOOTH_MODES
            batch = interpolate(batch, size, mode=mode.value, antialias=blurs)
            x = batch.reshape(*x.shape[:-2], *size)
        if x.dtype is not dtype and not dtype.is_floating_point:
            x = (x.clamp(0, 255) if dtype is dtypes.uint8 else x).round()
        self._tensor = x.to(dtype)

    def pad(self, margins: Margins, fill: Fill, mode: PaddingMode) -> None:
        x, (left, top, right, bottom) = self._tensor, margins
        if mode != "constant":
            for dim, before, after in (-2, top, bottom), (-1, left, right):
                sources = _sources(x.shape[dim], before, after, mode)
                x = x.index_select(dim, from_whole(sources, self.layout.replicated()))
        elif isinstance(fill, Sequence):
            raise TypeError(f"{self._op}: the fill for a tensor must be one number, not {fill}.")
        else:
            x = pad(x, (left, right, top, bottom), value=fill)
        self._tensor = x

    def result(self) -> Tensor:
        return self._tensor


Editor = PillowEditor | TensorEditor


def editor_for(op: str, image: Any) -> Editor:
    if isinstance(image, Tensor):
        return TensorEditor(op, image)
    if not is_image(image):
        raise TypeError(
            f"{op}: expected a Pillow image or a tensor, not {type(image).__name__}. "
            "ToTensor converts a NumPy array."
        )
    return PillowEditor(image)


def _sources(size: int, before: int, after: int, mode: PaddingMode) -> HostArray:
    """The position that each one of a padded dimension copies. A negative margin crops."""
    kept = np.arange(max(-before, 0), size - max(-after, 0))
    return np.pad(kept, (max(before, 0), max(after, 0)), mode)


def _colour(image: Image, fill: Fill) -> Any:
    bands = len(image.getbands())
    values = list(fill) if isinstance(fill, Sequence) else [fill]
    if len(values) not in (1, bands):
        raise ValueError(f"RandomCrop: fill has {len(values)} values for {bands} channels.")
    colour = tuple(values if image.mode == "F" else map(int, values)) * (bands // len(values))
    return colour if bands > 1 else colour[0]
