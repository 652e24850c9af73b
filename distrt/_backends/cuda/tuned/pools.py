"""Max and average pools, and their gradients. Images that are channels-last stay so."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from distrt._backends.base import Array, Backend, Kernel
from distrt._backends.context import KernelContext
from distrt._backends.cuda.arrays import (
    C_TYPES,
    by_value,
    empty_channels_last,
    is_aligned,
    is_channels_last,
)
from distrt._backends.cuda.compiler import Launcher, divided_up, kernel
from distrt._backends.cuda.copies import channels_last, dense
from distrt._backends.plans import plan_cache

_THREADS = 256
_TAPS = np.dtype(
    [(name, np.uint64) for name in ("starts", "positions", "weights")]
    + [("inputs", np.uint32), ("outputs", np.uint32)]
)

#: For each output along one dimension, the (input position, weight) pairs that it reads.
Terms = Sequence[Sequence[tuple[int, float]]]


@plan_cache(256)
def _uploaded(backend: Backend, dtype: np.dtype[Any], terms: Terms) -> list[Array]:
    """The arrays of the struct `Taps`."""
    pairs = list(itertools.chain.from_iterable(terms))
    arrays = (
        np.cumsum([0, *map(len, terms)], dtype=np.int32),
        np.array([position for position, _ in pairs], np.int32),
        np.array([weight for _, weight in pairs], dtype),
    )
    return [backend.from_host(array) for array in arrays]


class _Pool:
    """Runs a kernel of pools.cu on operands of one shape. A line is an image of height 1."""

    def __init__(
        self, name: str, ctx: KernelContext, terms: Sequence[Terms], parts: int = 1
    ) -> None:
        self._ctx, self._block = ctx, (_THREADS // parts, parts)
        self._has_channels = len(ctx.shape) == 4 and len(terms) == 2
        sizes = _input_shape(ctx)[-len(terms) :]
        if len(terms) == 1:
            terms, sizes = [[[(0, 1.0)]], *terms], (1, *sizes)
        self._arrays = [_uploaded(ctx.backend, ctx.dtype, tuple(map(tuple, t))) for t in terms]
        taps = [
            (*[array.data.ptr for array in arrays], size, len(each))
            for arrays, size, each in zip(self._arrays, sizes, terms, strict=True)
        ]
        self._struct = by_value(np.array(taps, _TAPS))
        dtype = ctx.outputs[0].dtype._numpy
        self._widest = 16 // dtype.itemsize
        self._launchers = {
            pack: kernel("pools.cu", f"{name}<{C_TYPES[dtype]}, {pack}>")
            for pack in (1, self._widest)
        }

    def __call__(self, *operands: Array) -> Any:
        """The results have the memory order of the last operand, where that is one of the two."""
        ctx, model = self._ctx, operands[-1]
        if self._has_channels and (not model.flags.c_contiguous or is_channels_last(model)):
            channels, arrange, empty = ctx.shape[1], channels_last, empty_channels_last
        else:
            channels, arrange, empty = 1, dense, ctx.xp.empty
        inputs = [arrange(operand) for operand in operands]
        outputs = [empty(ctx.shape, spec.dtype._numpy) for spec in ctx.outputs]
        is_packed = channels % self._widest == 0 and all(is_aligned(each, 16) for each in inputs)
        pack = self._widest if is_packed else 1
        count = math.prod(ctx.shape) // pack
        sizes = np.uint32(channels // pack), np.uint32(count)
        grid = divided_up(count, self._block[0])
        self._launchers[pack](grid, self._block, self._struct, *sizes, *outputs, *inputs)
        return outputs if len(outputs) > 1 else outputs[0]


def _input_shape(ctx: KernelContext) -> tuple[int, ...]:
    spec = ctx.operands[0]
    assert spec is not None and spec.local_shape is not None
    return spec.local_shape


def _suits(ctx: KernelContext, dims: int) -> bool:
    sizes = math.prod(ctx.shape), math.prod(_input_shape(ctx))
    is_float = ctx.outputs[0].dtype.is_floating_point
    return is_float and dims <= 2 and min(sizes) > 0 and max(sizes) < 2**31


def max_pool(op: Any, ctx: KernelContext) -> Kernel | None:
    if not _suits(ctx, len(op.windows)):
        return None
    sizes = _input_shape(ctx)[-len(op.windows) :]
    terms = [
        [[(position, 1.0) for position in members] for members in windows.members(size)]
        for windows, size in zip(op.windows, sizes, strict=True)
    ]
    return _Pool("max_pool", ctx, terms)


def max_pool_backward(op: Any, ctx: KernelContext) -> Kernel | None:
    if op.windows is None or not _suits(ctx, len(op.sizes)):
        return None
    terms: list[list[list[tuple[int, float]]]] = [[[] for _ in range(size)] for size in op.sizes]
    for own, windows, size in zip(terms, op.windows, op.sizes, strict=True):
        for window, members in enumerate(windows.members(size)):
            for position in members:
                own[position].append((window, 1.0))
    return _Pool("max_pool_backward", ctx, terms)


def average_pool(op: Any, ctx: KernelContext) -> Kernel | None:
    if not _suits(ctx, len(op.filters)):
        return None
    terms = op.terms()
    taps = math.prod(max(map(len, each)) for each in terms)
    return _Pool("weighted_sum", ctx, terms, parts=1 if taps < 32 else 8 if taps < 1024 else 32)


def sample_launchers() -> Iterable[Launcher]:
    names = "max_pool<bf16, 8>", "max_pool_backward<float, 4>", "weighted_sum<double, 1>"
    return [kernel("pools.cu", name) for name in names]
