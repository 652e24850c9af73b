"""This process's rank and the size of the job."""

from dataclasses import dataclass


@dataclass(slots=True)
class World:
    """Describes a single rank until `import distrt` starts the transport, which fills it in."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    #: The number of ranks on this rank's node.
    local_size: int = 1
    node_count: int = 1
    #: Whether this is a fake rank of `distrt plan`, which has no peers and no tensor data. Test it
    #: only to skip work on values. Transfers and devices have seams of their own:
    #: `_transport.Transport` and `_backends.platform.Platform`.
    is_fake: bool = False


world = World()
