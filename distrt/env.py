"""This process's place in the job. A rank's workers and subprocesses get the rank's answers."""

from distrt._layout.placement import Placement
from distrt._layout.world import world

__all__ = ["all_device_placement", "get_local_rank", "get_node_size", "get_rank", "get_world_size"]


def get_rank() -> int:
    """This process's rank, from 0 to the world size less one.

    >>> flow.env.get_rank()
    0
    """
    return world.rank


def get_world_size() -> int:
    """The number of ranks in the job.

    >>> flow.env.get_world_size()
    1
    """
    return world.size


def get_local_rank() -> int:
    """This process's position among the ranks on its node.

    >>> flow.env.get_local_rank()
    0
    """
    return world.local_rank


def get_node_size() -> int:
    """The number of nodes in the job.

    >>> flow.env.get_node_size()
    1
    """
    return world.node_count


def all_device_placement(type: str) -> Placement:
    """The placement of every rank on devices of `type`, "cpu" or "cuda".

    >>> flow.env.all_device_placement("cpu") == flow.placement("cpu", [0])
    True
    """
    return Placement.all(type)
