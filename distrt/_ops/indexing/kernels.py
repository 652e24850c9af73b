"""Kernels that read and write a shard at global indices, some of which other ranks may hold.

The indices apply to consecutive dimensions from `dim` on, and broadcast against each other.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._layout.spec import Spec
from distrt._ops.shaping.parts import additive_identity


def _localized(
    ctx: KernelContext, whole: Spec, dim: int, indices: Sequence[Array]
) -> tuple[list[Array], Array | None]:
    """Convert global indices to indices into this rank's shard of `whole`.

    Also returns a mask of the indices that this rank holds, or None if it holds all. Negative
    indices stay negative in a dimension that is not split.
    """
    assert whole.box is not None
    local, mine = [], None
    for index, size, held in zip(indices, whole.shape[dim:], whole.box[dim:], strict=False):
        # A 0-d index would turn into a scalar, and indexing with that gives a view.
        index = index.reshape(index.shape or 1).astype("int64", copy=False)
        if len(held) < size:
            index = ctx.xp.where(index < 0, index + size, index) - held.start
            inside = (index >= 0) & (index < len(held))
            mine = inside if mine is None else mine & inside
            index = index * inside
        local.append(index)
    return local, mine


def take(ctx: KernelContext, x: Array, dim: int, indices: Sequence[Array]) -> Array:
    """The shard `x` at `indices`, with zeros for other ranks' elements: a partial sum."""
    if x.size == 0:
        return ctx.xp.broadcast_to(additive_identity(ctx), ctx.shape).copy()
    whole = ctx.operands[0]
    assert whole is not None
    local, mine = _localized(ctx, whole, dim, indices)
    if len(local) == 1 and x.flags.c_contiguous:
        result = x.take(local[0], axis=dim)
    else:
        result = x[(*[slice(None)] * dim, *local)]
    if mine is not None:
        trailing = (1,) * (x.ndim - dim - len(local))
        result = ctx.xp.where(mine.reshape(mine.shape + trailing), result, additive_identity(ctx))
    return result.reshape(ctx.shape)


def store(
    ctx: KernelContext,
    target: Array,
    dim: int,
    indices: Sequence[Array],
    value: Array,
    *,
    adds: bool,
    combine: Any = None,
) -> Array:
    """Write or add `value` into `target`, the output's shard. The last of repeated writes wins.

    With the ufunc `combine`, the values are reduced into their elements instead. That takes an
    index for every dimension.
    """
    if target.size == 0:
        return target
    xp = ctx.xp
    local, mine = _localized(ctx, ctx.outputs[0], dim, indices)
    local = xp.broadcast_arrays(*local)
    picked, count = local[0].shape, local[0].size
    before, sizes, after = (
        target.shape[:dim],
        target.shape[dim : dim + len(local)],
        target.shape[dim + len(local) :],
    )
    leading = (slice(None),) * dim
    local = [index.reshape(count) for index in local]
    if value.ndim:
        if all(index.ndim == 0 for index in indices):
            picked = ()
        value = xp.broadcast_to(value, (*before, *picked, *after)).reshape(*before, count, *after)

    def keep(chosen: Array) -> tuple[list[Array], Array]:
        return [index[chosen] for index in local], value[*leading, chosen] if value.ndim else value

    if mine is not None:
        local, value = keep(xp.broadcast_to(mine, picked or 1).reshape(count))
    if local[0].size == 0:
        return target
    if combine is not None:
        _combine_at(ctx, combine, target, local, value)
    elif not adds:
        # NumPy writes in order, but a GPU does not.
        if value.ndim and not ctx.backend.on_host:
            local, value = keep(_last_of_each(ctx, _flat(ctx, local, sizes)))
        target[*leading, *local] = value
    elif dim == 0 and value.ndim and target.flags.c_contiguous:
        # NumPy's `add.at` is many times faster in one dimension.
        width = math.prod(after)
        cells = _flat(ctx, local, sizes)[:, None] * width + xp.arange(width, dtype="int64")
        ctx.backend.add_at(target.reshape(-1), cells.reshape(-1), value.reshape(-1))
    else:
        ctx.backend.add_at(target, (*leading, *local), value)
    return target


def _combine_at(
    ctx: KernelContext, ufunc: Any, target: Array, indices: Sequence[Array], values: Array
) -> None:
    """`ufunc.at`. CuPy's has no product and few dtypes, so a GPU sorts and scans the values."""
    if ctx.backend.on_host:
        ufunc.at(target, tuple(indices), values)
        return
    xp, keys = ctx.xp, _flat(ctx, indices, target.shape)
    order = xp.argsort(keys, kind="stable")
    keys, values = keys[order], values[order]
    for step in doubling_steps(keys.size):
        combined = ufunc(values[:-step], values[step:])
        values[step:] = xp.where(keys[:-step] == keys[step:], combined, values[step:])
    last = _last_of_each(ctx, keys)
    cells = tuple(index[order[last]] for index in indices)
    target[cells] = ufunc(target[cells], values[last])


def doubling_steps(length: int) -> list[int]:
    """The powers of two below `length`: the distances of a scan in logarithmically many passes."""
    return [1 << bit for bit in range(max(length - 1, 0).bit_length())]


def _flat(ctx: KernelContext, indices: Sequence[Array], sizes: Sequence[int]) -> Array:
    flat = 0
    for index, size in zip(indices, sizes, strict=True):
        flat = flat * size + ctx.xp.where(index < 0, index + size, index)
    return flat


def _last_of_each(ctx: KernelContext, keys: Array) -> Array:
    """The position at which each of the values in `keys` last occurs."""
    order = ctx.xp.argsort(keys, kind="stable")
    ordered = keys[order]
    is_last = ctx.xp.ones(keys.size, "bool")
    is_last[:-1] = ordered[:-1] != ordered[1:]
    return order[is_last]
