"""Norms and `logsumexp`, composed of sums and extremes."""

from __future__ import annotations

import math

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Autocast
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import autocast_as, convert
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.spec import common_dtype
from distrt._ops.arguments import (
    Dims,
    broadcast_shape,
    normalize_dims,
    numpy_keywords,
    tensor_argument,
)
from distrt._ops.elementwise.base import Pointwise
from distrt._ops.reductions.base import in_dtype, reduce_partial, reduced_dims, require_floats
from distrt._ops.reductions.blockwise import reduce_dims
from distrt._ops.reductions.extremes import amax, amin
from distrt._ops.reductions.sums import broadcast_reduced, total


class AbsPower(Pointwise):
    """`abs(x) ** exponent`, whose gradient at 0 is taken to be 0 even where it is infinite."""

    exponent: float

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        return ctx.xp.abs(x) ** self.exponent

    def grad_x(self, grad: Tensor, x: Tensor) -> Tensor:
        is_zero = x == 0
        slope = abs_power(x.masked_fill(is_zero, 1), self.exponent - 1) * x.sign()
        return (grad * slope * self.exponent).masked_fill(is_zero, 0)


def abs_power(x: Tensor, exponent: float) -> Tensor:
    return apply(AbsPower, x, exponent=float(exponent))


def _vector_norm(
    op: str, input: Tensor, p: float | str, dims: tuple[int, ...], keepdim: bool
) -> Tensor:
    """The norm, in float32 if `input` is half precision."""
    require_floats(op, input)
    if isinstance(p, str) or dtypes.kind_of_number(type(p)) is None:
        raise RuntimeError(f'{op}: p must be a number or "fro", not {p!r}.')
    if p < 0 or p == math.inf:
        shape = input._spec.shape
        if 0 in [shape[dim] for dim in dims]:
            raise RuntimeError(
                f"{op}: the norm with p={p} needs an element, but the shape {shape} has none along "
                f"the dimensions {dims}."
            )
    x = reduce_partial(op, input, dtypes.widened(input.dtype))
    if p == 2:
        return abs_power(total(x * x, dims, keepdim), 0.5)
    if math.isinf(p):
        return (amax if p > 0 else amin)(x.abs(), dims, keepdim)
    if p == 1:
        return total(x.abs(), dims, keepdim)
    if p == 0:
        # Counting with `sign` gives the result a gradient, which is zero. NaN counts as nonzero.
        return total(x.sign().abs().masked_fill(x != x, 1), dims, keepdim)
    return abs_power(total(abs_power(x, p), dims, keepdim), 1 / p)


@numpy_keywords
@autocast_as(Autocast.FLOAT32)
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The vector `p`-norm over `dim`, or over everything. "fro" is 2.

    >>> flow.tensor([3.0, -4.0]).norm().item()
    5.0
    """
    dims = reduced_dims("norm", input, dim)
    if p == "nuc":
        raise NotImplementedError('norm: p="nuc" is not supported. Use a number or "fro".')
    input = in_dtype("norm", input, dtype)
    order = 2 if p is None or p == "fro" else p
    return convert("norm", _vector_norm("norm", input, order, dims, keepdim), input.dtype)


@autocast_as(Autocast.FLOAT32)
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The `p`-norm of `input - other`.

    >>> flow.dist(flow.tensor([4.0, 5.0]), flow.ones(2)).item()
    5.0
    """
    return norm(tensor_argument("dist", input) - tensor_argument("dist", other, "other"), p)


@autocast_as(Autocast.FLOAT32)
def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """The `p`-norm of `x1 - x2 + eps` along the last dimension.

    >>> flow.pairwise_distance(flow.tensor([[4.0, 5.0]]), flow.ones(1, 2), eps=0).tolist()
    [5.0]
    """
    op = "pairwise_distance"
    broadcast_shape(op, tensor_argument(op, x1, "x1").shape, tensor_argument(op, x2, "x2").shape)
    return norm(x1 - x2 + eps, p, -1, keepdim)


#: By `compute_mode`, the most rows for which `cdist` subtracts. Beyond it, it uses a matmul.
_MOST_DIFFERENCES = {
    "use_mm_for_euclid_dist_if_necessary": 25,
    "use_mm_for_euclid_dist": -1,
    "donot_use_mm_for_euclid_dist": math.inf,
}


@autocast_as(Autocast.FLOAT32)
def cdist(
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> Tensor:
    """The `p`-norm distance from each row of `x1` to each row of `x2`.

    >>> flow.cdist(flow.zeros(1, 2), flow.tensor([[3.0, 4.0], [0.0, 1.0]])).tolist()
    [[5.0, 1.0]]
    """
    op = "cdist"
    a, b = tensor_argument(op, x1, "x1")._spec.shape, tensor_argument(op, x2, "x2")._spec.shape
    if min(len(a), len(b)) < 2 or a[-1] != b[-1] or p < 0:
        raise RuntimeError(
            f"{op}: expected matrices with equally long rows, and p of at least 0, but got the "
            f"shapes {a} and {b}, and p={p}."
        )
    if compute_mode not in _MOST_DIFFERENCES:
        raise ValueError(f"{op}: {compute_mode!r} is not one of {list(_MOST_DIFFERENCES)}.")
    require_floats(op, x1)
    require_floats(op, x2)
    if p != 2 or max(a[-2], b[-2]) <= _MOST_DIFFERENCES[compute_mode]:
        return norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)
    squares = x1.square().sum(-1).unsqueeze(-1) + x2.square().sum(-1).unsqueeze(-2)
    return abs_power((squares - 2 * (x1 @ x2.mT)).clamp(min=0), 0.5)


@autocast_as(Autocast.FLOAT32)
def normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Tensor:
    """`input` divided by its `p`-norm along `dim`, or by `eps` if that is larger.

    >>> flow.nn.functional.normalize(flow.tensor([[0.0, -4.0]])).tolist()
    [[0.0, -1.0]]
    """
    dims = reduced_dims("normalize", input, dim)
    require_floats("normalize", input)
    x = reduce_partial("normalize", input, dtypes.widened(input.dtype))
    lengths = _vector_norm("normalize", x, p, dims, keepdim=True)
    return convert("normalize", x / lengths.clamp(min=eps), input.dtype)


@autocast_as(Autocast.FLOAT32)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`, whose lengths count as at least `eps`.

    >>> flow.cosine_similarity(flow.tensor([[2.0, 0.0]]), flow.tensor([[-3.0, 0.0]])).tolist()
    [-1.0]
    """
    op = "cosine_similarity"
    shape = broadcast_shape(
        op, tensor_argument(op, x1, "x1").shape, tensor_argument(op, x2, "x2").shape
    )
    dims = normalize_dims(op, dim, len(shape))
    dtype = common_dtype([x1._spec, x2._spec])
    require_floats(op, x1 if x1.dtype is dtype else x2)

    def direction(x: Tensor) -> Tensor:
        x = reduce_partial(op, x, dtypes.widened(dtype))
        # Expand only `dim` to the broadcast shape, so that many-to-many comparisons stay small.
        own = (1,) * (len(shape) - x.ndim) + x._spec.shape
        wanted = tuple(shape[at] if at in dims else size for at, size in enumerate(own))
        if wanted != x._spec.shape:
            x = x.expand(wanted)
        return x / _vector_norm(op, x, 2, dims, keepdim=True).clamp(min=eps)

    return convert(op, total(direction(x1) * direction(x2), dims, keepdim=False), dtype)


@numpy_keywords
@autocast_as(Autocast.FLOAT32)
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(input)))` over `dim`, without overflow.

    >>> flow.tensor([1000.0, -1000.0]).logsumexp(0).item()
    1000.0
    """
    op = "logsumexp"
    dims = reduced_dims(op, input, dim)
    dtype = input.dtype if input.dtype.is_floating_point else dtypes.default_float()
    x = reduce_partial(op, input, dtypes.widened(dtype))
    peak = reduce_dims(op, "max", x, dims, keepdim)
    peak = peak.masked_fill(peak.abs() == math.inf, 0)
    shifted = x - (peak if keepdim else broadcast_reduced(peak, x._spec, dims, keepdim))
    return convert(op, total(shifted.exp(), dims, keepdim).log() + peak, dtype)


class NormMethods:
    norm = norm
    dist = dist
    logsumexp = logsumexp
