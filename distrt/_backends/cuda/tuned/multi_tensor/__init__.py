"""Optimizer steps, rescaling, norms and copies of many tensors in a few launches."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from distrt._backends.base import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.cuda.arrays import C_TYPES, WORDS, by_value
from distrt._backends.cuda.compiler import Launcher, boolean, divided_up, kernel
from distrt._backends.cuda.tuned.multi_tensor.tables import (
    CELLS,
    TABLE,
    THREADS,
    RowType,
    Signature,
    Tables,
)
from distrt._layout import dtypes

_SETTING = np.dtype([("pointer", np.uint64), ("itemsize", np.int64), ("value", np.float64)])
_SETTING_COUNT = 5
_MAP, _COPY, _NORM = Signature(1, 1, 1), Signature(2, 1, 2), Signature(1, 0, 1, is_ordered=True)
_NARROW = Signature(2, 1, 2, read_itemsize=4)
_HALVES = dtypes.float16._numpy, dtypes.bfloat16._numpy


def _kernel(name: str) -> Launcher:
    return kernel("multi_tensor.cu", name)


def _kind(ctx: KernelContext, arrays: int) -> RowType:
    """The shape and dtype of the first `arrays` operands, or None unless they are like floats."""
    dtype = ctx.outputs[0].dtype
    is_alike = all(spec and spec.dtype is dtype for spec in ctx.operands[:arrays])
    return (ctx.shape, dtype._numpy) if is_alike and dtype.is_floating_point else None


def _left_out(kinds: Sequence[RowType]) -> list[int]:
    return [row for row, kind in enumerate(kinds) if kind is None]


def _takes(ctx: KernelContext, first: int) -> bool:
    """Whether `Setting` can hold each of the operands from `first` on."""
    wide = dtypes.float32, dtypes.float64
    return all(spec and (spec.is_number or spec.dtype in wide) for spec in ctx.operands[first:])


def _settings(values: Sequence[Any], count: int) -> np.ndarray[Any, Any]:
    fields = [
        (0, 0, value) if isinstance(value, int | float) else (value.data.ptr, value.itemsize, 0)
        for value in values
    ]
    return by_value(np.array(fields + [(0, 0, 0)] * (count - len(fields)), _SETTING))


def _step(
    formula: str, variant: str, op: Any, contexts: Sequence[KernelContext], columns: int
) -> Kernel | None:
    """`formula` is a struct in the kernel's source, and `variant` a flag of the op, or empty."""
    written = len(contexts[0].outputs)
    signature = Signature(written + 1, written, written + 2)
    # The gradient, the count and the flag lie between the targets and the settings.
    if not _takes(contexts[0], written + 3):
        return None

    def has_plain_count(ctx: KernelContext) -> bool:
        count = ctx.operands[signature.arrays]
        return count is None or (count.dtype is dtypes.float32 and not count.ndim)

    kinds = tuple(
        [_kind(ctx, signature.arrays) if has_plain_count(ctx) else None for ctx in contexts]
    )
    left = _left_out(kinds)
    flags = np.int32(op.maximize | op.penalizes << 1 | getattr(op, variant, False) << 2)
    # Without a column of counts, a None stands before the flag.
    flag_at = signature.pointers - columns

    def run(shards: Sequence[Array], *shared: Any) -> Sequence[int]:
        tables = Tables(signature, kinds, shards)
        if tables.has_repeats:
            return range(len(kinds))
        settings = _settings(shared[flag_at + 1 :], _SETTING_COUNT)
        for (dtype, blocks, rows), table in tables.launches:
            launch = _kernel(f"step<{C_TYPES[dtype]}, {formula}, {written - 1}>")
            launch(blocks, THREADS, table, rows, settings, flags, shared[flag_at])
        tables.finish()
        return left

    return run


adagrad = functools.partial(_step, "Adagrad", "")
adam = functools.partial(_step, "Adam", "shrinks")
rmsprop = functools.partial(_step, "Rmsprop", "centered")
sgd = functools.partial(_step, "Sgd", "nesterov")


def count_steps(op: Any, contexts: Sequence[KernelContext], columns: int) -> Kernel | None:
    if any(ctx.shape or ctx.outputs[0].dtype is not dtypes.float32 for ctx in contexts):
        return None
    count, launch = len(contexts), _kernel("count_steps<float>")

    def run(shards: Sequence[Array], skip: Array | None) -> Sequence[int]:
        pointers = [shard.data.ptr for shard in shards]
        if len(set(pointers)) < count:
            return range(count)
        for first in range(0, count, CELLS):
            cells, rows = np.zeros(CELLS, np.uint64), min(CELLS, count - first)
            cells[:rows] = pointers[first : first + rows]
            launch(divided_up(rows, THREADS), THREADS, cells.view(TABLE), np.int32(rows), skip)
        return ()

    return run


def _map(name: str, op: Any, contexts: Sequence[KernelContext], columns: int) -> Kernel | None:
    """For an op on one array and one setting, which runs the kernel called `name`."""
    if not _takes(contexts[0], 1):
        return None
    kinds = tuple([_kind(ctx, 1) for ctx in contexts])
    left = _left_out(kinds)

    def run(shards: Sequence[Array], value: Any) -> Sequence[int]:
        tables = Tables(_MAP, kinds, shards)
        if tables.has_repeats:
            return range(len(kinds))
        setting = _settings([value], 1)
        for (dtype, blocks, rows), table in tables.launches:
            _kernel(f"{name}<{C_TYPES[dtype]}>")(blocks, THREADS, table, rows, setting)
        tables.finish()
        return left

    return run


clip_grad_value = functools.partial(_map, "clip_grad_value")
scale_grad = functools.partial(_map, "scale_grad")


def partial_norm(op: Any, ctx: KernelContext) -> Kernel | None:
    specs = [spec for spec in ctx.operands if spec and spec.dtype.is_floating_point]
    if len(specs) < len(ctx.operands):
        return None
    kinds = tuple([(spec.shape, spec.dtype._numpy) for spec in specs])
    kind = {math.inf: "LARGEST", 2: "SQUARES"}.get(op.order, "POWERS")
    join = _kernel(f"combine_norms<{boolean(op.order == math.inf)}>")
    xp, order, column = ctx.xp, np.float64(op.order), np.int32(op.column)

    def run(*pieces: Array) -> Array:
        tables = Tables(_NORM, kinds, pieces)
        partials = xp.empty(sum([launch.blocks for launch, _ in tables.launches]), np.float64)
        first = 0
        for (dtype, blocks, rows), table in tables.launches:
            launch = _kernel(f"chunk_norms<{C_TYPES[dtype]}, {kind}>")
            launch(blocks, THREADS, table, rows, order, partials, np.int64(first))
            first += blocks
        row = xp.empty(ctx.shape, np.float64)
        join(1, THREADS, partials, np.int64(first), row, column)
        return row

    return run


def copy_each(destinations: Sequence[Array], sources: Sequence[Array]) -> None:
    """`Backend.copy_each`, on the current device."""
    wanted = [(array.shape, array.dtype) for array in destinations]
    given = [(array.shape, array.dtype) for array in sources]
    kinds: list[RowType] = [*wanted]
    if given != wanted:
        narrowed: list[RowType] = [None] * len(kinds)
        for row, (kind, other) in enumerate(zip(wanted, given, strict=True)):
            if kind != other:
                kinds[row] = None
                if other == (kind[0], np.float32) and kind[1] in _HALVES:
                    narrowed[row] = kind
                else:
                    destinations[row][...] = sources[row]
        tables = Tables(_NARROW, tuple(narrowed), [*destinations, *sources])
        for (dtype, blocks, rows), table in tables.launches:
            _kernel(f"narrow_rows<{C_TYPES[dtype]}>")(blocks, THREADS, table, rows)
        tables.finish()
    tables = Tables(_COPY, tuple(kinds), [*destinations, *sources])
    for (dtype, blocks, rows), table in tables.launches:
        _kernel(f"copy_rows<{WORDS[dtype.itemsize]}>")(blocks, THREADS, table, rows)
    tables.finish()


def sample_launchers() -> Iterable[Launcher]:
    names = (
        "step<float, Sgd, 1>",
        "step<bf16, Adam, 3>",
        "step<double, Rmsprop, 3>",
        "step<f16, Adagrad, 1>",
        "count_steps<float>",
        "scale_grad<bf16>",
        "clip_grad_value<float>",
        "copy_rows<u32>",
        "narrow_rows<bf16>",
        "chunk_norms<float, POWERS>",
        "combine_norms<true>",
    )
    return map(_kernel, names)
