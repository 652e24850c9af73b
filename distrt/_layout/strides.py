"""The strides that PyTorch would give a global tensor.

They decide what is a view and what is a copy, so that the answer is the same on every rank and
for every layout. They say nothing about a shard's order in memory.
"""

import math
from collections.abc import Sequence

Strides = tuple[int, ...]


def dense(shape: Sequence[int], order: Sequence[int] | None = None) -> Strides:
    """Strides without gaps. `order` lists the dimensions from outermost to innermost."""
    strides = [0] * len(shape)
    step = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def is_contiguous(shape: Sequence[int], strides: Strides) -> bool:
    return 0 in shape or all(
        size == 1 or actual == expected
        for size, actual, expected in zip(shape, strides, dense(shape), strict=True)
    )


def overlaps_itself(shape: Sequence[int], strides: Strides) -> bool:
    """Whether several elements may be one memory location, as after `expand` or `unfold`."""
    reach = 0
    for step, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and step <= reach:
            return 0 not in shape
        reach += step * max(size - 1, 0)
    return False


def broadcast(shape: Sequence[int], strides: Strides, target: Sequence[int]) -> Strides:
    new = len(target) - len(shape)
    kept = zip(shape, strides, target[new:], strict=True)
    return (0,) * new + tuple(step if size == wanted else 0 for size, step, wanted in kept)


def following(shape: Sequence[int], operands: Sequence[Strides]) -> Strides:
    """Dense strides that keep the operands' memory order. Earlier operands take precedence."""

    def belongs_outside(dim: int, other: int) -> bool | None:
        for strides in operands:
            if strides[dim] and strides[other] and strides[dim] != strides[other]:
                return strides[dim] > strides[other]
        return None

    order = [dim for dim, size in enumerate(shape) if size > 1]
    for position in reversed(range(len(order) - 1)):
        for inner in range(position + 1, len(order)):
            verdict = belongs_outside(order[inner], order[position])
            if verdict:
                order[position], order[inner] = order[inner], order[position]
                position = inner
            elif verdict is not None:
                break
    return dense(shape, [dim for dim, size in enumerate(shape) if size <= 1] + order)


def reshaped(shape: Sequence[int], strides: Strides, target: Sequence[int]) -> Strides | None:
    """The strides of a view with the shape `target`, or None if only a copy can have it."""
    if is_contiguous(shape, strides):
        return dense(target)
    # Merge the dimensions into runs of evenly spaced elements: (length, stride), innermost first.
    runs: list[tuple[int, int]] = []
    for size, step in zip(reversed(shape), reversed(strides), strict=True):
        if size == 1:
            continue
        if runs and step == math.prod(runs[-1]):
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        else:
            runs.append((size, step))
    result = []
    left, step = runs.pop(0)
    for size in reversed(target):
        if left == 1 and size > 1:
            left, step = runs.pop(0)
        if left % size:
            return None
        result.append(step)
        left, step = left // size, step * size
    return tuple(reversed(result))
