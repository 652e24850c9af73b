"""Elementwise formulas as generated kernels, for operands with any strides and alignment.

One formula has a kernel for each way in which its operands can lie along the innermost dimension.
Sizes, strides and numbers are arguments, so a new value of those compiles nothing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from distrt._backends.base import Array
from distrt._backends.cuda.arrays import C_TYPES, PACK_BYTES, struct
from distrt._backends.cuda.compiler import Launcher, divided_up, generated
from distrt._backends.orders import Allocation, element_strides, memory_order
from distrt._layout.strides import dense

Shape: TypeAlias = tuple[int, ...]
#: An array's shape, its strides in bytes, and its address modulo the size of the widest access.
ArrayLayout: TypeAlias = tuple[Shape, Shape, int]

THREADS = 256
_MOST_PER_THREAD = 8
_WARP = 32
#: From this length on, few of a row's elements are in its ragged end.
_LONG_ROW = 1024

_SOURCE = """\
#include "elementwise.cuh"

struct Body {{
    {members};

    template <int N>
    __device__ __forceinline__ void run(const i64* at, const i64* steps) const {{
        Pack<{result}, N> result;
        {fetches}
#pragma unroll
        for (int i = 0; i < N; ++i) {{
            {statements}
            result[i] = Narrow<{result}>::from({expression});
        }}
        put<{access}>(out + at[0], steps[0], result);
    }}
}};

__global__ void elementwise(Geometry<{dims}, {arrays}> geometry, {parameters}) {{
    for_each<{width}, {gap}, {index}>(geometry, Body{{{names}}});
}}
"""


@dataclass(frozen=True, eq=False)
class Formula:
    """C++ code for one element. It is compared by identity, which keeps cache lookups cheap."""

    #: The dtypes of the arrays. Their elements are x0, x1 and so on, and half precision is float.
    arrays: tuple[np.dtype[Any], ...]
    #: What the result is rounded to.
    dtype: np.dtype[Any]
    expression: str
    #: Definitions that the expression needs.
    statements: tuple[str, ...] = ()
    #: How many float32 numbers follow the arrays. Their names go on from those of the arrays.
    numbers: int = 0
    switch: str = "pointwise"


class Launch(NamedTuple):
    """`launcher(grid, THREADS, geometry, result, *inputs)`."""

    launcher: Launcher
    grid: int
    geometry: np.ndarray[Any, Any]


def layout_of(array: Array) -> ArrayLayout:
    return array.shape, array.strides, array.data.ptr % PACK_BYTES


def evaluate(xp: Any, formula: Formula, shape: Shape, *inputs: Any) -> Array:
    """The result, in the operands' memory order. They broadcast to `shape`, which is not empty."""
    arrays = inputs[: len(formula.arrays)]
    (launcher, grid, geometry), allocation = _plan(formula, shape, *map(layout_of, arrays))
    result = allocation.new(xp)
    launcher(grid, THREADS, geometry, result, *inputs)
    return result


@functools.lru_cache(maxsize=8192)
def _plan(formula: Formula, shape: Shape, *arrays: ArrayLayout) -> tuple[Launch, Allocation]:
    pairs = zip(arrays, formula.arrays, strict=True)
    strides = [broadcast_strides(shape, array, dtype) for array, dtype in pairs]
    order = memory_order(shape, strides)
    sizes, steps = collapsed(shape, order, [dense(shape, order), *strides])
    launch = plan_launch(formula, sizes, steps, [0, *(address for _, _, address in arrays)])
    return launch, Allocation.ordered(shape, formula.dtype, order)


def broadcast_strides(shape: Shape, array: ArrayLayout, dtype: np.dtype[Any]) -> Shape:
    """The strides, in elements, of an array that is broadcast to `shape`."""
    return (0,) * (len(shape) - len(array[0])) + element_strides(*array[:2], dtype.itemsize)


def collapsed(shape: Shape, order: Shape, arrays: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """The sizes and each array's strides in `order`, with as few dimensions as possible."""
    sizes: list[int] = []
    steps: list[list[int]] = []
    for dim in (dim for dim in order if shape[dim] > 1):
        size, step = shape[dim], [strides[dim] for strides in arrays]
        if steps and steps[-1] == [each * size for each in step]:
            size *= sizes.pop()
            steps.pop()
        sizes.append(size)
        steps.append(step)
    return (tuple(sizes), list(zip(*steps, strict=True))) if sizes else ((1,), [(1,)] * len(arrays))


def plan_launch(
    formula: Formula, sizes: Shape, strides: Sequence[Shape], addresses: Sequence[int]
) -> Launch:
    """`strides` and `addresses` are those of the result and then of the array inputs."""
    itemsizes = [dtype.itemsize for dtype in (formula.dtype, *formula.arrays)]
    moving = [size for size, steps in zip(itemsizes, strides, strict=True) if steps[-1]]
    width = min(_MOST_PER_THREAD, PACK_BYTES // max(moving, default=1))

    def access(steps: Shape, address: int, itemsize: int) -> str:
        is_aligned = address % (width * itemsize) == 0 and not any(s % width for s in steps[:-1])
        return "PACKED" if steps[-1] == 1 and is_aligned else "STRIDED" if steps[-1] else "REPEATED"

    accesses = list(map(access, strides, addresses, itemsizes))
    gap, length = 1, sizes[-1]
    if accesses[0] != "PACKED" or (len(sizes) > 1 and length % width):
        if length < _LONG_ROW:
            width, accesses = 1, ["PACKED"] * len(itemsizes)
        else:
            # With one element for each thread, too few loads are under way to keep memory busy.
            gap, length = _WARP, length + -length % (width * _WARP)
            accesses = ["STRIDED" if steps[-1] else "REPEATED" for steps in strides]
    count = math.prod(sizes[:-1]) * length
    index = "u32" if len(sizes) > 1 and count < 2**32 else "u64"
    source = _source(formula, len(sizes), width, gap, index, accesses)
    geometry = struct(count, *sizes, *(step for dim in zip(*strides, strict=True) for step in dim))
    launcher = generated(source, "elementwise", formula.switch)
    return Launch(launcher, divided_up(count, width * THREADS), geometry)


def _source(
    formula: Formula, dims: int, width: int, gap: int, index: str, accesses: Sequence[str]
) -> str:
    """The kernel's source, in which array k is the parameter ak and its pack is pk."""
    count, result = len(formula.arrays), C_TYPES[formula.dtype]
    numbers = range(count, count + formula.numbers)
    parameters = [f"{result}* out"]
    parameters += [f"const {C_TYPES[dtype]}* a{k}" for k, dtype in enumerate(formula.arrays)]
    parameters += [f"float x{k}" for k in numbers]
    fetches = [
        f"const auto p{k} = fetch<N, {access}>(a{k} + at[{k + 1}], steps[{k + 1}]);"
        for k, access in enumerate(accesses[1:])
    ]
    elements = [f"const auto x{k} = widen(p{k}[i]);" for k in range(count)]
    return _SOURCE.format(
        members="; ".join(parameters),
        parameters=", ".join(parameters),
        names=", ".join(parameter.split()[-1] for parameter in parameters),
        fetches="\n        ".join(fetches),
        statements="\n            ".join([*elements, *formula.statements]),
        expression=formula.expression,
        result=result,
        access=accesses[0],
        dims=dims,
        arrays=len(accesses),
        width=width,
        gap=gap,
        index=index,
    )
