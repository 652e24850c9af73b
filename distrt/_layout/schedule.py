"""The pipeline schedule: the order of all stages' forward passes, backward passes and transfers.

There is one order for the whole job, and every rank steps through all of it. Transfers therefore
cannot deadlock, whichever ranks the stages have and whatever they do inside. A rank has nothing to
compute in another rank's stage, so it runs ahead to its own next action, and the stages overlap.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import NamedTuple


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
