"""Padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Number
from distrt._core.tensor import Tensor
from distrt._core.tensor.host import HostArray
from distrt._layout.spec import make_spec
from distrt._ops.arguments import integers, tensor_argument
from distrt._ops.conversion import Contiguous
from distrt._ops.shaping.parts import replicated_constant
from distrt._ops.shaping.slices import ALL, SliceBackward, narrow_unchecked

#: By dimension, what is added before it and after it.
Margins = dict[int, tuple[int, int]]


def _with_constant(x: Tensor, margins: Margins, value: Number | None) -> Tensor:
    shape = list(x.shape)
    window: list[Any] = [ALL] * x.ndim
    starts = []
    for dim, (before, after) in sorted(margins.items()):
        length = shape[dim] + min(before, 0) + min(after, 0)
        if length < 0:
            raise RuntimeError(
                f"pad: ({before}, {after}) removes more than the {shape[dim]} positions of "
                f"dimension {dim}."
            )
        if length < shape[dim]:
            x = narrow_unchecked(x, dim, max(-before, 0), length)
        shape[dim] += before + after
        if length < shape[dim]:
            window[dim] = (length, 1)
            starts.append(max(before, 0))
    like = make_spec(shape, x.dtype, x._spec.layout)
    return apply(SliceBackward, x, value or None, *starts, window=tuple(window), like=like)


def _sources(mode: str, size: int, before: int, after: int) -> HostArray:
    """For each position of a padded dimension, the one that it copies."""
    positions = np.arange(-before, size + after, dtype=np.int64)
    kept = size + min(before, 0) + min(after, 0)
    most = {"reflect": size - 1, "circular": kept}.get(mode, max(before, after))
    if max(before, after) > most or size == 0 or size + before + after < 1:
        raise RuntimeError(
            f"pad: {mode} padding of ({before}, {after}) does not fit a dimension of size {size}."
        )
    if mode == "replicate":
        return positions.clip(0, size - 1)
    if mode == "reflect":
        return size - 1 - abs(size - 1 - abs(positions))
    first = max(-before, 0)
    return first + (positions - first) % kept


def _sequence(pad: Sequence[int]) -> Sequence[int]:
    if not isinstance(pad, Sequence):
        raise TypeError(f"pad: expected a sequence of margins such as (1, 1), not {pad!r}.")
    return pad


def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: Number | None = None
) -> Tensor:
    """`input` with margins. `pad` has a pair (before, after) per dimension, from the last one back.

    `mode` is "constant", "reflect", "replicate" or "circular". A negative margin crops.

    >>> flow.nn.functional.pad(flow.ones(2), (1, 0)).tolist()
    [0.0, 1.0, 1.0]
    """
    ndim, amounts = tensor_argument("pad", input).ndim, integers("pad", _sequence(pad))
    if len(amounts) % 2 or len(amounts) > 2 * ndim:
        raise RuntimeError(
            f"pad: {amounts} must be pairs, for at most the {ndim} dimensions of "
            f"{input._spec.shape}."
        )
    pairs = enumerate(zip(amounts[::2], amounts[1::2], strict=True))
    margins = {ndim - 1 - number: pair for number, pair in pairs if pair != (0, 0)}
    if mode == "constant":
        return _with_constant(input, margins, value)
    if mode not in ("reflect", "replicate", "circular"):
        raise NotImplementedError(
            f'pad: mode must be "constant", "reflect", "replicate" or "circular", not {mode!r}.'
        )
    if value:
        raise RuntimeError(f"pad: the mode {mode!r} takes no value, but got {value}.")
    sources = {dim: _sources(mode, input.shape[dim], *pair) for dim, pair in margins.items()}
    for dim, positions in sources.items():
        input = input.index_select(dim, replicated_constant(input, positions))
    return input if sources else apply(Contiguous, input)
