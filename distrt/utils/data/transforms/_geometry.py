"""Resizing, cropping and flipping. Sizes are (height, width)."""

from __future__ import annotations

import math
import operator
import random
import typing
from collections.abc import Sequence
from typing import Any

from distrt._core.random import Draw
from distrt._core.tasks import refuse_while_recording
from distrt.nn import Module
from distrt.utils.data.transforms._editors import Editor, Fill, PaddingMode, editor_for
from distrt.utils.data.transforms._filters import InterpolationMode, interpolation_mode

Size = int | Sequence[int]

#: How many crops RandomResizedCrop draws before it settles for a central one.
_ATTEMPTS = 10


def _integers(op: str, name: str, value: Any, lengths: tuple[int, ...]) -> tuple[int, ...]:
    try:
        values = tuple(map(operator.index, value if hasattr(value, "__len__") else [value]))
    except TypeError:
        raise TypeError(f"{op}: {name} must be an integer or several, not {value!r}.") from None
    if len(values) not in lengths:
        allowed = " or ".join(map(str, lengths))
        raise ValueError(f"{op}: {name} must have {allowed} values, not {value!r}.")
    return values


def _sizes(op: str, size: Size) -> tuple[int, ...]:
    sizes = _integers(op, "size", size, (1, 2))
    if min(sizes) < 1:
        raise ValueError(f"{op}: size must be positive, not {size!r}.")
    return sizes


def _height_and_width(op: str, size: Size) -> tuple[int, int]:
    sizes = _sizes(op, size)
    return sizes[0], sizes[-1]


def _interval(op: str, name: str, value: Any) -> tuple[float, float]:
    if not hasattr(value, "__len__") or len(value) != 2 or min(value) < 0:
        raise ValueError(f"{op}: {name} must be a (low, high) pair of at least 0, not {value!r}.")
    return value[0], value[1]


class Geometric(Module):
    """A transform that works on an `Editor`, which `Compose` shares between neighbouring steps."""

    def forward(self, img: Any) -> Any:
        editor = editor_for(type(self).__name__, img)
        self._edit(editor)
        return editor.result()

    def _edit(self, editor: Editor) -> None:
        raise NotImplementedError

    def _rng(self, editor: Editor) -> random.Random:
        """Seed an RNG by one draw of the default generator, so ranks agree on a global tensor."""
        op = type(self).__name__
        refuse_while_recording(op)
        with Draw(op, None, editor.layout) as draw:
            return random.Random(draw.key.seed << 64 | draw.key.draw)

    def extra_repr(self) -> str:
        names = [name for name in vars(self) if not name.startswith("_") and name != "training"]
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class Resize(Geometric):
    """Resize to (height, width), or with one number, until the shorter side has that length.

    `max_size` then limits the longer side. Pillow images are always antialiased.

    >>> flow.utils.data.transforms.Resize(4)(flow.ones(3, 8, 13)).shape
    distrt.Size([3, 4, 6])
    """

    def __init__(
        self,
        size: Size,
        interpolation: InterpolationMode | int = InterpolationMode.BILINEAR,
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        super().__init__()
        sizes = _sizes("Resize", size)
        if max_size is not None and (len(sizes) == 2 or max_size <= sizes[0]):
            raise ValueError(
                f"Resize: max_size={max_size} needs a size that is one smaller number, not {size}."
            )
        self.size = size
        self.interpolation = interpolation_mode("Resize", interpolation)
        self.max_size, self.antialias = max_size, antialias

    def _edit(self, editor: Editor) -> None:
        sizes = _sizes("Resize", self.size)
        size = self._fitted(sizes[0], *editor.size) if len(sizes) == 1 else (sizes[0], sizes[1])
        editor.resize(size, self.interpolation, bool(self.antialias))

    def _fitted(self, short: int, height: int, width: int) -> tuple[int, int]:
        long = short * max(height, width) // min(height, width)
        if self.max_size is not None and long > self.max_size:
            short, long = max(self.max_size * short // long, 1), self.max_size
        return (long, short) if width <= height else (short, long)


class CenterCrop(Geometric):
    """Keep the middle. An image that is too small is first padded with zeros.

    >>> flow.utils.data.transforms.CenterCrop((1, 2))(flow.arange(12).reshape(3, 4)).tolist()
    [[5, 6]]
    """

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.size = _height_and_width("CenterCrop", size)

    def _edit(self, editor: Editor) -> None:
        height, width = self.size
        rows, columns = max(height - editor.size[0], 0), max(width - editor.size[1], 0)
        if rows or columns:
            margins = columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2
            editor.pad(margins, 0, "constant")
        top, left = round((editor.size[0] - height) / 2), round((editor.size[1] - width) / 2)
        editor.crop(top, left, height, width)


class RandomCrop(Geometric):
    """Keep a part of the given size from a random place.

    `padding` comes first: one margin, (sides, top and bottom) or (left, top, right, bottom).
    `padding_mode` is "constant", which uses `fill`, "edge", "reflect" or "symmetric".

    >>> flow.utils.data.transforms.RandomCrop(32, padding=4)(flow.ones(3, 32, 32)).shape
    distrt.Size([3, 32, 32])
    """

    def __init__(
        self,
        size: Size,
        padding: Size | None = None,
        pad_if_needed: bool = False,
        fill: Fill = 0,
        padding_mode: PaddingMode = "constant",
    ) -> None:
        super().__init__()
        if padding_mode not in (modes := typing.get_args(PaddingMode)):
            raise ValueError(f"RandomCrop: padding_mode {padding_mode!r} is not one of {modes}.")
        self.size = _height_and_width("RandomCrop", size)
        self.padding, self.pad_if_needed = padding, pad_if_needed
        self.fill, self.padding_mode = fill, padding_mode
        self._margins()

    def _margins(self) -> tuple[int, ...]:
        padding = 0 if self.padding is None else self.padding
        return (_integers("RandomCrop", "padding", padding, (1, 2, 4)) * 4)[:4]

    def _edit(self, editor: Editor) -> None:
        height, width = self.size
        left, top, right, bottom = self._margins()
        if left or top or right or bottom:
            editor.pad((left, top, right, bottom), self.fill, self.padding_mode)
        rows, columns = max(height - editor.size[0], 0), max(width - editor.size[1], 0)
        if rows or columns:
            if not self.pad_if_needed:
                raise ValueError(
                    f"RandomCrop: the size {self.size} does not fit in an image of {editor.size}. "
                    "Resize it first, or pass pad_if_needed=True."
                )
            editor.pad((columns, rows, columns, rows), self.fill, self.padding_mode)
        _crop_anywhere(editor, self._rng(editor), height, width)


def _crop_anywhere(editor: Editor, rng: random.Random, height: int, width: int) -> None:
    top, left = rng.randint(0, editor.size[0] - height), rng.randint(0, editor.size[1] - width)
    editor.crop(top, left, height, width)


class RandomResizedCrop(Geometric):
    """Crop a random part, and resize it to `size`.

    `scale` bounds the part's share of the area, and `ratio` its width over its height.

    >>> flow.utils.data.transforms.RandomResizedCrop(4)(flow.ones(3, 8, 13)).shape
    distrt.Size([3, 4, 4])
    """

    def __init__(
        self,
        size: Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: InterpolationMode | int = InterpolationMode.BILINEAR,
        antialias: bool | None = True,
    ) -> None:
        super().__init__()
        op = "RandomResizedCrop"
        self.size = _height_and_width(op, size)
        self.scale, self.ratio = _interval(op, "scale", scale), _interval(op, "ratio", ratio)
        if not min(self.ratio):
            raise ValueError(f"{op}: ratio must be positive, not {ratio!r}.")
        self.interpolation, self.antialias = interpolation_mode(op, interpolation), antialias

    def _edit(self, editor: Editor) -> None:
        self._crop(editor, self._rng(editor))
        editor.resize(self.size, self.interpolation, bool(self.antialias))

    def _crop(self, editor: Editor, rng: random.Random) -> None:
        rows, columns = editor.size
        for _ in range(_ATTEMPTS):
            area = rows * columns * rng.uniform(*self.scale)
            ratio = math.exp(rng.uniform(*map(math.log, self.ratio)))
            height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < height <= rows and 0 < width <= columns:
                _crop_anywhere(editor, rng, height, width)
                return
        height = max(min(rows, round(columns / min(self.ratio))), 1)
        width = max(min(columns, round(rows * max(self.ratio))), 1)
        editor.crop((rows - height) // 2, (columns - width) // 2, height, width)


class _RandomFlip(Geometric):
    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"{type(self).__name__}: p must be from 0 to 1, not {p}.")
        self.p = p


class RandomHorizontalFlip(_RandomFlip):
    """Swap left and right with the probability `p`.

    >>> flow.utils.data.transforms.RandomHorizontalFlip(1)(flow.tensor([[1, 2]])).tolist()
    [[2, 1]]
    """

    def _edit(self, editor: Editor) -> None:
        if self._rng(editor).random() < self.p:
            editor.hflip()


class RandomVerticalFlip(_RandomFlip):
    """Swap top and bottom with the probability `p`.

    >>> flow.utils.data.transforms.RandomVerticalFlip(1)(flow.tensor([[1], [2]])).tolist()
    [[2], [1]]
    """

    def _edit(self, editor: Editor) -> None:
        if self._rng(editor).random() < self.p:
            editor.vflip()
