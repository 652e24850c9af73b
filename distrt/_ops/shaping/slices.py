"""Basic slicing: reading slices as views, and writing to them.

A slice is a `Window` and a list of starts. `x[3, :, 2:8:2]` has the window `(PICK, ALL, (3, 2))`
and the starts `[3, 2]`. The starts are operands and not attributes, so `x[i]` uses one cached plan
for every `i`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Final

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._backends.fusion import primitives
from distrt._backends.fusion.primitives import Primitive
from distrt._core.autograd.tape import Gradients
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Number, Op, Result, ViewOp
from distrt._core.distributed import zero
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._core.tensor.storage import ViewStep
from distrt._core.tensor.views import link
from distrt._layout.boxes import Box
from distrt._layout.dtypes import DType
from distrt._layout.rule import FIRST, Rule
from distrt._layout.spec import Spec
from distrt._ops.arguments import existing_dim, integer
from distrt._ops.shaping.parts import Put, additive_identity, fitted, put, put_, scatter_rule

ALL: Final = "all"
NEW: Final = "new"
PICK: Final = "pick"
#: What happens to each dimension in turn: ALL keeps it, PICK drops it, (length, step) cuts it, and
#: NEW adds one of size 1. Each pick and each cut has a start.
Window = tuple[str | tuple[int, int], ...]

_EVERYTHING = slice(None)


def _dimensions(window: Window) -> list[tuple[Any, int | None]]:
    """Each entry of `window`, with the dimension that it applies to."""
    dims = iter(range(len(window)))
    return [(entry, None if entry == NEW else next(dims)) for entry in window]


@functools.lru_cache(maxsize=4096)
def window_shape(window: Window, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(
        1 if dim is None else shape[dim] if entry == ALL else entry[0]
        for entry, dim in _dimensions(window)
        if entry != PICK
    )


def _kept(window: Window) -> list[int | None]:
    """For each dimension of a slice, the tensor's dimension if it is taken whole, or else None."""
    return [dim if entry == ALL else None for entry, dim in _dimensions(window) if entry != PICK]


def _held(window: Window, starts: Sequence[int], box: Box) -> tuple[Any, list[slice]] | None:
    """The overlap of a slice and a shard, as an index into each. None if they do not overlap."""
    in_shard: list[Any] = []
    in_slice = []
    ranges, offsets = iter(box), iter(starts)
    for entry in window:
        held = range(0) if entry == NEW else next(ranges)
        if isinstance(entry, tuple):
            length, step = entry
            start = next(offsets) - held.start
            first = max(0, -(start // step))
            stop = min(length, -((start - len(held)) // step))
            if stop <= first:
                return None
            in_shard.append(slice(start + first * step, start + stop * step, step))
            in_slice.append(slice(first, stop))
        elif entry == PICK:
            start = next(offsets)
            if start not in held:
                return None
            in_shard.append(start - held.start)
        else:
            in_shard.append(None if entry == NEW else _EVERYTHING)
            in_slice.append(_EVERYTHING)
    return (*in_shard, ...), in_slice


def _fill(
    ctx: KernelContext, shard: Array, window: Window, starts: Sequence[int], value: Any
) -> Array:
    """Write into `shard` its part of `value`, which is broadcast to the slice."""
    if (found := _held(window, starts, ctx.box)) is not None:
        in_shard, in_slice = found
        if value.ndim:
            cuts = zip(in_slice[-value.ndim :], value.shape, strict=True)
            value = value[tuple(_EVERYTHING if size == 1 else cut for cut, size in cuts)]
        target = shard[in_shard]
        if value.ndim and value.shape == target.shape:
            ctx.backend.assign(target, value)
        else:
            target[...] = value
    return shard


class Slice(ViewOp):
    """A slice. `sliced` links it to its parent as a view, because that needs the starts."""

    window: Window

    def infer(self, x: Spec, *starts: Spec) -> Result:
        steps = tuple(
            1 if dim is None else x.strides[dim] * (1 if entry == ALL else entry[1])
            for entry, dim in _dimensions(self.window)
            if entry != PICK
        )
        return Result(window_shape(self.window, x.shape), x.dtype, steps)

    def rule(self, x: Spec, *starts: Spec) -> Rule:
        kept = _kept(self.window)
        return Rule([[dim if dim in kept else None for dim in range(x.ndim)]], [kept], linear=FIRST)

    def kernel(self, ctx: KernelContext, x: Array, *starts: int) -> Array:
        index: list[Any] = []
        offsets = iter(starts)
        for entry in self.window:
            if isinstance(entry, tuple):
                start = next(offsets)
                index.append(slice(start, start + entry[0] * entry[1], entry[1]))
            else:
                index.append(
                    _EVERYTHING if entry == ALL else next(offsets) if entry == PICK else None
                )
        return x[(*index, ...)]

    def primitive(self, ctx: KernelContext, numbers: Mapping[int, Any]) -> Primitive | None:
        source = primitives.index_map(len(ctx.shape), [None] * len(ctx.shape_of(0)))
        dims, starts = iter(range(len(ctx.shape))), iter(numbers.values())
        for entry, own in _dimensions(self.window):
            dim = None if entry == PICK else next(dims)
            if entry not in (ALL, NEW):
                source[own, -1] = next(starts)
            if entry not in (PICK, NEW):
                source[own, dim] = 1 if entry == ALL else entry[1]
        return primitives.View(source)

    def grads(self, grad: Tensor, starts: Sequence[int], specs: Sequence[Spec]) -> Gradients:
        whole = apply(SliceBackward, grad, None, *starts, window=self.window, like=specs[0])
        return [whole, *[None] * len(starts)]


class PartialSlice(Slice):
    """A slice of a split dimension, as a partial sum: each rank gives its part, and zeros."""

    name = "slice"

    def rule(self, x: Spec, *starts: Spec) -> Rule:
        return Rule([range(x.ndim)], [_kept(self.window)], linear=FIRST)

    def kernel(self, ctx: KernelContext, x: Array, *starts: int) -> Array:
        result = ctx.xp.broadcast_to(additive_identity(ctx), ctx.shape).copy()
        box = tuple(ctx.held(0, dim) for dim in range(x.ndim))
        if (found := _held(self.window, starts, box)) is not None:
            result[(*found[1], ...)] = x[found[0]]
        return result

    def primitive(self, ctx: KernelContext, numbers: Mapping[int, Any]) -> None:
        return None


class SliceBackward(Op):
    """Pads `part` to the shape of `like` with `fill` or 0. Constant padding uses it too."""

    computes = False
    window: Window
    like: Spec

    def cast(self, part: Spec, fill: Spec | None, *starts: Spec) -> Sequence[DType | None]:
        return [None, part.dtype, *[None] * len(starts)]

    def infer(self, part: Spec, *numbers: Any) -> Result:
        return Result(self.like.shape, part.dtype)

    def rule(self, part: Spec, fill: Spec | None, *starts: Spec) -> Rule:
        return scatter_rule([_kept(self.window)], self.like, is_linear=fill is None)

    def kernel(self, ctx: KernelContext, part: Array, fill: Number | None, *starts: int) -> Array:
        if fill is None:
            result = ctx.xp.zeros(ctx.shape, part.dtype)
        else:
            result = ctx.xp.full(ctx.shape, fill, part.dtype)
        return _fill(ctx, result, self.window, starts, part)

    def primitive(self, ctx: KernelContext, numbers: Mapping[int, Any]) -> Primitive | None:
        shape, box, offsets = ctx.shape_of(0), [], []
        dims: list[int | None] = []
        if len(shape) != len(_kept(self.window)):
            return None
        starts = (number for position, number in numbers.items() if position > 1)
        for entry, dim in _dimensions(self.window):
            start = 0
            if dim is not None and entry == ALL:
                box.append(range(ctx.shape[dim]))
            elif dim is not None:
                length, step = (1, 1) if entry == PICK else entry
                if step != 1:
                    return None
                start = int(next(starts)) - ctx.box[dim].start
                box.append(range(start, start + length))
            if entry != PICK:
                is_repeated = shape[len(dims)] == 1
                dims.append(None if is_repeated else dim)
                offsets.append(0 if is_repeated else -start)
        source = primitives.index_map(len(box), dims, offsets)
        return primitives.Join([tuple(box)], [source], float(numbers.get(1, 0)))

    def grads(self, grad: Tensor, starts: Sequence[int]) -> Gradients:
        return [sliced(grad, self.window, starts), None, *[None] * len(starts)]


class PutSlice(Put):
    name = "setitem"
    window: Window

    def rule(self, x: Spec, value: Spec, *starts: Spec) -> Rule:
        kept = _kept(self.window)
        dims = range(x.ndim)
        return Rule([dims, kept[len(kept) - value.ndim :]], [dims], linear=self.linear(value))

    def kernel(self, ctx: KernelContext, x: Array, value: Array, *starts: int) -> Array:
        return _fill(ctx, self.target(x), self.window, starts, value)

    def grads(self, grad: Tensor, starts: Sequence[int], needs: Sequence[bool]) -> Gradients:
        return [
            put(PutSlice, grad, 0, *starts, window=self.window) if needs[0] else None,
            sliced(grad, self.window, starts) if needs[1] else None,
            *[None] * len(starts),
        ]


@functools.lru_cache(maxsize=4096)
def _slices_split_dim(window: Window, x: Spec) -> bool:
    kept = _kept(window)
    return any(entry._dim is not None and entry._dim not in kept for entry in x.layout.sbp)


def sliced(x: Tensor, window: Window, starts: Sequence[int]) -> Tensor:
    """A view of a slice, which must lie within `x`."""
    spec = x._spec
    moves = bool(spec.layout.sbp) and _slices_split_dim(window, spec)
    # All-reduce the slice, which moves twice its size, if that is less than gathering the tensor.
    is_small = moves and 2 * math.prod(window_shape(window, spec.shape)) <= spec.numel
    view: Tensor = apply(PartialSlice if is_small else Slice, x, *starts, window=window)
    if view._lineage:
        view._lineage = hash((view._lineage, *starts))
    if is_small:
        wanted = view._spec.with_layout(view._spec.layout.reduced())
        view = convert("slice", view, layout=wanted.layout)
        view._spec = zero.inherit(wanted, spec)

    def put_back(parent: Tensor, values: Tensor) -> Tensor:
        return put(PutSlice, parent, values, *starts, window=window)

    def offset_in(parent: Spec) -> int:
        cut = [dim for entry, dim in _dimensions(window) if dim is not None and entry != ALL]
        return sum(start * parent.strides[dim] for start, dim in zip(starts, cut, strict=True))

    step = ViewStep(lambda parent: sliced(parent, window, starts), put_back, moves, offset_in)
    link(view, x, step)
    return view


def assign(x: Tensor, window: Window, starts: Sequence[int], value: Tensor | Number) -> None:
    """Write `value` into a slice of `x`."""
    value = fitted("setitem", value, window_shape(window, x._spec.shape))
    put_("setitem", PutSlice, x, value, *starts, window=window)


def position(op: str, index: int, dim: int, size: int) -> int:
    """`index` counted from the front."""
    if not -size <= index < size:
        raise IndexError(
            f"{op}: index {index} is out of bounds for dimension {dim} with size {size}."
        )
    return index % size


def narrow_unchecked(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    """`narrow` without the argument checks."""
    window: list[Any] = [ALL] * x._spec.ndim
    if length == x._spec.shape[dim]:
        return sliced(x, tuple(window), ())
    window[dim] = (length, 1)
    return sliced(x, tuple(window), (start,))


def narrow(input: Tensor, dim: int, start: int | Tensor, length: int) -> Tensor:
    """A view of `length` positions of `dim`, from `start` on.

    >>> flow.tensor([1, 2, 3, 4]).narrow(0, 1, 2).tolist()
    [2, 3]
    """
    dim = existing_dim("narrow", input, dim, RuntimeError)
    size = input._spec.shape[dim]
    start, length = integer("narrow", "start", start), integer("narrow", "length", length)
    start = start if start == size else position("narrow", start, dim, size)
    if not 0 <= length <= size - start:
        raise RuntimeError(
            f"narrow: a length of {length} from {start} does not fit dimension {dim} with size "
            f"{size}."
        )
    return narrow_unchecked(input, dim, start, length)


def select(input: Tensor, dim: int, index: int) -> Tensor:
    """A view of position `index` of `dim`, without that dimension.

    >>> flow.tensor([[1, 2], [3, 4]]).select(1, 0).tolist()
    [1, 3]
    """
    dim = existing_dim("select", input, dim)
    start = position("select", operator.index(index), dim, input._spec.shape[dim])
    return sliced(input, (*[ALL] * dim, PICK, *[ALL] * (input._spec.ndim - dim - 1)), (start,))


class SliceMethods:
    narrow = narrow
    select = select
