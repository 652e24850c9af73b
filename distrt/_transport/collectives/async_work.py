"""An asynchronous collective: its handshake, its choice of a route, and then its steps.

It runs on a channel; see channels.py. On a GPU the steps go on a side stream.
"""

import pickle
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np

from distrt._backends import Array, Backend
from distrt._layout.digest import digest
from distrt._layout.formatting import name_ranks
from distrt._layout.world import world
from distrt._transport.collectives import algorithms, routing, turns
from distrt._transport.collectives.algorithms import Steps
from distrt._transport.collectives.channels import Queued
from distrt._transport.collectives.rounds import Round, Rounds
from distrt._transport.collectives.route import HOST, Route
from distrt._transport.collectives.routing import Capabilities
from distrt._transport.collectives.streams import SideStreamWork
from distrt._transport.connection import ASYNC_CHANNEL_TAGS, link
from distrt._transport.groups import CollectiveDescriptor, Group
from distrt._transport.watchdog import handshake
from distrt._transport.watchdog.handshake import DivergenceError
from distrt._transport.watchdog.waiting import SAME_CALLS, hash_seed_advice


class AsyncWork(Queued):
    """A `Work` in flight, which starts when it is made.

    `steps` gives the collective's steps on a route, and keeps its arrays alive.
    """

    def __init__(
        self,
        group: Group,
        descriptor: CollectiveDescriptor,
        lineage: int,
        backend: Backend,
        channel: str,
        epoch: int,
        nbytes: int,
        steps: Callable[[Route], Steps],
    ) -> None:
        tag = ASYNC_CHANNEL_TAGS[digest(channel) % len(ASYNC_CHANNEL_TAGS)]
        super().__init__(group, descriptor, tag)
        self._lineage, self._epoch, self._nbytes = lineage, epoch, nbytes
        self._side_work: SideStreamWork | None = None
        self._failure: str | None = None
        if group.size == 1:
            return
        if link.refusal is not None or group.index < 0:
            handshake.refuse(group, descriptor)
        if backend.on_host:
            self.start(self._run_on_host(backend, steps))
        else:
            self._side_work = SideStreamWork(backend, steps)
            self.start(self._run_on_gpu(backend, routing.capabilities_of(backend), steps))

    @property
    def has_succeeded(self) -> bool:
        has_ended = self.rounds is None and self._failure is None
        return has_ended and (self._side_work is None or self._side_work.is_done)

    def finish(self) -> None:
        self.wait()
        if self._failure is not None:
            raise DivergenceError(self._failure + hash_seed_advice())
        if self._side_work is not None:
            self._side_work.join()

    def _run_on_host(self, backend: Backend, steps: Callable[[Route], Steps]) -> Rounds:
        yield from self._shake_hands()
        if self._failure is None:
            yield from HOST.rounds(backend, self.post, steps(HOST))

    def _run_on_gpu(
        self, backend: Backend, own: Capabilities, steps: Callable[[Route], Steps]
    ) -> Rounds:
        group, tag = self.group, self.tag
        any_is_new = yield from self._shake_hands(routing.is_new(group, tag, own))
        if self._failure is not None:
            return
        if any_is_new:
            yield from routing.share_capabilities(group, tag, self.post, own)
        capabilities = routing.shared_capabilities(group, tag)
        if needs_turn := routing.suits_nccl(capabilities):
            yield from turns.take_turn(group, tag, self.post)
        yield from self._leave_to_caller()
        route = routing.choose(group, self.descriptor, backend, capabilities, self.post)
        if needs_turn:
            turns.end_turn(group, tag)
        assert self._side_work is not None
        yield from self._side_work.run(route.rounds(backend, self.post, steps(route)))

    def _leave_to_caller(self) -> Rounds:
        """Go on only in the program's own thread."""
        self.needs_caller = True
        yield Round()

    def _shake_hands(self, flag: bool = False) -> Generator[Round, None, bool]:
        """Return whether any member set `flag`. A mismatch sets `_failure`."""
        group, descriptor = self.group, self.descriptor
        call = [group.digest, self._epoch, descriptor.digest, self._lineage, self._nbytes]
        # The members agree if they have the same maxima of the numbers and of their complements.
        own = [*call, *[~number for number in call]]
        while True:
            values = np.array([*own, flag], np.int64)
            for sends, receives in algorithms.all_max(group, values):
                yield self.post(sends, receives)
                ((source, theirs),) = receives
                if theirs[0] != group.digest:
                    yield from self._leave_to_caller()
                    handshake.end_crossed_groups(group, descriptor, source)
            if values[:-1].tolist() == own:
                return bool(values[-1])
            self._failure = yield from self._explain_mismatch()
            if self._failure is not None:
                return False

    def _explain_mismatch(self) -> Generator[Round, None, str | None]:
        """The error, or None if others are at an earlier epoch. They fail, and so catch up."""
        group = self.group
        yield from self._leave_to_caller()
        own = self._epoch, (handshake.own_status(group, self.descriptor), self._lineage)
        self.needs_caller = False
        gathered: list[Array] = []
        for step in algorithms.all_gather_bytes(group, pickle.dumps(own), gathered):
            yield self.post(*step)
        epochs: Sequence[int]
        reports: Sequence[Any]
        epochs, reports = zip(*map(pickle.loads, gathered), strict=True)
        if ahead := [r for r, epoch in zip(group.ranks, epochs, strict=True) if epoch > own[0]]:
            return (
                f"the ranks have diverged: rank {world.rank} is in {self.descriptor.description}, "
                f"but {name_ranks(ahead)} went on to a later step. One of them has skipped a "
                f"backward pass, or made an extra training forward pass. {SAME_CALLS}"
            )
        return None if min(epochs) < own[0] else handshake.explain_mismatch(group, list(reports))
