"""Layers that rearrange, pad or compare their inputs, and have no parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from distrt._core.tensor import Tensor
from distrt._ops.indexing.patches import Pair, fold, pixel_shuffle, pixel_unshuffle, unfold
from distrt._ops.reductions.norms import cosine_similarity, pairwise_distance
from distrt._ops.shaping.padding import pad
from distrt.nn._activations import ShownLayer

__all__ = [
    "ConstantPad1d",
    "ConstantPad2d",
    "CosineSimilarity",
    "Fold",
    "PairwiseDistance",
    "PixelShuffle",
    "PixelUnshuffle",
    "ReflectionPad1d",
    "ReflectionPad2d",
    "ReplicationPad1d",
    "ReplicationPad2d",
    "Unfold",
]


class _Pad(ShownLayer):
    _shown: ClassVar[tuple[str, ...]] = ("padding",)
    _mode: ClassVar[str]
    _sides: ClassVar[int]

    def __init__(self, padding: int | Sequence[int]) -> None:
        super().__init__()
        self.padding = tuple(padding) if isinstance(padding, Sequence) else (padding,) * self._sides

    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, self._mode)


class _ConstantPad(_Pad):
    _shown = ("padding", "value")

    def __init__(self, padding: int | Sequence[int], value: float) -> None:
        super().__init__(padding)
        self.value = value

    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, value=self.value)


class ConstantPad1d(_ConstantPad):
    """Pads the last dimension with `value`.

    >>> flow.nn.ConstantPad1d(1, 7.0)(flow.ones(1, 3)).shape
    distrt.Size([1, 5])
    """

    _sides = 2


class ConstantPad2d(_ConstantPad):
    """Pads the last two dimensions with `value`.

    >>> flow.nn.ConstantPad2d(1, 7.0)(flow.ones(1, 3, 3)).shape
    distrt.Size([1, 5, 5])
    """

    _sides = 4


class ReflectionPad1d(_Pad):
    """Pads the last dimension with a mirror image.

    >>> flow.nn.ReflectionPad1d(1)(flow.ones(1, 3)).shape
    distrt.Size([1, 5])
    """

    _mode, _sides = "reflect", 2


class ReflectionPad2d(_Pad):
    """Pads the last two dimensions with a mirror image.

    >>> flow.nn.ReflectionPad2d(1)(flow.ones(1, 3, 3)).shape
    distrt.Size([1, 5, 5])
    """

    _mode, _sides = "reflect", 4


class ReplicationPad1d(_Pad):
    """Pads the last dimension with copies of the edge.

    >>> flow.nn.ReplicationPad1d(1)(flow.ones(1, 3)).shape
    distrt.Size([1, 5])
    """

    _mode, _sides = "replicate", 2


class ReplicationPad2d(_Pad):
    """Pads the last two dimensions with copies of the edge.

    >>> flow.nn.ReplicationPad2d(1)(flow.ones(1, 3, 3)).shape
    distrt.Size([1, 5, 5])
    """

    _mode, _sides = "replicate", 4


class PixelShuffle(ShownLayer):
    """`functional.pixel_shuffle` as a layer.

    >>> flow.nn.PixelShuffle(2)(flow.ones(4, 1, 3)).shape
    distrt.Size([1, 2, 6])
    """

    _shown = ("upscale_factor",)

    def __init__(self, upscale_factor: int) -> None:
        super().__init__()
        self.upscale_factor = upscale_factor

    def forward(self, input: Tensor) -> Tensor:
        return pixel_shuffle(input, self.upscale_factor)


class PixelUnshuffle(ShownLayer):
    """`functional.pixel_unshuffle` as a layer.

    >>> flow.nn.PixelUnshuffle(2)(flow.ones(1, 2, 6)).shape
    distrt.Size([4, 1, 3])
    """

    _shown = ("downscale_factor",)

    def __init__(self, downscale_factor: int) -> None:
        super().__init__()
        self.downscale_factor = downscale_factor

    def forward(self, input: Tensor) -> Tensor:
        return pixel_unshuffle(input, self.downscale_factor)


class Unfold(ShownLayer):
    """`functional.unfold` as a layer.

    >>> flow.nn.Unfold(2)(flow.ones(1, 3, 4, 4)).shape
    distrt.Size([1, 12, 9])
    """

    _shown = ("kernel_size", "dilation", "padding", "stride")

    def __init__(
        self, kernel_size: Pair, dilation: Pair = 1, padding: Pair = 0, stride: Pair = 1
    ) -> None:
        super().__init__()
        self.kernel_size, self.dilation = kernel_size, dilation
        self.padding, self.stride = padding, stride

    def forward(self, input: Tensor) -> Tensor:
        return unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(ShownLayer):
    """`functional.fold` as a layer.

    >>> flow.nn.Fold(4, 2)(flow.ones(1, 12, 9)).shape
    distrt.Size([1, 3, 4, 4])
    """

    _shown = ("output_size", "kernel_size", "dilation", "padding", "stride")

    def __init__(
        self,
        output_size: Pair,
        kernel_size: Pair,
        dilation: Pair = 1,
        padding: Pair = 0,
        stride: Pair = 1,
    ) -> None:
        super().__init__()
        self.output_size, self.kernel_size, self.dilation = output_size, kernel_size, dilation
        self.padding, self.stride = padding, stride

    def forward(self, input: Tensor) -> Tensor:
        sliding = self.kernel_size, self.dilation, self.padding, self.stride
        return fold(input, self.output_size, *sliding)


class CosineSimilarity(ShownLayer):
    """`functional.cosine_similarity` as a layer.

    >>> flow.nn.CosineSimilarity()(flow.eye(2), -flow.eye(2)).tolist()
    [-1.0, -1.0]
    """

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        super().__init__()
        self.dim, self.eps = dim, eps

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return cosine_similarity(x1, x2, self.dim, self.eps)


class PairwiseDistance(ShownLayer):
    """`functional.pairwise_distance` as a layer.

    >>> flow.nn.PairwiseDistance(1, eps=0)(flow.ones(1, 2), flow.zeros(1, 2)).tolist()
    [2.0]
    """

    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> None:
        super().__init__()
        self.norm, self.eps, self.keepdim = p, eps, keepdim

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return pairwise_distance(x1, x2, self.norm, self.eps, self.keepdim)
