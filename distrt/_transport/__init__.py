"""Moves arrays between ranks, and turns every deadlock into an error.

Callers use `transport.current`, whose methods are declared in interface.py. Start there to add a
collective. This is the only package that imports mpi4py.

    interface.py    the `Transport` interface
    mpi.py          its real implementation
    fake.py         its implementation without peers, for planning
    groups.py       process groups and collective descriptors
    connection.py   the state of this process's MPI connection
    bootstrap/      starting and ending MPI
    collectives/    algorithms, async channels, and routes: MPI, NCCL and staging through the host
    watchdog/       handshakes, waiting and deadlock detection
"""

from distrt._transport.bootstrap.startup import start
from distrt._transport.connection import link
from distrt._transport.fake import FakeTransport
from distrt._transport.groups import CollectiveDescriptor, Group, group, world_group
from distrt._transport.interface import Header, Transport, Work
from distrt._transport.mpi import MpiTransport
from distrt._transport.watchdog.handshake import DivergenceError
from distrt._transport.watchdog.status import set_scope_describer

__all__ = [
    "CollectiveDescriptor",
    "DivergenceError",
    "Group",
    "Header",
    "Transport",
    "Work",
    "current",
    "group",
    "set_scope_describer",
    "start",
    "use_fake",
    "world_group",
]

#: The transport in use. Write `transport.current` at each call, since `use_fake` rebinds it.
current: Transport = MpiTransport()
# Made now, so that a collective without a fake counterpart fails every import, not only a plan.
_fake = FakeTransport()


def use_fake(nodes: dict[int, int]) -> None:
    """Send all later transfers to the fake transport. `nodes` has the node of each rank."""
    global current
    link.nodes = nodes
    group.cache_clear()
    current = _fake
