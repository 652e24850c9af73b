"""Layers without parameters that change the spatial size: pools, upsampling and padding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from distrt._core.tensor import Tensor
from distrt._ops import spatial
from distrt._ops.shaping.padding import pad
from distrt._ops.spatial.pooling import OutputSize
from distrt._ops.spatial.windows import Sizes
from distrt.nn._module import Module


class _Resizing(Module):
    """Calls `_function` with its settings, which are attributes that a user may change."""

    _function: ClassVar[Callable[..., Any]]

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._settings = tuple(settings)
        for name, value in settings.items():
            setattr(self, name, value)

    def forward(self, input: Tensor) -> Any:
        return type(self)._function(input, **{name: getattr(self, name) for name in self._settings})

    def extra_repr(self) -> str:
        values = {name: getattr(self, name) for name in self._settings}
        return ", ".join(f"{name}={value!r}" for name, value in values.items() if value is not None)


class _Pool(_Resizing):
    def __init__(self, kernel_size: Sizes, stride: Sizes | None, **settings: Any) -> None:
        stride = kernel_size if stride is None else stride
        super().__init__(kernel_size=kernel_size, stride=stride, **settings)


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(
            kernel_size,
            stride,
            padding=padding,
            dilation=dilation,
            return_indices=return_indices,
            ceil_mode=ceil_mode,
        )


class MaxPool1d(_MaxPool):
    """The maximum of each window of a sequence.

    >>> flow.nn.MaxPool1d(2)(flow.tensor([[1.0, 3.0, 9.0, 5.0]])).tolist()
    [[3.0, 9.0]]
    """

    _function = spatial.max_pool1d


class MaxPool2d(_MaxPool):
    """The maximum of each window of an image.

    >>> flow.nn.MaxPool2d(3, stride=2, padding=1)(flow.ones(2, 3, 8, 8)).shape
    distrt.Size([2, 3, 4, 4])
    """

    _function = spatial.max_pool2d


class MaxPool3d(_MaxPool):
    """The maximum of each window of a volume.

    >>> flow.nn.MaxPool3d((1, 2, 2))(flow.ones(2, 3, 4, 8, 8)).shape
    distrt.Size([2, 3, 4, 4, 4])
    """

    _function = spatial.max_pool3d


class AvgPool1d(_Pool):
    """The mean of each window of a sequence.

    >>> flow.nn.AvgPool1d(2)(flow.tensor([[1.0, 3.0, 9.0, 5.0]])).tolist()
    [[2.0, 7.0]]
    """

    _function = spatial.avg_pool1d

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(
            kernel_size,
            stride,
            padding=padding,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
        )


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(
            kernel_size,
            stride,
            padding=padding,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
            divisor_override=divisor_override,
        )


class AvgPool2d(_AvgPool):
    """The mean of each window of an image.

    >>> flow.nn.AvgPool2d(2)(flow.tensor([[[1.0, 3.0], [5.0, 7.0]]])).tolist()
    [[[4.0]]]
    """

    _function = spatial.avg_pool2d


class AvgPool3d(_AvgPool):
    """The mean of each window of a volume.

    >>> flow.nn.AvgPool3d(2)(flow.arange(8.0).view(1, 2, 2, 2)).tolist()
    [[[[3.5]]]]
    """

    _function = spatial.avg_pool3d


class _AdaptiveAvgPool(_Resizing):
    def __init__(self, output_size: OutputSize) -> None:
        super().__init__(output_size=output_size)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """The means of `output_size` windows that cover a sequence.

    >>> flow.nn.AdaptiveAvgPool1d(1)(flow.tensor([[1.0, 3.0]])).tolist()
    [[2.0]]
    """

    _function = spatial.adaptive_avg_pool1d


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """The means of `output_size` windows that cover an image.

    >>> flow.nn.AdaptiveAvgPool2d(1)(flow.ones(2, 3, 7, 7)).shape
    distrt.Size([2, 3, 1, 1])
    """

    _function = spatial.adaptive_avg_pool2d


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """The means of `output_size` windows that cover a volume.

    >>> flow.nn.AdaptiveAvgPool3d(1)(flow.ones(2, 3, 4, 7, 7)).shape
    distrt.Size([2, 3, 1, 1, 1])
    """

    _function = spatial.adaptive_avg_pool3d


class _AdaptiveMaxPool(_Resizing):
    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        super().__init__(output_size=output_size, return_indices=return_indices)


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """The maxima of `output_size` windows that cover a sequence.

    >>> flow.nn.AdaptiveMaxPool1d(1)(flow.tensor([[1.0, 3.0]])).tolist()
    [[3.0]]
    """

    _function = spatial.adaptive_max_pool1d


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """The maxima of `output_size` windows that cover an image.

    >>> flow.nn.AdaptiveMaxPool2d((2, 3))(flow.ones(1, 7, 7)).shape
    distrt.Size([1, 2, 3])
    """

    _function = spatial.adaptive_max_pool2d


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """The maxima of `output_size` windows that cover a volume.

    >>> flow.nn.AdaptiveMaxPool3d((1, 2, 3))(flow.ones(1, 4, 7, 7)).shape
    distrt.Size([1, 1, 2, 3])
    """

    _function = spatial.adaptive_max_pool3d


class Upsample(_Resizing):
    """Resizes to `size` or by `scale_factor`, with one of the modes of `interpolate`.

    >>> flow.nn.Upsample(scale_factor=2)(flow.tensor([[[1.0, 3.0]]])).tolist()
    [[[1.0, 1.0, 3.0, 3.0]]]
    """

    _function = spatial.interpolate

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__(
            size=size,
            scale_factor=scale_factor,
            mode=mode,
            align_corners=align_corners,
            recompute_scale_factor=recompute_scale_factor,
        )


class ZeroPad2d(Module):
    """Adds zeros around an image: `padding` on all sides, or (left, right, top, bottom).

    >>> flow.nn.ZeroPad2d((1, 0, 0, 1))(flow.ones(1, 1)).tolist()
    [[0.0, 1.0], [0.0, 0.0]]
    """

    value = 0.0

    def __init__(self, padding: int | Sequence[int]) -> None:
        super().__init__()
        self.padding = tuple(padding) if isinstance(padding, Sequence) else (padding,) * 4

    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, value=self.value)

    def extra_repr(self) -> str:
        return str(self.padding)
