"""What a graph needs from a device that can launch many kernels as one."""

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
    """Memory that only captured work uses, for as long as the pool or a capture of it lives.

    What one capture has let go of serves the next. So an address means something only from the
    launch that writes it until the point at which the capturing code dropped the array.
    """

    @abc.abstractmethod
    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """Call `work` with its kernels held back. Returns the function that queues them all."""

    @abc.abstractmethod
    def empty_like(self, array: Array, order: str) -> Array:
        """A new array in the pool."""

    @abc.abstractmethod
    def borrowed(self, array: Array) -> Array:
        """The same memory, in an array that keeps the pool alive but lets it reuse the memory."""

    @abc.abstractmethod
    def addresses(self, arrays: Sequence[Array]) -> Hashable:
        """Equal for two lists of arrays if a capture that read one of them can read the other."""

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
        """The settings that kernels read when they are called, and so freeze when captured."""

    @abc.abstractmethod
    def can_capture(self, op: Any, ctx: KernelContext) -> bool | None:
        """Whether the kernel of `op` can be captured. None if only a trial will tell."""
