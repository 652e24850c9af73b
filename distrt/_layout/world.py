"""This process's place in the job."""

from dataclasses import dataclass


@dataclass(slots=True)
class World:
    """A world of one until the transport fills it in, which happens once, at import."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    #: The number of ranks on this rank's node.
    local_size: int = 1
    node_count: int = 1
    #: Whether the other ranks and all data exist only in a plan.
    is_fake: bool = False


world = World()
