"""`split`, `chunk`, `unbind` and the other functions that cut a tensor into views."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from distrt._core.tensor import Tensor
from distrt._layout.boxes import nested_pieces
from distrt._ops.arguments import (
    existing_dim,
    integer,
    integers,
    keyword_aliases,
    numpy_keywords,
    tensor_argument,
)
from distrt._ops.shaping.pieces import Pieces, pieces, positions, unshard
from distrt._ops.shaping.slices import narrow_unchecked

_cut_keywords = keyword_aliases(
    indices="indices_or_sections",
    sections="indices_or_sections",
    tensor_indices_or_sections="indices_or_sections",
    axis="dim",
)


def split(tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0) -> Pieces:
    """Views of one length along `dim` (the last may be shorter), or of the listed lengths.

    >>> [piece.tolist() for piece in flow.tensor([1, 2, 3]).split(2)]
    [[1, 2], [3]]
    """
    dim = existing_dim("split", tensor, dim, RuntimeError)
    size = tensor._spec.shape[dim]
    lengths = integers("split", [split_size_or_sections])
    if not isinstance(split_size_or_sections, list | tuple) and (step := lengths[0]) > 0:
        lengths = tuple(min(step, size - start) for start in range(0, size or 1, step))
    if min(lengths, default=0) < 0 or sum(lengths) != size:
        raise RuntimeError(
            f"split: dimension {dim} with size {size} cannot be cut into pieces of "
            f"{split_size_or_sections}."
        )
    return pieces(tensor, dim, lengths)


def _split_method(input: Tensor, split_size: int | Sequence[int], dim: int = 0) -> Pieces:
    """`flow.split(input, split_size, dim)`."""
    return split(input, split_size, dim)


def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> Pieces:
    """`flow.split` into pieces of the listed lengths."""
    return split(input, list(split_sizes), dim)


def _count(op: str, count: object) -> int:
    number = integer(op, "the number of pieces", count)
    if number <= 0:
        raise RuntimeError(f"{op}: the number of pieces must be greater than 0, not {number}.")
    return number


@numpy_keywords
def chunk(input: Tensor, chunks: int, dim: int = 0) -> Pieces:
    """At most `chunks` views of one length along `dim`. The last may be shorter.

    >>> [piece.tolist() for piece in flow.tensor([1, 2, 3]).chunk(2)]
    [[1, 2], [3]]
    """
    dim = existing_dim("chunk", input, dim, RuntimeError)
    size, chunks = input._spec.shape[dim], _count("chunk", chunks)
    return split(input, -(-size // chunks) if size else [0] * chunks, dim)


@_cut_keywords
def tensor_split(
    input: Tensor, indices_or_sections: int | Sequence[int] | Tensor, dim: int = 0
) -> Pieces:
    """A number of views that are as even as can be, or the views between the given indices.

    >>> [piece.tolist() for piece in flow.tensor([1, 2, 3, 4]).tensor_split(3)]
    [[1, 2], [3], [4]]
    """
    dim = existing_dim("tensor_split", input, dim, RuntimeError)
    size, cuts = input._spec.shape[dim], indices_or_sections
    if isinstance(cuts, Tensor):
        cuts = cuts.tolist()
    if isinstance(cuts, list | tuple):
        edges = itertools.pairwise([0, *integers("tensor_split", [cuts]), size])
        ranges = [range(size)[start:stop] for start, stop in edges]
    else:
        ranges = nested_pieces(size, [_count("tensor_split", cuts)])
    if sum(map(len, ranges)) == size:
        return pieces(input, dim, [len(each) for each in ranges])
    # Indices that are out of order give pieces that overlap.
    whole = unshard(input, dim)
    return tuple(narrow_unchecked(whole, dim, each.start, len(each)) for each in ranges)


def _even_split(op: str, x: Tensor, cuts: int | Sequence[int], dim: int) -> Pieces:
    shape = x._spec.shape
    if not isinstance(cuts, list | tuple) and shape[dim] % _count(op, cuts):
        raise RuntimeError(
            f"{op}: dimension {dim} of the shape {shape} is not divisible by {cuts}. "
            "Use tensor_split."
        )
    return tensor_split(x, cuts, dim)


@_cut_keywords
def hsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> Pieces:
    """`tensor_split` between columns. A number of pieces must divide them evenly.

    >>> flow.ones(2, 4).hsplit(2)[0].shape
    distrt.Size([2, 2])
    """
    existing_dim("hsplit", input, 0, RuntimeError)
    return _even_split("hsplit", input, indices_or_sections, min(input.ndim - 1, 1))


@_cut_keywords
def vsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> Pieces:
    """`tensor_split` between rows. A number of pieces must divide them evenly.

    >>> flow.ones(2, 4).vsplit(2)[0].shape
    distrt.Size([1, 4])
    """
    if tensor_argument("vsplit", input).ndim < 2:
        raise RuntimeError(f"vsplit: the shape {input._spec.shape} has fewer than 2 dimensions.")
    return _even_split("vsplit", input, indices_or_sections, 0)


@numpy_keywords
def unbind(input: Tensor, dim: int = 0) -> Pieces:
    """A view of each position of `dim`, without that dimension.

    >>> [row.tolist() for row in flow.tensor([[1, 2], [3, 4]]).unbind()]
    [[1, 2], [3, 4]]
    """
    return positions(input, existing_dim("unbind", input, dim))


def _iterate(input: Tensor) -> Iterator[Tensor]:
    if input.ndim == 0:
        raise TypeError("iteration over a 0-d tensor")
    return iter(unbind(input))


def _iterate_backwards(input: Tensor) -> Tensor:
    return input.flip(0)


class SplitMethods:
    split = _split_method
    split_with_sizes = split_with_sizes
    chunk = chunk
    tensor_split = tensor_split
    hsplit = hsplit
    vsplit = vsplit
    unbind = unbind
    __iter__ = _iterate
    __reversed__ = _iterate_backwards
