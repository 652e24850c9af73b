"""A loader's position in its epoch, and the conversion of that to and from a state dict."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from distrt._layout.world import world

VERSION = 1
_OP = "DataLoader.load_state_dict"


@dataclasses.dataclass
class Progress:
    epoch: int = 0
    #: The counts of what has been yielded in this epoch. The samples are those of all ranks.
    batches: int = 0
    samples: int = 0
    #: A checksum of those samples' indices, which a resume verifies. None if it cannot be compared.
    checksum: int | None = None


@dataclasses.dataclass(frozen=True)
class Conditions:
    """What must be unchanged to resume within an epoch. None means irrelevant or unknown."""

    dataset_length: int | None
    #: An iterable dataset's batches depend on these two.
    batch_size: int | None
    streams: int | None


_MEANINGS = {
    "dataset_length": "the dataset's length",
    "batch_size": "the batch size of an iterable dataset",
    "streams": "the number of workers that read an iterable dataset",
}


def to_state_dict(
    seed: int, is_shared: bool, progress: Progress, conditions: Conditions
) -> dict[str, Any]:
    """`is_shared` tells whether the seed holds for every rank, and not just for this one."""
    return {
        "version": VERSION,
        "seed": seed,
        "seed_rank": None if is_shared else world.rank,
        **dataclasses.asdict(progress),
        **dataclasses.asdict(conditions),
    }


def from_state_dict(state: object, conditions: Conditions) -> tuple[int | None, Progress]:
    """Return the seed and the progress. The seed is None if it is another rank's local one."""
    if not isinstance(state, Mapping):
        raise TypeError(f"{_OP}: expected a loader's state dict, not {type(state).__name__}.")

    def number(name: str, may_be_none: bool = False) -> Any:
        if name not in state:
            raise ValueError(f"{_OP}: the state has no {name!r}. Pass what state_dict() gave.")
        value = state[name]
        if not (type(value) is int and value >= 0) and not (value is None and may_be_none):
            raise ValueError(f"{_OP}: {name!r} must be an integer of at least 0, not {value!r}.")
        return value

    if number("version") != VERSION:
        raise ValueError(
            f"{_OP}: the state has version {state['version']}, and this distrt reads version "
            f"{VERSION}. Use a newer distrt."
        )
    seed, is_ours = number("seed"), number("seed_rank", may_be_none=True) in (None, world.rank)
    checksum = number("checksum", may_be_none=True) if is_ours else None
    progress = Progress(number("epoch"), number("batches"), number("samples"), checksum)
    for name, now in dataclasses.asdict(conditions).items():
        then = number(name, may_be_none=True)
        if progress.batches and then != now:
            raise ValueError(
                f"{_OP}: the state is from the middle of an epoch, when {_MEANINGS[name]} was "
                f"{then}, but now it is {now}. To go on with the next epoch instead, call "
                f"set_epoch({progress.epoch + 1}) and do not load this state."
            )
    return seed if is_ours else None, progress
