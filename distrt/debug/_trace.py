"""`trace`, which lists transfers, and `no_implicit_transfers`, which forbids implicit ones."""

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
    """Collect this rank's transfers of tensor data during a `with` block.

    Tracing does not communicate and changes no result, so one rank alone may trace. Traces may
    nest, and a trace that is entered again goes on collecting. On a GPU it waits for the device
    before and after each transfer, so that the times exclude other work.

    Attributes:
        events: A list of `Transfer`, in the order in which they began. It leaves out the run of
            `build` that a Graph records and undoes.

    Example:
        >>> x = flow.ones(4, 4, placement=flow.placement("cpu", [0]), sbp=flow.sbp.split(0))
        >>> with flow.debug.trace() as t:
        ...     y = x.softmax(0)
        >>> t.events  # On one rank nothing moves.
        []
    """

    def __init__(self) -> None:
        self.events: list[Transfer] = []
        self._recorded: list[Transfer] = []
        self._depth = 0

    def __enter__(self) -> Self:
        if not self._depth:
            events.listen(self._add)
        self._depth += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            events.stop_listening(self._add)

    def _add(self, event: Transfer) -> None:
        events = self._recorded if event.in_recording else self.events
        bisect.insort(events, event, key=attrgetter("start"))

    def report(self) -> str:
        """Sum up the transfers by source line.

        Returns:
            A table as text. The lines that move the most bytes come first, and "!" marks the
            transfers that the program did not ask for.

        Example:
            >>> with flow.debug.trace() as t:
            ...     y = flow.ones(2) * 2
            >>> print(t.report())
            Rank 0 of 1: no transfers
        """
        return report([*self.events, *self._recorded], f"Rank {world.rank} of {world.size}")


class no_implicit_transfers(Mode):
    """Turn each transfer that the program did not ask for into an error.

    Use it as a context manager or a decorator, on all ranks. Whether a transfer is allowed depends
    on layouts alone, so the answer is the same on every rank, and on one rank as on many.

    These are allowed, and so is their backward: `to_global`, `distribute`, reading a value,
    `flow.comm`, ZeRO, DDP, pipelines, gradient clipping, checkpoints, the loader, and the sums of a
    loss function, of batch norm's statistics and of parameters' gradients.

    Raises:
        ImplicitTransferError: An op in the block needs any other transfer.

    Example:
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
