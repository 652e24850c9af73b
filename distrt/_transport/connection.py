"""This process's connection to the other ranks."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# Message tags. The first three are the channels on which a rank may wait for one that is
# elsewhere in its program, so their messages are counted.
HANDSHAKE, HEADER, READY, DATA, PAYLOAD = range(5)
#: Each lane is a counted channel too. MPI promises no tag above 32767.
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
    #: The `mpi4py.MPI` module. None in a world of one and in a rank's descendants.
    mpi: Any = None
    #: A private copy of COMM_WORLD.
    comm: Any = None
    #: Why no transfer may start now. A transfer sets it and clears it only on success, since
    #: one that was cut short leaves messages that the next would mistake for its own.
    refusal: str | None = NOT_CONNECTED
    #: Messages so far, by channel and then by peer.
    sent: dict[int, list[int]] = field(default_factory=dict)
    received: dict[int, list[int]] = field(default_factory=dict)
    #: Persistent requests, which are freed before MPI is finalised.
    persistent: list[Any] = field(default_factory=list)
    #: Requests and buffers of interrupted transfers. They are kept, since MPI may still write.
    abandoned: list[object] = field(default_factory=list)
    #: Whether this rank's MPI accepts pointers to GPU memory.
    reads_gpu: bool = False
    #: How often to poll before offering the core to another process.
    spins: int = 200
    #: The seconds spent so far waiting for ranks that were elsewhere in their programs.
    waited: float = 0.0
    warn_after: float = 60.0
    timeout: float = 1800.0
    #: Where `distrt run` looks for reports.
    report_dir: Path | None = None


link = Link()


def begin_transfer(description: str) -> None:
    """Take the link. The caller sets `link.refusal` to None when it has finished."""
    if link.refusal is not None:
        raise RuntimeError(f"cannot start {description}: {link.refusal}")
    link.refusal = IN_TRANSFER
