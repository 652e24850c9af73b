"""Max pooling. Among equal maxima the first wins, and among NaNs the last."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distrt._backends import Array, Backend
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Op, Result
from distrt._core.tensor import Tensor
from distrt._layout import dtypes
from distrt._layout.rule import FIRST, Rule
from distrt._layout.spec import Spec
from distrt._ops.spatial.pooling import OutputSize, adaptive_windows, pool_windows
from distrt._ops.spatial.resampling import planes
from distrt._ops.spatial.windows import Sizes, Windows, spatial_size


# A CUDA graph keeps the addresses of these small tables, so none may be evicted.
@functools.cache
def _positions(backend: Backend, windows: Windows, size: int) -> Array:
    """The members of each window, as a column. A short window repeats its last one."""
    members = windows.members(size)
    taps = range(max(map(len, members), default=1))
    table = [[each[min(tap, len(each) - 1)] for each in members] for tap in taps]
    return backend.from_host(np.array(table, np.int64))


class MaxPool(Op):
    """Gives the maxima, and the index of each in its flattened plane."""

    windows: tuple[Windows, ...]

    def infer(self, x: Spec) -> Sequence[Result]:
        first = x.ndim - len(self.windows)
        members = [w.members(size) for w, size in zip(self.windows, x.shape[first:], strict=True)]
        if not all(map(all, members)):
            raise RuntimeError(
                f"{self.name}: on the shape {x.shape}, a window has nothing but padding. Use less "
                "padding or dilation."
            )
        if x.dtype is dtypes.bool_:
            raise NotImplementedError(f"{self.name}: convert a bool tensor with .float() first.")
        shape = (*x.shape[:first], *map(len, members))
        return Result(shape, x.dtype), Result(shape, dtypes.int64)

    def rule(self, x: Spec) -> Rule:
        factors = planes(x.ndim, len(self.windows))
        return Rule([factors], [factors, factors])

    def kernel(self, ctx: KernelContext, x: Array) -> Sequence[Array]:
        xp, sizes = ctx.xp, x.shape[-len(self.windows) :]
        indices = xp.arange(math.prod(sizes), dtype="int64").reshape(sizes)
        # The last dimension goes first, so that ties are settled in row-major order.
        for axis in range(-1, -len(sizes) - 1, -1):
            first, *others = _positions(ctx.backend, self.windows[axis], sizes[axis])
            best, best_indices = x.take(first, axis), indices.take(first, axis)
            for positions in others:
                rival = x.take(positions, axis)
                wins = (rival > best) | (rival != rival)
                best = xp.maximum(best, rival, out=best)
                best_indices = xp.where(wins, indices.take(positions, axis), best_indices)
            x, indices = best, best_indices
        if indices.shape != x.shape:
            indices = xp.broadcast_to(indices, x.shape).copy()
        return x, indices

    def grad_x(self, grad: Tensor, rest: Sequence[Tensor], specs: Sequence[Spec]) -> Tensor:
        sizes = specs[0].shape[-len(self.windows) :]
        return apply(MaxPoolBackward, grad, rest[0], sizes=sizes, windows=self.windows)


class _AtIndices(Op):
    #: The spatial sizes of the planes that the indices point into.
    sizes: tuple[int, ...]

    def rule(self, x: Spec, indices: Spec) -> Rule:
        factors = planes(x.ndim, len(self.sizes))
        return Rule([factors, factors], [factors], linear=FIRST)

    def _flat(self, ctx: KernelContext, indices: Array) -> Array:
        """`indices` as indices into all of this rank's planes."""
        outer = indices.shape[: -len(self.sizes)]
        starts = ctx.xp.arange(math.prod(outer), dtype="int64") * math.prod(self.sizes)
        return (indices + starts.reshape(*outer, *[1] * len(self.sizes))).reshape(-1)


class MaxPoolBackward(_AtIndices):
    """Planes of zeros, to which each element of `x` is added at its index."""

    #: The windows of the pool that chose the indices, if they are known.
    windows: tuple[Windows, ...] | None = None

    def infer(self, x: Spec, indices: Spec) -> Result:
        return Result((*x.shape[: -len(self.sizes)], *self.sizes), x.dtype)

    def kernel(self, ctx: KernelContext, x: Array, indices: Array) -> Array:
        out = ctx.xp.zeros(math.prod(ctx.shape), ctx.dtype)
        ctx.backend.add_at(out, self._flat(ctx, indices), x.reshape(-1))
        return out.reshape(ctx.shape)

    def grad_x(self, grad: Tensor, indices: Tensor) -> Tensor:
        return apply(MaxPoolDoubleBackward, grad, indices, sizes=self.sizes)


class MaxPoolDoubleBackward(_AtIndices):
    """The elements of the planes of `x` that an earlier pool chose."""

    def infer(self, x: Spec, indices: Spec) -> Result:
        return Result(indices.shape, x.dtype)

    def kernel(self, ctx: KernelContext, x: Array, indices: Array) -> Array:
        return x.take(self._flat(ctx, indices)).reshape(ctx.shape)

    def grad_x(self, grad: Tensor, indices: Tensor) -> Tensor:
        return apply(MaxPoolBackward, grad, indices, sizes=self.sizes)


def _pooled(input: Tensor, windows: tuple[Windows, ...], return_indices: bool) -> Any:
    result = apply(MaxPool, input, windows=windows)
    return result if return_indices else result[0]


def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window along the last dimension, and if asked for, its index.

    >>> flow.nn.functional.max_pool1d(flow.tensor([[1.0, 3.0, 9.0, 5.0]]), 2).tolist()
    [[3.0, 9.0]]
    """
    sizes = spatial_size("max_pool1d", input, 1)
    windows = pool_windows("max_pool1d", sizes, kernel_size, stride, padding, dilation, ceil_mode)
    return _pooled(input, windows, return_indices)


def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window of an image, and if asked for, its index in the flat image.

    >>> flow.nn.functional.max_pool2d(flow.tensor([[[1.0, 3.0], [7.0, 5.0]]]), 2).tolist()
    [[[7.0]]]
    """
    sizes = spatial_size("max_pool2d", input, 2)
    windows = pool_windows("max_pool2d", sizes, kernel_size, stride, padding, dilation, ceil_mode)
    return _pooled(input, windows, return_indices)


def max_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window of a volume, and if asked for, its index in the flat volume.

    >>> flow.nn.functional.max_pool3d(flow.arange(8.0).view(1, 2, 2, 2), 2).tolist()
    [[[[7.0]]]]
    """
    sizes = spatial_size("max_pool3d", input, 3)
    windows = pool_windows("max_pool3d", sizes, kernel_size, stride, padding, dilation, ceil_mode)
    return _pooled(input, windows, return_indices)


def adaptive_max_pool1d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """The maxima of `output_size` windows that cover the last dimension.

    >>> flow.nn.functional.adaptive_max_pool1d(flow.tensor([[1.0, 3.0, 2.0]]), 2).tolist()
    [[3.0, 3.0]]
    """
    op = "adaptive_max_pool1d"
    windows = adaptive_windows(op, spatial_size(op, input, 1), output_size)
    return _pooled(input, windows, return_indices)


def adaptive_max_pool2d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """The maxima of `output_size` windows that cover the last two dimensions.

    >>> flow.nn.functional.adaptive_max_pool2d(flow.ones(2, 3, 7, 7), 2).shape
    distrt.Size([2, 3, 2, 2])
    """
    op = "adaptive_max_pool2d"
    windows = adaptive_windows(op, spatial_size(op, input, 2), output_size)
    return _pooled(input, windows, return_indices)


def adaptive_max_pool3d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """The maxima of `output_size` windows that cover the last three dimensions.

    >>> flow.nn.functional.adaptive_max_pool3d(flow.ones(3, 4, 7, 7), 2).shape
    distrt.Size([3, 2, 2, 2])
    """
    op = "adaptive_max_pool3d"
    windows = adaptive_windows(op, spatial_size(op, input, 3), output_size)
    return _pooled(input, windows, return_indices)


def _with_indices(pool: Callable[..., Any]) -> Callable[..., tuple[Tensor, Tensor]]:
    """The function that PyTorch's `pool` hands its arguments to if `return_indices` is set."""
    signature = inspect.signature(pool)

    @functools.wraps(pool)
    def run(*args: Any, **kwargs: Any) -> Any:
        return pool(**{**signature.bind(*args, **kwargs).arguments, "return_indices": True})

    run.__name__ = run.__qualname__ = f"{pool.__name__}_with_indices"
    run.__doc__ = f"`{pool.__name__}`, which here always returns the indices too."
    return run


max_pool1d_with_indices = _with_indices(max_pool1d)
max_pool2d_with_indices = _with_indices(max_pool2d)
max_pool3d_with_indices = _with_indices(max_pool3d)
adaptive_max_pool1d_with_indices = _with_indices(adaptive_max_pool1d)
adaptive_max_pool2d_with_indices = _with_indices(adaptive_max_pool2d)
adaptive_max_pool3d_with_indices = _with_indices(adaptive_max_pool3d)
