"""Numbers an interleaved pipeline's random draws as if its micro-batches ran one after another.

The first draw of the second micro-batch comes after the last one of the first, so it cannot be
numbered before the first micro-batch has been through all stages. As soon as that one draws, it
therefore runs ahead to the last stage, and then the same draws are reserved for each of the others.

Only global draws count, since the order must be the same on every rank.
"""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from distrt._core.random import Generator, Key
from distrt._core.state import override, state
from distrt._layout.layout import Layout
from distrt._layout.schedule import Action, Work


class OrderedDraws:
    """The keys of one step's draws."""

    def __init__(self) -> None:
        self._outer_source = state.key_source
        #: The draws of the first micro-batch.
        self._pattern: list[tuple[Generator, Layout]] = []
        self._reserved: dict[tuple[int, Generator], deque[Key]] = defaultdict(deque)

    def of(self, micro_batch: int) -> override:
        """The block in which to run a forward pass of `micro_batch`."""
        return override(key_source=functools.partial(self._key, micro_batch))

    def _key(self, micro_batch: int, generator: Generator, layout: Layout) -> Key:
        if layout.placement is not None and not state.executor.is_dry_run:
            if micro_batch == 0:
                self._pattern.append((generator, layout))
            elif keys := self._reserved[micro_batch, generator]:
                return keys.popleft()
        return self._take(generator, layout)

    def _take(self, generator: Generator, layout: Layout) -> Key:
        return (self._outer_source or state.executor.next_key)(generator, layout)

    def reordered(self, schedule: Sequence[Action], micro_batches: int) -> Iterator[Action]:
        """The actions of `schedule`. Each must have been done before the next one is asked for."""
        remaining = iter(schedule)
        for action in remaining:
            yield action
            if self._pattern:
                break
        later = []
        for action in remaining:
            if action.micro_batch == 0 and action.work in (Work.FORWARD, Work.SEND):
                yield action
            else:
                later.append(action)
        for micro_batch in range(1, micro_batches):
            for generator, layout in self._pattern:
                self._reserved[micro_batch, generator].append(self._take(generator, layout))
        yield from later
