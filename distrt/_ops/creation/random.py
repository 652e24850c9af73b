"""Random tensors. Their values depend on the seed and the draw number, never on the layout."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, Unpack

from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Number, Source
from distrt._core.random import Draw, Generator
from distrt._core.tensor import Tensor
from distrt._core.tensor.mutation import write
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.spec import Spec
from distrt._ops.arguments import integers
from distrt._ops.creation.distributions import Exponential, Normal, Randint, Randperm, Uniform
from distrt._ops.creation.limits import check_fits, extremes, finfo, number_argument
from distrt._ops.creation.options import (
    Options,
    document_options,
    finish,
    new_spec,
    shape_argument,
    spec_like,
)

Shape = Sequence[int]


def drawn(
    op: str, source: type[Source], spec: Spec, generator: Generator | None, *parameters: Number
) -> Tensor:
    """A new random tensor of `spec`."""
    with Draw(op, generator, spec.layout) as draw:
        return draw.mark(apply(source, *draw.key, *parameters, spec=spec))


def redrawn(
    op: str, source: type[Source], target: Tensor, generator: Generator | None, *parameters: Number
) -> Tensor:
    """`target`, with random values written into it."""
    spec = target._spec.contiguous()
    with Draw(op, generator, spec.layout) as draw:
        return write(op, target, draw.mark(apply(source, *draw.key, *parameters, spec=spec)))


def floating(op: str, spec: Spec) -> Spec:
    if not spec.dtype.is_floating_point:
        raise NotImplementedError(
            f"{op}: the dtype must be a floating point one, not {spec.dtype}."
        )
    return spec


def normal_parameters(op: str, mean: object, std: object) -> tuple[float, float]:
    deviation = float(number_argument(op, "std", std))
    if not deviation >= 0:
        raise RuntimeError(f"{op}: std must not be negative, but it is {deviation}.")
    return float(number_argument(op, "mean", mean)), deviation


@functools.cache
def _exact_integers(dtype: DType) -> range:
    """The range in which `dtype` represents every integer exactly."""
    if dtype.is_floating_point:
        limit = int(2 / finfo(dtype).eps)
        return range(-limit, limit + 1)
    least, greatest = extremes(dtype)
    return range(int(least), int(greatest) + 1)


def _integer_bounds(op: str, dtype: DType, *bounds: object) -> tuple[int, int]:
    low, high = integers(op, bounds)
    if low >= high:
        raise RuntimeError(f"{op}: the lower bound {low} must be less than the upper one, {high}.")
    exact = _exact_integers(dtype)
    if low < exact.start or high > exact.stop:
        raise RuntimeError(
            f"{op}: {dtype} holds every integer only from {exact.start} to {exact.stop - 1}, "
            f"not from {low} to {high - 1}."
        )
    return low, high


@document_options
def rand(
    *sizes: Any,
    size: Shape | None = None,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Uniform random numbers from 0 up to, and not including, 1.

    >>> flow.rand(2, 3).shape
    distrt.Size([2, 3])
    """
    spec = new_spec("rand", shape_argument("rand", sizes, size), dtypes.default_float(), **options)
    return finish(drawn("rand", Uniform, floating("rand", spec), generator, 0.0, 1.0), options)


@document_options
def rand_like(
    input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """`rand` with the shape, the dtype and the layout of `input`.

    >>> flow.rand_like(flow.ones(2)).shape
    distrt.Size([2])
    """
    spec = floating("rand_like", spec_like("rand_like", input, options))
    return finish(drawn("rand_like", Uniform, spec, generator, 0.0, 1.0), options, input)


@document_options
def randn(
    *sizes: Any,
    size: Shape | None = None,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Normal random numbers with mean 0 and standard deviation 1.

    >>> flow.randn(2, 3).shape
    distrt.Size([2, 3])
    >>> everywhere = flow.placement.all("cpu")
    >>> flow.randn(4, 2, placement=everywhere, sbp=flow.sbp.split(0)).shape
    distrt.Size([4, 2])
    """
    spec = new_spec(
        "randn", shape_argument("randn", sizes, size), dtypes.default_float(), **options
    )
    return finish(drawn("randn", Normal, floating("randn", spec), generator, 0.0, 1.0), options)


@document_options
def randn_like(
    input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """`randn` with the shape, the dtype and the layout of `input`.

    >>> flow.randn_like(flow.ones(2)).shape
    distrt.Size([2])
    """
    spec = floating("randn_like", spec_like("randn_like", input, options))
    return finish(drawn("randn_like", Normal, spec, generator, 0.0, 1.0), options, input)


@document_options
def randint(
    low: int = 0,
    high: int | Shape | None = None,
    size: Shape | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Random integers from `low` up to, and not including, `high`. `low` may be left out.

    >>> flow.randint(1, (3,)).tolist()
    [0, 0, 0]
    """
    if size is None and isinstance(high, list | tuple):
        high, size = None, high
    if size is None:
        raise TypeError("randint: the size is missing. Call it as randint(low, high, (2, 3)).")
    spec = new_spec("randint", integers("randint", (size,)), dtypes.int64, **options)
    bounds = _integer_bounds("randint", spec.dtype, *((0, low) if high is None else (low, high)))
    return finish(drawn("randint", Randint, spec, generator, *bounds), options)


@document_options
def randint_like(
    input: Tensor,
    low: int = 0,
    high: int | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`randint` with the shape, the dtype and the layout of `input`.

    >>> flow.randint_like(flow.ones(2), 3, 4).tolist()
    [3.0, 3.0]
    """
    op = "randint_like"
    spec = spec_like(op, input, options)
    bounds = _integer_bounds(op, spec.dtype, *((0, low) if high is None else (low, high)))
    return finish(drawn(op, Randint, spec, generator, *bounds), options, input)


@document_options
def randperm(n: int, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """The integers from 0 to `n - 1` in a random order.

    >>> sorted(flow.randperm(3).tolist())
    [0, 1, 2]
    """
    spec = new_spec("randperm", integers("randperm", (n,)), dtypes.int64, **options)
    _integer_bounds("randperm", spec.dtype, 0, max(spec.numel, 1))
    return finish(drawn("randperm", Randperm, spec, generator), options)


def uniform_(
    input: Tensor, a: float = 0, to: float = 1, *, generator: Generator | None = None
) -> Tensor:
    """Fill with uniform random numbers from `a` up to, and not including, `to`.

    >>> flow.empty(2).uniform_(3, 3).tolist()
    [3.0, 3.0]
    """
    dtype = floating("uniform_", input._spec).dtype
    low, high = (float(number_argument("uniform_", "each bound", bound)) for bound in (a, to))
    if not 0 <= high - low < math.inf:
        raise RuntimeError(f"uniform_: the bounds {low} and {high} must be finite and in order.")
    check_fits("uniform_", low, dtype)
    check_fits("uniform_", high, dtype)
    return redrawn("uniform_", Uniform, input, generator, low, high)


def normal_(
    input: Tensor, mean: float = 0, std: float = 1, *, generator: Generator | None = None
) -> Tensor:
    """Fill with normal random numbers.

    >>> flow.empty(2).normal_(3, 0).tolist()
    [3.0, 3.0]
    """
    floating("normal_", input._spec)
    return redrawn("normal_", Normal, input, generator, *normal_parameters("normal_", mean, std))


def exponential_(input: Tensor, lambd: float = 1, *, generator: Generator | None = None) -> Tensor:
    """Fill with exponential random numbers whose mean is `1 / lambd`.

    >>> flow.empty(()).exponential_().item() > 0
    True
    """
    floating("exponential_", input._spec)
    rate = float(number_argument("exponential_", "lambd", lambd))
    if not rate > 0:
        raise RuntimeError(f"exponential_: lambd must be positive, but it is {rate}.")
    return redrawn("exponential_", Exponential, input, generator, rate)


def random_(
    input: Tensor,
    a: int | None = None,
    to: int | EllipsisType | None = ...,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Fill with random integers: `random_(to)` from 0 and below `to`, `random_(a, to)` from `a`.

    An upper bound that is absent or None is where the dtype stops holding every integer.

    >>> flow.empty(2).random_(3, 4).tolist()
    [3.0, 3.0]
    """
    low, high = (0, a) if to is ... else (a or 0, to)
    if high is None:
        high = _exact_integers(input.dtype).stop
    bounds = _integer_bounds("random_", input.dtype, low, high)
    return redrawn("random_", Randint, input, generator, *bounds)


class RandomMethods:
    uniform_ = uniform_
    normal_ = normal_
    exponential_ = exponential_
    random_ = random_
