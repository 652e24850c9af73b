"""Convolution and transposed convolution, over sequences, images and volumes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Op
from distrt._core.tensor import Tensor
from distrt._ops.arguments import tensor_argument
from distrt._ops.products.linear import linear
from distrt._ops.spatial.convolution_ops import Convolution, TransposedConvolution
from distrt._ops.spatial.windows import Sizes, Sliding, check_fit, per_dimension, spatial_size


def sliding_windows(
    op: str, kernel: Sequence[int], stride: Sizes, padding: Sizes | str, dilation: Sizes
) -> tuple[Sliding, ...]:
    """A convolution's window in each spatial dimension."""
    ndim = len(kernel)
    strides = per_dimension(op, "stride", stride, ndim, 1)
    dilations = per_dimension(op, "dilation", dilation, ndim, 1)
    if not isinstance(padding, str):
        before = after = per_dimension(op, "padding", padding, ndim, 0)
    elif padding == "valid":
        before = after = (0,) * ndim
    elif padding != "same":
        raise RuntimeError(f'{op}: padding must be sizes, "same" or "valid", not {padding!r}.')
    elif max(strides) > 1:
        raise RuntimeError(f'{op}: padding="same" needs a stride of 1, not {stride}.')
    else:
        lost = [step * (size - 1) for step, size in zip(dilations, kernel, strict=True)]
        before = tuple(count // 2 for count in lost)
        after = tuple(count - count // 2 for count in lost)
    return tuple(map(Sliding, kernel, strides, dilations, before, after))


def _kernel_size(
    op: str,
    ndim: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int,
    *,
    transposed: bool,
) -> tuple[int, ...]:
    """The weight's spatial sizes, if the operands' channels agree."""
    shape = tensor_argument(op, weight, "weight")._spec.shape
    if len(shape) != ndim + 2 or 0 in shape:
        raise RuntimeError(
            f"{op}: the weight must have {ndim + 2} dimensions and not be empty, but its shape is "
            f"{shape}."
        )
    if groups < 1 or shape[0] % groups:
        raise RuntimeError(
            f"{op}: groups must be a positive divisor of the first size of the weight {shape}, "
            f"not {groups}."
        )
    taken, given = shape[1] * groups, shape[0]
    if transposed:
        taken, given = given, taken
    if input._spec.shape[-ndim - 1] != taken:
        raise RuntimeError(
            f"{op}: with groups={groups}, a weight of shape {shape} takes {taken} channels, but "
            f"the input of shape {input._spec.shape} has {input._spec.shape[-ndim - 1]}."
        )
    if bias is not None and tensor_argument(op, bias, "bias")._spec.shape != (given,):
        raise RuntimeError(
            f"{op}: the bias must have the shape ({given},) of the output's channels, not "
            f"{bias._spec.shape}."
        )
    return shape[2:]


def _as_batch_of_images(
    op_type: type[Op],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    windows: tuple[Sliding, ...],
    **attributes: Any,
) -> Tensor:
    """Run an op, treating a sequence as an image of one row and a sample as a batch of one."""
    shape, ndim = input._spec.shape, len(windows)
    if ndim > 1 and len(shape) == ndim + 2:
        return apply(op_type, input, weight, bias, windows=windows, **attributes)
    batch, one_row = shape[: -ndim - 1], (1,) * (2 - ndim)
    input = input.reshape(*(batch or (1,)), shape[-ndim - 1], *one_row, *shape[-ndim:])
    if one_row:
        weight = weight.reshape(*weight.shape[:2], 1, weight.shape[2])
        windows = (Sliding(), *windows)
    out: Tensor = apply(op_type, input, weight, bias, windows=windows, **attributes)
    return out.reshape(*batch, out.shape[1], *out.shape[-ndim:])


def _embed_patches(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A 3-d convolution whose windows tile the input, as one matrix product."""
    pairs = zip(input.shape[-3:], weight.shape[2:], strict=True)
    tiles = input.reshape(*input.shape[:-3], *(n for size, k in pairs for n in (size // k, k)))
    patches = tiles.movedim((-7, -5, -3), (-4, -3, -2)).flatten(-4)
    return linear(patches, weight.flatten(1), bias).movedim(-1, -4).contiguous()


def _convolve(
    ndim: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    op, groups = f"conv{ndim}d", operator.index(groups)
    sizes = spatial_size(op, input, ndim)
    kernel = _kernel_size(op, ndim, input, weight, bias, groups, transposed=False)
    windows = sliding_windows(op, kernel, stride, padding, dilation)
    check_fit(op, windows, sizes)
    if ndim == 3 and groups == 1 and all(map(Sliding.tiles, windows, sizes)):
        return _embed_patches(input, weight, bias)
    return _as_batch_of_images(Convolution, input, weight, bias, windows, groups=groups)


def transposed_size(window: Sliding, size: int) -> int:
    """The smallest input size for which `window` gives `size` outputs."""
    return (size - 1) * window.stride + window.span - window.before - window.after


def _convolve_transposed(
    ndim: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Tensor:
    op, groups = f"conv_transpose{ndim}d", operator.index(groups)
    sizes = spatial_size(op, input, ndim)
    kernel = _kernel_size(op, ndim, input, weight, bias, groups, transposed=True)
    padding = per_dimension(op, "padding", padding, ndim, 0)
    extras = per_dimension(op, "output_padding", output_padding, ndim, 0)
    windows, made = [], []
    for window, size, extra in zip(
        sliding_windows(op, kernel, stride, padding, dilation), sizes, extras, strict=True
    ):
        if extra >= max(window.stride, window.dilation):
            raise RuntimeError(
                f"{op}: output_padding {output_padding} must be less than the stride {stride} or "
                f"the dilation {dilation}."
            )
        made.append(transposed_size(window, size) + extra)
        # Whole strides of output padding must not give the convolution further windows.
        after = window.after - (extra - extra % window.stride)
        windows.append(Sliding(window.kernel, window.stride, window.dilation, window.before, after))
    if min(made) < 1:
        raise RuntimeError(
            f"{op}: an input of size {sizes} would give the size {tuple(made)}. Use less padding."
        )
    return _as_batch_of_images(
        TransposedConvolution,
        input,
        weight,
        bias,
        tuple(windows),
        groups=groups,
        size=(1, *made) if ndim == 1 else tuple(made),
    )


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide `weight` (out channels, channels / groups, taps) along (batch, channels, length).

    >>> flow.nn.functional.conv1d(flow.tensor([[1.0, 2.0, 4.0]]), flow.ones(1, 1, 2)).tolist()
    [[3.0, 6.0]]
    """
    return _convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide `weight` (out channels, channels / groups, height, width) over images.

    A split batch stays split, a weight split by output channel gives split channels, and split
    input channels give a partial sum.

    >>> flow.nn.functional.conv2d(flow.ones(2, 3, 8, 8), flow.ones(5, 3, 3, 3), stride=2).shape
    distrt.Size([2, 5, 3, 3])
    """
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`conv3d` for volumes, which are (batch, channels, depth, height, width).

    >>> flow.nn.functional.conv3d(flow.ones(2, 3, 4, 8, 8), flow.ones(5, 3, 2, 4, 4)).shape
    distrt.Size([2, 5, 3, 5, 5])
    """
    return _convolve(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv1d`, with a `weight` of (channels, out channels / groups, taps).

    >>> flow.nn.functional.conv_transpose1d(flow.tensor([[1.0, 2.0]]), flow.ones(1, 1, 2)).tolist()
    [[1.0, 3.0, 2.0]]
    """
    return _convolve_transposed(
        1, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv2d`, with a `weight` of (channels, out channels / groups, ...).

    >>> image, weight = flow.ones(3, 4, 4), flow.ones(3, 5, 2, 2)
    >>> flow.nn.functional.conv_transpose2d(image, weight, stride=2).shape
    distrt.Size([5, 8, 8])
    """
    return _convolve_transposed(
        2, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv3d`, with a `weight` of (channels, out channels / groups, ...).

    >>> volume, weight = flow.ones(3, 1, 4, 4), flow.ones(3, 5, 2, 2, 2)
    >>> flow.nn.functional.conv_transpose3d(volume, weight, stride=2).shape
    distrt.Size([5, 2, 8, 8])
    """
    return _convolve_transposed(
        3, input, weight, bias, stride, padding, output_padding, groups, dilation
    )
