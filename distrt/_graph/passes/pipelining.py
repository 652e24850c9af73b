"""Splits the forward-backward program into the sections that a pipeline's schedule interleaves.

A move is a transfer between layouts. `YIELD` instructions go just before and after the moves
between neighbouring stages. Every rank records every move, so a transfer is in the same section on
all of its ranks. Any other split would be correct too, since a micro-batch's sections keep their
order and all ranks follow one schedule.

A move that involves ranks of other stages would make those wait, which defeats the overlap. The
ranks therefore compare their data dependencies, and run such a move before or after the schedule
where that is possible.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from distrt import _transport as transport
from distrt._backends import backend_of
from distrt._backends.meta.events import from_other_placements
from distrt._core.tasks import Effect
from distrt._graph.program import YIELD, Instruction, Value
from distrt._layout.digest import digest
from distrt._layout.layout import Layout

Ranks = frozenset[int]

_COMPARE = transport.CollectiveDescriptor("nn.Graph: comparing the ranks' recordings of a pipeline")
# A value's dependencies are a bit set: these three flags, and then one bit for each move.
_BATCH, _PERSISTENT, _IMMOVABLE, _FIRST_MOVE = 1, 2, 4, 8


class Phases(NamedTuple):
    """The forward-backward program, divided by when each instruction runs."""

    #: Once for all micro-batches, before the schedule: the moves of shared parameters.
    shared: list[Instruction]
    #: For each micro-batch, before the schedule: the moves of inputs.
    early: list[Instruction]
    #: The rest, with a `YIELD` between each two sections.
    scheduled: list[Instruction]
    #: For each micro-batch, after the schedule: the moves that only results need.
    late: list[Instruction]
    #: Whether interleaving the micro-batches gives the same results as running them in turn.
    may_overlap: bool


class _Report(NamedTuple):
    """One rank's data dependencies between moves, which all ranks exchange."""

    fingerprint: int
    #: For each move, the dependencies of its operand on this rank.
    needs: list[int]
    #: The moves that cannot run late, because an instruction that depends on them has a side effect
    #: or reads memory that changes later.
    required_early: int


def ranks_of(layout: Layout) -> Ranks:
    return frozenset(() if layout.placement is None else layout.placement._ranks)


def ends_of(instruction: Instruction) -> tuple[Ranks, Ranks] | None:
    """Return a move's source and target ranks, or None for any other instruction."""
    move = instruction.task.move
    return None if move is None else (ranks_of(move[0]), ranks_of(move[1]))


def split_into_phases(
    forward_backward: Sequence[Instruction],
    epilogue: Sequence[Instruction],
    inputs: Sequence[Value],
    backward_start: int,
    stages: Sequence[Ranks],
) -> Phases:
    """Divide the forward-backward program into phases. All ranks must call this together.

    Backward begins at `forward_backward[backward_start]`.
    """
    moves = [each for each in forward_backward if each.task.move is not None]
    aliases = aliases_of_written([*forward_backward, *epilogue])
    own = _report(forward_backward, epilogue, inputs, aliases)
    reports = transport.current.gather_objects(transport.world_group(), _COMPARE, own)
    reports += from_other_placements(own)
    if len({report.fingerprint for report in reports}) > 1:
        raise RuntimeError(
            "nn.Graph: the ranks' builds move different tensors, so their stages cannot be "
            "scheduled. Every rank must run all of build, whichever stage it belongs to."
        )
    shared_moves, early_moves, late_moves = _unscheduled_moves(moves, reports, stages)
    shared = _leading_to(shared_moves, forward_backward)
    # Each phase takes its own views of external memory, since values passed between phases may be
    # copied.
    views = {
        e for e in forward_backward if e.results and all(v.owner.is_external for v in e.results)
    }
    early = _leading_to(early_moves, forward_backward) - (shared - views)
    late = _following_from(late_moves, forward_backward)
    elsewhere = (shared | early) - views | late
    scheduled = _with_yields(
        [each for each in forward_backward if each not in elsewhere],
        set(forward_backward[backward_start:]),
        stages,
    )
    conflicts = _sections_conflict(scheduled, aliases)
    return Phases(
        shared=[each for each in forward_backward if each in shared],
        early=[each for each in forward_backward if each in early],
        scheduled=scheduled,
        late=[each for each in forward_backward if each in late],
        may_overlap=not transport.current.agree(transport.world_group(), _COMPARE, 0, conflicts),
    )


# Moves that can run outside the schedule


def aliases_of_written(instructions: Sequence[Instruction]) -> dict[Value, set[Value]]:
    """Map each external value that is written to all external values that may overlap it."""
    # A deferred check keeps whichever error comes first, so its writes may run in any order.
    writers = [each for each in instructions if not each.task.name.startswith("check for ")]
    written = {owner for each in writers for owner in each.writes if owner.is_external}
    external = {v.owner for each in instructions for v in each.reads if v.owner.is_external}

    def overlap(first: Value, second: Value) -> bool:
        if first.backend is not second.backend:
            return False
        xp = backend_of(first.constant).xp
        return bool(xp.may_share_memory(first.constant, second.constant))

    return {w: {w, *(value for value in external if overlap(w, value))} for w in written}


def _report(
    forward_backward: Sequence[Instruction],
    epilogue: Sequence[Instruction],
    inputs: Sequence[Value],
    aliases: dict[Value, set[Value]],
) -> _Report:
    changing = set().union(*aliases.values())
    last_write = {
        owner: index for index, each in enumerate(forward_backward) for owner in each.writes
    }
    written = {*changing, *last_write, *(owner for each in epilogue for owner in each.writes)}
    origins = dict.fromkeys(inputs, _BATCH)
    needs: list[int] = []
    required_early = 0
    for index, each in enumerate(forward_backward):
        is_move = each.task.move is not None
        has_effect = bool(each.writes) or (each.task.effect is not Effect.NONE and not is_move)
        origin = _union(origins.get(value, _PERSISTENT) for value in each.reads)
        if has_effect or any(value.owner in written for value in (*each.reads, *each.results)):
            origin |= _IMMOVABLE
        if is_move:
            needs.append(origin)
            origin = _FIRST_MOVE << (len(needs) - 1)
        owners = [value.owner for value in each.reads]
        if has_effect or any(v in changing or last_write.get(v, 0) > index for v in owners):
            required_early |= origin
        origins.update(dict.fromkeys(each.results, origin))
    names = [each.task.name for each in forward_backward if each.task.move is not None]
    return _Report(digest(repr(names)), needs, required_early)


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def _unscheduled_moves(
    moves: Sequence[Instruction], reports: Sequence[_Report], stages: Collection[Ranks]
) -> tuple[list[Instruction], list[Instruction], list[Instruction]]:
    """Return the shared, the early and the late moves. All ranks get the same answer."""
    #: For each move, its own bit and its transitive dependencies on all ranks.
    ancestry: list[int] = []
    for number, needs in enumerate(map(_union, zip(*(r.needs for r in reports), strict=True))):
        inherited = _union(ancestry[earlier] for earlier in _moves_in(needs))
        ancestry.append(needs | inherited | _FIRST_MOVE << number)
    required_early = _union(
        ancestry[n] for n in _moves_in(_union(report.required_early for report in reports))
    )

    shared = early = deferrable = 0
    for number, (move, origin) in enumerate(zip(moves, ancestry, strict=True)):
        ends = ends_of(move)
        assert ends is not None
        if ends[0] == ends[1] and ends[0] in stages:
            continue
        # A value that depends on both the batch and the parameters is an activation.
        if origin & _IMMOVABLE or (origin & _BATCH and origin & _PERSISTENT):
            deferrable |= _FIRST_MOVE << number & ~required_early
        elif origin & _BATCH:
            early |= origin
        else:
            shared |= origin
    late = [move for move, origin in zip(moves, ancestry, strict=True) if origin & deferrable]
    return [moves[n] for n in _moves_in(shared)], [moves[n] for n in _moves_in(early)], late


def _moves_in(origin: int) -> Iterator[int]:
    bits = origin // _FIRST_MOVE
    while bits:
        number = bits.bit_length() - 1
        yield number
        bits ^= 1 << number


def _leading_to(
    targets: Sequence[Instruction], forward_backward: Sequence[Instruction]
) -> set[Instruction]:
    found, needed = set(targets), set[Value]()
    for each in reversed(forward_backward):
        if each in found or not needed.isdisjoint(each.results):
            found.add(each)
            needed.update(each.reads)
    return found


def _following_from(
    roots: Sequence[Instruction], forward_backward: Sequence[Instruction]
) -> set[Instruction]:
    found, made = set(roots), set[Value]()
    for each in forward_backward:
        if each in found or not made.isdisjoint(each.reads):
            found.add(each)
            made.update(each.results)
    return found


# The sections


def _with_yields(
    instructions: Sequence[Instruction], backward: Collection[Instruction], stages: Sequence[Ranks]
) -> list[Instruction]:
    """Insert a `YIELD` before and after the moves between each two stages, in each direction."""
    links = [*itertools.pairwise(stages), *itertools.pairwise(reversed(stages))]
    turn = len(stages) - 1
    firsts: dict[int, Instruction] = {}
    lasts: dict[int, Instruction] = {}
    for each in instructions:
        if (ends := ends_of(each)) is None:
            continue
        current = max(firsts, default=0)
        ahead = range(max(current, turn), len(links)) if each in backward else range(current, turn)
        if (link := next((n for n in ahead if links[n] == ends), None)) is not None:
            firsts.setdefault(link, each)
            lasts[link] = each
    due_before = {move: 2 * link + 1 for link, move in firsts.items()}
    due_after = {move: 2 * link + 2 for link, move in lasts.items()}

    # A yield counts as a write to external memory, so no pass moves a read of that past it.
    barrier = Value.holding(np.empty(0))
    result: list[Instruction] = []
    yields = 0

    def add_yields_up_to(count: int) -> None:
        nonlocal yields
        while yields < count:
            result.append(Instruction(YIELD, (), writes=[barrier]))
            yields += 1

    for each in instructions:
        add_yields_up_to(due_before.get(each, 0))
        result.append(each)
        add_yields_up_to(due_after.get(each, 0))
    add_yields_up_to(2 * len(links))
    return result


def _sections_conflict(scheduled: Sequence[Instruction], aliases: dict[Value, set[Value]]) -> bool:
    """Whether one section writes external memory that another uses, which forbids overlap."""
    sections: dict[Value, set[int]] = {}
    number = 0
    for each in scheduled:
        number += each.task is YIELD
        for value in each.reads:
            sections.setdefault(value.owner, set()).add(number)
    written = {owner for each in scheduled for owner in each.writes if owner in aliases}
    return any(
        len(set().union(*(sections.get(value, ()) for value in aliases[owner]))) > 1
        for owner in written
    )
