"""This process's rank and the size of the job.

A rank's data-loading workers and subprocesses get the same answers as the rank itself.
"""

from distrt._layout.placement import Placement
from distrt._layout.world import world

__all__ = ["all_device_placement", "get_local_rank", "get_node_size", "get_rank", "get_world_size"]


def get_rank() -> int:
    """Return this process's rank.

    Returns:
        A number from 0 to `get_world_size() - 1`.

    Example:
        >>> flow.env.get_rank()
        0
    """
    return world.rank


def get_world_size() -> int:
    """Return the number of ranks in the job.

    Returns:
        The number of ranks, which is 1 without a launcher.

    Example:
        >>> flow.env.get_world_size()
        1
    """
    return world.size


def get_local_rank() -> int:
    """Return this process's position among the ranks on its node.

    Returns:
        A number from 0. By default it selects the rank's GPU.

    Example:
        >>> flow.env.get_local_rank()
        0
    """
    return world.local_rank


def get_node_size() -> int:
    """Return the number of nodes in the job.

    Returns:
        The number of nodes, not the number of ranks on one node.

    Example:
        >>> flow.env.get_node_size()
        1
    """
    return world.node_count


def all_device_placement(type: str) -> Placement:
    """Return the placement of all ranks on one type of device.

    Args:
        type: "cpu" or "cuda".

    Returns:
        The same one-dimensional placement as `flow.placement.all(type)`.

    Raises:
        ValueError: If `type` is not a device type.

    Example:
        >>> flow.env.all_device_placement("cpu") == flow.placement("cpu", [0])
        True
    """
    return Placement.all(type)
