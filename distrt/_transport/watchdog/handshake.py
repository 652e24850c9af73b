"""The handshake: before any data moves, a group's members check that they make the same call.

It is a dissemination barrier. In round k a member sends its collective descriptor's digest, and the
bits that it has gathered so far, to the member 2**k places after it. All groups use one tag, on
which messages between two ranks arrive in order. So mismatched calls are detected, instead of
waiting on different tags for ever.
"""

import functools
import pickle
import struct
from typing import Any, NamedTuple, NoReturn

from distrt._layout.collectives import dissemination
from distrt._layout.digest import digest
from distrt._layout.formatting import name_ranks
from distrt._layout.world import world
from distrt._transport.collectives.route import all_gather_bytes
from distrt._transport.connection import HANDSHAKE, IN_TRANSFER, begin_transfer, link
from distrt._transport.groups import CollectiveDescriptor, Group
from distrt._transport.watchdog.control import AwaitedMessage, control
from distrt._transport.watchdog.status import Status, current_scope, tabulate
from distrt._transport.watchdog.waiting import (
    SAME_CALLS,
    end_diverged_job,
    hash_seed_advice,
    status_here,
    wait,
)

# Bits that are combined with "or" over the group.
FLAG, NEW_CAPABILITIES, HAS_BACKGROUND_WORK, _MISMATCH = 1, 2, 4, 8

#: Group digest, descriptor digest, lineage and bits.
_MESSAGE = struct.Struct("<4q")
_pack_into = _MESSAGE.pack_into
_scope_digest = functools.cache(digest)


class DivergenceError(RuntimeError):
    """Raised on all ranks of a transfer when they are not making the same call.

    The ranks reached different transfers, or computed the tensor with different ops or under
    different autocast scopes. No data has moved. The message shows what each rank was doing.

    Example:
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
    """Reserve the connection, check the call, and return the "or" of all members' `bits`.

    The caller releases the connection when its transfer is done.
    """
    if link.refusal is not None or group.index < 0:
        refuse(group, descriptor)
    link.refusal = IN_TRANSFER
    # The autocast scope is compared only for global tensors, which have a lineage. Local tensors
    # may have a different scope on each rank.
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
        reports = list(map(pickle.loads, all_gather_bytes(group, descriptor, report)))
        link.release()
        raise DivergenceError(explain_mismatch(group, reports) + hash_seed_advice())
    return bits


def refuse(group: Group, descriptor: CollectiveDescriptor) -> None:
    """Raise because this rank is not a member, or the connection is not free."""
    if group.index < 0:
        raise ValueError(f"{descriptor.description}: rank {world.rank} is not a member of {group}.")
    begin_transfer(descriptor.description)


def _prepare(group: Group) -> list[_Round]:
    """Create the persistent requests of the group's handshake."""
    for after, before in dissemination(group.size, group.index):
        target, source = group.ranks[after], group.ranks[before]
        outgoing, incoming = bytearray(_MESSAGE.size), bytearray(_MESSAGE.size)
        sending = link.comm.Send_init(outgoing, target, HANDSHAKE)
        receiving = link.comm.Recv_init(incoming, source, HANDSHAKE)
        group.rounds.append(_Round(target, source, outgoing, incoming, sending, receiving))
        link.persistent += [sending, receiving]
    return group.rounds


def end_crossed_groups(group: Group, descriptor: CollectiveDescriptor, source: int) -> NoReturn:
    """End the job because `source` is in a collective of another group."""
    # An exception could not be made to reach all members of both groups.
    control.status = status_here(f"waits in {descriptor.description}", group.ranks)
    # Give the other ranks time to publish what they are waiting in.
    control.serve_for(0.3)
    pair = name_ranks([world.rank, source])
    end_diverged_job(f"{pair} reached transfers among different sets of ranks")


def own_status(group: Group, descriptor: CollectiveDescriptor) -> Status:
    return status_here(descriptor.description, group.ranks)._replace(stack="")


def explain_mismatch(group: Group, reports: list[tuple[Status, int]]) -> str:
    """Build the error message, the same on every member, from their statuses and lineages."""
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
