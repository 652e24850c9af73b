"""Variances and standard deviations."""

from __future__ import annotations

import math

from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._layout import dtypes
from distrt._ops.arguments import Dims, numpy_keywords
from distrt._ops.reductions.base import reduce_partial, reduced_dims, require_floats
from distrt._ops.reductions.norms import abs_power
from distrt._ops.reductions.sums import broadcast_reduced, total


def _moments(
    op: str,
    input: Tensor,
    dim: Dims,
    unbiased: bool | None,
    keepdim: bool,
    correction: float | None,
) -> tuple[Tensor, Tensor]:
    """The variance and the mean, in a wider dtype than `input`'s if there is one.

    The squares are those of the deviations from the mean, so nothing cancels. The wider dtype
    keeps the rounding of a large mean from counting as a deviation.
    """
    if isinstance(dim, bool) and unbiased is None:
        dim, unbiased = None, dim
    if unbiased is not None and correction is not None:
        raise TypeError(f"{op}: pass either unbiased or correction, not both.")
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    dims = reduced_dims(op, input, dim)
    require_floats(op, input)
    wide = dtypes.float32 if input.dtype._is_half else dtypes.float64
    x = convert(op, reduce_partial(op, input), wide)
    count = math.prod([x._spec.shape[each] for each in dims])
    # Dividing only the complete sum makes the mean of equal values exact.
    mean = reduce_partial(op, total(x, dims, keepdim)) / count
    deviations = x - (
        mean if keepdim or not mean.ndim else broadcast_reduced(mean, x._spec, dims, keepdim)
    )
    squares = reduce_partial(op, total(deviations * deviations, dims, keepdim))
    return squares / max(count - correction, 0), mean


@numpy_keywords
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The squared deviations from the mean, summed and divided by `count - correction`.

    `correction` is 1 by default, and 0 with `unbiased=False`.

    >>> flow.tensor([1.0, 3.0, 5.0]).var().item()
    4.0
    """
    variance, _ = _moments("var", input, dim, unbiased, keepdim, correction)
    return convert("var", variance, input.dtype)


@numpy_keywords
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`. Where it is 0, so is its gradient.

    >>> flow.tensor([1.0, 3.0, 5.0]).std().item()
    2.0
    """
    variance, _ = _moments("std", input, dim, unbiased, keepdim, correction)
    return convert("std", abs_power(variance, 0.5), input.dtype)


@numpy_keywords
def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`var` and `mean`.

    >>> [each.item() for each in flow.var_mean(flow.tensor([1.0, 3.0, 5.0]))]
    [4.0, 3.0]
    """
    variance, mean = _moments("var_mean", input, dim, unbiased, keepdim, correction)
    return convert("var_mean", variance, input.dtype), convert("var_mean", mean, input.dtype)


@numpy_keywords
def std_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`std` and `mean`.

    >>> [each.item() for each in flow.std_mean(flow.tensor([1.0, 3.0, 5.0]))]
    [2.0, 3.0]
    """
    variance, mean = _moments("std_mean", input, dim, unbiased, keepdim, correction)
    deviation = abs_power(variance, 0.5)
    return convert("std_mean", deviation, input.dtype), convert("std_mean", mean, input.dtype)


class StatisticsMethods:
    var = var
    std = std
