"""Initial values for parameters.

Each function fills a tensor in place, outside autograd, and returns it. A global tensor's fan-in
and fan-out come from its global shape, and the same seed gives it the same values in every layout.
"""

from __future__ import annotations

import math
from typing import TypeVar

import numpy as np

from distrt._core.random import Generator
from distrt._core.state import override
from distrt._core.tensor import Tensor, host
from distrt._core.tensor.mutation import write
from distrt._layout import dtypes
from distrt._layout.world import world

__all__ = [
    "calculate_gain",
    "constant_",
    "dirac_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_T = TypeVar("_T", bound=Tensor)

_GAINS = {
    "linear": 1.0,
    **{f"conv{kind}{n}d": 1.0 for kind in ("", "_transpose") for n in (1, 2, 3)},
    "sigmoid": 1.0,
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
}


def _unrecorded() -> override:
    return override(grad_enabled=False, autocast=())


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the weights that makes up for `nonlinearity`. `param` is a leaky slope.

    >>> flow.nn.init.calculate_gain("leaky_relu", 1.0)
    1.0
    """
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        known = ", ".join([*_GAINS, "leaky_relu"])
        raise ValueError(f"calculate_gain: {nonlinearity!r} is not one of {known}.")
    return _GAINS[nonlinearity]


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """Private in PyTorch too, but many models call it, so the name must stay."""
    if tensor.ndim < 2:
        raise ValueError(
            f"Fan in and fan out need at least 2 dimensions, but the shape is {tensor._spec.shape}."
        )
    outputs, inputs, *kernel = tensor.shape
    return inputs * math.prod(kernel), outputs * math.prod(kernel)


def constant_(tensor: _T, val: float) -> _T:
    """Fill with `val`.

    >>> flow.nn.init.constant_(flow.zeros(2), 3).tolist()
    [3.0, 3.0]
    """
    with _unrecorded():
        tensor.fill_(val)
    return tensor


def zeros_(tensor: _T) -> _T:
    """Fill with 0.

    >>> flow.nn.init.zeros_(flow.ones(2)).tolist()
    [0.0, 0.0]
    """
    return constant_(tensor, 0)


def ones_(tensor: _T) -> _T:
    """Fill with 1.

    >>> flow.nn.init.ones_(flow.zeros(2)).tolist()
    [1.0, 1.0]
    """
    return constant_(tensor, 1)


def uniform_(tensor: _T, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> _T:
    """Draw uniformly from `a` to `b`.

    >>> bool((flow.nn.init.uniform_(flow.zeros(9), 2, 3) >= 2).all())
    True
    """
    with _unrecorded():
        tensor.uniform_(a, b, generator=generator)
    return tensor


def normal_(
    tensor: _T, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> _T:
    """Draw from a normal distribution.

    >>> flow.nn.init.normal_(flow.zeros(2), mean=5, std=0).tolist()
    [5.0, 5.0]
    """
    with _unrecorded():
        tensor.normal_(mean, std, generator=generator)
    return tensor


def trunc_normal_(
    tensor: _T,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> _T:
    """Draw from the part of a normal distribution that lies between `a` and `b`.

    >>> bool((flow.nn.init.trunc_normal_(flow.zeros(9), a=1, b=2) >= 1).all())
    True
    """
    if std <= 0 or a > b:
        raise ValueError(f"trunc_normal_: needs std > 0 and a <= b, not std={std}, a={a}, b={b}.")
    width = std * math.sqrt(2)
    with _unrecorded():
        # The distribution function is inverted in float64, where its tails are still resolved.
        levels = _scratch(tensor, dtypes.float64)
        uniform_(levels, math.erf((a - mean) / width), math.erf((b - mean) / width), generator)
        write("trunc_normal_", tensor, (levels.erfinv() * width + mean).clamp(a, b))
    return tensor


def _scratch(tensor: Tensor, dtype: dtypes.DType) -> Tensor:
    layout = tensor._spec.layout
    return tensor.new_zeros(tensor.shape, dtype=dtype, sbp=layout.reduced().sbp or None)


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_calculate_fan_in_and_fan_out(tensor)), 1))


def xavier_uniform_(tensor: _T, gain: float = 1.0, generator: Generator | None = None) -> _T:
    """Draw uniformly, with a variance of `gain**2 * 2 / (fan_in + fan_out)`.

    >>> bool(flow.nn.init.xavier_uniform_(flow.zeros(2, 4)).abs().max() <= 1)
    True
    """
    bound = math.sqrt(3) * _xavier_std(tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: _T, gain: float = 1.0, generator: Generator | None = None) -> _T:
    """Draw normally, with a variance of `gain**2 * 2 / (fan_in + fan_out)`.

    >>> round(flow.nn.init.xavier_normal_(flow.zeros(100, 100)).std().item(), 1)
    0.1
    """
    return normal_(tensor, 0.0, _xavier_std(tensor, gain), generator)


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    fans = dict(zip(("fan_in", "fan_out"), _calculate_fan_in_and_fan_out(tensor), strict=True))
    if mode not in fans:
        raise ValueError(f'mode must be "fan_in" or "fan_out", not {mode!r}.')
    return calculate_gain(nonlinearity, a) / math.sqrt(max(fans[mode], 1))


def kaiming_uniform_(
    tensor: _T,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> _T:
    """Draw uniformly, with a variance of `gain**2 / fan`. `a` is the leaky slope.

    >>> bool(flow.nn.init.kaiming_uniform_(flow.zeros(2, 6)).abs().max() <= 1)
    True
    """
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: _T,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> _T:
    """Draw normally, with a variance of `gain**2 / fan`. `a` is the leaky slope.

    >>> round(flow.nn.init.kaiming_normal_(flow.zeros(50, 200)).std().item(), 1)
    0.1
    """
    return normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def _fill_from(op: str, tensor: _T, whole: host.HostArray, lineage: int = 0) -> _T:
    with _unrecorded():
        write(op, tensor, host.from_whole(whole, tensor._spec.layout, lineage))
    return tensor


def orthogonal_(tensor: _T, gain: float = 1, generator: Generator | None = None) -> _T:
    """Make the rows, or the columns if there are fewer, orthogonal and of length `gain`.

    Dimensions after the first count as one. Every rank holds the whole matrix for a moment.

    >>> w = flow.nn.init.orthogonal_(flow.zeros(2, 3))
    >>> np.allclose((w @ w.T).numpy(), np.eye(2), atol=1e-6)
    True
    """
    fan_in, _ = _calculate_fan_in_and_fan_out(tensor)
    drawn = normal_(_scratch(tensor, dtypes.float64), generator=generator)
    if world.is_fake:
        return tensor
    matrix = host.whole_value("orthogonal_", drawn).reshape(tensor.shape[0], fan_in)
    is_wide = tensor.shape[0] < fan_in
    q, r = np.linalg.qr(matrix.T if is_wide else matrix)
    # Without the signs of r, the matrices would not all be equally likely.
    q *= gain * np.sign(np.diagonal(r))
    whole = (q.T if is_wide else q).reshape(tensor.shape)
    return _fill_from("orthogonal_", tensor, whole, drawn._lineage)


def eye_(tensor: _T) -> _T:
    """Fill a matrix with the identity.

    >>> flow.nn.init.eye_(flow.zeros(2, 3)).tolist()
    [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]
    """
    if tensor.ndim != 2:
        raise ValueError(f"eye_: needs a matrix, but the shape is {tensor._spec.shape}.")
    return _fill_from("eye_", tensor, np.eye(tensor.shape[0], tensor.shape[1], dtype=np.uint8))


def dirac_(tensor: _T, groups: int = 1) -> _T:
    """Make a convolution's weight pass on as many input channels unchanged as it can.

    >>> flow.nn.init.dirac_(flow.ones(1, 1, 3)).tolist()
    [[[0.0, 1.0, 0.0]]]
    """
    shape = tensor._spec.shape
    if not 3 <= len(shape) <= 5 or groups < 1 or shape[0] % groups:
        raise ValueError(
            f"dirac_: needs 3 to 5 dimensions, the first a multiple of groups={groups}, but the "
            f"shape is {shape}."
        )
    whole = np.zeros(shape, np.uint8)
    centre = np.ravel_multi_index([size // 2 for size in shape[2:]], shape[2:])
    whole.reshape(*shape[:2], -1)[..., centre] = np.tile(
        np.eye(shape[0] // groups, shape[1]), (groups, 1)
    )
    return _fill_from("dirac_", tensor, whole)
