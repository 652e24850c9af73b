"""Listing the transfers of a block, and forbidding those that were not asked for."""

from __future__ import annotations

import bisect
from operator import attrgetter
from typing import Any, Self

from distrt._core.modes import Mode
from distrt._core.trace import events
from distrt._core.trace.events import Transfer
from distrt._core.trace.origins import tracking
from distrt._layout.world import world
from distrt.debug._report import report


class trace:
    """Notes each transfer of tensor data that this rank takes part in during a `with` block.

    It communicates nothing and changes no result, so one rank alone may trace. Traces may nest,
    and one that is entered again goes on collecting. On a GPU it waits for the device before and
    after each transfer, so that the times are the transfers' own.

    >>> x = flow.ones(4, 4, placement=flow.placement("cpu", [0]), sbp=flow.sbp.split(0))
    >>> with flow.debug.trace() as t:
    ...     y = x.softmax(0)
    >>> t.events  # On one rank nothing moves.
    []
    """

    def __init__(self) -> None:
        #: In the order in which they began. The run that a Graph records and undoes is left out.
        self.events: list[Transfer] = []
        self._undone: list[Transfer] = []
        self._depth = 0

    def __enter__(self) -> Self:
        if not self._depth:
            events.listen(self._note)
        self._depth += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            events.stop_listening(self._note)

    def _note(self, event: Transfer) -> None:
        events = self._undone if event.in_recording else self.events
        bisect.insort(events, event, key=attrgetter("start"))

    def report(self) -> str:
        """A table of this rank's transfers by source line, with the most bytes first."""
        return report([*self.events, *self._undone], f"Rank {world.rank} of {world.size}")


class no_implicit_transfers(Mode):
    """Makes a transfer that was not asked for an `ImplicitTransferError`. All ranks enter it.

    It is a context manager and a decorator. The verdict depends on layouts alone, so it is the same
    on every rank, and on one rank as on many. Asked for are `to_global`, `distribute`, reading a
    value, `flow.comm`, ZeRO, DDP, pipelines, clipping, checkpoints, the loader, the sums of a loss
    function and of parameters' gradients, and the backward of all these.

    >>> x = flow.ones(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.partial_sum)
    >>> with flow.debug.no_implicit_transfers():
    ...     x.to_global(sbp=flow.sbp.broadcast).relu().shape
    distrt.Size([4])
    """

    def _changes(self) -> dict[str, Any]:
        return {"forbids_implicit": True}

    def __enter__(self) -> None:
        super().__enter__()
        tracking.count += 1

    def __exit__(self, *exception: object) -> None:
        tracking.count -= 1
        super().__exit__()

    def _scope(self) -> Self:
        return self
