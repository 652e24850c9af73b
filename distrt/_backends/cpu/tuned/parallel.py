"""Sharing a loop between this rank's threads.

Numba's own thread pools are not used: depending on what is installed, they end the process after a
fork, or when two threads enter them at once.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from distrt._backends.cpu.threads import get_num_threads

#: The least work that pays for waking a thread, in elements of a loop that only copies.
GRAIN = 1 << 19


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "distrt-kernel")


os.register_at_fork(after_in_child=_pool.cache_clear)


def run(loop: Callable[..., None], count: int, work: int, *arguments: Any) -> None:
    """Call `loop(start, stop, *arguments)` on ranges that together make up `range(count)`.

    `work` is that of the whole loop, in the unit of `GRAIN`. The loop must release the GIL.
    """
    parts = 1 if work < 2 * GRAIN else min(get_num_threads(), work // GRAIN, count)
    if parts <= 1:
        loop(0, count, *arguments)
        return
    first, *others = ((count * i // parts, count * (i + 1) // parts) for i in range(parts))
    own = [first]
    handed: dict[Future[None], tuple[int, int]] = {}
    try:
        for bounds in others:
            try:
                handed[_pool().submit(loop, *bounds, *arguments)] = bounds
            except RuntimeError as error:
                if "shutdown" not in str(error):
                    raise
                own.append(bounds)  # in an atexit function, the pool takes no more work
        for bounds in own:
            loop(*bounds, *arguments)
        for future, bounds in handed.items():
            # A range that no thread has reached yet is sooner done here.
            if future.cancel():
                loop(*bounds, *arguments)
    finally:
        started = [future for future in handed if not future.cancel()]
        wait(started)
    for future in started:
        future.result()
