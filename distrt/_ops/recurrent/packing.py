"""Converts between padded sequences and packed ones, which hold no padding.

Packed data has the rows of one time step after another. The sequences are sorted from the longest
to the shortest, and `batch_sizes` says how many of them reach each step. Lengths and batch sizes
decide shapes, so they are read on the host and must be the same on every rank.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from distrt._core.tensor import Tensor
from distrt._core.tensor.host import HostArray, from_whole
from distrt._layout.layout import HOST
from distrt._ops.arguments import integers, tensor_argument
from distrt._ops.shaping.padding import pad
from distrt._ops.shaping.parts import replicated_constant


def host_counts(op: str, counts: Tensor | Sequence[int]) -> HostArray:
    values = counts.tolist() if isinstance(counts, Tensor) else counts
    return np.array(integers(op, [values]), np.int64)


def _is_descending(counts: HostArray) -> bool:
    return len(counts) > 0 and counts[-1] > 0 and bool((counts[:-1] >= counts[1:]).all())


def checked_batch_sizes(op: str, data: Tensor, batch_sizes: Tensor) -> list[int]:
    sizes = host_counts(op, batch_sizes)
    if not _is_descending(sizes) or sizes.sum() != len(data):
        raise RuntimeError(
            f"{op}: batch_sizes must be positive, never increase, and add up to the {len(data)} "
            f"rows of the data, but it is {sizes.tolist()}."
        )
    return list(map(int, sizes))


def _pack_padded_sequence(
    input: Tensor, lengths: Tensor | Sequence[int], batch_first: bool
) -> tuple[Tensor, Tensor]:
    """The packed data and the batch sizes of sequences that are sorted by length."""
    op = "pack_padded_sequence"
    counts = host_counts(op, lengths)
    if tensor_argument(op, input).ndim < 2:
        raise RuntimeError(f"{op}: the shape {input._spec.shape} lacks a time or a batch.")
    steps = input.transpose(0, 1) if batch_first else input
    time, batch = steps.shape[:2]
    if len(counts) != batch or not _is_descending(counts) or counts[0] > time:
        raise RuntimeError(
            f"{op}: lengths must be {batch} numbers from 1 to {time}, which descend unless "
            f"enforce_sorted is False, but it is {counts.tolist()}."
        )
    is_present = np.arange(counts[0])[:, None] < counts
    rows = replicated_constant(input, np.flatnonzero(is_present))
    data = steps.flatten(0, 1).index_select(0, rows)
    return data, from_whole(is_present.sum(1), HOST)


def _pad_packed_sequence(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: int
) -> tuple[Tensor, Tensor]:
    """The sequences, padded to at least `total_length` steps, and their lengths."""
    op = "pad_packed_sequence"
    sizes = checked_batch_sizes(op, tensor_argument(op, data, "data"), batch_sizes)
    sizes += [0] * (total_length - len(sizes))
    is_present = np.arange(sizes[0]) < np.array(sizes)[:, None]
    rows = np.full(is_present.shape, len(data))
    rows[is_present] = np.arange(len(data))
    with_padding = pad(data, (*[0] * (2 * data.ndim - 1), 1), value=padding_value)
    padded = with_padding[replicated_constant(data, rows.T if batch_first else rows)]
    return padded, from_whole(is_present.sum(0), HOST)
