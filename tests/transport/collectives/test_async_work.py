"""Collectives that run in the background."""

# A test that asks for an imported fixture shadows its name.
# ruff: noqa: F811

import time

import numpy as np
import pytest

from distrt import _transport as transport
from distrt._backends import cpu_backend
from distrt._layout.world import world
from distrt._transport import CollectiveDescriptor, DivergenceError
from tests.transport.collectives.test_transfers import (
    DESCRIPTOR,
    DTYPES,
    cases,
    my_groups,
    route,  # noqa: F401
    same,
    values,
)

pytestmark = pytest.mark.mpi


def start(array, channel="test", epoch=0, descriptor=DESCRIPTOR, lineage=0):
    group = transport.world_group()
    return transport.current.start_all_reduce(
        group, descriptor, lineage, cpu_backend, array, channel, epoch
    )


def barrier():
    transport.current.agree(transport.world_group(), DESCRIPTOR)


def test_the_bits_are_those_of_the_blocking_sum(route):
    started = []
    for group, shape, dtype in cases():
        array = values(world.rank, shape, dtype).copy()
        expected = transport.current.all_reduce(group, DESCRIPTOR, 0, cpu_backend, array)
        reduction = transport.current.start_all_reduce(
            group, DESCRIPTOR, 0, cpu_backend, array, "test"
        )
        started.append((reduction, array, expected))
    for reduction, array, expected in started:
        reduction.finish()
        assert same(array, expected)


def test_gathers_and_reduce_scatters_give_what_the_blocking_ones_do(route):
    for group in my_groups():
        for dtype in DTYPES:
            call = (group, DESCRIPTOR, 0, cpu_backend)
            parts = [values(world.rank, ((rank + 2) % 3, 5), dtype) for rank in group.ranks]
            own, counts = parts[group.index], [part.size for part in parts]
            total, whole = np.empty_like(own), np.empty(sum(counts), dtype)
            started = [
                transport.current.start_reduce_scatter(*call, parts, total, "test"),
                transport.current.start_all_gather(*call, own, whole, counts, "test"),
            ]
            transport.current.all_gather(*call, own, expected := np.empty_like(whole), counts)
            for work in started:
                work.finish()
            assert same(whole, expected)
            assert same(total, transport.current.reduce_scatter(*call, parts))


def test_starting_waits_for_nobody_and_the_sum_ends_without_any_further_call():
    array = np.ones(300_000)
    reduction = start(array) if world.rank == 0 else None
    barrier()
    reduction = reduction or start(array)
    deadline = time.monotonic() + 60
    while not reduction.has_succeeded and time.monotonic() < deadline:
        time.sleep(0.001)
    assert (array == world.size).all()


@pytest.mark.mpi(min_size=3)
def test_a_rank_that_waits_elsewhere_still_does_its_part_and_is_not_taken_for_stuck():
    """Ranks 0 and 1 seem to wait for each other, but only until the last rank arrives."""
    time.sleep(1.0 * (world.rank == world.size - 1))
    work = start(array := np.ones(300_000))
    if world.rank == 1:
        barrier()
    work.finish()
    if world.rank != 1:
        barrier()
    assert (array == world.size).all()


def test_channels_may_start_in_any_order():
    arrays = {"a": np.ones(3), "b": np.full(3, 10.0)}
    started = {
        channel: start(arrays[channel], channel)
        for channel in sorted(arrays, reverse=world.rank == 1)
    }
    for channel in arrays:
        started[channel].finish()
    assert (arrays["a"][0], arrays["b"][0]) == (world.size, 10 * world.size)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"descriptor": CollectiveDescriptor("another")}, "rank 1: another"),
        ({"lineage": 1}, "autocast"),
    ],
)
def test_a_mismatch_raises_on_all_ranks_and_moves_nothing(odd, words):
    wrong, right = np.ones(3), np.ones(3)
    first, second = start(wrong, **(odd if world.rank == 1 else {})), start(right)
    with pytest.raises(DivergenceError, match=words):
        first.finish()
    second.finish()
    assert (wrong[0], right[0]) == (1, world.size)


def test_what_ranks_left_of_an_earlier_epoch_pairs_with_nothing():
    for _ in range(2 * world.rank):
        start(np.full(3, 100.0), epoch=1)
    array = np.ones(3)
    start(array, epoch=2).finish()
    assert array[0] == world.size
