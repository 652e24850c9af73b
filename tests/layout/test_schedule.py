"""The 1F1B pipeline schedules, plain and interleaved."""

import itertools

import pytest

from distrt._layout.schedule import (
    Action,
    Work,
    interleaved,
    most_in_flight,
    one_forward_one_backward,
    schedule_for,
)

SIZES = list(itertools.product(range(1, 7), range(1, 10)))


def needs(action, stages):
    work, stage, batch = action
    if work is Work.FORWARD:
        return [Action(Work.SEND, stage - 1, batch)] if stage else []
    if work is Work.SEND:
        return [Action(Work.FORWARD, stage, batch)]
    if work is Work.RECEIVE:
        return [Action(Work.BACKWARD, stage + 1, batch)]
    received = [Action(Work.RECEIVE, stage, batch)] if stage < stages - 1 else []
    return [Action(Work.FORWARD, stage, batch), *received]


def simulate(actions, ranks, costs):
    """When the last rank ends, if each action blocks until all of its ranks have reached it."""

    def members(action):
        is_transfer = action.work in (Work.SEND, Work.RECEIVE)
        return set().union(*ranks[action.stage : action.stage + 1 + is_transfer])

    queues = {rank: [a for a in actions if rank in members(a)] for rank in set().union(*ranks)}
    clocks, done = dict.fromkeys(queues, 0), set()
    while heads := [queue[0] for queue in queues.values() if queue]:
        ready = [a for a in heads if all(queues[rank][0] == a for rank in members(a))]
        assert ready, f"deadlock at {heads}"
        action = ready[0]
        assert done.issuperset(needs(action, len(ranks)))
        done.add(action)
        end = max(clocks[rank] for rank in members(action)) + costs.get(action.work, 0)
        for rank in members(action):
            clocks[rank] = end
            queues[rank].pop(0)
    return max(clocks.values())


@pytest.mark.parametrize(("forward", "backward"), [(1, 1), (1, 2), (1, 3)])
def test_the_bubble_is_one_micro_batch_for_each_further_stage(forward, backward):
    for stages, batches in SIZES:
        actions = list(one_forward_one_backward(stages, batches))
        costs = {Work.FORWARD: forward, Work.BACKWARD: backward}
        end = simulate(actions, [{stage} for stage in range(stages)], costs)
        assert end == (batches + stages - 1) * (forward + backward)


def test_evaluation_overlaps_too():
    actions = [a for a in one_forward_one_backward(4, 6) if a.work in (Work.FORWARD, Work.SEND)]
    assert simulate(actions, [{0}, {1}, {2}, {3}], {Work.FORWARD: 1}) == 6 + 3


def test_stages_that_share_ranks_do_not_deadlock():
    actions = list(one_forward_one_backward(4, 5))
    for ranks in itertools.product([{0}, {1}, {0, 1}, {1, 2}], repeat=4):
        assert simulate(actions, ranks, {Work.FORWARD: 1}) >= 5 + 3


def test_forwards_are_in_micro_batch_order_and_few_are_held():
    for stages, batches in SIZES:
        actions = list(one_forward_one_backward(stages, batches))
        forwards = [(a.micro_batch, a.stage) for a in actions if a.work is Work.FORWARD]
        assert forwards == list(itertools.product(range(batches), range(stages)))
        change = {Work.FORWARD: 1, Work.BACKWARD: -1}
        for stage in range(stages):
            held = list(itertools.accumulate(change.get(w, 0) for w, s, _ in actions if s == stage))
            assert (max(held), held[-1]) == (min(stages - stage, batches), 0)


def in_a_cycle(stages, period):
    return [{stage % period} for stage in range(stages)]


@pytest.mark.parametrize("period", [2, 3, 4])
def test_interleaving_does_all_work_once_and_in_order(period):
    for stages, batches in itertools.product(range(period + 1, 3 * period + 1), range(1, 12)):
        actions = interleaved(stages, period, batches)
        plain = list(one_forward_one_backward(stages, batches))
        assert len(actions) == len(plain) and set(actions) == set(plain)
        simulate(actions, in_a_cycle(stages, period), {})
        for work, stage in itertools.product(Work, range(stages)):
            order = [a.micro_batch for a in actions if (a.work, a.stage) == (work, stage)]
            assert order == sorted(order)


@pytest.mark.parametrize(("period", "laps"), [(2, 2), (2, 4), (3, 2), (4, 3)])
def test_interleaving_divides_the_idle_time_by_the_stages_of_a_placement(period, laps):
    for batches in range(period, 3 * period + 2):
        stages, busy = period * laps, batches * laps * 3
        costs = {Work.FORWARD: 1, Work.BACKWARD: 2}
        end = simulate(interleaved(stages, period, batches), in_a_cycle(stages, period), costs)
        # The same layers, as one stage for each placement.
        costs = {work: cost * laps for work, cost in costs.items()}
        plain = list(one_forward_one_backward(period, batches))
        without = simulate(plain, in_a_cycle(period, period), costs)
        assert (end - busy) * laps == without - busy > 0


def test_the_micro_batches_in_flight_do_not_grow_with_the_batch():
    assert most_in_flight(list(one_forward_one_backward(3, 9))) == 3
    assert {most_in_flight(interleaved(8, 4, batches)) for batches in (8, 16, 64)} == {8}


def test_only_placements_that_repeat_in_a_cycle_are_interleaved():
    assert schedule_for("abab", 4) == interleaved(4, 2, 4)
    assert schedule_for("abca", 4) == interleaved(4, 3, 4)
    for placements in ("abcd", "aaaa", "aabb", "abba"):
        assert schedule_for(placements, 4) == list(one_forward_one_backward(4, 4))
