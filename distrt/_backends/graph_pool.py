"""The interface through which `nn.Graph` captures and replays CUDA graphs."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distrt._backends.base import Array
    from distrt._backends.context import KernelContext


class CaptureError(RuntimeError):
    """Some work could not be captured. None of it has run, and the device is as it was."""


class GraphPool(abc.ABC):
    """A private memory pool for captured work. It lives as long as any of its captures.

    A later capture reuses the memory that an earlier one freed. An array's contents are therefore
    valid only from the launch that writes it to the point where the captured code dropped it.
    """

    @abc.abstractmethod
    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """Capture the kernels of `work` without running them. Returns their launch function."""

    @abc.abstractmethod
    def empty_like(self, array: Array, order: str) -> Array:
        """A new array in the pool."""

    @abc.abstractmethod
    def borrowed(self, array: Array) -> Array:
        """A non-owning view of `array`. It keeps the pool alive, but lets it reuse the memory."""

    @abc.abstractmethod
    def addresses(self, arrays: Sequence[Array]) -> Hashable:
        """A key that is equal for two lists of arrays if one capture can read either list."""

    @abc.abstractmethod
    def fixing_addresses(
        self, results: Callable[[], Iterable[Array]]
    ) -> AbstractContextManager[None]:
        """A context for code that is not captured, but whose results a capture is to read.

        `results` is called when the block ends. If the block allocates in the same way each time,
        they lie at the same addresses from its second run on. The pool keeps that memory.
        """

    @abc.abstractmethod
    def conditions(self) -> Hashable:
        """The settings that a capture freezes. It is out of date once they change."""

    @abc.abstractmethod
    def can_capture(self, op: Any, ctx: KernelContext) -> bool | None:
        """Whether the kernel of `op` can be captured. None if only a trial will tell."""
