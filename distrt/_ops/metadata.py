"""Questions about a tensor that its spec answers."""

from __future__ import annotations

from typing import overload

from distrt._core.tensor import Tensor
from distrt._layout.spec import Size
from distrt._ops.arguments import normalize_dim

__all__ = ["is_floating_point", "is_tensor", "numel"]


def is_tensor(obj: object) -> bool:
    """Whether `obj` is a tensor.

    >>> flow.is_tensor([1.0])
    False
    """
    return isinstance(obj, Tensor)


def numel(input: Tensor) -> int:
    """The number of elements of the global tensor.

    >>> flow.numel(flow.ones(2, 3))
    6
    """
    return input._spec.numel


def is_floating_point(input: Tensor) -> bool:
    """Whether the dtype is a floating point one.

    >>> flow.ones(2).is_floating_point()
    True
    """
    return input._spec.dtype.is_floating_point


@overload
def size(input: Tensor, dim: None = None) -> Size: ...
@overload
def size(input: Tensor, dim: int) -> int: ...
def size(input: Tensor, dim: int | None = None) -> Size | int:
    """The global shape, or its length along `dim`."""
    return input.shape if dim is None else input._spec.shape[_existing_dim("size", input, dim)]


def stride(input: Tensor, dim: int | None = None) -> tuple[int, ...] | int:
    """The strides of the global tensor, which decide what is a view of it."""
    steps = input._spec.strides
    return steps if dim is None else steps[_existing_dim("stride", input, dim)]


def _existing_dim(op: str, input: Tensor, dim: int) -> int:
    if input.ndim == 0:
        raise IndexError(f"{op}: dimension {dim} was asked of a tensor that has no dimensions.")
    return normalize_dim(op, dim, input.ndim)


def dim(input: Tensor) -> int:
    """The number of dimensions."""
    return input._spec.ndim


def element_size(input: Tensor) -> int:
    """The bytes that one element takes."""
    return input._spec.dtype.itemsize


def is_contiguous(input: Tensor) -> bool:
    """Whether the global tensor's elements are in row-major order without gaps."""
    return input._spec.is_contiguous


def _length(input: Tensor) -> int:
    if input.ndim == 0:
        raise TypeError("len: a tensor that has no dimensions has no length.")
    return input._spec.shape[0]


class MetadataMethods:
    size = size
    stride = stride
    dim = ndimension = dim
    numel = nelement = numel
    element_size = element_size
    is_floating_point = is_floating_point
    is_contiguous = is_contiguous
    __len__ = _length
