"""`Backend`, the interface between distrt and one device's array library and kernels."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from distrt._layout import dtypes
from distrt._layout.device import Device
from distrt._layout.dtypes import DType

if TYPE_CHECKING:
    from distrt._backends.context import KernelContext
    from distrt._backends.fusion.groups import Group
    from distrt._backends.fusion.primitives import Primitive
    from distrt._backends.graph_pool import GraphPool

#: A NumPy or a CuPy array.
Array: TypeAlias = Any
Kernel: TypeAlias = Callable[..., Any]


class Stage(NamedTuple):
    """One op of a chain that matches a `Fusion`."""

    #: The op, or None for a cast.
    op: Any
    ctx: KernelContext
    #: The position of the operand that is the previous stage's first result, or -1 if none is.
    link: int
    #: The positions of the operands that are dead afterwards, so that results may overwrite them.
    donated: Sequence[int]
    #: Whether anything other than the next stage reads this stage's first result.
    is_kept: bool


class Fusion(NamedTuple):
    """A chain of ops that a back end can run as one kernel."""

    #: The ops' classes, or `registry.CAST`. Each op reads the first result of the one before.
    ops: tuple[type, ...]
    #: Builds the kernel, or returns None to decline. That choice must not depend on `donated`. The
    #: kernel takes one list of operands per stage, with None at `link`. It returns all stages'
    #: results in one list, with the values, dtypes and memory orders that the ops would give; a
    #: result that is not kept may be anything. It may instead write nothing and return None, and
    #: the ops then run one by one.
    build: Callable[[Sequence[Stage]], Kernel | None]
    #: More ops, each of which reads the first op's first operand. Their stages come last.
    siblings: tuple[type, ...] = ()
    #: Whether the first op may be delayed until the other ops' operands are ready.
    may_delay: bool = True


class Backend(abc.ABC):
    """The arrays and kernels of one device. What NumPy and CuPy have in common is in `xp`."""

    #: The `numpy` or `cupy` module.
    xp: Any
    #: The device, with its index if it is a GPU.
    device: Device
    #: Whether arrays are in host memory.
    on_host: bool
    #: Called before the host waits for the device. The transport sets it while queued work depends
    #: on other ranks, so that the wait goes through deadlock detection and cannot hang.
    before_host_read: Callable[[], None] | None = None

    @abc.abstractmethod
    def from_host(self, array: np.ndarray[Any, Any]) -> Array:
        """`array` on this device. On the host that is `array` itself, not a copy."""

    @abc.abstractmethod
    def to_host(self, array: Array) -> np.ndarray[Any, Any]:
        """`array` in host memory, once it is computed. A host array is returned without a copy."""

    @abc.abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """A new C-contiguous array on this device."""

    @abc.abstractmethod
    def add_at(self, target: Array, index: Any, values: Array) -> None:
        """`target[index] += values` for every dtype, where repeated indices all count."""

    @abc.abstractmethod
    def erf(self, array: Array) -> Array:
        """The error function of a float32 or float64 array, which NumPy lacks."""

    def ndtr(self, array: Array) -> Array:
        """The normal distribution function. Generated kernels also keep the digits of its tail."""
        return 0.5 * (1 + self.erf(array * 0.5**0.5))

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Wait for the work that was queued on this device."""

    def matmul(self, a: Array, b: Array, out: Array | None = None) -> Array:
        """`a @ b` for stacks of matrices. Unlike CuPy's, it can be captured in a CUDA graph."""
        return self.xp.matmul(a, b, out=out)

    def cast(self, array: Array, dtype: DType) -> Array:
        """A copy of `array` with elements of `dtype`."""
        return array.astype(dtype._numpy)

    def assign(self, target: Array, source: Array) -> None:
        """`target[...] = source`, for arrays of one shape."""
        target[...] = source

    # Overflow must give infinity silently, for the gradient scaler to find. A warning could be
    # turned into an exception on one rank only.
    @np.errstate(all="ignore")
    def add_up(self, addends: Sequence[Array], out: Array) -> None:
        """Sum in the order given, so that every rank gets the same bits.

        `out` may be one of the first two addends. Half precision is rounded once, at the end, and
        bools are combined with "or".
        """
        if len(addends) == 1:
            if addends[0] is not out:
                out[...] = addends[0]
        elif (dtype := dtypes.from_numpy(out.dtype))._is_half:
            total = self.cast(addends[0], dtypes.float32)
            for addend in addends[1:]:
                total += self.cast(addend, dtypes.float32)
            out[...] = self.cast(total, dtype)
        else:
            self.xp.add(addends[0], addends[1], out=out)
            for addend in addends[2:]:
                out += addend

    def copy_each(self, destinations: Sequence[Array], sources: Sequence[Array]) -> None:
        """`assign` for each pair. No destination overlaps any other array."""
        for destination, source in zip(destinations, sources, strict=True):
            self.assign(destination, source)

    def bind(self, kernel: Kernel) -> Kernel:
        """`kernel`, made to run and allocate on this device whichever one is current."""
        return kernel

    # The meta back end, whose arrays have no data, overrides the next five methods.

    def has_values(self, array: Array) -> bool:
        """Whether `array` holds real values, which can be checked or stored."""
        return True

    def readable(self, op: str, array: Array) -> np.ndarray[Any, Any]:
        """What the program gets when `op` reads `array`, which has been brought to the host."""
        return array

    def from_bytes(self, data: bytes | None, shape: tuple[int, ...], dtype: DType) -> Array:
        """A new array from pickled bytes. They are None if the pickled array had no values."""
        if data is None:
            raise TypeError("pickle: this tensor was pickled in a plan, and has no values.")
        return self.from_host(np.frombuffer(data, dtype._numpy).reshape(shape).copy())

    def repeatable(self, transfer: Kernel) -> Kernel:
        """`transfer(shards, lineage)`, or a wrapper that replays its allocations in its place."""
        return transfer

    def kernel_override(
        self, op: Any, ctx: KernelContext, build: Callable[[KernelContext], Kernel]
    ) -> Kernel | None:
        """A replacement for the whole kernel of `op`, casts included, or None to build it as usual.

        `build` makes the usual kernel for another context.
        """
        return None

    def tuned_kernel(self, op: Any, ctx: KernelContext) -> Kernel | None:
        """A faster replacement for the plain formula of `op` at `ctx`, if there is one.

        It takes the operands' shards in their own dtypes, half precision included.
        """
        return None

    def foreach_kernel(
        self, op: Any, contexts: Sequence[KernelContext], columns: int
    ) -> Kernel | None:
        """A kernel that runs an in-place op on many tensors at once, if there is one.

        There is one context per tensor. The op's first `columns` operands differ between contexts,
        and the others are common to all. The kernel takes a sequence of shards (every context's
        first operand, then every second one, and so on) followed by the common operands. It updates
        the shards in place, and returns the indices of the contexts that it skipped.
        """
        return None

    def batched_product(self, op: Any, ctx: KernelContext, dtype: DType) -> Kernel | None:
        """A kernel that runs several products of the same shapes as one batch, if that is faster.

        It takes a list of operands per product. In each position, the lists have the same array,
        or row-major arrays that lie one after another. It returns a list of results of `dtype`,
        which share one allocation. Or it returns None, and the products run one by one.
        """
        return None

    def graph_pool(self) -> GraphPool | None:
        """A new memory pool for CUDA graph capture, or None if this device cannot capture."""
        return None

    def fusions(self) -> Sequence[Fusion]:
        """The chains of ops that have fused kernels here, in the order in which to try them."""
        return ()

    def can_fuse(self, primitive: Primitive, elements: int) -> bool:
        """Whether a generated kernel supports `primitive`. `elements` counts its largest array."""
        return False

    def is_worth_fusing(self, primitives: Sequence[Primitive], elements: int) -> bool:
        """Whether a group of these gets a generated kernel. Otherwise its ops keep their own.

        Replicas may group their ops differently. So the answer must be yes for any group with an
        op whose own kernel gives other bits than the generated one.
        """
        return False

    def fused_kernel(self, group: Group, reused: Mapping[int, int]) -> Kernel:
        """A kernel that takes the group's inputs, and returns a list of its outputs.

        `reused` maps an output's index to that of an input which it may overwrite. The inputs may
        be followed by one argument per output: a row-major array to write it into, or None.
        """
        raise NotImplementedError
