"""Views that reorder, add or drop dimensions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._backends.fusion import primitives
from distrt._backends.fusion.primitives import Primitive
from distrt._core.autograd.tape import Leaf
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Result, ViewOp
from distrt._core.distributed import zero
from distrt._core.state import override, state
from distrt._core.tensor import Tensor, become, storage_of
from distrt._core.tensor.views import refresh
from distrt._layout.rule import FIRST, Rule
from distrt._layout.spec import Spec
from distrt._ops.arguments import (
    Dims,
    integers,
    normalize_dim,
    normalize_dims,
    numpy_keywords,
    tensor_argument,
)

Arguments = ParamSpec("Arguments")


class Permute(ViewOp):
    #: For each dimension of the result, the operand's dimension, or None for a new one of size 1.
    #: Dimensions that are left out must have size 1.
    dims: tuple[int | None, ...]

    def infer(self, x: Spec) -> Result:
        shape = [1 if dim is None else x.shape[dim] for dim in self.dims]
        steps = tuple(1 if dim is None else x.strides[dim] for dim in self.dims)
        return Result(shape, x.dtype, steps, is_view=True)

    def rule(self, x: Spec) -> Rule:
        kept = [dim if dim in self.dims else None for dim in range(x.ndim)]
        return Rule([kept], [self.dims], linear=FIRST)

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        if len(self.dims) == x.ndim and None not in self.dims:
            return x.transpose(self.dims)
        kept = [dim for dim in self.dims if dim is not None]
        if kept != sorted(kept):
            x = x.transpose(kept + [dim for dim in range(x.ndim) if dim not in kept])
        return x.reshape(ctx.shape)

    def _undone(self, view: Tensor, ndim: int) -> Tensor:
        back = [self.dims.index(dim) if dim in self.dims else None for dim in range(ndim)]
        return apply(Permute, view, dims=tuple(back))

    def primitive(self, ctx: KernelContext, numbers: Mapping[int, Any]) -> Primitive:
        own = range(len(ctx.shape_of(0)))
        dims = [self.dims.index(dim) if dim in self.dims else None for dim in own]
        return primitives.View(primitives.index_map(len(self.dims), dims))

    def grad_x(self, grad: Tensor, specs: Sequence[Spec]) -> Tensor:
        return self._undone(grad, specs[0].ndim)

    def put_back(self, parent: Tensor, view: Tensor) -> Tensor:
        return self._undone(view, parent.ndim)


def permute(input: Tensor, *order: Any, dims: Sequence[int] | None = None) -> Tensor:
    """A view with the dimensions in the given order.

    >>> flow.ones(2, 3, 4).permute(2, 0, 1).shape
    distrt.Size([4, 2, 3])
    """
    given = integers("permute", order if dims is None else (*order, dims))
    return apply(Permute, input, dims=_order(given, tensor_argument("permute", input).ndim))


@functools.lru_cache(maxsize=1024)
def _order(dims: tuple[int, ...], ndim: int) -> tuple[int, ...]:
    order = tuple(normalize_dim("permute", dim, ndim) for dim in dims)
    if sorted(order) != list(range(ndim)):
        raise RuntimeError(f"permute: {dims} does not name each of {ndim} dimensions once.")
    return order


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """A view with two dimensions swapped.

    >>> flow.ones(2, 3, 4).transpose(0, -1).shape
    distrt.Size([4, 3, 2])
    """
    ndim = tensor_argument("transpose", input)._spec.ndim
    first, second = normalize_dim("transpose", dim0, ndim), normalize_dim("transpose", dim1, ndim)
    dims = list(range(ndim))
    if ndim:
        dims[first], dims[second] = second, first
    return apply(Permute, input, dims=tuple(dims))


def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """`transpose`, under NumPy's name.

    >>> flow.ones(2, 3).swapaxes(0, 1).shape
    distrt.Size([3, 2])
    """
    return transpose(input, axis0, axis1)


def t(input: Tensor) -> Tensor:
    """The transpose of a matrix, as a view. A vector or a scalar stays as it is.

    >>> flow.ones(2, 3).t().shape
    distrt.Size([3, 2])
    """
    if tensor_argument("t", input).ndim > 2:
        raise RuntimeError(
            f"t: the shape {input._spec.shape} has more than 2 dimensions. Use transpose."
        )
    return _reversed(input)


def _reversed(input: Tensor) -> Tensor:
    """A view with the dimensions in reverse order."""
    return apply(Permute, input, dims=tuple(range(input._spec.ndim - 1, -1, -1)))


def _matrices_transposed(input: Tensor) -> Tensor:
    """A view with the last two dimensions swapped."""
    if input.ndim == 1:
        raise RuntimeError(f"mT: the shape {input._spec.shape} is not that of matrices.")
    return transpose(input, -2, -1) if input.ndim else _reversed(input)


def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """A view with the dimensions `source` at `destination`, and the rest in their order.

    >>> flow.ones(2, 3, 4).movedim(0, -1).shape
    distrt.Size([3, 4, 2])
    """
    ndim = tensor_argument("movedim", input).ndim
    sources, places = (
        [normalize_dim("movedim", dim, ndim) for dim in integers("movedim", [dims])]
        for dims in (source, destination)
    )
    if not len(sources) == len(set(sources)) == len(places) == len(set(places)):
        raise RuntimeError(
            f"movedim: source {source} and destination {destination} must name the same number of "
            "dimensions, each once."
        )
    moved = dict(zip(places, sources, strict=True))
    rest = (dim for dim in range(ndim) if dim not in sources)
    dims = [moved[place] if place in moved else next(rest) for place in range(ndim)]
    return apply(Permute, input, dims=tuple(dims))


@numpy_keywords
def squeeze(input: Tensor, dim: Dims = None, *more: int) -> Tensor:
    """A view without the dimensions of size 1, or without those of them that are named.

    >>> flow.ones(1, 3, 1).squeeze(0).shape
    distrt.Size([3, 1])
    """
    shape = tensor_argument("squeeze", input)._spec.shape
    if more:
        dim = integers("squeeze", (dim, *more))
    is_empty = isinstance(dim, list | tuple) and not dim
    named = () if is_empty else normalize_dims("squeeze", dim, len(shape))
    kept = [each for each, size in enumerate(shape) if size != 1 or each not in named]
    return apply(Permute, input, dims=tuple(kept))


@numpy_keywords
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """A view with a new dimension of size 1 at `dim`.

    >>> flow.ones(3).unsqueeze(0).shape
    distrt.Size([1, 3])
    """
    ndim = tensor_argument("unsqueeze", input)._spec.ndim
    dim = normalize_dim("unsqueeze", dim, ndim + 1)
    return apply(Permute, input, dims=(*range(dim), None, *range(dim, ndim)))


def _in_place(
    function: Callable[Concatenate[Tensor, Arguments], Tensor],
) -> Callable[Concatenate[Tensor, Arguments], Tensor]:
    """Make the in-place form of a view function, such as `squeeze_` from `squeeze`."""
    name = f"{function.__name__}_"

    def run(target: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        leaf = refresh(target)._node if isinstance(target._node, Leaf) else None
        if leaf is not None and state.grad_enabled:
            raise RuntimeError(
                f"{name}: a leaf tensor that requires grad is being used in an in-place "
                "operation. Call it inside flow.no_grad()."
            )
        former = become(object.__new__(Tensor), refresh(target))
        with override(grad_enabled=leaf is None):
            become(target, function(former, *args, **kwargs))
        if leaf is not None:
            target._node = target._leaf = former._leaf
            former._node = former._leaf = None
            zero.set_partition(target, None)
        # Bump the version, because an op that saved the tensor would now find another shape.
        storage_of(target).version += 1
        return target

    run.__name__ = run.__qualname__ = name
    run.__doc__ = f"The in-place form of `{function.__name__}`."
    return run


class AxisMethods:
    permute = permute
    transpose = swapdims = transpose
    swapaxes = swapaxes
    movedim = moveaxis = movedim
    t = t
    squeeze = squeeze
    unsqueeze = unsqueeze
    transpose_ = _in_place(transpose)
    t_ = _in_place(t)
    squeeze_ = _in_place(squeeze)
    unsqueeze_ = _in_place(unsqueeze)
    T = property(_reversed)
    mT = property(_matrices_transposed)
