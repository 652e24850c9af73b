"""Chooses the route for GPU arrays, so that all members of a group choose the same.

The members exchange their capabilities, and the route is a function of all of them. Every NCCL
call, and the creation of a communicator, happens in the collective's turn; see turns.py. A blocking
transfer needs no turn if none of its members has work in the background.
"""

from __future__ import annotations

import functools
import pickle
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from distrt._backends import Array, Backend, cpu_backend
from distrt._backends.plans import plan_cache
from distrt._layout.digest import digest
from distrt._layout.world import world
from distrt._transport.collectives import algorithms, turns
from distrt._transport.collectives.rounds import Post, Rounds, post_now, run_now
from distrt._transport.collectives.route import HOST
from distrt._transport.connection import DATA, link
from distrt._transport.groups import CollectiveDescriptor, Group
from distrt._transport.watchdog.handshake import HAS_BACKGROUND_WORK, NEW_CAPABILITIES, shake_hands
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
        #: By group and MPI tag, the capabilities that the members last exchanged with that tag.
        self.capabilities: dict[tuple[Group, int], tuple[Capabilities, ...]] = {}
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


def is_new(group: Group, tag: int, own: Capabilities) -> bool:
    """Whether the other members have yet to hear of this one's capabilities."""
    known = _table.capabilities.get((group, tag))
    return known is None or known[group.index] != own


def share_capabilities(group: Group, tag: int, post: Post, own: Capabilities) -> Rounds:
    gathered: list[Array] = []
    steps = algorithms.all_gather_bytes(group, pickle.dumps(own), gathered)
    yield from HOST.rounds(cpu_backend, post, steps)
    _table.capabilities[group, tag] = tuple(map(pickle.loads, gathered))


def shared_capabilities(group: Group, tag: int) -> tuple[Capabilities, ...]:
    return _table.capabilities[group, tag]


def begin_gpu_transfer(
    group: Group, descriptor: CollectiveDescriptor, lineage: int, backend: Backend
) -> GpuRoute:
    """Do the handshake and return the route. Capabilities are exchanged only if they changed."""
    own = capabilities_of(backend)
    bits = NEW_CAPABILITIES * is_new(group, DATA, own) | HAS_BACKGROUND_WORK * bool(link.background)
    bits = shake_hands(group, descriptor, lineage, bits)
    if bits & NEW_CAPABILITIES:
        run_now(share_capabilities(group, DATA, post_now, own), descriptor.description, group.ranks)
    chooser = choose_in_turn if bits & HAS_BACKGROUND_WORK else choose
    return chooser(group, descriptor, backend, shared_capabilities(group, DATA))


def route_name(group: Group, backend: Backend) -> str:
    """Implements `Transport.route_name`."""
    route = begin_gpu_transfer(
        group, CollectiveDescriptor("a question about the route"), 0, backend
    )
    link.release()
    return route.name


def suits_nccl(capabilities: Sequence[Capabilities], needed: int = HAS_NCCL) -> bool:
    """Whether every member has the `needed` bit and a GPU of its own, as NCCL requires."""
    have_own_gpus = len({gpu for gpu, _ in capabilities}) == len(capabilities)
    return have_own_gpus and all(bits & needed for _, bits in capabilities)


def choose(
    group: Group,
    descriptor: CollectiveDescriptor,
    backend: Backend,
    capabilities: tuple[Capabilities, ...],
    post: Post = post_now,
) -> GpuRoute:
    """Return the route. If the capabilities suit NCCL, all members must be in this call."""
    route = _table.routes.get((group, capabilities))
    if route is None:
        route = _nccl_route(group, descriptor, backend, capabilities, post)
        route = _table.routes[group, capabilities] = route or _mpi_route(capabilities)
    if route.name == "nccl":
        backend.before_host_read = await_nccl
    return route


def choose_in_turn(
    group: Group,
    descriptor: CollectiveDescriptor,
    backend: Backend,
    capabilities: tuple[Capabilities, ...],
) -> GpuRoute:
    """`choose`, for a blocking transfer whose members may have work in the background."""
    if not suits_nccl(capabilities):
        return choose(group, descriptor, backend, capabilities)
    run_now(turns.take_turn(group, DATA, post_now), descriptor.description, group.ranks)
    route = choose(group, descriptor, backend, capabilities)
    turns.end_turn(group, DATA)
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
    post: Post,
) -> GpuRoute | None:
    """Create an NCCL communicator on all members, or return None on all of them."""
    from distrt._backends.cuda import nccl, switches
    from distrt._transport.collectives.nccl_route import NcclRoute

    warn = functools.partial(switches.report_missing, "NCCL", instead="GPU arrays go through MPI")
    if not suits_nccl(capabilities, WANTS_NCCL):
        return None
    if lacking := [index for index, (_, bits) in enumerate(capabilities) if not bits & HAS_NCCL]:
        if group.index == lacking[0]:
            warn(reason=_why_no_nccl())
        return None

    def gather(value: Any, waiting_in: str) -> list[Any]:
        gathered: list[Array] = []
        steps = algorithms.all_gather_bytes(group, pickle.dumps(value), gathered)
        run_now(HOST.rounds(cpu_backend, post, steps), waiting_in, group.ranks)
        return list(map(pickle.loads, gathered))

    def together(step: Any) -> tuple[Any, bool]:
        """What `step` gives here, and whether it has worked on all members."""
        try:
            with watched("the start of NCCL", group.ranks):
                result, failure = backend.bind(step)(), None
        except RuntimeError as error:
            result, failure = None, f"{error} on rank {world.rank}; NCCL_DEBUG=INFO says more"
        # If the others are left blocked in NCCL, the report of the timeout shows this description.
        waiting_in = f"the start of NCCL: {failure}" if failure else descriptor.description
        failures = list(filter(None, gather(failure, waiting_in)))
        if failures and group.index == 0:
            warn(reason=failures[0])
        return result, not failures

    unique_id, has_worked = together(nccl.load().get_unique_id if group.index == 0 else bytes)
    if not has_worked:
        return None
    unique_id = gather(unique_id, descriptor.description)[0]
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
