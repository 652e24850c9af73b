"""The interface through which the rest of distrt communicates.

It has two implementations: `MpiTransport` in mpi.py, and `FakeTransport` in fake.py for planning.

To add a collective:

1. Declare and document it here, as an abstract method of `Transport`.
2. Implement it in `MpiTransport`. If it needs an algorithm of its own, and not only `exchange`,
   write its schedule in _layout/collectives.py, follow that in collectives/algorithms.py, and add
   a method to `Route` in collectives/route.py.
3. Implement it in `FakeTransport`. Until both classes have it, `import distrt` raises a TypeError.
4. Call it as `transport.current.name(...)`. Only distrt/comm.py exposes collectives to users.
5. List its kind in `Transfer` (_core/trace/events.py), and price it in `transfer_load`
   (_planning/costs.py), so that traces and plans show it.
"""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from distrt._backends import Array, Backend
from distrt._transport.groups import CollectiveDescriptor, Group

#: A send list or a receive list: pairs of a world rank and an array.
PeerArrays = Sequence[tuple[int, Array]]
#: The shape, dtype and device type that a receiver expects. None accepts any.
ExpectedHeader = tuple[tuple[int, ...] | None, str | None, str | None]


class Header(NamedTuple):
    """Describes the array in a point-to-point message."""

    shape: tuple[int, ...]
    dtype: str
    device_type: str
    #: Whether the receiver may rely on the header instead of saying what it expects.
    is_public: bool = True


class Work(Protocol):
    """The handle of an asynchronous collective."""

    @property
    def has_succeeded(self) -> bool:
        """Whether the result is in place already. This depends on timing."""

    def finish(self) -> None:
        """Wait until the result is in place. On a GPU, the current stream waits for it.

        After a DivergenceError nothing has moved between ranks.
        """


class Transport(abc.ABC):
    """Every way in which ranks exchange data.

    All members of `group` call a collective. It begins with a handshake, which raises
    DivergenceError unless they all pass the same `descriptor` and `lineage`. The lineage is a hash
    of the ops that made a global tensor, and is 0 for local data.

    Arrays are C-contiguous and belong to `backend`. Peers and roots are world ranks. On a GPU a
    transfer is ordered on the current stream like a kernel, and may still run after it returns.
    """

    # Blocking collectives

    @abc.abstractmethod
    def agree(
        self, group: Group, descriptor: CollectiveDescriptor, lineage: int = 0, flag: bool = False
    ) -> bool:
        """A barrier that consists of the handshake alone. Returns whether any member set `flag`."""

    @abc.abstractmethod
    def gather_objects(
        self, group: Group, descriptor: CollectiveDescriptor, value: Any
    ) -> list[Any]:
        """All-gather small picklable values. Returns them in group order."""

    @abc.abstractmethod
    def exchange(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        backend: Backend,
        sends: PeerArrays,
        receives: PeerArrays,
    ) -> None:
        """A sparse all-to-all: send each array of `sends`, and fill each array of `receives`."""

    @abc.abstractmethod
    def all_reduce(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        backend: Backend,
        array: Array,
    ) -> Array:
        """Return a new array with the sum of the members' arrays. All members get the same bits.

        Half precision is summed in float32, and rounded at each level of the group's tree. NCCL
        rounds it after every addend. The sum of bools is their "or".
        """

    @abc.abstractmethod
    def reduce_scatter(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        backend: Backend,
        parts: list[Array],
    ) -> Array:
        """On member i, return a new array with the members' `parts[i]`, summed as above."""

    @abc.abstractmethod
    def all_gather(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        backend: Backend,
        piece: Array,
        out: Array,
        counts: Sequence[int],
    ) -> None:
        """Fill `out`, in flat order, with the members' pieces, which have `counts` elements."""

    @abc.abstractmethod
    def broadcast(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        backend: Backend,
        array: Array,
        root: int,
    ) -> None:
        """Overwrite every member's `array` with that of `root`."""

    @abc.abstractmethod
    def route_name(self, group: Group, backend: Backend) -> str:
        """Name the route, such as "nccl", that GPU arrays take in a group of two or more."""

    # Asynchronous collectives

    @abc.abstractmethod
    def start_all_reduce(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        backend: Backend,
        array: Array,
        channel: str = "",
        epoch: int = 0,
    ) -> Work:
        """Start an in-place `all_reduce`, without waiting for the other members.

        Leave `array` alone until the work has finished. The collectives on one `channel` run in
        order, so all members must start them in the same order. `epoch` numbers the training
        step, so that ranks which aborted a step at different points can resynchronise.
        """

    @abc.abstractmethod
    def start_reduce_scatter(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        backend: Backend,
        parts: list[Array],
        out: Array,
        channel: str = "",
        epoch: int = 0,
    ) -> Work:
        """Start a `reduce_scatter` into `out`, in the manner of `start_all_reduce`.

        `out` has the shape of this member's part, and overlaps no part. Parts are only read.
        """

    @abc.abstractmethod
    def start_all_gather(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        backend: Backend,
        piece: Array,
        out: Array,
        counts: Sequence[int],
        channel: str = "",
        epoch: int = 0,
    ) -> Work:
        """Start an `all_gather`, in the manner of `start_all_reduce`.

        `piece` is copied into `out` before this returns, so it may then be overwritten.
        """

    @abc.abstractmethod
    def progress(self) -> None:
        """Advance every asynchronous collective as far as possible without waiting.

        Those on the host advance without it. Work on a GPU is queued only here and in waits.
        """

    # Point-to-point messages

    @abc.abstractmethod
    def send(self, peer: int, backend: Backend, array: Array, header: Header) -> None:
        """Send `array` to `peer`. It may be overwritten once this returns."""

    @abc.abstractmethod
    def receive_header(self, peer: int, expected: ExpectedHeader = (None, None, None)) -> Header:
        """Return the header of the next array from `peer`, without consuming the message.

        `expected` is not checked. It is a hint for a transport that has no real sender.
        """

    @abc.abstractmethod
    def receive(self, peer: int, backend: Backend, out: Array) -> None:
        """Fill `out` with the next array from `peer`. It must have the header's shape and dtype."""
