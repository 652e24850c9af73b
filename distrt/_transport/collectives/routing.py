"""Chooses the route for GPU arrays, so that all members of a group choose the same.

The members exchange their capabilities, and the route is a function of all of them. Every NCCL
call, and the creation of a communicator, directly follows a handshake or rendezvous in which all
members blocked. So any two ranks issue their calls in the same order, and no NCCL kernel is left
waiting for its peers.
"""

from __future__ import annotations

import functools
import pickle
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from distrt._backends import Backend
from distrt._backends.plans import plan_cache
from distrt._layout.digest import digest
from distrt._layout.world import world
from distrt._transport.collectives import wire
from distrt._transport.connection import IN_TRANSFER, link
from distrt._transport.groups import CollectiveDescriptor, Group
from distrt._transport.watchdog.handshake import NEW_CAPABILITIES, shake_hands
from distrt._transport.watchdog.waiting import wait, watched

if TYPE_CHECKING:
    from distrt._transport.collectives.gpu_routes import GpuRoute

# The bits of `Capabilities`.
WANTS_NCCL, HAS_NCCL, DIRECT, PINNED = 1, 2, 4, 8
#: How long to spin before sleeping. Waits for the GPU are common, and oversleeping leaves it idle.
_SPIN_SECONDS = 1.0


class Capabilities(NamedTuple):
    """Which GPU a rank uses, and which routes it can and may take."""

    #: A hash of the host and of the GPU's address.
    gpu: int
    bits: int


class _RouteTable:
    """What this rank has agreed with its peers about routes."""

    def __init__(self) -> None:
        #: By group, the capabilities that its members last exchanged in a blocking transfer.
        self.capabilities: dict[Group, tuple[Capabilities, ...]] = {}
        #: Never emptied: a rank that forgot a route would create its communicator again, alone.
        self.routes: dict[tuple[Group, tuple[Capabilities, ...]], GpuRoute] = {}
        #: The ranks with which this one shares an NCCL communicator, itself included.
        self.nccl_ranks: set[int] = set()


_table = _RouteTable()


@plan_cache(64)
def capabilities_of(backend: Backend) -> Capabilities:
    from distrt._backends.cuda import nccl, switches

    bits = PINNED if switches.is_on("pinned") else 0
    if link.reads_gpu and switches.is_on("cuda_aware_mpi"):
        bits |= DIRECT
    if switches.is_on("nccl"):
        bits |= WANTS_NCCL if _why_no_nccl() else WANTS_NCCL | HAS_NCCL
    assert backend.device.index is not None
    return Capabilities(digest(nccl.gpu_name(backend.xp, backend.device.index)), bits)


def _why_no_nccl() -> str | None:
    from distrt._backends.cuda import nccl

    try:
        nccl.load()
    except ImportError as error:
        return str(error)
    return None


def begin_gpu_transfer(
    group: Group, descriptor: CollectiveDescriptor, lineage: int, backend: Backend
) -> GpuRoute:
    """Do the handshake and return the route. Capabilities are exchanged only if they changed."""
    own, capabilities = capabilities_of(backend), _table.capabilities.get(group)
    is_new = capabilities is None or capabilities[group.index] != own
    if (
        shake_hands(group, descriptor, lineage, NEW_CAPABILITIES if is_new else 0)
        & NEW_CAPABILITIES
    ):
        capabilities = _table.capabilities[group] = tuple(
            _all_gather_objects(group, descriptor, own)
        )
    assert capabilities is not None
    return choose(group, descriptor, backend, capabilities)


def route_name(group: Group, backend: Backend) -> str:
    """Implements `Transport.route_name`."""
    route = begin_gpu_transfer(
        group, CollectiveDescriptor("a question about the route"), 0, backend
    )
    link.release()
    return route.name


def _all_gather_objects(group: Group, descriptor: CollectiveDescriptor, value: Any) -> list[Any]:
    """All-gather `value` inside a transfer, keeping the connection reserved."""
    values = wire.all_gather_objects(group, descriptor, pickle.dumps(value))
    link.refusal = IN_TRANSFER
    return values


def suits_nccl(capabilities: Sequence[Capabilities], needed: int = HAS_NCCL) -> bool:
    """Whether every member has the `needed` bit and a GPU of its own, as NCCL requires."""
    have_own_gpus = len({gpu for gpu, _ in capabilities}) == len(capabilities)
    return have_own_gpus and all(bits & needed for _, bits in capabilities)


def choose(
    group: Group,
    descriptor: CollectiveDescriptor,
    backend: Backend,
    capabilities: tuple[Capabilities, ...],
) -> GpuRoute:
    """Return the route. If the capabilities suit NCCL, all members must be in this call."""
    route = _table.routes.get((group, capabilities))
    if route is None:
        route = _nccl_route(group, descriptor, backend, capabilities) or _mpi_route(capabilities)
        _table.routes[group, capabilities] = route
    if route.name == "nccl":
        backend.before_host_read = await_nccl
    return route


def _mpi_route(capabilities: Sequence[Capabilities]) -> GpuRoute:
    from distrt._transport.collectives import gpu_routes

    if all(bits & DIRECT for _, bits in capabilities):
        return gpu_routes.DirectRoute()
    if all(bits & PINNED for _, bits in capabilities):
        return gpu_routes.PinnedRoute()
    return gpu_routes.PlainRoute()


def _nccl_route(
    group: Group,
    descriptor: CollectiveDescriptor,
    backend: Backend,
    capabilities: Sequence[Capabilities],
) -> GpuRoute | None:
    """Create an NCCL communicator on all members, or return None on all of them."""
    from distrt._backends.cuda import nccl, switches
    from distrt._transport.collectives.gpu_routes import NcclRoute

    warn = functools.partial(switches.report_missing, "NCCL", instead="GPU arrays go through MPI")
    if not suits_nccl(capabilities, WANTS_NCCL):
        return None
    if lacking := [index for index, (_, bits) in enumerate(capabilities) if not bits & HAS_NCCL]:
        if group.index == lacking[0]:
            warn(reason=_why_no_nccl())
        return None

    def together(step: Any) -> tuple[Any, bool]:
        """What `step` gives here, and whether it has worked on all members."""
        try:
            with watched("the start of NCCL", group.ranks):
                result, failure = backend.bind(step)(), None
        except RuntimeError as error:
            result, failure = None, f"{error} on rank {world.rank}; NCCL_DEBUG=INFO says more"
        # If the others are left blocked in NCCL, the report of the timeout shows this description.
        waiting_in = (
            CollectiveDescriptor(f"the start of NCCL: {failure}") if failure else descriptor
        )
        failures = list(filter(None, _all_gather_objects(group, waiting_in, failure)))
        if failures and group.index == 0:
            warn(reason=failures[0])
        return result, not failures

    unique_id, has_worked = together(nccl.load().get_unique_id if group.index == 0 else bytes)
    if not has_worked:
        return None
    unique_id = _all_gather_objects(group, descriptor, unique_id)[0]
    communicator, has_worked = together(
        functools.partial(nccl.Communicator, backend.xp, group.size, unique_id, group.index)
    )
    if not has_worked:
        return None
    if not together(communicator.connect)[1]:
        communicator.abandon()
        return None
    _table.nccl_ranks.update(group.ranks)
    return NcclRoute(group, communicator)


def await_nccl() -> None:
    """Wait for the NCCL calls so far. Unlike a wait inside CUDA, this ends if a peer is lost."""
    if not _table.nccl_ranks or link.mpi is None:
        return
    from distrt._backends.cuda.nccl import is_idle

    if threading.current_thread() is threading.main_thread() and not is_idle():
        ranks = tuple(sorted(_table.nccl_ranks))
        wait(is_idle, "a transfer on the GPU (NCCL)", ranks, None, _SPIN_SECONDS)


def close() -> None:
    if _table.nccl_ranks:
        from distrt._backends.cuda import nccl

        _table.nccl_ranks.clear()
        nccl.close()
