"""Average pooling."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, replace

import numpy as np

from distrt._core.dispatch.dispatcher import apply
from distrt._core.tensor import Tensor
from distrt._layout import dtypes
from distrt._ops.reductions.base import require_floats
from distrt._ops.shaping.parts import replicated_constant
from distrt._ops.spatial.pooling import OutputSize, adaptive_windows, pool_windows
from distrt._ops.spatial.resampling import Resample, Terms
from distrt._ops.spatial.windows import Sizes, Sliding, Windows, spatial_size


class AveragePool(Resample):
    """Average pooling, as resampling with `Mean` filters."""


@dataclass(frozen=True)
class Mean:
    """The filter that averages each window."""

    windows: Windows
    counts_padding: bool = False
    #: If set, each sum is divided by this and not by its number of elements.
    divisor: int | None = None

    def count(self, size: int) -> int:
        return self.windows.count(size)

    def terms(self, size: int) -> list[Terms]:
        pairs = zip(self.windows.members(size), self.divisors(size), strict=True)
        return [[(position, 1 / divisor) for position in members] for members, divisor in pairs]

    def divisors(self, size: int) -> list[int]:
        window, indices = self.windows, range(self.count(size))
        if self.divisor is not None:
            return [self.divisor for _ in indices]
        if self.counts_padding and isinstance(window, Sliding):
            padded = window.before + size + window.after
            return [min(window.kernel, padded - index * window.stride) for index in indices]
        return list(map(len, window.members(size)))


def window_means(op: str, input: Tensor, filters: tuple[Mean, ...]) -> Tensor:
    """`filters` over the last dimensions. As in PyTorch, int64 means are rounded towards zero."""
    sizes = input._spec.shape[-len(filters) :]
    if input.dtype is not dtypes.int64:
        require_floats(op, input)
        return apply(AveragePool, input, filters=filters, sizes=sizes)
    summing = tuple(replace(each, divisor=1) for each in filters)
    sums: Tensor = apply(Resample, input, filters=summing, sizes=sizes)
    divisors = functools.reduce(np.multiply, np.ix_(*map(Mean.divisors, filters, sizes)))
    return sums.div(replicated_constant(input, divisors), rounding_mode="trunc")


def _average(
    ndim: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    op = f"avg_pool{ndim}d"
    sizes = spatial_size(op, input, ndim)
    if divisor == 0:
        raise RuntimeError(f"{op}: divisor_override must not be 0.")
    windows = pool_windows(op, sizes, kernel_size, stride, padding, 1, ceil_mode)
    divisors = [None] * ndim if divisor is None else [operator.index(divisor), *[1] * (ndim - 1)]
    filters = tuple(map(Mean, windows, [bool(count_include_pad)] * ndim, divisors))
    return window_means(op, input, filters)


def adaptive_average(op: str, ndim: int, input: Tensor, output_size: OutputSize) -> Tensor:
    sizes = spatial_size(op, input, ndim)
    require_floats(op, input)
    filters = tuple(map(Mean, adaptive_windows(op, sizes, output_size)))
    return apply(AveragePool, input, filters=filters, sizes=sizes)


def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window along the last dimension.

    >>> flow.nn.functional.avg_pool1d(flow.tensor([[1.0, 3.0, 5.0, 9.0]]), 2).tolist()
    [[2.0, 7.0]]
    """
    return _average(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad, None)


def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window over the last two dimensions.

    >>> flow.nn.functional.avg_pool2d(flow.tensor([[[1.0, 3.0], [5.0, 7.0]]]), 2).tolist()
    [[[4.0]]]
    """
    return _average(
        2, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def avg_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window over the last three dimensions.

    >>> flow.nn.functional.avg_pool3d(flow.arange(8.0).view(1, 2, 2, 2), 2).tolist()
    [[[[3.5]]]]
    """
    return _average(
        3, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    """The means of `output_size` windows that cover the last dimension.

    >>> flow.nn.functional.adaptive_avg_pool1d(flow.tensor([[1.0, 3.0, 7.0]]), 2).tolist()
    [[2.0, 5.0]]
    """
    return adaptive_average("adaptive_avg_pool1d", 1, input, output_size)


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """The means of `output_size` windows that cover the last two dimensions.

    >>> flow.nn.functional.adaptive_avg_pool2d(flow.ones(2, 3, 7, 7), (1, None)).shape
    distrt.Size([2, 3, 1, 7])
    """
    return adaptive_average("adaptive_avg_pool2d", 2, input, output_size)


def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    """The means of `output_size` windows that cover the last three dimensions.

    >>> flow.nn.functional.adaptive_avg_pool3d(flow.ones(3, 4, 7, 7), (None, 1, 1)).shape
    distrt.Size([3, 4, 1, 1])
    """
    return adaptive_average("adaptive_avg_pool3d", 3, input, output_size)
