"""The schedule of a ring."""

import itertools

import numpy as np
import pytest

from distrt._layout.ring import RingSchedule


@pytest.mark.parametrize("parts", [(1,), (3,), (2, 2)])
def test_every_needed_pair_is_computed_once(parts):
    for rows, columns, diagonal in itertools.product((0, 2, 13), (0, 3, 13), (None, 0, -4, 5)):
        schedule, counts = RingSchedule(rows, columns, parts, diagonal), np.zeros((rows, columns))
        needed = np.tri(rows, columns, columns if diagonal is None else diagonal, dtype=bool)
        for member, turn in itertools.product(range(schedule.size), repeat=2):
            for block in schedule.blocks(member, turn).values():
                assert needed[np.ix_(*block)].any()
                counts[np.ix_(*block)] += 1
        assert (counts[needed] == 1).all()


@pytest.mark.parametrize("size", [2, 3, 8])
def test_causal_work_is_the_same_for_all_members_in_every_turn(size):
    schedule, needed = RingSchedule(48, 48, (size,), diagonal=0), np.tri(48)
    for turn in range(size):
        work = {
            sum(needed[np.ix_(*block)].sum() for block in schedule.blocks(member, turn).values())
            for member in range(size)
        }
        assert len(work) == 1
