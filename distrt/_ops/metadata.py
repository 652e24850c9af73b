"""`size`, `numel`, `stride` and the other queries that need only a tensor's spec."""

from __future__ import annotations

from typing import Any, overload

from distrt._core.tensor import Tensor
from distrt._layout.spec import Size
from distrt._ops.arguments import existing_dim, tensor_argument
from distrt._ops.memory_formats import MemoryFormat, wants_contiguous

__all__ = ["is_complex", "is_floating_point", "is_tensor", "numel"]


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
    return tensor_argument("numel", input)._spec.numel


def is_floating_point(input: Tensor) -> bool:
    """Whether the dtype is a floating point one.

    >>> flow.ones(2).is_floating_point()
    True
    """
    return tensor_argument("is_floating_point", input)._spec.dtype.is_floating_point


def is_complex(input: Tensor) -> bool:
    """False, since there are no complex dtypes.

    >>> flow.ones(2).is_complex()
    False
    """
    tensor_argument("is_complex", input)
    return False


@overload
def size(input: Tensor, dim: None = None) -> Size: ...
@overload
def size(input: Tensor, dim: int) -> int: ...
def size(input: Tensor, dim: int | None = None) -> Size | int:
    """The global shape, or its length along `dim`."""
    return input.shape if dim is None else input._spec.shape[existing_dim("size", input, dim)]


def stride(input: Tensor, dim: int | None = None) -> tuple[int, ...] | int:
    """The strides of the global tensor, which decide what is a view of it."""
    steps = input._spec.strides
    return steps if dim is None else steps[existing_dim("stride", input, dim)]


def dim(input: Tensor) -> int:
    """The number of dimensions."""
    return input._spec.ndim


def element_size(input: Tensor) -> int:
    """The bytes that one element takes."""
    return input._spec.dtype.itemsize


def is_contiguous(input: Tensor, *, memory_format: MemoryFormat | None = None) -> bool:
    """Whether the global tensor's elements are in row-major order without gaps."""
    wants_contiguous("is_contiguous", memory_format)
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
    is_complex = is_complex
    is_sparse = False
    __len__ = _length

    @property
    def itemsize(self: Any) -> int:
        """The bytes that one element takes."""
        return element_size(self)

    @property
    def nbytes(self: Any) -> int:
        """The bytes that the elements of the global tensor take."""
        return numel(self) * element_size(self)
