"""What distrt needs from an array library."""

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
    """One op of a run that a graph would fuse."""

    #: None for a cast.
    op: Any
    ctx: KernelContext
    #: Which operand is the first result of the stage before. It is -1 if none is.
    link: int
    #: The operands that nothing needs afterwards, so that results may be written over them.
    donated: Sequence[int]
    #: Whether its first result is needed beyond the next stage.
    is_kept: bool


class Fusion(NamedTuple):
    """A chain of ops that a back end can run as one kernel."""

    #: The ops' classes, or `registry.CAST`. Each op reads the first result of the one before.
    ops: tuple[type, ...]
    #: Gives None to decline, whatever is donated. The kernel takes a list of operands per stage, with
    #: None at the link and numbers as they were given. It returns all stages' results in one list,
    #: with the values, dtypes and memory orders that the ops would give, and anything for a result
    #: that is not kept. Or it writes nothing and returns None, and the ops run one by one.
    build: Callable[[Sequence[Stage]], Kernel | None]
    #: More ops, each of which reads the first op's first operand. Their stages come last.
    siblings: tuple[type, ...] = ()
    #: Whether the first op may be put off until the operands of the others are ready.
    may_delay: bool = True


class Backend(abc.ABC):
    """One device. Whatever NumPy and CuPy spell alike is reached through `xp` instead."""

    #: The `numpy` or `cupy` module.
    xp: Any
    #: The device, with its index if it is a GPU.
    device: Device
    #: Whether arrays are in host memory.
    on_host: bool
    #: Set by the transport while the device's work may depend on other ranks. It is called before
    #: the host waits for the device, and waits for that work in a way that cannot hang.
    before_host_read: Callable[[], None] | None = None

    @abc.abstractmethod
    def from_host(self, array: np.ndarray[Any, Any]) -> Array:
        """`array` on this device. On the host that is `array` itself, not a copy."""

    @abc.abstractmethod
    def to_host(self, array: Array) -> np.ndarray[Any, Any]:
        """The finished values of `array`. On the host that is `array` itself, not a copy."""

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

    # An overflow is a value, which a gradient scaler looks for. As a warning it could become an
    # exception on one rank only.
    @np.errstate(all="ignore")
    def add_up(self, addends: Sequence[Array], out: Array) -> None:
        """Sum in the order given, so that every rank gets the same bits.

        `out` may be one of the first two addends. Half precision is rounded once, and bools "or".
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
        """A kernel that runs an in-place op at many sites at once, if there is one.

        The op's first `columns` operands differ from site to site. The kernel takes a sequence of
        their shards, one column after another, and then the other operands. It writes into the
        shards, and returns the numbers of the sites that it has left alone.
        """
        return None

    def batched_product(self, op: Any, ctx: KernelContext, dtype: DType) -> Kernel | None:
        """A kernel that does several products of one site at once, if that is faster here.

        It takes a list of operands per product. In each position, the lists have the same array,
        or row-major arrays that lie one after another. It returns a list of results of `dtype`,
        which share one allocation. Or it returns None, and the products run one by one.
        """
        return None

    def graph_pool(self) -> GraphPool | None:
        """A new pool in which to capture work, if this device can."""
        return None

    def fusions(self) -> Sequence[Fusion]:
        """The runs of ops that it has fused kernels for, in the order in which to try them."""
        return ()

    def can_fuse(self, primitive: Primitive, elements: int) -> bool:
        """Whether a generated kernel may do this work, whose largest array has `elements`."""
        return False

    def is_worth_fusing(self, primitives: Sequence[Primitive], elements: int) -> bool:
        """Whether a group of these gets a generated kernel. Otherwise its ops keep their own.

        Replicas may group their ops differently. So the answer must be yes for any group with an
        op whose own kernel gives other bits than the generated one.
        """
        return False

    def fused_kernel(self, group: Group, reused: Mapping[int, int]) -> Kernel:
        """A kernel that takes the group's inputs, and returns a list of its outputs.

        `reused` has, for some outputs, the number of an input that they may be written over.
        After the inputs may come, for each output, None or the row-major array to write it into.
        """
        raise NotImplementedError
