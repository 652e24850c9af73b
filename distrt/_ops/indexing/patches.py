"""`unfold`, `fold`, `pixel_shuffle` and `pixel_unshuffle`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Op, Result, ViewOp
from distrt._core.tensor import Tensor
from distrt._layout.rule import FIRST, Rule
from distrt._layout.spec import Spec
from distrt._ops.arguments import integer, normalize_dim, tensor_argument
from distrt._ops.conversion import Contiguous
from distrt._ops.indexing.arrays import IndexBackward, UnsafeIndexPut
from distrt._ops.shaping.padding import pad
from distrt._ops.shaping.parts import put, replicated_constant
from distrt._ops.spatial.windows import Sliding, check_fit, col2im, per_dimension

Pair = int | Sequence[int]


class Unfold(ViewOp):
    dim: int
    size: int
    step: int

    def _shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        count = (shape[self.dim] - self.size) // self.step + 1
        return (*shape[: self.dim], count, *shape[self.dim + 1 :], self.size)

    def _strides(self, steps: Sequence[int]) -> tuple[int, ...]:
        along = steps[self.dim]
        return (*steps[: self.dim], along * self.step, *steps[self.dim + 1 :], along)

    def infer(self, x: Spec) -> Result:
        if self.step < 1 or not 0 <= self.size <= x.shape[self.dim]:
            raise RuntimeError(
                f"unfold: windows of size {self.size} and step {self.step} do not fit dimension "
                f"{self.dim} of the shape {x.shape}."
            )
        return Result(self._shape(x.shape), x.dtype, self._strides(x.strides), is_view=True)

    def rule(self, x: Spec) -> Rule:
        dims = [None if dim == self.dim else dim for dim in range(x.ndim)]
        return Rule([dims], [[*dims, None]], linear=FIRST)

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        return ctx.xp.lib.stride_tricks.as_strided(x, ctx.shape, self._strides(x.strides))

    def _indexed(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """`windows` in the order of `x[..., positions, ...]`, and those positions."""
        starts = np.arange(windows.shape[self.dim], dtype=np.int64) * self.step
        positions = replicated_constant(windows, starts[:, None] + np.arange(self.size))
        return windows.movedim(-1, self.dim + 1), positions

    def grad_x(self, grad: Tensor, specs: Sequence[Spec]) -> Tensor:
        return apply(IndexBackward, *self._indexed(grad), dim=self.dim, like=specs[0])

    def put_back(self, parent: Tensor, view: Tensor) -> Tensor:
        if self.step < self.size:
            raise RuntimeError(
                f"unfold: windows of size {self.size} and step {self.step} overlap, so a write "
                "through them has no one result. Write to a .clone()."
            )
        return put(UnsafeIndexPut, parent, *self._indexed(view), dim=self.dim)


def windows(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A view of the windows along `dimension`. Their elements make a new last dimension.

    >>> flow.arange(5).unfold(0, 3, 2).tolist()
    [[0, 1, 2], [2, 3, 4]]
    """
    size, step = integer("unfold", "size", size), integer("unfold", "step", step)
    dim = normalize_dim("unfold", dimension, tensor_argument("unfold", input).ndim)
    if input.ndim == 0:
        return windows(input.unsqueeze(0), 0, size, step)[0]
    return apply(Unfold, input, dim=dim, size=size, step=step)


def _sliding(
    op: str, kernel_size: Pair, dilation: Pair, padding: Pair, stride: Pair
) -> tuple[Sliding, ...]:
    sizes = per_dimension(op, "kernel_size", kernel_size, 2, least=1)
    gaps = per_dimension(op, "dilation", dilation, 2, least=1)
    steps = per_dimension(op, "stride", stride, 2, least=1)
    margins = per_dimension(op, "padding", padding, 2, least=0)
    return tuple(map(Sliding, sizes, steps, gaps, margins, margins))


def _patches(x: Tensor, sliding: tuple[Sliding, ...]) -> Tensor:
    """The patches of images, as (..., kernel height, kernel width, rows, columns)."""
    rows, columns = (window.before for window in sliding)
    if rows or columns:
        x = pad(x, (columns, columns, rows, rows))
    for window in sliding:
        x = windows(x, -2, window.span, window.stride)[..., :: window.dilation]
    return apply(Contiguous, x.movedim((-2, -1), (-4, -3)))


def unfold(
    input: Tensor, kernel_size: Pair, dilation: Pair = 1, padding: Pair = 0, stride: Pair = 1
) -> Tensor:
    """The patches that a 2-D convolution would see, as (batch, elements of a patch, patches).

    >>> flow.nn.functional.unfold(flow.ones(1, 3, 4, 4), 2, stride=2).shape
    distrt.Size([1, 12, 4])
    """
    if tensor_argument("unfold", input).ndim not in (3, 4):
        raise RuntimeError(
            f"unfold: expected the shape (C, H, W) or (N, C, H, W), not {input._spec.shape}."
        )
    patches = _patches(input, _sliding("unfold", kernel_size, dilation, padding, stride))
    return patches.flatten(-2).flatten(-4, -2)


class Fold(Op):
    """The sum of patches, which are (..., kernel height, kernel width, rows, columns)."""

    windows: tuple[Sliding, ...]
    size: tuple[int, ...]

    def infer(self, x: Spec) -> Result:
        return Result((*x.shape[:-4], *self.size), x.dtype)

    def rule(self, x: Spec) -> Rule:
        return Rule.parse("...____->...__", x.ndim, linear=FIRST)

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        patches = x.reshape(*x.shape[:-4], math.prod(x.shape[-4:-2]), *x.shape[-2:])
        return col2im(ctx.xp, patches, self.windows, ctx.shape)

    def grad_x(self, grad: Tensor) -> Tensor:
        return _patches(grad, self.windows)


def fold(
    input: Tensor,
    output_size: Pair,
    kernel_size: Pair,
    dilation: Pair = 1,
    padding: Pair = 0,
    stride: Pair = 1,
) -> Tensor:
    """The transpose of `unfold`: images made of patches, which are added where they overlap.

    >>> flow.nn.functional.fold(flow.ones(2, 2), (1, 3), (1, 2)).tolist()
    [[[1.0, 2.0, 1.0]]]
    """
    shape = tensor_argument("fold", input)._spec.shape
    size = per_dimension("fold", "output_size", output_size, 2, least=1)
    sliding = _sliding("fold", kernel_size, dilation, padding, stride)
    check_fit("fold", sliding, size)
    kernel, counts = [window.kernel for window in sliding], list(map(Sliding.count, sliding, size))
    if len(shape) not in (2, 3) or shape[-2] % math.prod(kernel) or shape[-1] != math.prod(counts):
        raise RuntimeError(
            f"fold: these sizes need the shape (C * {math.prod(kernel)}, {math.prod(counts)}), "
            f"with or without a batch before it, not {shape}."
        )
    patches = input.reshape(*shape[:-2], shape[-2] // math.prod(kernel), *kernel, *counts)
    return apply(Fold, patches, windows=sliding, size=size)


def _factor(op: str, input: Tensor, factor: int) -> int:
    factor = integer(op, "factor", factor)
    if tensor_argument(op, input).ndim < 3 or factor < 1:
        raise RuntimeError(
            f"{op}: expected a shape (..., C, H, W) and a positive factor, but got "
            f"{input._spec.shape} and {factor}."
        )
    return factor


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Spreads each group of `upscale_factor ** 2` channels over a square of pixels.

    >>> flow.pixel_shuffle(flow.arange(4).view(4, 1, 1), 2).tolist()
    [[[0, 1], [2, 3]]]
    """
    factor = _factor("pixel_shuffle", input, upscale_factor)
    channels = input.shape[-3]
    if channels % factor**2:
        raise RuntimeError(f"pixel_shuffle: {factor**2} does not divide the {channels} channels.")
    groups = input.unflatten(-3, (channels // factor**2, factor, factor))
    squares: Tensor = apply(Contiguous, groups.movedim((-4, -3), (-3, -1)))
    return squares.flatten(-2).flatten(-3, -2)


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`.

    >>> flow.pixel_unshuffle(flow.ones(1, 4, 6), 2).shape
    distrt.Size([4, 2, 3])
    """
    factor = _factor("pixel_unshuffle", input, downscale_factor)
    height, width = input.shape[-2:]
    if height % factor or width % factor:
        raise RuntimeError(f"pixel_unshuffle: {factor} does not divide the size {height}x{width}.")
    squares = input.unflatten(-2, (height // factor, factor))
    squares = squares.unflatten(-1, (width // factor, factor))
    groups: Tensor = apply(Contiguous, squares.movedim((-3, -1), (-4, -3)))
    return groups.flatten(-5, -3)


class PatchMethods:
    unfold = windows
