"""`zeros`, `ones`, `empty`, `full` and `fill_`: tensors whose elements all have one value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._backends.fusion.primitives import Join, Primitive
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Number, Source
from distrt._core.tensor import Tensor
from distrt._core.tensor.mutation import write
from distrt._layout import dtypes
from distrt._layout.dtypes import DType, Kind
from distrt._layout.spec import Spec
from distrt._ops.arguments import integers, tensor_argument
from distrt._ops.creation.limits import check_fits, get_default_dtype, number_argument
from distrt._ops.creation.options import (
    Options,
    document_options,
    finish,
    new_spec,
    shape_argument,
    spec_like,
)

Shape = Sequence[int]

_KINDS = {bool: Kind.BOOL, int: Kind.INTEGER, float: Kind.FLOAT}


class Full(Source):
    computes = False

    def cast(self, value: Spec) -> DType:
        return self.spec.dtype

    def kernel(self, ctx: KernelContext, value: Any) -> Array:
        if not any(value.tobytes()):
            # `zeros` is cheaper, because the system maps zeroed pages only on first use.
            return ctx.xp.zeros(ctx.shape, self.spec.dtype._numpy)
        out = ctx.xp.empty(ctx.shape, self.spec.dtype._numpy)
        out[...] = value
        return out

    def primitive(self, ctx: KernelContext, numbers: Mapping[int, Any]) -> Primitive:
        return Join([], [], float(numbers[0]))


def filled(spec: Spec, value: Number) -> Tensor:
    """A tensor of `spec` that holds `value`, which must fit its dtype."""
    return apply(Full, value, spec=spec)


def _checked(op: str, spec: Spec, value: Number | Tensor) -> Tensor:
    number = number_argument(op, "the fill value", value)
    check_fits(op, number, spec.dtype)
    return filled(spec, float(number) if spec.dtype.is_floating_point else number)


def _sized(op: str, shape: Shape, value: Number, like: Tensor | None, options: Options) -> Tensor:
    spec = new_spec(
        op, shape, dtypes.default_float() if like is None else like.dtype, like, **options
    )
    return finish(filled(spec, value), options)


@document_options
def zeros(*sizes: Any, size: Shape | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of zeros.

    >>> flow.zeros(2).tolist()
    [0.0, 0.0]
    >>> everywhere = flow.placement.all("cpu")
    >>> flow.zeros(4, 2, placement=everywhere, sbp=flow.sbp.split(0)).sbp
    (distrt.sbp.split(dim=0),)
    """
    return _sized("zeros", shape_argument("zeros", sizes, size), 0, None, options)


@document_options
def zeros_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """`zeros` with the shape, the dtype and the layout of `input`.

    >>> flow.zeros_like(flow.ones(2)).tolist()
    [0.0, 0.0]
    >>> x = flow.ones(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
    >>> flow.zeros_like(x).sbp
    (distrt.sbp.split(dim=0),)
    """
    return finish(filled(spec_like("zeros_like", input, options), 0), options, input)


@document_options
def new_zeros(
    input: Tensor, *sizes: Any, size: Shape | None = None, **options: Unpack[Options]
) -> Tensor:
    """`zeros` with the dtype and the layout of `input`.

    >>> flow.ones(3).new_zeros(2).tolist()
    [0.0, 0.0]
    """
    return _sized("new_zeros", shape_argument("new_zeros", sizes, size), 0, input, options)


@document_options
def ones(*sizes: Any, size: Shape | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of ones.

    >>> flow.ones(2).tolist()
    [1.0, 1.0]
    >>> everywhere = flow.placement.all("cpu")
    >>> flow.ones(2, placement=everywhere, sbp=flow.sbp.broadcast).is_global
    True
    """
    return _sized("ones", shape_argument("ones", sizes, size), 1, None, options)


@document_options
def ones_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """`ones` with the shape, the dtype and the layout of `input`.

    >>> flow.ones_like(flow.ones(2)).tolist()
    [1.0, 1.0]
    """
    return finish(filled(spec_like("ones_like", input, options), 1), options, input)


@document_options
def new_ones(
    input: Tensor, *sizes: Any, size: Shape | None = None, **options: Unpack[Options]
) -> Tensor:
    """`ones` with the dtype and the layout of `input`.

    >>> flow.ones(3).new_ones(2).tolist()
    [1.0, 1.0]
    """
    return _sized("new_ones", shape_argument("new_ones", sizes, size), 1, input, options)


@document_options
def empty(*sizes: Any, size: Shape | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor that is yet to be written. It starts as zeros, so that its replicas agree.

    >>> flow.empty(2).shape
    distrt.Size([2])
    """
    return _sized("empty", shape_argument("empty", sizes, size), 0, None, options)


@document_options
def empty_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """`empty` with the shape, the dtype and the layout of `input`.

    >>> flow.empty_like(flow.ones(2)).shape
    distrt.Size([2])
    """
    return finish(filled(spec_like("empty_like", input, options), 0), options, input)


@document_options
def new_empty(
    input: Tensor, *sizes: Any, size: Shape | None = None, **options: Unpack[Options]
) -> Tensor:
    """`empty` with the dtype and the layout of `input`.

    >>> flow.ones(3).new_empty(2).shape
    distrt.Size([2])
    """
    return _sized("new_empty", shape_argument("new_empty", sizes, size), 0, input, options)


@document_options
def full(size: Shape, fill_value: Number | Tensor, **options: Unpack[Options]) -> Tensor:
    """A tensor that holds `fill_value` everywhere. The dtype defaults to the value's.

    >>> flow.full((2,), 7).tolist()
    [7, 7]
    """
    value = number_argument("full", "the fill value", fill_value)
    dtype = dtypes.DEFAULTS[_KINDS[type(value)]]
    spec = new_spec("full", integers("full", (size,)), dtype, **options)
    return finish(_checked("full", spec, value), options)


@document_options
def scalar_tensor(s: Number | Tensor, **options: Unpack[Options]) -> Tensor:
    """A tensor with no dimensions, whose dtype is by default floating point whatever `s` is.

    >>> flow.scalar_tensor(2).item()
    2.0
    """
    return full((), s, **(options | {"dtype": options.get("dtype") or get_default_dtype()}))


@document_options
def full_like(input: Tensor, fill_value: Number | Tensor, **options: Unpack[Options]) -> Tensor:
    """`full` with the shape, the dtype and the layout of `input`.

    >>> flow.full_like(flow.ones(2), 7).tolist()
    [7.0, 7.0]
    """
    spec = spec_like("full_like", input, options)
    return finish(_checked("full_like", spec, fill_value), options, input)


@document_options
def new_full(
    input: Tensor, size: Shape, fill_value: Number | Tensor, **options: Unpack[Options]
) -> Tensor:
    """`full` with the dtype and the layout of `input`.

    >>> flow.ones(3).new_full((2,), 7).tolist()
    [7.0, 7.0]
    """
    spec = new_spec("new_full", integers("new_full", (size,)), input.dtype, input, **options)
    return finish(_checked("new_full", spec, fill_value), options)


def fill_(input: Tensor, value: Number | Tensor) -> Tensor:
    """Write a number, or a tensor that has no dimensions, into every element.

    >>> flow.ones(2).fill_(7).tolist()
    [7.0, 7.0]
    """
    tensor_argument("fill_", input)
    if not isinstance(value, Tensor):
        return write("fill_", input, _checked("fill_", input._spec.contiguous(), value))
    if value.ndim:
        raise RuntimeError(
            f"fill_: the value must have no dimensions, but its shape is {value._spec.shape}. "
            "Use copy_."
        )
    return write("fill_", input, value.expand(input._spec.shape))


def zero_(input: Tensor) -> Tensor:
    """Write zero into every element.

    >>> flow.ones(2).zero_().tolist()
    [0.0, 0.0]
    """
    return write("zero_", tensor_argument("zero_", input), filled(input._spec.contiguous(), 0))


class FillMethods:
    new_zeros = new_zeros
    new_ones = new_ones
    new_empty = new_empty
    new_full = new_full
    fill_ = fill_
    zero_ = zero_
