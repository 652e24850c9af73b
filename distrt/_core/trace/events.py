"""The stream of `Transfer` events, one for each transfer that this rank takes part in.

Code that calls the transport runs the call inside a `Timing` block if anyone listens
(`tracking.listeners`), and inside `UNTIMED` otherwise.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from distrt import _transport as transport
from distrt._backends import Backend, Kernel
from distrt._core.state import state
from distrt._core.trace.origins import Origin, current_origin, tracking, with_origin
from distrt._layout.boxes import box_shape
from distrt._layout.layout import Layout
from distrt._layout.spec import Spec
from distrt._layout.world import world
from distrt._transport.connection import link


@dataclass(frozen=True, slots=True, kw_only=True)
class Transfer:
    """One transfer of tensor data, as this rank saw it. All times are in seconds.

    Attributes:
        kind: "all_gather", "all_reduce", "reduce_scatter", "all_to_all", "broadcast", "scatter",
            "gather", "reduce", "send", "recv", "route" for rows that go where an index or their
            group says, or "exchange" for any other pattern.
        nbytes: The size of the global tensor, or of the bucket of tensors.
        local_nbytes: The size of this rank's shard before or after, whichever is larger. For
            "route", that of the rows which it sent or received.
        op: The function that caused the transfer.
        filename: The file of the user's line. In backward that is the line of the forward op, and
            in a Graph the line in `build`.
        lineno: The number of that line.
        module: The path of the module that was running, such as "GPT.blocks.0.attention", or "".
        explicit: Whether the user asked for the transfer, for instance with `to_global`.
        reason: Why the data had to move, in words.
        in_backward: Whether it belongs to a backward pass.
        in_recording: Whether it belongs to the run of `build` that a Graph records and then undoes.
        source: The layout before, which has a `placement` and an `sbp`. None for a local tensor.
        target: The layout after. None for a local tensor.
        device: "cpu" or "cuda".
        ranks: The ranks that take part, this one included.
        start: When it began, by `time.perf_counter`.
        duration: How long it took.
        waited: The part of `duration` that was spent waiting for other ranks to arrive.
        blocked: The part of `duration` for which the program was blocked. That is all of it,
            unless `in_background` is true.
        in_background: Whether this rank went on computing meanwhile.

    Example:
        >>> with flow.debug.trace() as t:
        ...     flow.comm.all_reduce(flow.ones(2))
        >>> all(event.nbytes == 8 for event in t.events)
        True
    """

    kind: str
    nbytes: int
    local_nbytes: int
    op: str
    filename: str
    lineno: int
    module: str
    explicit: bool
    reason: str
    in_backward: bool
    in_recording: bool
    source: Layout | None
    target: Layout | None
    device: str
    ranks: tuple[int, ...]
    start: float
    duration: float
    waited: float
    blocked: float
    in_background: bool


Listener = Callable[[Transfer], object]


def listen(listener: Listener) -> None:
    """Call `listener` with each transfer that ends from now on."""
    tracking.listeners.append(listener)
    tracking.count += 1


def stop_listening(listener: Listener) -> None:
    tracking.listeners.remove(listener)
    tracking.count -= 1


class Payload(NamedTuple):
    """What a transfer moves. The fields are those of `Transfer`."""

    kind: str
    nbytes: int
    local_nbytes: int
    source: Layout | None
    target: Layout | None
    ranks: tuple[int, ...]


def payload_of(
    kind: str, specs: Iterable[Spec], source: Layout, target: Layout, ranks: tuple[int, ...]
) -> Payload:
    """The payload of tensors of `specs`, which all move from `source` to `target`."""
    nbytes = local_nbytes = 0
    for spec in specs:
        boxes = [layout.box(spec.shape, world.rank) for layout in (source, target)]
        largest = max(math.prod(box_shape(box)) for box in boxes if box is not None)
        nbytes += spec.nbytes
        local_nbytes += largest * spec.dtype.itemsize
    return Payload(kind, nbytes, local_nbytes, source, target, ranks)


def local_payload(kind: str, nbytes: int, ranks: tuple[int, ...] | None = None) -> Payload:
    """The payload of a transfer of local tensors, by default among all ranks."""
    return Payload(kind, nbytes, nbytes, None, None, ranks or transport.world_group().ranks)


class Timing:
    """The block in which a transfer runs. It is reported unless the block raises.

    A GPU's queue is drained before and after, so that the time is the transfer's own.
    """

    def __init__(self, origin: Origin, payload: Payload, backend: Backend) -> None:
        self.payload, self.backend = payload, backend
        self._origin = origin
        self._began: float | None = None

    def __enter__(self) -> Timing:
        self.backend.synchronize()
        self._waited, self._blocked_since = link.waited, time.perf_counter()
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if failure is not None or len(self.payload.ranks) < 2:
            return
        self.backend.synchronize()
        end, origin = time.perf_counter(), self._origin
        start = self._blocked_since if self._began is None else self._began
        event = Transfer(
            **self.payload._asdict(),
            op=origin.op,
            filename=origin.filename,
            lineno=origin.lineno,
            module=origin.module,
            explicit=origin.explicit,
            reason=origin.reason,
            in_backward=origin.in_backward,
            in_recording=state.executor.is_dry_run,
            device=self.backend.device.type,
            start=start,
            duration=end - start,
            waited=link.waited - self._waited,
            blocked=end - self._blocked_since,
            in_background=self._began is not None,
        )
        for listener in tuple(tracking.listeners):
            listener(event)

    def in_background(self, reduction: transport.Work, began: float | None = None) -> Background:
        """Report work that started at `began`, or just now. Only the wait counts as blocked."""
        self._began = time.perf_counter() if began is None else began
        return Background(reduction, self)


class Background:
    """A `Work` that is reported when it is finished."""

    def __init__(self, reduction: transport.Work, timing: Timing) -> None:
        self._reduction, self._timing = reduction, timing

    @property
    def has_succeeded(self) -> bool:
        return self._reduction.has_succeeded

    def finish(self) -> None:
        with self._timing:
            self._reduction.finish()


#: The block to use in place of a `Timing` while nobody listens.
UNTIMED: AbstractContextManager[Any] = nullcontext()


def explicit_origin(op: str, reason: str) -> Origin:
    """The origin for code that calls the transport itself, at the user's request."""
    return current_origin()._replace(op=op, reason=reason, explicit=True)


def reported(
    run: Kernel, backend: Backend, describe: Callable[[], Payload], origin: Origin | None = None
) -> Kernel:
    """Wrap `run(shard, lineage)`, which is one transfer, so that listeners hear of each call."""
    payload = functools.cache(describe)

    def run_reported(shard: Any, lineage: int) -> Any:
        if not tracking.listeners:
            return run(shard, lineage)
        with Timing(origin or current_origin(), payload(), backend):
            return run(shard, lineage)

    return run_reported


def replayed(run: Kernel, origin: Origin) -> Kernel:
    """Wrap a recorded task, so that a replay attributes its transfers to the line in `build`."""
    return lambda *arguments: (
        with_origin(origin, run, *arguments) if tracking.listeners else run(*arguments)
    )
