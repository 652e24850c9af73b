"""Convolution layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import ClassVar

from distrt._core.tensor import Tensor
from distrt._layout.dtypes import DType
from distrt._ops.creation import empty
from distrt._ops.creation.options import DeviceLike
from distrt._ops.shaping.padding import pad
from distrt._ops.spatial import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from distrt._ops.spatial.convolution import sliding_windows, transposed_size
from distrt._ops.spatial.windows import Sizes, Sliding, per_dimension, spatial_size
from distrt.nn import init
from distrt.nn._module import Module
from distrt.nn._parameter import Parameter


class _ConvLayer(Module):
    _ndim: ClassVar[int]
    _function: ClassVar[Callable[..., Tensor]]
    _padding_modes: ClassVar[tuple[str, ...]] = ("zeros", "reflect", "replicate", "circular")
    transposed: ClassVar[bool] = False
    bias: Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        name, ndim = type(self).__name__, self._ndim
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name}: groups is {groups}, but it must be a positive divisor of in_channels "
                f"{in_channels} and out_channels {out_channels}."
            )
        if padding_mode not in self._padding_modes:
            raise ValueError(
                f"{name}: padding_mode must be one of {self._padding_modes}, not {padding_mode!r}."
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_dimension(name, "kernel_size", kernel_size, ndim, 1)
        self.stride = per_dimension(name, "stride", stride, ndim, 1)
        self.dilation = per_dimension(name, "dilation", dilation, ndim, 1)
        if not isinstance(padding, str):
            padding = per_dimension(name, "padding", padding, ndim, 0)
        self.padding, self.padding_mode = padding, padding_mode
        self.output_padding = (0,) * ndim
        try:
            self._windows()
        except RuntimeError as error:
            raise ValueError(*error.args) from None

        outer, inner = in_channels, out_channels
        if not self.transposed:
            outer, inner = inner, outer
        shape = (outer, inner // groups, *self.kernel_size)
        self.weight = Parameter(empty(shape, device=device, dtype=dtype))
        self.register_parameter(
            "bias", Parameter(empty(out_channels, device=device, dtype=dtype)) if bias else None
        )
        self.reset_parameters()

    def _windows(self) -> tuple[Sliding, ...]:
        name = type(self).__name__
        return sliding_windows(name, self.kernel_size, self.stride, self.padding, self.dilation)

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(max(math.prod(self.weight.shape[1:]), 1))
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._ndim, (1,) * self._ndim
        settings = [
            ("kernel_size", self.kernel_size, None),
            ("stride", self.stride, None),
            ("padding", self.padding, zeros),
            ("dilation", self.dilation, ones),
            ("output_padding", self.output_padding, zeros),
            ("groups", self.groups, 1),
            ("bias", self.bias is not None, True),
            ("padding_mode", self.padding_mode, "zeros"),
        ]
        shown = [f"{name}={value}" for name, value, default in settings if value != default]
        return ", ".join([str(self.in_channels), str(self.out_channels), *shown])


class _Conv(_ConvLayer):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Named as in PyTorch, since subclasses that transform the weight call it."""
        padding = self.padding
        if self.padding_mode != "zeros":
            margins = [side for w in reversed(self._windows()) for side in (w.before, w.after)]
            input, padding = pad(input, margins, self.padding_mode), (0,)
        function = type(self)._function
        return function(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)


class Conv1d(_Conv):
    """A learned convolution of (batch, channels, length).

    >>> flow.nn.Conv1d(3, 5, 4, padding="same")(flow.ones(2, 3, 9)).shape
    distrt.Size([2, 5, 9])
    """

    _ndim, _function = 1, conv1d


class Conv2d(_Conv):
    """A learned convolution of (batch, channels, height, width).

    >>> flow.nn.Conv2d(3, 5, 3, stride=2, padding=1)(flow.ones(2, 3, 8, 8)).shape
    distrt.Size([2, 5, 4, 4])
    """

    _ndim, _function = 2, conv2d


class Conv3d(_Conv):
    """A learned convolution of (batch, channels, depth, height, width).

    >>> flow.nn.Conv3d(3, 5, (2, 4, 4), stride=(2, 4, 4))(flow.ones(2, 3, 2, 8, 8)).shape
    distrt.Size([2, 5, 1, 2, 2])
    """

    _ndim, _function = 3, conv3d


class _ConvTranspose(_ConvLayer):
    _padding_modes = ("zeros",)
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        sizes = (in_channels, out_channels, kernel_size, stride, padding, dilation)
        super().__init__(*sizes, groups, bias, padding_mode, device, dtype)
        name = type(self).__name__
        self.output_padding = per_dimension(name, "output_padding", output_padding, self._ndim, 0)

    def _padding_for(self, input: Tensor, output_size: Sequence[int]) -> tuple[int, ...]:
        name = type(self).__name__
        sizes = spatial_size(name, input, self._ndim)
        smallest = tuple(map(transposed_size, self._windows(), sizes))
        wanted = output_size[-self._ndim :] if len(output_size) == input.ndim else output_size
        extras = tuple(size - least for size, least in zip(wanted, smallest, strict=False))
        fits = (0 <= extra < step for extra, step in zip(extras, self.stride, strict=False))
        if len(wanted) != self._ndim or not all(fits):
            raise ValueError(
                f"{name}: output_size is {tuple(output_size)}, but an input of size {sizes} gives "
                f"{smallest}, plus less than the stride {self.stride}."
            )
        return extras

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = self.output_padding
        if output_size is not None:
            extra = self._padding_for(input, output_size)
        settings = (self.stride, self.padding, extra, self.groups, self.dilation)
        return type(self)._function(input, self.weight, self.bias, *settings)


class ConvTranspose1d(_ConvTranspose):
    """The transpose of `Conv1d`. A call's `output_size` chooses among the possible lengths.

    >>> flow.nn.ConvTranspose1d(3, 5, 2, stride=2)(flow.ones(2, 3, 4), output_size=[9]).shape
    distrt.Size([2, 5, 9])
    """

    _ndim, _function = 1, conv_transpose1d


class ConvTranspose2d(_ConvTranspose):
    """The transpose of `Conv2d`. A call's `output_size` chooses among the possible sizes.

    >>> flow.nn.ConvTranspose2d(3, 5, 2, stride=2)(flow.ones(2, 3, 4, 4)).shape
    distrt.Size([2, 5, 8, 8])
    """

    _ndim, _function = 2, conv_transpose2d


class ConvTranspose3d(_ConvTranspose):
    """The transpose of `Conv3d`. A call's `output_size` chooses among the possible sizes.

    >>> flow.nn.ConvTranspose3d(3, 5, 2, stride=2)(flow.ones(2, 3, 1, 4, 4)).shape
    distrt.Size([2, 5, 2, 8, 8])
    """

    _ndim, _function = 3, conv_transpose3d
