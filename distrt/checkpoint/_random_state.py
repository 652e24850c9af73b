"""The random state of a whole job."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from distrt._core.random import GeneratorState
from distrt._layout.digest import digest
from distrt.checkpoint._documents import count, expect, require, row


class RandomState(NamedTuple):
    #: None if no global draw has adopted rank 0's seed yet.
    global_seed: int | None
    global_draws: int
    #: Each rank's seed and its count of local draws.
    ranks: list[tuple[int, int]]

    @classmethod
    def of(cls, states: Sequence[GeneratorState]) -> RandomState:
        ranks = [(state.seed, state.local_draws) for state in states]
        return cls(states[0].global_seed, states[0].global_draws, ranks)

    @classmethod
    def read(cls, value: object) -> RandomState:
        def number(value: object) -> int:
            return count(value, 'a number in "random"', below=2**64)

        fields = expect(value, dict, '"random"')
        pairs = [row(pair, 2, "a rank") for pair in expect(fields.get("ranks"), list, '"ranks"')]
        require(pairs, '"ranks" is empty')
        shared = fields.get("global_seed")
        return cls(
            None if shared is None else number(shared),
            number(fields.get("global_draws")),
            [(number(seed), number(draws)) for seed, draws in pairs],
        )

    def for_rank(self, rank: int) -> GeneratorState:
        """The generator state for `rank`.

        A rank that the saving job did not have gets rank 0's seed if all ranks had that seed, and
        otherwise a distinct one.
        """
        if rank < len(self.ranks):
            seed, draws = self.ranks[rank]
        else:
            seed, draws = self.ranks[0]
            if any(other != seed for other, _ in self.ranks):
                seed = digest(f"{seed} {rank}") % 2**64
        return GeneratorState(seed, draws, self.global_seed, self.global_draws)
