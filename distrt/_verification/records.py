"""The records that each rank writes, and the run that the records of all its ranks describe."""

from __future__ import annotations

import contextlib
import enum
import pickle
from collections import defaultdict
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import NamedTuple

from distrt._core.trace.calls import Site
from distrt._verification.sketches import Sketch, combined


class Kind(enum.Enum):
    OPERAND = enum.auto()
    #: What a call returns, or writes in place.
    RESULT = enum.auto()
    GRADIENT = enum.auto()
    #: A local parameter's `.grad` after a backward pass. Only the last in each step is compared,
    #: since the runs may divide a batch among their passes differently.
    ACCUMULATED = enum.auto()


class Label(NamedTuple):
    """What the script does with a value."""

    kind: Kind
    site: Site
    #: Tells it from the other values of its kind at `site`, in the same way in every run.
    role: Hashable
    #: Such as "the result of matmul".
    description: str
    #: The lines that may have made it wrong, if `site` is not among them. The likeliest is first.
    sources: tuple[Site, ...] = ()
    #: For an operand: when its source ran, on a clock that each rank keeps for itself.
    made_at: int = 0
    #: For integers or bools that one of distrt's ops derives from global floats: its other inputs.
    #: If those are equal too, only rounding can change the result.
    settings: str | None = None
    #: Whether it is made from nothing but Python's data, before the script has read any tensor.
    is_input: bool = False


class Record(NamedTuple):
    """One rank's part of a value."""

    label: Label
    step: int
    shape: tuple[int, ...]
    dtype: str
    layout: str
    is_global: bool
    is_partial: bool
    #: The relative spacing of the coarsest floating point dtype that the script has used so far.
    epsilon: float
    #: That of its own dtype, or 0 for integers.
    own_epsilon: float
    #: Ranks with the same `replica` together hold one whole copy.
    replica: Hashable
    #: None on a rank outside the placement.
    sketch: Sketch | None


class StepEnd(NamedTuple):
    number: int
    #: Whether a gradient scaler has skipped the step.
    is_skipped: bool


class Divergence:
    """The last entry of a rank that a `DivergenceError` has ended."""


class Key(NamedTuple):
    """Values of two runs correspond if they have the same key, and as many values have it."""

    step: int
    kind: Kind
    site: Site
    role: Hashable


class Value(NamedTuple):
    """A whole value."""

    #: Its place in the order of the run.
    position: int
    #: The records of all ranks.
    records: list[Record]
    #: The sketch of each whole copy, by the first rank that holds a part of it.
    replicas: dict[int, Sketch]

    @property
    def record(self) -> Record:
        return self.records[0]

    @property
    def sketch(self) -> Sketch:
        return next(iter(self.replicas.values()))


class Writer:
    """Writes each entry at once, so that none is lost however the rank ends."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._file = (folder / f"rank-{rank}").open("wb", buffering=0)
        self.count = 0

    def write(self, entry: Record | StepEnd | Divergence) -> None:
        if not self._file.closed:
            self._file.write(pickle.dumps(entry))
            self.count += 1

    def close(self) -> None:
        """Ignore all later entries."""
        self._file.close()


class Run:
    """The values of one run of the script."""

    def __init__(self, folder: Path, ranks: int) -> None:
        self.ranks, self.steps, self.has_diverged = ranks, 0, False
        self.skipped_steps: set[int] = set()
        self.values: dict[Key, list[Value]] = {}
        by_rank = [self._read(folder / f"rank-{rank}") for rank in range(ranks)]
        #: The keys of calls that only some ranks make, such as those for rank 0's log.
        self.incomplete: set[Key] = {key for found in by_rank for key in found}
        for key, first in by_rank[0].items():
            groups = [found.get(key, []) for found in by_rank]
            if all(len(group) == len(first) for group in groups):
                self.values[key] = [_joined(parts) for parts in zip(*groups, strict=True)]
                self.incomplete.remove(key)

    def _read(self, path: Path) -> dict[Key, list[tuple[int, Record]]]:
        found: dict[Key, list[tuple[int, Record]]] = defaultdict(list)
        for position, entry in enumerate(_entries(path)):
            if isinstance(entry, Divergence):
                self.has_diverged = True
                continue
            if isinstance(entry, StepEnd):
                self.steps = entry.number
                self.skipped_steps.update([entry.number] * entry.is_skipped)
                continue
            group = found[Key(entry.step, *entry.label[:3])]
            if entry.label.kind is Kind.ACCUMULATED:
                group.clear()
            group.append((position, entry))
        return found


def _entries(path: Path) -> Iterator[Record | StepEnd | Divergence]:
    # A rank that has failed may have left no file, or half a record.
    endings = FileNotFoundError, EOFError, pickle.UnpicklingError
    with contextlib.suppress(*endings), path.open("rb") as file:
        while True:
            yield pickle.load(file)


def _joined(parts: tuple[tuple[int, Record], ...]) -> Value:
    records = [record for _, record in parts]
    copies: dict[Hashable, dict[int, Sketch]] = defaultdict(dict)
    for rank, record in enumerate(records):
        if record.sketch is not None:
            copies[record.replica][rank] = record.sketch
    replicas = {min(copy): combined([*copy.values()]) for copy in copies.values()}
    return Value(parts[0][0], records, replicas)
