"""Batches of sequences that differ in length, for the recurrent layers.

For global tensors, `lengths` describes the whole batch and is the same on every rank.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from distrt._core.tensor import Tensor
from distrt._core.tensor.host import from_whole
from distrt._layout.layout import HOST
from distrt._ops.arguments import tensor_argument
from distrt._ops.recurrent.packing import _pack_padded_sequence, _pad_packed_sequence, host_counts
from distrt._ops.shaping import stack
from distrt._ops.shaping.padding import pad
from distrt._ops.shaping.parts import replicated_constant

__all__ = [
    "PackedSequence",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
]


class PackedSequence(NamedTuple):
    """Sequences without padding: the rows of one time step after another, longest sequence first.

    >>> flow.nn.utils.rnn.pack_sequence([flow.tensor([1, 2]), flow.tensor([3])]).data.tolist()
    [1, 3, 2]
    """

    data: Tensor
    #: How many sequences reach each step. It is a local tensor on the CPU.
    batch_sizes: Tensor
    #: The order into which the batch was sorted, and its inverse. None if it came sorted.
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None


def pack_padded_sequence(
    input: Tensor,
    lengths: Tensor | Sequence[int],
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> PackedSequence:
    """Drop what follows the first `lengths` steps of each sequence of (time, batch, ...).

    >>> flow.nn.utils.rnn.pack_padded_sequence(flow.ones(3, 2), [3, 1]).batch_sizes.tolist()
    [2, 1, 1]
    """
    if enforce_sorted:
        return PackedSequence(*_pack_padded_sequence(input, lengths, batch_first))
    op, dim = "pack_padded_sequence", 0 if batch_first else 1
    counts = host_counts(op, lengths)
    if tensor_argument(op, input).shape[dim : dim + 1] != counts.shape:
        raise RuntimeError(
            f"{op}: {len(counts)} lengths do not fit the batch of the shape {input._spec.shape}."
        )
    order = np.argsort(-counts, kind="stable")
    indices, inverse = (replicated_constant(input, each) for each in (order, np.argsort(order)))
    by_length = input.index_select(dim, indices)
    packed = _pack_padded_sequence(by_length, counts[order].tolist(), batch_first)
    return PackedSequence(*packed, indices, inverse)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The inverse of `pack_padded_sequence`: the padded sequences and their lengths.

    >>> packed = flow.nn.utils.rnn.pack_sequence([flow.tensor([1, 2]), flow.tensor([3])])
    >>> [each.tolist() for each in flow.nn.utils.rnn.pad_packed_sequence(packed)]
    [[[1, 3], [2, 0]], [2, 1]]
    """
    data, batch_sizes, _, inverse = sequence
    if total_length is not None and total_length < len(batch_sizes):
        raise ValueError(
            f"pad_packed_sequence: total_length is {total_length}, but the longest sequence has "
            f"{len(batch_sizes)} steps."
        )
    padded, lengths = _pad_packed_sequence(
        data, batch_sizes, batch_first, padding_value, total_length or 0
    )
    if inverse is None:
        return padded, lengths
    unsorted_lengths = from_whole(lengths.numpy()[inverse.numpy()], HOST)
    return padded.index_select(0 if batch_first else 1, inverse), unsorted_lengths


def pad_sequence(
    sequences: Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stack tensors of (time, ...), each padded to the length of the longest.

    >>> flow.nn.utils.rnn.pad_sequence([flow.tensor([1, 2]), flow.tensor([3])], True).tolist()
    [[1, 2], [3, 0]]
    """
    if padding_side not in ("left", "right"):
        raise ValueError(f"pad_sequence: padding_side is 'left' or 'right', not {padding_side!r}.")
    tensors = [tensor_argument("pad_sequence", each, "a sequence") for each in sequences]
    longest, padded = max(map(len, tensors), default=0), []
    for each in tensors:
        missing = longest - len(each)
        margins = (missing, 0) if padding_side == "left" else (0, missing)
        padded.append(pad(each, (0, 0) * (each.ndim - 1) + margins, value=padding_value))
    return stack(padded, 0 if batch_first else 1)


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Pack tensors of (time, ...).

    >>> flow.nn.utils.rnn.pack_sequence([flow.ones(2), flow.ones(1)]).batch_sizes.tolist()
    [2, 1]
    """
    lengths = [len(each) for each in sequences]
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)
