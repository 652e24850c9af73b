"""The state of this process's MPI connection, and the message tags that it uses."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# MPI tags. On the first three a rank may wait for a peer that is elsewhere in its program. Their
# messages are counted, so that the watchdog can tell whether an awaited one was sent.
HANDSHAKE, HEADER, READY, DATA, PAYLOAD = range(5)
#: One tag for each async channel. These messages are counted too. MPI guarantees no tag above
#: 32767.
ASYNC_CHANNEL_TAGS = range(1024, 32768)

# Reasons to refuse a transfer.
NOT_CONNECTED = "this process is not connected to other ranks."
DESCENDANT = (
    "this process is a child of a rank (a worker or a subprocess), and only the rank itself can "
    "communicate. Use local tensors here."
)
FINISHED = "MPI has been finalised. Call MPI.Finalize() after the last use of global tensors."
IN_TRANSFER = (
    "an earlier transfer has not finished: an exception interrupted it, or this call comes from "
    "a signal handler or a second thread. Communicate from one thread, and let a signal handler "
    "set a flag that the main loop reads."
)


@dataclass(slots=True)
class Link:
    """The connection to the other ranks. `link` is the only instance."""

    #: The `mpi4py.MPI` module. None in a world of one and in a rank's descendants.
    mpi: Any = None
    #: A private copy of COMM_WORLD.
    comm: Any = None
    #: Why no transfer may start now, or None if one may. A transfer sets it, and clears it only on
    #: success: an interrupted transfer leaves messages that the next would mistake for its own.
    refusal: str | None = NOT_CONNECTED
    #: The number of messages so far, by tag and then by peer.
    sent: dict[int, list[int]] = field(default_factory=dict)
    received: dict[int, list[int]] = field(default_factory=dict)
    #: The node of each rank. Ranks with the same number are on the same node.
    nodes: dict[int, int] = field(default_factory=dict)
    #: By tag, the async channels with unfinished collectives, and the `AwaitedMessage` of each.
    background: dict[int, Any] = field(default_factory=dict)
    #: Advances those channels. Every wait calls it, since a peer may depend on them.
    advance_background: Callable[[], object] = bool
    #: Persistent requests, which are freed before MPI is finalised.
    persistent: list[Any] = field(default_factory=list)
    #: Requests and buffers of interrupted transfers. They are kept, since MPI may still write.
    abandoned: list[object] = field(default_factory=list)
    #: Whether this rank's MPI accepts pointers to GPU memory.
    reads_gpu: bool = False
    #: Whether the ranks hash strings differently, and so disagree on the order of a set.
    hash_seeds_differ: bool = False
    #: How often to poll before offering the core to another process.
    spins: int = 200
    #: The seconds spent so far waiting for ranks that were elsewhere in their programs.
    waited: float = 0.0
    warn_after: float = 60.0
    timeout: float = 1800.0
    #: Where `distrt run` looks for reports.
    report_dir: Path | None = None

    def release(self) -> None:
        """Let the next transfer start. A transfer calls this only once it has succeeded."""
        self.refusal = None


link = Link()


def begin_transfer(description: str) -> None:
    """Reserve the connection, or raise. The caller releases it with `link.release()`."""
    if link.refusal is not None:
        raise RuntimeError(f"cannot start {description}: {link.refusal}")
    link.refusal = IN_TRANSFER
