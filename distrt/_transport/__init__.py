"""Moves arrays between ranks, and turns every way of waiting for ever into an error.

This is the only package that imports mpi4py.
"""

from distrt._transport.bootstrap.startup import start
from distrt._transport.collectives.async_reduce import Reduction, progress, start_all_reduce
from distrt._transport.collectives.blocking import (
    all_gather,
    all_reduce,
    broadcast,
    exchange,
    gather_objects,
    reduce_scatter,
)
from distrt._transport.collectives.point_to_point import Header, receive, receive_header, send
from distrt._transport.collectives.routing import route_name
from distrt._transport.groups import CollectiveDescriptor, Group, group, world_group
from distrt._transport.watchdog.handshake import DivergenceError, agree
from distrt._transport.watchdog.status import set_scope_describer

__all__ = [
    "CollectiveDescriptor",
    "DivergenceError",
    "Group",
    "Header",
    "Reduction",
    "agree",
    "all_gather",
    "all_reduce",
    "broadcast",
    "exchange",
    "gather_objects",
    "group",
    "progress",
    "receive",
    "receive_header",
    "reduce_scatter",
    "route_name",
    "send",
    "set_scope_describer",
    "start",
    "start_all_reduce",
    "world_group",
]
