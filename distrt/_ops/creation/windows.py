"""The window functions of signal processing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Unpack

import numpy as np

from distrt._core.tensor import Tensor
from distrt._core.tensor.host import HostArray
from distrt._ops.arguments import integer
from distrt._ops.creation.data import tensor
from distrt._ops.creation.limits import get_default_dtype
from distrt._ops.creation.options import Options, document_options


def _window(
    op: str, symmetric: Callable[[int], HostArray], length: int, periodic: bool, options: Options
) -> Tensor:
    dtype = options.get("dtype") or get_default_dtype()
    if integer(op, "window_length", length) < 0 or not dtype.is_floating_point:
        raise RuntimeError(
            f"{op}: expected a length of at least 0 and a floating point dtype, not {length} and "
            f"{dtype}."
        )
    # A periodic window is a symmetric one without its last element.
    values = symmetric(length + bool(periodic))[:length] if length > 1 else np.ones(length)
    return tensor(values, **(options | {"dtype": dtype}))


@document_options
def hann_window(window_length: int, periodic: bool = True, **options: Unpack[Options]) -> Tensor:
    """One period of a squared sine. Unless it is `periodic`, its last element repeats its first.

    >>> flow.hann_window(4).tolist()
    [0.0, 0.5, 1.0, 0.5]
    """
    return _window("hann_window", np.hanning, window_length, periodic, options)


@document_options
def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    **options: Unpack[Options],
) -> Tensor:
    """`alpha` minus `beta` times one period of a cosine.

    >>> flow.hamming_window(3, False, 0.75, 0.25).tolist()
    [0.5, 1.0, 0.5]
    """

    def symmetric(length: int) -> HostArray:
        return alpha - beta * (1 - 2 * np.hanning(length))

    return _window("hamming_window", symmetric, window_length, periodic, options)


@document_options
def kaiser_window(
    window_length: int, periodic: bool = True, beta: float = 12.0, **options: Unpack[Options]
) -> Tensor:
    """A Kaiser window, which narrows as `beta` grows.

    >>> flow.kaiser_window(2, beta=0).tolist()
    [1.0, 1.0]
    """
    return _window("kaiser_window", lambda n: np.kaiser(n, beta), window_length, periodic, options)
