"""`gather`, `scatter` and `one_hot`, which index one dimension with an index for every element."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Bounds, Number, Op, Result
from distrt._core.tensor import Tensor
from distrt._layout import dtypes
from distrt._layout.rule import FIRST, Rule
from distrt._layout.spec import Spec
from distrt._ops.arguments import (
    OutOfBoundsError,
    broadcast_shape,
    integer,
    normalize_dim,
    tensor_argument,
)
from distrt._ops.indexing.arrays import index_argument, index_bounds, same_dtype
from distrt._ops.indexing.kernels import store, take
from distrt._ops.shaping.joining import with_ndim
from distrt._ops.shaping.parts import Put, put, put_, scatter_rule


def _index_factors(x: Spec, index: Spec, dim: int) -> list[Hashable]:
    """The index's factors. It shares a factor with `x` in each other dimension of equal size."""
    return [
        each if each != dim and size == x.shape[each] else ("index", each)
        for each, size in enumerate(index.shape)
    ]


def coordinates_of(ctx: KernelContext, operand: int, index: Array, dim: int) -> list[Array]:
    """For each dimension, the global index of the elements that the operand `index` names."""
    coordinates = []
    for each in range(index.ndim):
        held = ctx.held(operand, each)
        along = ctx.xp.arange(held.start, held.stop, dtype="int64")
        trailing = (1,) * (index.ndim - each - 1)
        coordinates.append(index if each == dim else along.reshape(len(held), *trailing))
    return coordinates


def _check_fit(op: str, x: Spec, index: Spec, dim: int | None, name: str = "input") -> None:
    sizes = enumerate(zip(index.shape, x.shape, strict=False))
    if index.ndim != x.ndim or any(each != dim and a > b for each, (a, b) in sizes):
        raise RuntimeError(
            f"{op}: an index of shape {index.shape} does not fit the {name}'s {x.shape}. It needs "
            "as many dimensions, and none larger"
            + ("." if dim is None else f" apart from dimension {dim}.")
        )


class UnsafeGather(Op):
    """`gather` without a bounds check."""

    computes = False
    dim: int

    def infer(self, x: Spec, index: Spec) -> Result:
        _check_fit(self.name, x, index, self.dim)
        return Result(index.shape, x.dtype)

    def rule(self, x: Spec, index: Spec) -> Rule:
        factors = _index_factors(x, index, self.dim)
        return Rule([range(x.ndim), factors], [factors], linear=FIRST)

    def kernel(self, ctx: KernelContext, x: Array, index: Array) -> Array:
        return take(ctx, x, 0, coordinates_of(ctx, 1, index, self.dim))

    def grad_x(self, grad: Tensor, index: Tensor, specs: Sequence[Spec]) -> Tensor:
        return apply(GatherBackward, grad, index, dim=self.dim, like=specs[0])


class Gather(UnsafeGather):
    wraps: ClassVar[bool] = False

    def bounds(self, x: Spec, index: Spec) -> Sequence[Bounds]:
        return [index_bounds(1, self.dim, x.shape[self.dim], wraps=self.wraps)]


class TakeAlongDim(Gather):
    wraps = True


class GatherBackward(Op):
    """Zeros with the shape of `like`, plus `part` at `index`. Half precision gives float32."""

    dim: int
    like: Spec

    def infer(self, part: Spec, index: Spec) -> Result:
        return Result(self.like.shape, dtypes.widened(part.dtype))

    def rule(self, part: Spec, index: Spec) -> Rule:
        factors = _index_factors(self.like, index, self.dim)
        return scatter_rule([factors, factors], self.like)

    def kernel(self, ctx: KernelContext, part: Array, index: Array) -> Array:
        zeros = ctx.xp.zeros(ctx.shape, ctx.dtype)
        return store(ctx, zeros, 0, coordinates_of(ctx, 1, index, self.dim), part, adds=True)

    def grad_part(self, grad: Tensor, index: Tensor) -> Tensor:
        return apply(UnsafeGather, grad, index, dim=self.dim)


class UnsafeScatter(Put):
    """`scatter` without a bounds check. The source is a number, or has the index's shape."""

    adds: ClassVar[bool] = False
    dim: int

    def infer(self, x: Spec, source: Spec, index: Spec) -> Result:
        _check_fit(self.name, x, index, self.dim)
        return Result(x.shape, x.dtype)

    def rule(self, x: Spec, source: Spec, index: Spec) -> Rule:
        dims = range(x.ndim)
        shared = [f if f in dims else None for f in _index_factors(x, index, self.dim)]
        return Rule([dims, shared, shared], [dims], linear=self.linear(source))

    def kernel(self, ctx: KernelContext, x: Array, source: Array, index: Array) -> Array:
        coordinates = coordinates_of(ctx, 2, index, self.dim)
        return store(ctx, self.target(x), 0, coordinates, source, adds=self.adds)

    def grad_x(self, grad: Tensor, index: Tensor) -> Tensor:
        return grad if self.adds else put(UnsafeScatter, grad, 0, index, dim=self.dim)

    def grad_source(self, grad: Tensor, index: Tensor) -> Tensor:
        return apply(UnsafeGather, grad, index, dim=self.dim)


class Scatter(UnsafeScatter):
    waits_for_device = True

    def bounds(self, x: Spec, source: Spec, index: Spec) -> Sequence[Bounds]:
        return [index_bounds(2, self.dim, x.shape[self.dim], wraps=False)]


class ScatterAdd(Scatter):
    waits_for_device = False
    adds = computes = True


def _index_for(op: str, x: Tensor, index: Tensor) -> Tensor:
    """`index` with at least one dimension. An empty one fits `x` whatever its shape."""
    if index_argument(op, index)._spec.numel or index.ndim == x.ndim:
        return with_ndim(index, 1)
    return index.reshape([0] * max(x.ndim, 1))


def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """For each element of `index`, that of `input` at the same place but for `dim`.

    >>> flow.tensor([[1, 2], [3, 4]]).gather(1, flow.tensor([[1], [0]])).tolist()
    [[2], [3]]
    """
    if sparse_grad:
        raise NotImplementedError("gather: sparse_grad=True is not supported.")
    dim = normalize_dim("gather", dim, tensor_argument("gather", input).ndim)
    result: Tensor = apply(Gather, with_ndim(input, 1), _index_for("gather", input, index), dim=dim)
    return result if result.ndim == index.ndim else result.reshape(index.shape)


def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`gather` with broadcasting and negative indices. Without `dim`, both are flattened.

    >>> flow.take_along_dim(flow.tensor([[1, 2], [3, 4]]), flow.tensor([[1]]), 1).tolist()
    [[2], [4]]
    """
    op = "take_along_dim"
    input, indices = tensor_argument(op, input), index_argument(op, indices)
    if dim is None:
        input, indices, dim = input.flatten(), indices.flatten(), 0
    dim = normalize_dim(op, dim, input.ndim)
    if input.ndim != indices.ndim or not input.ndim:
        raise RuntimeError(
            f"{op}: the input {input._spec.shape} and the indices {indices._spec.shape} need the "
            "same number of dimensions, and at least one."
        )
    others = [(*x.shape[:dim], 1, *x.shape[dim + 1 :]) for x in (input, indices)]
    shape = list(broadcast_shape(op, *others))
    shape[dim] = -1
    return apply(TakeAlongDim, input.expand(shape), indices.expand(shape), dim=dim)


def scatter_operands(
    op: str, input: Tensor, dim: int, index: Tensor, source: Any
) -> tuple[Tensor, int, Tensor, Any]:
    """The checked arguments, with at least one dimension, and the source cut to the index."""
    dim = normalize_dim(op, dim, tensor_argument(op, input).ndim)
    x, index = with_ndim(input, 1), _index_for(op, input, index)
    if isinstance(source, Tensor):
        source = with_ndim(same_dtype(op, x, source), 1)
        if source._spec.shape != index._spec.shape:
            _check_fit(op, source._spec, index._spec, None, "source")
            source = source[tuple(slice(size) for size in index.shape)]
    return x, dim, index, source


def _scatter(
    op_type: type[Scatter], input: Tensor, dim: int, index: Tensor, source: Any, *, in_place: bool
) -> Tensor:
    op = op_type.name + "_" * in_place
    x, dim, index, source = scatter_operands(op, input, dim, index, source)
    if in_place:
        put_(op, op_type, x, source, index, dim=dim)
        return input
    result = put(op_type, x, source, index, dim=dim)
    return result if input.ndim else result.reshape(())


def _scatter_arguments(src: Any, value: Any, reduce: str | None) -> tuple[type[Scatter], Any]:
    if (src is None) == (value is None):
        raise TypeError("scatter: give either src or value.")
    if reduce not in (None, "add"):
        raise NotImplementedError(f'scatter: reduce={reduce!r} is not supported, only "add".')
    return Scatter if reduce is None else ScatterAdd, value if src is None else src


def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | Number | None = None,
    *,
    value: Number | None = None,
    reduce: str | None = None,
) -> Tensor:
    """`input` with `src` written where `gather` would read. Of repeats, the last stays.

    >>> flow.zeros(2, 2).scatter(1, flow.tensor([[1], [0]]), 5.0).tolist()
    [[0.0, 5.0], [5.0, 0.0]]
    """
    op_type, source = _scatter_arguments(src, value, reduce)
    return _scatter(op_type, input, dim, index, source, in_place=False)


def scatter_(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | Number | None = None,
    *,
    value: Number | None = None,
    reduce: str | None = None,
) -> Tensor:
    """The in-place form of `scatter`."""
    op_type, source = _scatter_arguments(src, value, reduce)
    return _scatter(op_type, input, dim, index, source, in_place=True)


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`input` with `src` added where `gather` would read. Repeats all count.

    >>> flow.zeros(3).scatter_add(0, flow.tensor([1, 1]), flow.ones(2)).tolist()
    [0.0, 2.0, 0.0]
    """
    source = tensor_argument("scatter_add", src, "src")
    return _scatter(ScatterAdd, input, dim, index, source, in_place=False)


def scatter_add_(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """The in-place form of `scatter_add`."""
    source = tensor_argument("scatter_add_", src, "src")
    return _scatter(ScatterAdd, input, dim, index, source, in_place=True)


class OneHot(Op):
    classes: int

    def infer(self, labels: Spec) -> Result:
        return Result((*labels.shape, self.classes), dtypes.int64)

    def rule(self, labels: Spec) -> Rule:
        return Rule([range(labels.ndim)], [range(labels.ndim + 1)])

    def bounds(self, labels: Spec) -> Sequence[Bounds]:
        message = f"class {{}} is out of bounds for num_classes={self.classes}."
        return [Bounds(0, range(self.classes), message, error=OutOfBoundsError)]

    def kernel(self, ctx: KernelContext, labels: Array) -> Array:
        return labels[..., None] == ctx.indices(labels.ndim)


def one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """A new last dimension that is 1 at each label. By default it ends at the greatest label.

    >>> flow.nn.functional.one_hot(flow.tensor([2, 0])).tolist()
    [[0, 0, 1], [1, 0, 0]]
    """
    index_argument("one_hot", input)
    if num_classes == -1 and input.numel():
        num_classes = max(int(input.max()), 0) + 1
    num_classes = integer("one_hot", "num_classes", num_classes)
    if num_classes < 1:
        raise RuntimeError(
            f"one_hot: num_classes must be a positive integer, or -1 for a tensor that is not "
            f"empty, but it is {num_classes!r}."
        )
    return apply(OneHot, input, classes=num_classes)


class GatherMethods:
    gather = gather
    take_along_dim = take_along_dim
    scatter = scatter
    scatter_ = scatter_
    scatter_add = scatter_add
    scatter_add_ = scatter_add_
