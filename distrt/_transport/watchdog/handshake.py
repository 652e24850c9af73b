"""The check, before any data moves, that a group's members are about to do the same thing.

It is a dissemination: in round k a member tells the one 2**k places on what it is doing and
what it has heard so far. Messages between two ranks arrive in order whatever their group, so
calls that do not belong together meet here instead of passing each other.
"""

import functools
import pickle
import struct
from typing import Any, NamedTuple, NoReturn

from distrt._layout.digest import digest
from distrt._layout.formatting import name_ranks
from distrt._layout.world import world
from distrt._transport.collectives.wire import all_gather_objects
from distrt._transport.connection import HANDSHAKE, IN_TRANSFER, begin_transfer, link
from distrt._transport.groups import CollectiveDescriptor, Group
from distrt._transport.watchdog.control import AwaitedMessage, control
from distrt._transport.watchdog.status import Status, current_scope, tabulate
from distrt._transport.watchdog.waiting import SAME_CALLS, end_diverged_job, status_here, wait

# Bits that are combined with "or" over the group.
FLAG, NEW_CAPABILITIES, _MISMATCH = 1, 2, 4

#: Group digest, descriptor digest, lineage and bits.
_MESSAGE = struct.Struct("<4q")
_pack_into = _MESSAGE.pack_into
_scope_digest = functools.cache(digest)


class DivergenceError(RuntimeError):
    """Ranks reached different transfers. All of them raise this, and nothing has moved.

    >>> issubclass(flow.DivergenceError, RuntimeError)
    True
    """


class _Round(NamedTuple):
    target: int
    source: int
    outgoing: bytearray
    incoming: bytearray
    #: Persistent requests on those buffers.
    sending: Any
    receiving: Any


def shake_hands(group: Group, descriptor: CollectiveDescriptor, lineage: int, bits: int = 0) -> int:
    """Begin a transfer, and return the group's combined bits. The caller ends the transfer."""
    if link.refusal is not None or group.index < 0:
        refuse(group, descriptor)
    link.refusal = IN_TRANSFER
    # Only a global tensor has a lineage. Each rank's local tensors may have a scope of their own.
    purpose = descriptor.digest ^ _scope_digest(current_scope()) if lineage else descriptor.digest
    sent, received = link.sent[HANDSHAKE], link.received[HANDSHAKE]
    for target, source, outgoing, incoming, sending, receiving in group.rounds or _prepare(group):
        _pack_into(outgoing, 0, group.digest, purpose, lineage, bits)
        sending.Start()
        receiving.Start()
        sent[target] += 1
        received[source] += 1
        arrived = receiving.Test
        if not (arrived() or arrived() or arrived() or arrived()):
            awaited = AwaitedMessage(source, HANDSHAKE, received[source])
            wait(arrived, descriptor.description, group.ranks, awaited)
        if not sending.Test():
            wait(sending.Test, descriptor.description, group.ranks)
        if incoming != outgoing:
            their_group, their_purpose, their_lineage, their_bits = _MESSAGE.unpack(incoming)
            if their_group != group.digest:
                end_crossed_groups(group, descriptor, source)
            bits |= their_bits
            if their_purpose != purpose or their_lineage != lineage:
                bits |= _MISMATCH
    if bits & _MISMATCH:
        report = pickle.dumps((own_status(group, descriptor), lineage))
        raise DivergenceError(
            explain_mismatch(group, all_gather_objects(group, descriptor, report))
        )
    return bits


def refuse(group: Group, descriptor: CollectiveDescriptor) -> None:
    if group.index < 0:
        raise ValueError(f"{descriptor.description}: rank {world.rank} is not a member of {group}.")
    begin_transfer(descriptor.description)


def _prepare(group: Group) -> list[_Round]:
    for step in range((group.size - 1).bit_length()):
        target = group.ranks[(group.index + 2**step) % group.size]
        source = group.ranks[(group.index - 2**step) % group.size]
        outgoing, incoming = bytearray(_MESSAGE.size), bytearray(_MESSAGE.size)
        sending = link.comm.Send_init(outgoing, target, HANDSHAKE)
        receiving = link.comm.Recv_init(incoming, source, HANDSHAKE)
        group.rounds.append(_Round(target, source, outgoing, incoming, sending, receiving))
        link.persistent += [sending, receiving]
    return group.rounds


def end_crossed_groups(group: Group, descriptor: CollectiveDescriptor, source: int) -> NoReturn:
    # The members of the two groups cannot all be told, so no exception would reach them all.
    control.status = status_here(f"waits in {descriptor.description}", group.ranks)
    # Lets the other ranks' waits grow long enough for them to say what they wait in.
    control.serve_for(0.3)
    pair = name_ranks([world.rank, source])
    end_diverged_job(f"{pair} reached transfers among different sets of ranks")


def own_status(group: Group, descriptor: CollectiveDescriptor) -> Status:
    return status_here(descriptor.description, group.ranks)._replace(stack="")


def explain_mismatch(group: Group, reports: list[tuple[Status, int]]) -> str:
    """The same message on every member, from each one's status and lineage."""
    statuses = {rank: status for rank, (status, _) in zip(group.ranks, reports, strict=True)}
    if len({status.activity for status in statuses.values()}) > 1:
        return (
            f"the ranks have diverged: they reached different transfers.\n{tabulate(statuses)}\n"
            f"{SAME_CALLS} If only the dtypes differ, the tensor was computed by different ops or "
            "under different autocast scopes on these ranks."
        )
    histories = list(dict.fromkeys(history for _, history in reports))
    if len(histories) == 1:
        return (
            "the ranks have diverged: they reached one transfer under different autocast scopes.\n"
            f"{tabulate(statuses)}\nEvery rank must enter and leave autocast at the same points."
        )
    for rank, (status, history) in zip(group.ranks, reports, strict=True):
        activity = f"{status.activity} (history {histories.index(history) + 1})"
        statuses[rank] = status._replace(activity=activity)
    return (
        "the ranks have diverged: the tensor was computed by different ops or under different "
        f"autocast scopes on these ranks.\n{tabulate(statuses)}\n"
        "Every rank must run the same ops on a global tensor, in the same autocast scope."
    )
