"""`max`, `min`, `argmax`, `argmin` and their relatives, and `any` and `all`."""

from __future__ import annotations

import math
from typing import cast, overload

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Result
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._layout import dtypes
from distrt._layout.rule import Rule
from distrt._layout.spec import Spec
from distrt._ops.arguments import Dims, numpy_keywords, tensor_argument
from distrt._ops.reductions.base import (
    Reduction,
    one_dim,
    reduce_partial,
    reduced_dims,
    with_gradient,
)
from distrt._ops.reductions.blockwise import Kind, Reduce, is_split_along, reduce_dims
from distrt._ops.reductions.selection import Selection, selected
from distrt._ops.reductions.sums import broadcast_reduced, total


class ArgReduce(Reduce):
    """The index of the first extreme along one whole dimension, or the flat index over all."""

    def infer(self, x: Spec) -> Result:
        return Result(self.reduced_shape(x), dtypes.int64)

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        axis = self.dims[0] if len(self.dims) == 1 else None
        return (x.argmax if self.kind == "max" else x.argmin)(axis=axis).reshape(ctx.shape)


class MatchingIndices(Reduction):
    """Each element's flat index over `dims` if it equals the extreme, or else one past the end.

    The minimum of these is the argmax or argmin over a split dimension.
    """

    def infer(self, x: Spec, extreme: Spec) -> Result:
        return Result(x.shape, dtypes.int64)

    def rule(self, x: Spec, extreme: Spec) -> Rule:
        dims = range(x.ndim)
        return Rule([dims, self.kept(x.ndim)], [dims])

    def kernel(self, ctx: KernelContext, x: Array, extreme: Array) -> Array:
        shape = ctx.outputs[0].shape
        flat = 0
        for dim in self.dims:
            flat = flat * shape[dim] + ctx.indices(dim)
        if not self.keepdim:
            extreme = ctx.xp.expand_dims(extreme, self.dims)
        # Wherever there is a NaN, it is the extreme.
        matches = (x == extreme) | (x != x)
        return ctx.xp.where(matches, flat, math.prod(shape[dim] for dim in self.dims))


def _operand(
    op: str, input: Tensor, dims: tuple[int, ...], error: type[Exception] = IndexError
) -> Tensor:
    shape = input._spec.shape
    if 0 in shape and 0 in [shape[dim] for dim in dims]:
        raise error(
            f"{op}: there is no element to choose along the dimensions {dims} of the shape {shape}."
        )
    return reduce_partial(op, input)


def _extreme(op: str, kind: Kind, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """The extreme values. Elements that tie share the gradient equally."""
    dims = reduced_dims(op, input, dim)
    x = _operand(op, input, dims, RuntimeError if op == kind else IndexError)
    out = reduce_dims(op, kind, x, dims, keepdim)

    def gradient(grad: Tensor, x: Tensor, out: Tensor) -> Tensor:
        ties = x == broadcast_reduced(out, x._spec, dims, keepdim)
        if op == kind:
            # PyTorch's max and min, unlike amax and amin, give the gradient to the NaNs.
            ties = ties | (x != x)
        share = convert(op, grad, dtypes.widened(grad.dtype)) / total(ties, dims, keepdim)
        shares = broadcast_reduced(share, x._spec, dims, keepdim)
        return shares.masked_fill(~ties, 0) if op == kind else shares * ties

    return with_gradient(op, x, out, gradient, x, out)


def _indices(
    op: str, kind: Kind, x: Tensor, dims: tuple[int, ...], keepdim: bool, values: Tensor | None
) -> Tensor:
    """Where the first extreme is. `values` are the extremes, if they are known already."""
    if not is_split_along(x, dims):
        return apply(ArgReduce, x, dims=dims, keepdim=keepdim, kind=kind)
    if values is None:
        values = reduce_dims(op, kind, x, dims, keepdim)
    candidates = apply(MatchingIndices, x, values, dims=dims, keepdim=keepdim)
    return reduce_dims(op, "min", candidates, dims, keepdim)


def _arg_extreme(op: str, kind: Kind, input: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    dims = reduced_dims(op, input, None) if dim is None else one_dim(op, input, dim)
    if input.dtype is dtypes.bool_:
        raise RuntimeError(f"{op}: the input cannot be bool. Convert it with .int().")
    return _indices(op, kind, _operand(op, input, dims), dims, keepdim, None)


def _with_indices(kind: Kind, input: Tensor, dim: int, keepdim: bool) -> Selection:
    dims = one_dim(kind, input, dim)
    x = _operand(kind, input, dims)
    values = reduce_dims(kind, kind, x, dims, keepdim)
    indices = _indices(kind, kind, x, dims, keepdim, values)
    return selected(kind, x, values, indices, dims[0] if dims else 0)


def _max_or_min(
    kind: Kind, input: Tensor, dim: int | Tensor | None, keepdim: bool, other: Tensor | None
) -> Tensor | Selection:
    if isinstance(dim, Tensor) and other is None:
        dim, other = None, dim
    if (keepdim and dim is None) or (other is not None and dim is not None):
        raise TypeError(f"{kind}: pass a tensor alone, with dim and keepdim, or with another one.")
    if other is not None:
        tensor_argument(kind, input)
        return input.maximum(other) if kind == "max" else input.minimum(other)
    if dim is None:
        return _extreme(kind, kind, input, None, keepdim=False)
    return _with_indices(kind, input, cast(int, dim), keepdim)


@overload
def max(input: Tensor, dim: Tensor | None = None, *, other: Tensor | None = None) -> Tensor: ...
@overload
def max(input: Tensor, dim: int, keepdim: bool = False) -> Selection: ...
@numpy_keywords
def max(
    input: Tensor,
    dim: int | Tensor | None = None,
    keepdim: bool = False,
    *,
    other: Tensor | None = None,
) -> Tensor | Selection:
    """The largest element; with `dim`, the `values` and `indices` along it; of two, `maximum`.

    >>> flow.tensor([[1, 7], [5, 2]]).max(1).indices.tolist()
    [1, 0]
    """
    return _max_or_min("max", input, dim, keepdim, other)


@overload
def min(input: Tensor, dim: Tensor | None = None, *, other: Tensor | None = None) -> Tensor: ...
@overload
def min(input: Tensor, dim: int, keepdim: bool = False) -> Selection: ...
@numpy_keywords
def min(
    input: Tensor,
    dim: int | Tensor | None = None,
    keepdim: bool = False,
    *,
    other: Tensor | None = None,
) -> Tensor | Selection:
    """The smallest element; with `dim`, the `values` and `indices` along it; of two, `minimum`.

    >>> flow.tensor([[1, 7], [5, 2]]).min().item()
    1
    """
    return _max_or_min("min", input, dim, keepdim, other)


@numpy_keywords
def amax(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """The largest values over `dim`, or over everything. Ties share the gradient.

    >>> flow.tensor([[1, 7], [5, 2]]).amax(0).tolist()
    [5, 7]
    """
    return _extreme("amax", "max", input, dim, keepdim)


@numpy_keywords
def amin(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """The smallest values over `dim`, or over everything. Ties share the gradient.

    >>> flow.tensor([[1, 7], [5, 2]]).amin(0).tolist()
    [1, 2]
    """
    return _extreme("amin", "min", input, dim, keepdim)


@numpy_keywords
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first largest element along `dim`, or in the flattened tensor.

    >>> flow.tensor([1, 7, 7]).argmax().item()
    1
    """
    return _arg_extreme("argmax", "max", input, dim, keepdim)


@numpy_keywords
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first smallest element along `dim`, or in the flattened tensor.

    >>> flow.tensor([7, 1, 1]).argmin().item()
    1
    """
    return _arg_extreme("argmin", "min", input, dim, keepdim)


def _truth(op: str, kind: Kind, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    dims = reduced_dims(op, input, dim)
    if isinstance(dim, list | tuple) and not dim:
        dims = ()
    result = reduce_dims(op, kind, convert(op, input, dtypes.bool_), dims, keepdim)
    return convert(op, result, dtypes.uint8) if input.dtype is dtypes.uint8 else result


@numpy_keywords
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether some element is not zero, over `dim` or over everything.

    >>> flow.tensor([0, 2]).any().item()
    True
    """
    return _truth("any", "max", input, dim, keepdim)


@numpy_keywords
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether no element is zero, over `dim` or over everything.

    >>> flow.tensor([0, 2]).all().item()
    False
    """
    return _truth("all", "min", input, dim, keepdim)


class ExtremeMethods:
    max = max
    min = min
    amax = amax
    amin = amin
    argmax = argmax
    argmin = argmin
    any = any
    all = all
