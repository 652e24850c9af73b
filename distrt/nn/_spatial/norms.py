"""The layers that normalize channels."""

from __future__ import annotations

from typing import ClassVar

from distrt._core.state import state
from distrt._core.tensor import Tensor
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._ops.arguments import tensor_argument
from distrt._ops.creation import ones, zeros
from distrt._ops.creation.options import DeviceLike
from distrt._ops.spatial import batch_norm, group_norm, instance_norm, local_response_norm
from distrt.nn import init
from distrt.nn._activations import ShownLayer
from distrt.nn._module import Module
from distrt.nn._parameter import Parameter


class _ChannelNorm(Module):
    weight: Parameter | None
    bias: Parameter | None

    def __init__(
        self,
        channels: int,
        eps: float,
        affine: bool,
        bias: bool,
        device: DeviceLike | None,
        dtype: DType | None,
    ) -> None:
        super().__init__()
        self.eps, self.affine = eps, affine
        for name, make, wanted in (("weight", ones, affine), ("bias", zeros, affine and bias)):
            values = Parameter(make(channels, device=device, dtype=dtype)) if wanted else None
            self.register_parameter(name, values)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)


class GroupNorm(_ChannelNorm):
    """Mean 0 and variance 1 in each sample's groups of channels, then a learned scale and shift.

    >>> flow.nn.GroupNorm(2, 4, eps=0)(flow.tensor([[1.0, 5.0, 8.0, 2.0]])).tolist()
    [[-1.0, 1.0, 1.0, -1.0]]
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(
                f"GroupNorm: num_groups {num_groups} must divide num_channels {num_channels}."
            )
        super().__init__(num_channels, eps, affine, bias, device, dtype)
        self.num_groups, self.num_channels = num_groups, num_channels

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return (
            f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}, "
            f"bias={self.bias is not None}"
        )


class _TrackingNorm(_ChannelNorm):
    #: The numbers of dimensions that an input may have.
    _ndims: ClassVar[tuple[int, ...]]
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, affine, bias, device, dtype)
        self.num_features, self.momentum = num_features, momentum
        self.track_running_stats = track_running_stats
        buffers = {
            "running_mean": zeros(num_features, device=device, dtype=dtype),
            "running_var": ones(num_features, device=device, dtype=dtype),
            "num_batches_tracked": zeros((), device=device, dtype=dtypes.int64),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer if track_running_stats else None)

    def reset_running_stats(self) -> None:
        starts = ((self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0))
        for buffer, value in starts:
            if buffer is not None and self.track_running_stats:
                init.constant_(buffer, value)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def _check_input_dim(self, input: Tensor) -> None:
        name = type(self).__name__
        if tensor_argument(name, input).ndim not in self._ndims:
            raise ValueError(
                f"{name}: the input must have {' or '.join(map(str, self._ndims))} dimensions, but "
                f"its shape is {tuple(input.shape)}."
            )

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}, "
            f"bias={self.bias is not None}, track_running_stats={self.track_running_stats}"
        )


class _BatchNorm(_TrackingNorm):
    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        mean, variance, batches = self.running_mean, self.running_var, self.num_batches_tracked
        if not self.training:
            batches = None
        elif not self.track_running_stats:
            mean = variance = batches = None
        momentum: float | Tensor = self.momentum or 0.0
        if self.momentum is None and batches is not None and mean is not None:
            # The momentum stays a tensor, since reading the count would wait for the device.
            momentum = (batches + 1).to(dtypes.widened(mean.dtype)).reciprocal()
        training = self.training or mean is None
        out = batch_norm(
            input, mean, variance, self.weight, self.bias, training, momentum, self.eps
        )
        if batches is not None and not state.is_recomputing:
            batches.add_(1)
        return out


class BatchNorm1d(_BatchNorm):
    """`BatchNorm2d` for (batch, channels) or (batch, channels, length).

    >>> flow.nn.BatchNorm1d(1)(flow.tensor([[1.0], [5.0]])).round().tolist()
    [[-1.0], [1.0]]
    """

    _ndims = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Mean 0 and variance 1 in each channel of a batch of images, then a learned scale and shift.

    A split batch counts as a whole. Evaluation uses running statistics, which with `momentum=None`
    are plain averages over the batches.

    >>> norm = flow.nn.BatchNorm2d(1, momentum=None)
    >>> _ = norm(flow.tensor([[[[1.0, 5.0]]]]))
    >>> norm.running_mean.tolist(), norm.running_var.tolist()
    ([3.0], [8.0])
    """

    _ndims = (4,)


class BatchNorm3d(_BatchNorm):
    """`BatchNorm2d` for (batch, channels, depth, height, width).

    >>> flow.nn.BatchNorm3d(1)(flow.tensor([[[[[1.0, 5.0]]]]])).round().tolist()
    [[[[[-1.0, 1.0]]]]]
    """

    _ndims = (5,)


class _InstanceNorm(_TrackingNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias
        )

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        is_batch = input.ndim == self._ndims[-1]
        out = instance_norm(
            input if is_batch else input.unsqueeze(0),
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            self.training or not self.track_running_stats,
            self.momentum or 0.0,
            self.eps,
        )
        return out if is_batch else out.squeeze(0)


class InstanceNorm1d(_InstanceNorm):
    """Mean 0 and variance 1 in each channel of each sequence.

    >>> flow.nn.InstanceNorm1d(1, eps=0)(flow.tensor([[1.0, 5.0]])).tolist()
    [[-1.0, 1.0]]
    """

    _ndims = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """Mean 0 and variance 1 in each channel of each image.

    >>> flow.nn.InstanceNorm2d(1, eps=0)(flow.tensor([[[1.0, 5.0]]])).tolist()
    [[[-1.0, 1.0]]]
    """

    _ndims = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """Mean 0 and variance 1 in each channel of each volume.

    >>> flow.nn.InstanceNorm3d(1, eps=0)(flow.tensor([[[[1.0, 5.0]]]])).tolist()
    [[[[-1.0, 1.0]]]]
    """

    _ndims = (4, 5)


class LocalResponseNorm(ShownLayer):
    """`functional.local_response_norm` as a layer.

    >>> flow.nn.LocalResponseNorm(1, alpha=1, beta=1, k=0)(flow.tensor([[[2.0]]])).tolist()
    [[[0.5]]]
    """

    _shown = ("size", "alpha", "beta", "k")

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        super().__init__()
        self.size, self.alpha, self.beta, self.k = size, alpha, beta, k

    def forward(self, input: Tensor) -> Tensor:
        return local_response_norm(input, self.size, self.alpha, self.beta, self.k)
