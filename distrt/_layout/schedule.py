"""The pipeline schedule: the order of all stages' forward passes, backward passes and transfers.

There is one order for the whole job, and every rank steps through all of it. Transfers therefore
cannot deadlock, whichever ranks the stages have and whatever they do inside. A rank has nothing to
compute in another rank's stage, so it runs ahead to its own next action, and the stages overlap.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from distrt._layout.boxes import nested_pieces


class Work(enum.Enum):
    FORWARD = "forward"
    #: Moves the stage's results to the next stage.
    SEND = "send"
    #: Moves the gradients of the stage's results here from the next stage.
    RECEIVE = "receive"
    BACKWARD = "backward"


class Action(NamedTuple):
    """One entry of the schedule: what a stage does for one micro-batch."""

    work: Work
    stage: int
    micro_batch: int


def schedule_for(placements: Sequence[Hashable], micro_batches: int) -> list[Action]:
    """The schedule for stages on these placements: interleaved if those repeat in a cycle."""
    stages, period = len(placements), len(set(placements))
    if 1 < period < stages and list(placements[period:]) == list(placements[:-period]):
        return interleaved(stages, period, micro_batches)
    return list(one_forward_one_backward(stages, micro_batches))


def one_forward_one_backward(stages: int, micro_batches: int) -> Iterator[Action]:
    """The 1F1B schedule.

    Stage s first runs `stages - s` micro-batches forward, and then alternates backward and forward.
    A micro-batch goes forward through all stages before the next one starts, so random draws are
    numbered as they are without a pipeline. The send and the receive between two stages are
    adjacent, so neighbours synchronise once per round. For evaluation, skip RECEIVE and BACKWARD.
    """
    last = stages - 1
    for newest in range(micro_batches + last):
        for stage in range(stages):
            oldest = newest - (last - stage)
            goes_forward, goes_back = newest < micro_batches, 0 <= oldest < micro_batches
            if goes_forward:
                yield Action(Work.FORWARD, stage, newest)
            if goes_back and stage < last:
                yield Action(Work.RECEIVE, stage, oldest)
            if goes_forward and stage < last:
                yield Action(Work.SEND, stage, newest)
            if goes_back:
                yield Action(Work.BACKWARD, stage, oldest)


def interleaved(stages: int, period: int, micro_batches: int) -> list[Action]:
    """The interleaved 1F1B schedule of Megatron-LM, where stage s is on placement `s % period`.

    The micro-batches form groups of at least `period`. A placement takes a whole group through its
    first stage, then through its second, and so on, and goes back in the reverse order. The job
    proceeds in rounds, in which each placement does at most one forward and one backward pass, and
    then its transfers. Each stage still takes the micro-batches in order.
    """
    laps = -(-stages // period)
    groups = nested_pieces(micro_batches, [max(micro_batches // period, 1)])
    # The round of the first backward pass, which follows the first forward pass of the last stage.
    warm_up = (laps - 1) * max(len(groups[0]), period) + period - 1
    timed = []
    for group, stage in itertools.product(groups, range(stages)):
        (lap, place), stride = divmod(stage, period), max(len(group), period)
        for offset, batch in enumerate(group, group.start * laps):
            forward = offset + lap * stride + place
            backward = offset + warm_up + (laps - 1 - lap) * stride + period - 1 - place
            timed.append(((forward, 0, place), Action(Work.FORWARD, stage, batch)))
            timed.append(((backward, 1, place), Action(Work.BACKWARD, stage, batch)))
            # Every other pair of neighbours goes first, so that transfers do not wait in a chain.
            if stage < stages - 1:
                timed.append(((forward, 2 + place % 2, place), Action(Work.SEND, stage, batch)))
            if stage > 0:
                link = (stage - 1) % period
                timed.append(
                    ((backward, 2 + link % 2, link), Action(Work.RECEIVE, stage - 1, batch))
                )
    return [action for _, action in sorted(timed, key=lambda entry: entry[0])]


def most_in_flight(schedule: Sequence[Action]) -> int:
    """The most micro-batches that have begun and not ended at one time."""
    change = {Work.FORWARD: 1, Work.BACKWARD: -1}
    return max(
        itertools.accumulate(change.get(work, 0) for work, stage, _ in schedule if not stage)
    )
