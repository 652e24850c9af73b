"""`arange`, `linspace` and `eye`. Each rank computes its shard from the global indices."""

from __future__ import annotations

import math
from typing import Unpack

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Number, Source
from distrt._core.tensor import Tensor
from distrt._layout import dtypes
from distrt._layout.spec import Spec
from distrt._ops.arguments import integers
from distrt._ops.creation.limits import check_fits, number_argument
from distrt._ops.creation.options import Options, document_options, finish, new_spec


class Arange(Source):
    def kernel(self, ctx: KernelContext, start: Number, step: Number) -> Array:
        return ctx.indices(0) * step + start


class Linspace(Source):
    """Evenly spaced values, or `base` to the power of them."""

    def kernel(self, ctx: KernelContext, start: float, end: float, base: float | None) -> Array:
        last = self.spec.numel - 1
        index, step = ctx.indices(0), (end - start) / max(last, 1)
        # Each half counts from its own end, so that both ends are exact.
        values = ctx.xp.where(2 * index <= last, start + index * step, end - (last - index) * step)
        return values if base is None else ctx.xp.power(base, values)


class Eye(Source):
    def kernel(self, ctx: KernelContext) -> Array:
        return ctx.indices(0) == ctx.indices(1)


def _numeric(op: str, spec: Spec) -> Spec:
    if spec.dtype is dtypes.bool_:
        raise RuntimeError(f"{op}: the dtype cannot be {spec.dtype}.")
    return spec


@document_options
def arange(
    start: Number | Tensor = 0,
    end: Number | Tensor | None = None,
    step: Number | Tensor = 1,
    **options: Unpack[Options],
) -> Tensor:
    """The values from `start` up to, and not including, `end`. `arange(n)` starts at 0.

    >>> flow.arange(1, 7, 2).tolist()
    [1, 3, 5]
    >>> everywhere = flow.placement.all("cpu")
    >>> flow.arange(3, placement=everywhere, sbp=flow.sbp.split(0)).tolist()
    [0, 1, 2]
    """
    given = (0, start, step) if end is None else (start, end, step)
    first, stop, stride = (number_argument("arange", "each bound and the step", v) for v in given)
    if stride == 0 or not all(map(math.isfinite, (first, stop, stride))):
        raise RuntimeError(f"arange: cannot count from {first} to {stop} in steps of {stride}.")
    if (stop - first) * stride < 0:
        raise RuntimeError(f"arange: steps of {stride} lead from {first} away from {stop}.")
    if all(isinstance(value, int) for value in (first, stop, stride)):
        count, default = int(-((first - stop) // stride)), dtypes.int64
    else:
        count, default = math.ceil((stop - first) / stride), dtypes.default_float()
    spec = _numeric("arange", new_spec("arange", (count,), default, **options))
    kind = float if spec.dtype.is_floating_point else int
    if kind is int:
        for value in (first, stride, first + max(count - 1, 0) * stride):
            check_fits("arange", value, dtypes.int64)
    return finish(apply(Arange, kind(first), kind(stride), spec=spec), options)


def _spaced(
    op: str, ends: tuple[object, object], steps: int, base: float | None, options: Options
) -> Tensor:
    start, end = (float(number_argument(op, "each end", value)) for value in ends)
    spec = _numeric(op, new_spec(op, integers(op, (steps,)), dtypes.default_float(), **options))
    return finish(apply(Linspace, start, end, base, spec=spec), options)


@document_options
def linspace(
    start: Number | Tensor, end: Number | Tensor, steps: int, **options: Unpack[Options]
) -> Tensor:
    """`steps` evenly spaced values from `start` to `end`, both included.

    >>> flow.linspace(0, 1, 3).tolist()
    [0.0, 0.5, 1.0]
    """
    return _spaced("linspace", (start, end), steps, None, options)


@document_options
def logspace(
    start: Number | Tensor,
    end: Number | Tensor,
    steps: int,
    base: float = 10.0,
    **options: Unpack[Options],
) -> Tensor:
    """`base` to the power of `linspace(start, end, steps)`.

    >>> flow.logspace(0, 2, 3).tolist()
    [1.0, 10.0, 100.0]
    """
    base = float(number_argument("logspace", "base", base))
    return _spaced("logspace", (start, end), steps, base, options)


@document_options
def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    """An `n` by `m` matrix with ones on its diagonal.

    >>> flow.eye(2).tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    shape = integers("eye", (n, n if m is None else m))
    return finish(
        apply(Eye, spec=new_spec("eye", shape, dtypes.default_float(), **options)), options
    )
