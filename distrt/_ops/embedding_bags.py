"""`embedding_bag`: an embedding lookup, and then a reduction of each bag of rows."""

from __future__ import annotations

import math

from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._layout import dtypes
from distrt._ops.arguments import tensor_argument
from distrt._ops.embedding import embedding
from distrt._ops.indexing.arrays import index_argument
from distrt._ops.offsets import CheckOffsets, checked_offsets
from distrt._ops.reductions.bins import searchsorted
from distrt._ops.shaping.joining import cat

__all__ = ["embedding_bag"]

_OP = "embedding_bag"


class EmbeddingBagOffsets(CheckOffsets):
    name = _OP


def _positions(ids: Tensor) -> Tensor:
    """0, 1, 2, ... in the layout of the vector `ids`."""
    return ids.new_ones(ids.shape, dtype=dtypes.int64).cumsum(0) - 1


def _bags_of(input: Tensor, offsets: Tensor | None, include_last: bool) -> tuple[Tensor, int]:
    """The bag of each id, and the number of bags. An id in no bag gets that number."""
    if input.ndim != (2 if offsets is None else 1) or (offsets is not None and offsets.ndim != 1):
        raise ValueError(
            f"{_OP}: the input must be a matrix without offsets, or a vector with a vector of "
            f"offsets. It has the shape {input._spec.shape}."
        )
    positions = _positions(input.flatten())
    if offsets is None:
        return positions // max(input.shape[1], 1), len(input)
    if include_last and not len(offsets):
        raise RuntimeError(f"{_OP}: with include_last_offset, there must be at least one offset.")
    starts = checked_offsets(EmbeddingBagOffsets, index_argument(_OP, offsets), len(input))
    count = len(offsets) - include_last
    started = searchsorted(starts, positions, right=True)
    return (started - 1).where(started > 0, count), count


def _maxima(rows: Tensor, bags: Tensor, count: int) -> Tensor:
    """The greatest element of each column in each bag. Of ties, the first gets the gradient."""
    shape, values = (count, rows.shape[1]), rows.detach()
    greatest = values.new_full(shape, -math.inf).index_reduce(0, bags, values, "amax")
    wins = (values == greatest[bags]) | values.isnan()
    # An empty bag picks a row of zeros that comes after the others.
    candidates = _positions(bags).unsqueeze(1).where(wins, len(rows))
    first = candidates.new_full(shape, len(rows)).index_reduce(0, bags, candidates, "amin")
    return cat([rows, rows.new_zeros(1, rows.shape[1])]).gather(0, first)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The sum, mean or max of the rows of `weight` that each bag of ids names.

    A bag is a row of the matrix `input`, or the part of the vector `input` that starts at one of
    `offsets`. Ids equal to `padding_idx` do not count, and an empty bag gives zeros.

    >>> table, ids = flow.tensor([[1.0], [3.0]]), flow.tensor([0, 1, 1])
    >>> flow.nn.functional.embedding_bag(ids, table, flow.tensor([0, 2])).tolist()
    [[2.0], [3.0]]
    """
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"{_OP}: mode must be sum, mean or max, not {mode!r}.")
    bags, count = _bags_of(index_argument(_OP, input), offsets, include_last_offset)
    if per_sample_weights is not None:
        if tensor_argument(_OP, per_sample_weights, "per_sample_weights").shape != input.shape:
            raise ValueError(
                f"{_OP}: per_sample_weights {per_sample_weights._spec.shape} must have the shape "
                f"of the input, {input._spec.shape}."
            )
        if mode != "sum":
            raise NotImplementedError(f'{_OP}: per_sample_weights needs mode="sum", not {mode!r}.')
    ids = input.flatten()
    rows = embedding(ids, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    rows = convert(_OP, rows, dtypes.widened(rows.dtype))
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.flatten().unsqueeze(1).to(rows.dtype)
    if padding_idx is not None:
        bags = bags.masked_fill(ids == padding_idx % len(weight), count)
    # One more bag takes the ids that do not count.
    if mode == "max":
        out = _maxima(rows, bags, count + 1)
    else:
        out = rows.new_zeros(count + 1, rows.shape[1]).index_add(0, bags, rows)
    if mode == "mean":
        sizes = bags.new_zeros(count + 1).index_add(0, bags, bags.new_ones(bags.shape))
        out = out / sizes.clamp(min=1).unsqueeze(1)
    return convert(_OP, out[:count], weight.dtype)
