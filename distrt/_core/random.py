"""The state of the random number generator: a seed and a count of draws."""

from __future__ import annotations

import operator
import os
from typing import NamedTuple

from distrt import _transport as transport
from distrt._layout.layout import Layout

_ADOPT = transport.Intent("a random draw: agreeing on the seed")


class Key(NamedTuple):
    """With an element's global index, this determines its random bits."""

    seed: int
    draw: int


class GeneratorState(NamedTuple):
    seed: int
    local_draws: int
    #: Rank 0's seed; None until a global draw has asked for it.
    global_seed: int | None
    global_draws: int


class Generator:
    """A stream of random numbers of its own, for the `generator=` argument of the random ops.

    >>> first, second = flow.Generator().manual_seed(1), flow.Generator().manual_seed(1)
    >>> flow.rand(3, generator=first).tolist() == flow.rand(3, generator=second).tolist()
    True
    """

    def __init__(self, device: object = "cpu") -> None:
        # The numbers are the same on every device, so any generator serves any of them.
        del device
        self.seed()

    def manual_seed(self, seed: int) -> Generator:
        """Restart from `seed`. Never communicates: the next global draw adopts rank 0's seed."""
        self._state = GeneratorState(operator.index(seed) % 2**64, 0, None, 0)
        return self

    def seed(self) -> int:
        """Restart from a seed that the operating system supplies, and return it."""
        return self.manual_seed(int.from_bytes(os.urandom(7), "little")).initial_seed()

    def initial_seed(self) -> int:
        return self._state.seed

    def _next_key(self, layout: Layout) -> Key:
        """Count one draw. Local and global draws count apart: a rank may draw alone."""
        current = self._state
        if layout.placement is None:
            self._state = current._replace(local_draws=current.local_draws + 1)
            return Key(current.seed, current.local_draws)
        seed = current.global_seed
        if seed is None:
            seed = transport.gather_objects(transport.world_group(), _ADOPT, current.seed)[0]
        self._state = current._replace(global_seed=seed, global_draws=current.global_draws + 1)
        return Key(seed, current.global_draws)


default_generator = Generator()
