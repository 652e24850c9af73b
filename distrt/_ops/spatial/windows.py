"""The windows of convolution and pooling: which inputs each output reads, along one dimension."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from distrt._backends import Array
from distrt._core.tensor import Tensor
from distrt._ops.arguments import tensor_argument

#: One value for all spatial dimensions, or one for each.
Sizes = int | tuple[int, ...] | list[int]
Index = tuple[Any, ...]


class Windows(Hashable, Protocol):
    """A set of windows along one dimension, with one window per output position."""

    def count(self, size: int) -> int:
        """The number of windows in a dimension of `size`, which is the output's size."""

    def members(self, size: int) -> list[range]:
        """The input positions in each window."""


@dataclass(frozen=True)
class Sliding:
    """A window of `kernel` taps that moves along a padded dimension."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    #: Negative to leave the end of the input unread.
    after: int = 0
    #: Whether a last window that reaches beyond the padding counts.
    ceil_mode: bool = False

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def count(self, size: int) -> int:
        room = self.before + size + self.after - self.span
        if not self.ceil_mode:
            return room // self.stride + 1
        last = -(-room // self.stride)
        # No window starts in the padding at the end.
        return last + (last * self.stride < self.before + size)

    def members(self, size: int) -> list[range]:
        starts = [index * self.stride - self.before for index in range(self.count(size))]
        return [
            range(max(start, start % self.dilation), min(start + self.span, size), self.dilation)
            for start in starts
        ]

    def tiles(self, size: int) -> bool:
        """Whether each input position is in exactly one window, and no window has padding."""
        is_dense = self.dilation == 1 and self.before == self.after == 0
        return is_dense and size % self.kernel == 0 and self.kernel in (self.stride, size)

    def tap(self, tap: int, size: int) -> tuple[slice, slice]:
        """The outputs for which `tap` is not in the padding, and the inputs that it reads there."""
        offset = tap * self.dilation - self.before
        first = max(0, -(offset // self.stride))
        stop = min(self.count(size), (size - 1 - offset) // self.stride + 1)
        if stop <= first:
            return slice(0), slice(0)
        start, end = (index * self.stride + offset for index in (first, stop))
        return slice(first, stop), slice(start, end, self.stride)


@dataclass(frozen=True)
class Adaptive:
    """A fixed number of windows that share a dimension as evenly as they can."""

    output_size: int

    def count(self, size: int) -> int:
        return self.output_size

    def members(self, size: int) -> list[range]:
        count = self.output_size
        return [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]


def taps(windows: Sequence[Sliding], shape: Sequence[int]) -> Iterator[tuple[Index, Index]]:
    """`Sliding.tap` over the last dimensions of `shape`, for each tap in row-major order."""
    by_dimension = (
        [window.tap(tap, size) for tap in range(window.kernel)]
        for window, size in zip(windows, shape[-len(windows) :], strict=True)
    )
    for pairs in itertools.product(*by_dimension):
        outputs, inputs = zip(*pairs, strict=True)
        yield (..., *outputs), (..., *inputs)


def col2im(xp: Any, patches: Array, windows: Sequence[Sliding], shape: Sequence[int]) -> Array:
    """The image of `shape` that is the sum of `patches`, which are (..., taps, *positions)."""
    image = xp.zeros(shape, patches.dtype)
    by_tap = xp.moveaxis(patches, -len(windows) - 1, 0)
    for tap, (source, target) in enumerate(taps(windows, shape)):
        image[target] += by_tap[tap][source]
    return image


def per_dimension(op: str, name: str, value: Any, ndim: int, least: int) -> tuple[int, ...]:
    """The argument `name` as `ndim` integers, of which none is below `least`."""
    given = value if isinstance(value, list | tuple) else (value,)
    try:
        values = tuple(map(operator.index, given))
    except TypeError:
        raise TypeError(f"{op}: {name} must be an integer or integers, not {value!r}.") from None
    if len(values) not in (1, ndim):
        raise RuntimeError(
            f"{op}: {name} is {value}, but it needs one value, or one for each of the {ndim} "
            "spatial dimensions."
        )
    if min(values) < least:
        raise RuntimeError(f"{op}: {name} must be at least {least}, not {value}.")
    return values * (ndim // len(values))


def spatial_size(op: str, input: Tensor, ndim: int) -> tuple[int, ...]:
    """The last `ndim` sizes of an input that has channels before them, and perhaps a batch."""
    shape = tensor_argument(op, input)._spec.shape
    if len(shape) - ndim not in (1, 2):
        raise RuntimeError(
            f"{op}: the input must have {ndim + 2} dimensions, or {ndim + 1} without a batch, but "
            f"its shape is {shape}."
        )
    if 0 in shape[-ndim:]:
        raise RuntimeError(f"{op}: the input's shape {shape} has an empty spatial dimension.")
    return shape[-ndim:]


def check_fit(op: str, windows: tuple[Sliding, ...], sizes: tuple[int, ...]) -> None:
    pairs = list(zip(windows, sizes, strict=True))
    if any(window.count(size) < 1 for window, size in pairs):
        padded = tuple(window.before + size + window.after for window, size in pairs)
        raise RuntimeError(
            f"{op}: the kernel spans {tuple(window.span for window in windows)}, which is more "
            f"than the padded input's {padded}. Use a larger input or more padding."
        )
