"""Redistribution plans, followed for all ranks in one process, on meshes larger than a test job."""

import cProfile
import itertools
import math
import random

import numpy as np
import pytest

import distrt as flow
from distrt._layout.boxes import box_shape, within
from distrt._layout.layout import global_layout
from distrt._layout.redistribution import Kind, plan_exchange, plan_steps
from tests.layouts import B, P, S, sbps, shard_of

WORLD = 8
MESHES = [[0], [1, 4, 6], list(range(8)), [[0, 1, 2], [3, 4, 5]], [[7, 2], [5, 0]], [[3], [1]]]
CUBE = np.arange(8).reshape(2, 2, 2).tolist()


@pytest.fixture(autouse=True)
def _eight_ranks(world_of):
    world_of(WORLD)


def follow(step, shape, shards):
    if step.kind is Kind.ALL_REDUCE:
        return {rank: sum(shards[peer] for peer in step.group(rank)) for rank in shards}
    exchanges = {
        rank: plan_exchange(shape, step, rank) for rank in range(WORLD) if step.group(rank)
    }
    sent = {(rank, peer, box) for rank, mine in exchanges.items() for peer, box in mine.sends}
    assert sent == {(peer, rank, box) for rank, r in exchanges.items() for peer, box in r.receives}
    result = {}
    for rank in step.target.placement._ranks:
        wanted = step.target.box(shape, rank)
        result[rank] = np.zeros(box_shape(wanted))
        for peer, box in exchanges[rank].receives:
            piece = shards[peer][within(box, step.source.box(shape, peer))]
            result[rank][within(box, wanted)] += piece
    return result


def check_plan(array, source, target):
    shards = {rank: shard_of(array, source, rank) for rank in source.placement._ranks}
    for step in plan_steps(array.shape, source, target):
        shards = follow(step, array.shape, shards)
    partial = [axis for axis, entry in enumerate(target.sbp) if entry is P]
    for rank, coordinate in target.placement._coordinates.items():
        total = sum(shards[peer] for peer in target.placement._ranks_along(partial, coordinate))
        expected = shard_of(array, target.reduced(), rank)
        assert np.array_equal(total, expected), f"rank {rank} from {source} to {target}"


@pytest.mark.parametrize("ranks", MESHES, ids=str)
def test_any_sbp_to_any_other(ranks):
    placement = flow.placement("cpu", ranks)
    layouts = [global_layout(placement, sbp) for sbp in sbps(2, placement)]
    for source, target in itertools.product(layouts, repeat=2):
        check_plan(np.arange(1.0, 22).reshape(7, 3), source, target)


def test_random_layouts_on_any_meshes():
    rng = random.Random(0)
    for _ in range(400):
        shape = [rng.choice([0, 1, 2, 5, 7, 9]) for _ in range(rng.randrange(4))]
        meshes = [CUBE] * 2 if rng.random() < 0.4 else rng.choices([*MESHES, CUBE], k=2)
        placements = [flow.placement("cpu", ranks) for ranks in meshes]
        source, target = (global_layout(p, rng.choice(sbps(len(shape), p))) for p in placements)
        check_plan(np.arange(1.0, math.prod(shape) + 1).reshape(shape), source, target)


def test_split_to_split_never_holds_or_receives_the_whole_tensor():
    shape = (12, 12)
    placements = [flow.placement("cpu", ranks) for ranks in MESHES[1:5]]
    layouts = [global_layout(p, sbp) for p in placements for sbp in sbps(2, p)]
    splits = [layout for layout in layouts if any(entry._dim is not None for entry in layout.sbp)]
    for source, target in itertools.product(splits, repeat=2):
        for step in plan_steps(shape, source, target):
            assert any(entry._dim is not None for entry in step.target.sbp), (source, target)


@pytest.mark.parametrize(
    ("source", "target", "kinds"),
    [
        (S(0), B, [Kind.ALL_GATHER]),
        (P, B, [Kind.ALL_REDUCE]),
        (P, S(1), [Kind.REDUCE_SCATTER]),
        (S(0), S(1), [Kind.ALL_TO_ALL]),
        (B, S(0), [Kind.LOCAL]),
        (B, P, [Kind.LOCAL]),
        (S(0), P, [Kind.LOCAL]),
    ],
)
def test_one_mesh_axis_changes_within_its_own_group(source, target, kinds):
    mesh = flow.placement("cpu", [[0, 1, 2], [3, 4, 5]])
    before, after = (global_layout(mesh, (S(2), entry)) for entry in (source, target))
    steps = plan_steps((6, 6, 6), before, after)
    assert [step.kind for step in steps] == kinds
    assert steps[0].group(4) == ((4,) if kinds == [Kind.LOCAL] else (3, 4, 5))


@pytest.mark.parametrize("columns", [1, 8])
def test_a_ranks_planning_work_grows_no_faster_than_the_rank_count(world_of, columns):
    def calls(size):
        world_of(size)
        mesh = flow.placement("cpu", np.arange(size).reshape(-1, columns))
        half = flow.placement("cpu", mesh.ranks[: len(mesh.ranks) // 2])
        moves = [(P, B), (P, S(0)), (S(0), B), (S(0), S(1)), (B, S(0))]
        with cProfile.Profile() as profile:
            for (old, new), target in itertools.product(moves, (mesh, half)):
                layouts = global_layout(mesh, (old, B)), global_layout(target, (new, B))
                for step in plan_steps((5000, 5000), *layouts):
                    plan_exchange((5000, 5000), step, 3)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(256) < 4.4 * calls(64)
