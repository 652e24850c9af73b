"""`repeat`, `tile`, `repeat_interleave`, `meshgrid`, `flip` and `roll`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Bounds, Op, Result
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._layout import dtypes, strides
from distrt._layout.rule import FIRST, WHOLE, Rule
from distrt._layout.spec import Spec
from distrt._ops.arguments import existing_dim, integer, integers, normalize_dims, tensor_argument
from distrt._ops.conversion import Contiguous
from distrt._ops.shaping.axes import Permute
from distrt._ops.shaping.joining import with_ndim


class Flip(Op):
    computes = False
    dims: tuple[int, ...]

    def infer(self, x: Spec) -> Result:
        return Result(x.shape, x.dtype, strides.following(x.shape, [x.strides]))

    def rule(self, x: Spec) -> Rule:
        return Rule.elementwise(x.ndim, whole=self.dims, linear=FIRST)

    def kernel(self, ctx: KernelContext, x: Array) -> Array:
        steps = [slice(None, None, -1 if dim in self.dims else 1) for dim in range(x.ndim)]
        return x[*steps, ...].copy()

    def grad_x(self, grad: Tensor) -> Tensor:
        return apply(Flip, grad, dims=self.dims)


class Roll(Op):
    computes = False
    dims: tuple[int, ...]

    def infer(self, x: Spec, *shifts: Spec) -> Result:
        return Result(x.shape, x.dtype)

    def rule(self, x: Spec, *shifts: Spec) -> Rule:
        return Rule.elementwise(x.ndim, whole=self.dims, linear=FIRST)

    def kernel(self, ctx: KernelContext, x: Array, *shifts: int) -> Array:
        return ctx.xp.roll(x, shifts, self.dims) if x.size else x.copy()

    def grads(self, grad: Tensor, shifts: Sequence[int]) -> Sequence[Tensor | None]:
        back = apply(Roll, grad, *[-shift for shift in shifts], dims=self.dims)
        return [back, *[None] * len(shifts)]


def flip(input: Tensor, *given: Any, dims: Sequence[int] | None = None) -> Tensor:
    """A copy with the order reversed along the given dimensions.

    >>> flow.tensor([1, 2, 3]).flip(0).tolist()
    [3, 2, 1]
    """
    named = integers("flip", given if dims is None else (*given, dims))
    shape = tensor_argument("flip", input)._spec.shape
    found = normalize_dims("flip", named, len(shape)) if named else ()
    return apply(Flip, input, dims=tuple(dim for dim in found if shape[dim] > 1))


def roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] = ()) -> Tensor:
    """A copy shifted along `dims`, or as a flat vector. What leaves one end enters at the other.

    >>> flow.tensor([1, 2, 3]).roll(1).tolist()
    [3, 1, 2]
    """
    amounts = integers("roll", [shifts])
    named = () if dims is None else integers("roll", [dims])
    if len(amounts) != max(len(named), 1):
        raise RuntimeError(f"roll: shifts {shifts} and dims {dims} must have the same length.")
    if not named:
        return roll(tensor_argument("roll", input).flatten(), amounts, 0).reshape(input.shape)
    found = tuple(existing_dim("roll", input, dim) for dim in named)
    return apply(Roll, input, *amounts, dims=found)


def _repeated(x: Tensor, counts: Sequence[int], *, interleaved: bool) -> Tensor:
    """Repeat each dimension of `x` by its count: element by element, or as a whole."""
    dims: list[int | None] = []
    spread: list[int] = []
    for dim, count in enumerate(counts):
        entries = [(dim, -1)] if count == 1 else [(None, count), (dim, -1)]
        for source, size in reversed(entries) if interleaved else entries:
            dims.append(source)
            spread.append(size)
    copies: Tensor = apply(Contiguous, apply(Permute, x, dims=tuple(dims)).expand(spread))
    return copies.reshape([size * count for size, count in zip(x.shape, counts, strict=True)])


def repeat(input: Tensor, *given: Any, repeats: Sequence[int] | None = None) -> Tensor:
    """Copies of `input` side by side, with a count for each dimension. New ones go in front.

    >>> flow.tensor([1, 2]).repeat(2).tolist()
    [1, 2, 1, 2]
    """
    counts = integers("repeat", given if repeats is None else (*given, repeats))
    if len(counts) < input.ndim or min(counts, default=0) < 0:
        raise RuntimeError(
            f"repeat: the shape {input._spec.shape} needs at least {input.ndim} counts, none "
            f"negative, but got {counts}."
        )
    return _repeated(with_ndim(input, len(counts)), counts, interleaved=False)


def tile(input: Tensor, *given: Any, dims: Sequence[int] | None = None) -> Tensor:
    """`repeat`, where leading dimensions that have no count are kept as they are.

    >>> flow.ones(2, 3).tile(2).shape
    distrt.Size([2, 6])
    """
    counts = integers("tile", given if dims is None else (*given, dims))
    return repeat(input, (1,) * (tensor_argument("tile", input).ndim - len(counts)) + counts)


class RepeatInterleave(Op):
    """Each index `i`, `repeats[i]` times. The repeats must add up to `length`."""

    length: int

    def infer(self, repeats: Spec, total: Spec) -> Result:
        return Result((self.length,), repeats.dtype)

    def rule(self, repeats: Spec, total: Spec) -> Rule:
        return WHOLE

    def bounds(self, repeats: Spec, total: Spec) -> Sequence[Bounds]:
        negative = "repeats can not be negative, but one is {}."
        mismatch = f"output_size is {self.length}, but the repeats add up to {{}}."
        return [
            Bounds(0, range(2**63), negative, error=RuntimeError),
            Bounds(1, range(self.length, self.length + 1), mismatch, error=RuntimeError),
        ]

    def kernel(self, ctx: KernelContext, repeats: Array, total: Array) -> Array:
        return ctx.xp.searchsorted(repeats.cumsum(), ctx.indices(0), side="right")


def _sources(repeats: Tensor, size: int, length: int | None) -> Tensor:
    """The indices from 0 to `size - 1`, each as many times as `repeats` says."""
    op = "repeat_interleave"
    if repeats.dtype not in (dtypes.int64, dtypes.int32):
        raise NotImplementedError(f"{op}: repeats must be integers, not {repeats.dtype}.")
    if repeats._spec.shape not in ((), (1,), (size,)):
        raise RuntimeError(
            f"{op}: repeats has the shape {repeats._spec.shape}, but must be one count or one for "
            f"each of {size} positions."
        )
    counts = convert(op, repeats, layout=repeats._spec.layout.replicated()).expand(size)
    total = counts.sum()
    length = int(total) if length is None else length
    return apply(RepeatInterleave, counts, total, length=max(length, 0))


def repeat_interleave(
    input: Tensor,
    repeats: Tensor | int | None = None,
    dim: int | None = None,
    *,
    output_size: int | None = None,
) -> Tensor:
    """Each position of `dim`, or each element, `repeats` times in a row.

    `repeats` is one count or a vector of them. Given only such a vector, the result is the indices
    that it repeats. With `output_size`, the counts do not have to be read.

    >>> flow.tensor([1, 2]).repeat_interleave(2).tolist()
    [1, 1, 2, 2]
    """
    op = "repeat_interleave"
    x = tensor_argument(op, input).flatten() if dim is None else input
    dim = existing_dim(op, x, dim or 0)
    if repeats is None:
        result = _sources(input, len(x), output_size)
    elif isinstance(repeats, Tensor):
        result = x.index_select(dim, _sources(repeats, x.shape[dim], output_size))
    else:
        count = integer(op, "repeats", repeats)
        if count < 0:
            raise RuntimeError(f"{op}: repeats can not be negative, but it is {count}.")
        counts = [count if each == dim else 1 for each in range(x.ndim)]
        result = _repeated(x, counts, interleaved=True)
    if output_size not in (None, result.shape[dim]):
        raise RuntimeError(
            f"{op}: output_size is {output_size}, but the repeats add up to {result.shape[dim]}."
        )
    return result


def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Views of the vectors on the grid that they span. "xy" swaps the first two dimensions.

    >>> flow.meshgrid(flow.tensor([1, 2]), flow.tensor([3, 4, 5]), indexing="ij")[0].tolist()
    [[1, 1, 1], [2, 2, 2]]
    """
    if len(tensors) == 1 and isinstance(tensors[0], list | tuple):
        tensors = tuple(tensors[0])
    vectors = [with_ndim(tensor_argument("meshgrid", tensor), 1) for tensor in tensors]
    if indexing not in (None, "ij", "xy"):
        raise RuntimeError(f'meshgrid: indexing must be "ij" or "xy", not {indexing!r}.')
    if len({x.dtype for x in vectors}) != 1 or any(x.ndim > 1 for x in vectors):
        raise RuntimeError(
            f"meshgrid: expected vectors of one dtype, but got {[x._spec for x in vectors]}."
        )
    order = list(range(len(vectors)))
    if indexing == "xy":
        order[:2] = reversed(order[:2])
    shape = [len(vectors[number]) for number in order]
    return tuple(
        apply(Permute, x, dims=tuple(0 if each == number else None for each in order)).expand(shape)
        for number, x in enumerate(vectors)
    )


class RepeatMethods:
    flip = flip
    roll = roll
    repeat = repeat
    tile = tile
    repeat_interleave = repeat_interleave
