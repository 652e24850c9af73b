"""`bincount`, `unique`, `unique_consecutive`, `isin` and `median`."""

from __future__ import annotations

from typing import Any, overload

from distrt._core.dispatch.op import Number
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert
from distrt._layout import dtypes
from distrt._ops.arguments import existing_dim, integer, numpy_keywords, tensor_argument
from distrt._ops.reductions.base import one_dim, reduce_partial, with_gradient
from distrt._ops.reductions.selection import Selection


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each integer from 0 on occurs in a vector, or the sum of its `weights`.

    >>> flow.tensor([2, 0, 2]).bincount().tolist()
    [1, 0, 2]
    """
    op = "bincount"
    length = integer(op, "minlength", minlength)
    if tensor_argument(op, input).dtype._kind is not dtypes.Kind.INTEGER or input.ndim != 1:
        raise NotImplementedError(f"{op}: expected a vector of integers, not {input._spec}.")
    if length < 0:
        raise RuntimeError(f"{op}: minlength can not be negative, but it is {length}.")
    labels = reduce_partial(op, input).long()
    if weights is None:
        weights = labels.new_ones(labels.shape)
    elif tensor_argument(op, weights, "weights").shape != labels.shape:
        raise RuntimeError(
            f"{op}: the weights {weights._spec.shape} must have the shape {labels._spec.shape}."
        )
    elif weights.dtype is not dtypes.float32:
        weights = weights.double()
    if len(labels):
        if (least := int(labels.min())) < 0:
            raise RuntimeError(f"{op}: the integers can not be negative, but one is {least}.")
        length = max(length, int(labels.max()) + 1)
    return weights.new_zeros(length).index_add(0, labels, weights)


def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct values, always sorted. If asked, also each element's place there, and counts.

    >>> flow.tensor([3, 1, 3]).unique().tolist()
    [1, 3]
    """
    op = "unique"
    if dim is not None:
        raise NotImplementedError(f"{op}: dim={dim} is not supported, only None.")
    x = tensor_argument(op, input).detach()
    values, order = convert(op, x, layout=x._spec.layout.replicated()).flatten().sort()
    distinct, places = _runs(values)
    results = [distinct]
    if return_inverse:
        results.append(places.scatter(0, order, places).reshape(input.shape))
    if return_counts:
        results.append(bincount(places))
    return results[0] if len(results) == 1 else tuple(results)


def _runs(x: Tensor) -> tuple[Tensor, Tensor]:
    """The first of each run of equal slices along dimension 0, and the run of each slice."""
    is_first = (x != x.roll(1, 0)).unsqueeze(-1).flatten(1).any(1)
    is_first[:1] = True
    return x[is_first], is_first.cumsum(0) - 1


def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """One of each run of equal elements, or of equal slices along `dim`.

    If asked, also the run that each one belongs to, and the lengths of the runs.

    >>> flow.tensor([3, 3, 1, 3]).unique_consecutive().tolist()
    [3, 1, 3]
    """
    op = "unique_consecutive"
    x = tensor_argument(op, input).detach()
    x = convert(op, x, layout=x._spec.layout.replicated())
    if dim is None:
        distinct, places = _runs(x.flatten())
    else:
        distinct, places = _runs(x.movedim(existing_dim(op, x, dim), 0))
        distinct = distinct.movedim(0, dim).contiguous()
    results = [distinct]
    if return_inverse:
        results.append(places.reshape(input.shape) if dim is None else places)
    if return_counts:
        results.append(bincount(places))
    return results[0] if len(results) == 1 else tuple(results)


def isin(
    elements: Tensor | Number,
    test_elements: Tensor | Number,
    *,
    assume_unique: bool = False,
    invert: bool = False,
) -> Tensor:
    """Whether each of `elements` is among `test_elements`. Every pair is compared.

    >>> flow.isin(flow.tensor([1, 2]), flow.tensor([2, 5])).tolist()
    [False, True]
    """
    if not isinstance(test_elements, Tensor):
        found = tensor_argument("isin", elements, "elements").eq(test_elements)
    else:
        column = elements.unsqueeze(-1) if isinstance(elements, Tensor) else elements
        found = test_elements.flatten().eq(column).any(-1)
    return ~found if invert else found


def _median_along(input: Tensor, dim: int, keepdim: bool) -> Selection:
    if not one_dim("median", input, dim):
        return input.sort()
    if (size := input.shape[dim]) == 0:
        raise IndexError(f"median: dimension {dim} of the shape {input._spec.shape} is empty.")
    x = reduce_partial("median", input)
    middle = x.detach().argsort(dim).narrow(dim, (size - 1) // 2, 1)
    has_nan, first_nan = x.isnan().max(dim, keepdim=True)
    indices = first_nan.where(has_nan, middle)
    both = x.gather(dim, indices), indices
    return Selection(*(both if keepdim else [each.squeeze(dim) for each in both]))


def _shared_by_ties(grad: Tensor, x: Tensor, out: Tensor) -> Tensor:
    ties = (x == out) | x.isnan()
    return (grad / ties.sum()).where(ties, 0)


@overload
def median(input: Tensor) -> Tensor: ...
@overload
def median(input: Tensor, dim: int, keepdim: bool = False) -> Selection: ...
@numpy_keywords
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | Selection:
    """The middle value, or the lower of two. Along `dim`, the `values` and their `indices`.

    >>> flow.tensor([4, 1, 3, 2]).median().item()
    2
    """
    if dim is not None:
        return _median_along(input, dim, keepdim)
    if tensor_argument("median", input).numel() == 0:
        return input.mean()
    out = _median_along(input.detach().flatten(), 0, keepdim=False).values.clone()
    return with_gradient("median", input, out, _shared_by_ties, input, out)


class CountingMethods:
    bincount = bincount
    median = median
    unique = unique
    unique_consecutive = unique_consecutive
