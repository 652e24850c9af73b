"""The transforms that convert images to tensors and normalise their values."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from distrt._core.tensor import Tensor
from distrt._core.tensor.host import HostArray, from_whole
from distrt.nn import Module
from distrt.utils.data._collate import host_tensor
from distrt.utils.data._pillow import is_image
from distrt.utils.data.transforms import _numba_resize
from distrt.utils.data.transforms._editors import PillowEditor

#: A mean and a standard deviation, each with one value or one per channel.
Moments = tuple[tuple[float, ...], tuple[float, ...]]


def _planes(pixels: HostArray) -> HostArray:
    """A (channels, height, width) copy. Tensors have no uint16, so that becomes int32."""
    dtype = pixels.dtype.newbyteorder("=")
    planes = np.atleast_3d(pixels).transpose(2, 0, 1)
    return planes.astype(np.int32 if dtype == np.uint16 else dtype, order="C")


def _scaled(planes: HostArray, moments: Moments | None) -> HostArray:
    """Bytes as float32, rounded at each step as ToTensor and then Normalize round them."""
    values = np.divide(planes, np.float32(255), dtype=np.float32)
    if moments is not None:
        mean, std = np.array(moments[0], np.float32), np.array(moments[1], np.float32)
        values -= mean[:, None, None]
        values /= std[:, None, None]
    return values


@functools.lru_cache(maxsize=16)
def _tables(moments: Moments | None) -> HostArray:
    """What each byte becomes in each of three channels."""
    return _scaled(np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1)), moments)[:, 0]


class ToTensor:
    """A Pillow image or a (height, width, channels) array as a (channels, height, width) tensor.

    Bytes become float32 from 0 to 1. Other values stay as they are.

    >>> flow.utils.data.transforms.ToTensor()(np.array([[0, 255]], np.uint8)).tolist()
    [[[0.0, 1.0]]]
    """

    def __call__(self, pic: Any) -> Tensor:
        if is_image(pic):
            pic = np.asarray(pic.convert("L") if pic.mode == "1" else pic)
        elif not isinstance(pic, np.ndarray):
            raise TypeError(
                f"ToTensor: expected a Pillow image or a NumPy array, not {type(pic).__name__}."
            )
        if pic.ndim not in (2, 3):
            raise ValueError(
                f"ToTensor: an image has 2 or 3 dimensions, not the shape {pic.shape}."
            )
        planes = _planes(pic)
        return host_tensor(_scaled(planes, None) if planes.dtype == np.uint8 else planes)

    def _finish(self, editor: PillowEditor, normalize: Normalize | None) -> Tensor:
        """Convert the editor's image to a tensor, and apply `normalize` in the same pass."""
        if (pixels := editor.fused_pixels()) is not None:
            moments = None if normalize is None else normalize._moments(3)
            return host_tensor(_numba_resize.look_up(pixels, _tables(moments)))
        image = editor.result()
        if image.mode not in ("RGB", "L"):
            return self(image) if normalize is None else normalize(self(image))
        bands = [np.frombuffer(image.tobytes("raw", band), np.uint8) for band in image.getbands()]
        planes = np.stack(bands).reshape(len(bands), *editor.size)
        moments = None if normalize is None else normalize._moments(len(bands))
        return host_tensor(_scaled(planes, moments))

    def __repr__(self) -> str:
        return "ToTensor()"


class PILToTensor:
    """A Pillow image as a (channels, height, width) tensor of the same values, usually uint8.

    >>> import PIL.Image
    >>> flow.utils.data.transforms.PILToTensor()(PIL.Image.new("L", (2, 1), 7)).tolist()
    [[[7, 7]]]
    """

    def __call__(self, pic: Any) -> Tensor:
        if not is_image(pic):
            raise TypeError(f"PILToTensor: expected a Pillow image, not {type(pic).__name__}.")
        pixels = np.asarray(pic)
        # Pillow's true is the byte 255.
        return host_tensor(_planes(pixels.view(np.uint8) != 0 if pic.mode == "1" else pixels))

    def _finish(self, editor: PillowEditor) -> Tensor:
        pixels = editor.fused_pixels()
        return self(editor.result()) if pixels is None else host_tensor(_planes(pixels[..., :3]))

    def __repr__(self) -> str:
        return "PILToTensor()"


def _numbers(name: str, values: Any) -> tuple[float, ...]:
    try:
        plain = values.tolist() if isinstance(values, Tensor) else values
        return tuple(np.asarray(plain, np.float64).ravel().tolist())
    except (TypeError, ValueError):
        raise TypeError(f"Normalize: {name} must be numbers, not {values!r}.") from None


class Normalize(Module):
    """(x - mean) / std for each channel of a float tensor of shape (..., channels, height, width).

    >>> flow.utils.data.transforms.Normalize([0.5, 0], [0.25, 2])(flow.ones(2, 1, 1)).tolist()
    [[[2.0]], [[0.5]]]
    """

    def __init__(
        self, mean: float | Sequence[float], std: float | Sequence[float], inplace: bool = False
    ) -> None:
        super().__init__()
        self.mean, self.std, self.inplace = mean, std, inplace
        if 0 in _numbers("std", std):
            raise ValueError(f"Normalize: std must not hold a zero, but is {std}.")

    def _moments(self, channels: int) -> Moments:
        mean, std = _numbers("mean", self.mean), _numbers("std", self.std)
        if not {len(mean), len(std)} <= {1, channels}:
            raise ValueError(
                f"Normalize: mean has {len(mean)} values and std {len(std)}, but the image has "
                f"{channels} channels."
            )
        return mean, std

    def forward(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Tensor) or not tensor.dtype.is_floating_point:
            found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(
                f"Normalize: expected a floating point tensor, not {found}. Put ToTensor first."
            )
        if tensor.ndim < 3:
            raise ValueError(
                "Normalize: expected the shape (..., channels, height, width), not "
                f"{tuple(tensor.shape)}."
            )
        layout = tensor._spec.layout.replicated()
        mean, std = (
            from_whole(np.array(values, tensor.dtype._numpy).reshape(-1, 1, 1), layout)
            for values in self._moments(tensor.shape[-3])
        )
        return tensor.sub_(mean).div_(std) if self.inplace else (tensor - mean) / std

    def extra_repr(self) -> str:
        return f"mean={self.mean}, std={self.std}"
