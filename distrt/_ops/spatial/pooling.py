"""Checks the arguments that max and average pooling share, and turns them into windows."""

from __future__ import annotations

from collections.abc import Sequence

from distrt._ops.spatial.windows import Adaptive, Sizes, Sliding, check_fit, per_dimension

#: An adaptive pool's output size. None keeps the input's.
OutputSize = int | Sequence[int | None] | None


def pool_windows(
    op: str,
    sizes: tuple[int, ...],
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> tuple[Sliding, ...]:
    ndim = len(sizes)
    kernel = per_dimension(op, "kernel_size", kernel_size, ndim, 1)
    strides = kernel if stride in (None, (), []) else per_dimension(op, "stride", stride, ndim, 1)
    dilations = per_dimension(op, "dilation", dilation, ndim, 1)
    pads = per_dimension(op, "padding", padding, ndim, 0)
    if any(2 * pad > size for pad, size in zip(pads, kernel, strict=True)):
        raise RuntimeError(
            f"{op}: padding {padding} must be at most half of kernel_size {kernel_size}."
        )
    windows = tuple(map(Sliding, kernel, strides, dilations, pads, pads, [bool(ceil_mode)] * ndim))
    check_fit(op, windows, sizes)
    return windows


def adaptive_windows(
    op: str, sizes: tuple[int, ...], output_size: OutputSize
) -> tuple[Adaptive, ...]:
    given = output_size if isinstance(output_size, Sequence) else [output_size] * len(sizes)
    if len(given) != len(sizes):
        raise RuntimeError(
            f"{op}: output_size {output_size} needs one value for each of the input's spatial "
            f"sizes {sizes}."
        )
    made = [size if wanted is None else wanted for size, wanted in zip(sizes, given, strict=True)]
    return tuple(map(Adaptive, per_dimension(op, "output_size", made, len(sizes), 0)))
