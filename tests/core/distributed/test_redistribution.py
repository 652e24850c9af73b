import itertools
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import distrt as flow
from distrt import _transport as transport
from distrt._backends.plans import forget_plans
from distrt._layout import dtypes
from distrt._layout.collectives import tree_of
from distrt._layout.sbp import from_code
from tests.layouts import (
    RANK,
    WORLD,
    B,
    P,
    S,
    assert_same_on_all_ranks,
    everywhere,
    make,
    placements,
    sbps,
    shard_of,
    transfers,
)

pytestmark = pytest.mark.mpi

RECORDED = json.loads((Path(__file__).parents[2] / "layout/oneflow-layouts.json").read_text())
MESHES = [[0], [1], [0, 1], [[1], [0]], [0, 2], [1, 2], [0, 1, 2], [2, 3], [[3, 0], [1, 2]]]


def all_placements():
    return placements() + [flow.placement("cpu", m) for m in MESHES if np.max(m) < WORLD]


def assert_holds(tensor, array):
    """Checks this rank's shard, and not only what a gather makes of the shards."""
    reduced = tensor.to_global(sbp=tensor._spec.layout.reduced().sbp)
    expected = shard_of(array, reduced._spec.layout, RANK)
    if expected is None:
        assert reduced.to_local().numel() == 0
    else:
        assert reduced._data.dtype == array.dtype
        np.testing.assert_array_equal(reduced._data, expected)


def test_shards_are_oneflows():
    cases = [case for case in RECORDED["layouts"] if np.max(case["ranks"]) < WORLD]
    assert len(cases) == len(RECORDED["layouts"]) or WORLD < 4
    for case in cases:
        whole = np.arange(math.prod(case["shape"]), dtype=np.float32).reshape(case["shape"])
        placement, sbp = flow.placement("cpu", case["ranks"]), list(map(from_code, case["sbp"]))
        direct = flow.tensor(whole, placement=placement, sbp=sbp)
        moved = make(whole, P).to_global(placement, sbp)
        for local in (direct.to_local(), moved.to_local()):
            assert list(local.shape) == case["local"][RANK]["shape"], case
            assert local.numpy().ravel().tolist() == case["local"][RANK]["values"], case


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
@pytest.mark.parametrize("shape", [(5, 3), (0, 2), ()], ids=str)
def test_every_dtype_moves(dtype, shape):
    array = (np.arange(1, math.prod(shape) + 1) % 7).astype(dtype._numpy).reshape(shape)
    for source, target in itertools.product(sbps(len(shape), everywhere()), repeat=2):
        assert_holds(make(array, source).to_global(sbp=target), array)


def test_every_pair_of_sbps_on_shards_that_are_not_contiguous():
    array = np.arange(15, dtype=np.float32).reshape(3, 5)
    for placement in placements():
        for source, target in itertools.product(sbps(2, placement), repeat=2):
            tensor = make(array, source, placement).permute(1, 0)
            assert_holds(tensor.to_global(sbp=target), array.T)


def test_every_pair_of_sbps_on_two_nodes(monkeypatch):
    def group_on_two_nodes(ranks, group=transport.group):
        monkeypatch.setattr(group(ranks), "tree", tree_of(tuple(rank % 2 for rank in ranks)))
        return group(ranks)

    monkeypatch.setattr(transport, "group", group_on_two_nodes)
    forget_plans()
    array = np.arange(15, dtype=np.float32).reshape(3, 5)
    for placement in placements():
        for source, target in itertools.product(sbps(2, placement), repeat=2):
            assert_holds(make(array, source, placement).to_global(sbp=target), array)
    forget_plans()


@pytest.mark.parametrize("seed", range(8))
def test_random_chains_of_redistributions_match_pytorch(seed):
    rng = random.Random(seed)

    def layout(ndim):
        placement = rng.choice(all_placements())
        return rng.choice(sbps(ndim, placement)), placement

    for _ in range(6):
        shape = [rng.choice([0, 1, 2, 3, 5, 5, 8]) for _ in range(rng.randrange(4))]
        array = np.arange(math.prod(shape), dtype=np.float32).reshape(shape) / 4
        start = layout(len(shape))
        leaf = x = make(array, *start, requires_grad=True)
        torch_leaf = expected = torch.tensor(array, requires_grad=True)
        for _ in range(4):
            sbp, placement = layout(len(shape))
            x = x.to_global(placement, sbp)
            assert (x.placement, x.sbp) == (placement, sbp)
            assert_holds(x, expected.detach().numpy())
            scale = np.asarray(array * 4 % 3 - 1)
            x = x * make(scale, rng.choice(sbps(len(shape), placement)), placement) + x
            expected = expected * torch.tensor(scale) + expected
        (x * x).sum().backward()
        (expected * expected).sum().backward()
        assert (leaf.grad.sbp, leaf.grad.placement) == start
        assert_holds(leaf.grad, torch_leaf.grad.numpy())


def test_a_change_of_layout_never_shares_memory():
    for source, target in itertools.permutations([B, P, S(0), S(1)], 2):
        x = make(np.ones((4, 4), np.float32), source)
        y = x.to_global(sbp=target)
        x.mul_(3)
        assert y.numpy().sum() == 16
    assert x.to_global(sbp=x.sbp) is x
    assert not np.shares_memory(x.to_global(copy=True)._data, x._data)


def test_broadcast_to_partial_leaves_the_value_on_the_first_rank():
    local = make([3.0, 4.0], B).to_global(sbp=P).to_local()
    assert local.tolist() == ([3, 4] if RANK == 0 else [0, 0])


def test_split_to_split_receives_less_than_a_shard():
    x = make(np.ones((12, 12), np.float32), S(0))
    with transfers() as moved:
        x.to_global(sbp=S(1))
    assert sum(transfer.nbytes for transfer in moved) == 576 // WORLD * (WORLD - 1) // WORLD


@pytest.mark.parametrize("dtype", [flow.float16, flow.bfloat16, flow.float32])
@pytest.mark.parametrize("length", [7, 100_003])
def test_replicas_of_a_sum_agree_to_the_last_bit(dtype, length):
    addend = flow.tensor(np.random.default_rng(RANK).standard_normal(length), dtype=dtype)
    total = addend.to_global(everywhere(), P).to_global(sbp=B)
    assert_same_on_all_ranks(total.to_local().numpy())


@pytest.mark.parametrize("target", [B, S(0)])
def test_half_precision_addends_are_rounded_once(target):
    addend = flow.tensor([2048.0 if RANK == 0 else 1.0] * 4, dtype=flow.float16)
    total = addend.to_global(everywhere(), P).to_global(sbp=target)
    assert total.tolist() == [np.float16(2047 + WORLD)] * 4


def test_grad_sbp_is_the_layout_in_which_the_gradient_comes_back():
    x = make(np.ones((4, 4), np.float32), B, requires_grad=True)
    middle, seen = x * 2, []
    middle.register_hook(lambda grad: seen.append(grad.sbp))
    middle.to_global(sbp=S(0), grad_sbp=S(1)).sum().backward()
    assert seen == [(S(1),)]
    assert x.grad.tolist() == [[2] * 4] * 4


@pytest.mark.parametrize(
    ("sbp", "error", "message"),
    [
        (S(2), ValueError, r"split\(2\).*\(4, 4\)"),
        ((B, B), ValueError, "one sbp per axis"),
        ("S0", TypeError, "'S0'"),
    ],
)
def test_a_bad_sbp(sbp, error, message):
    with pytest.raises(error, match=message):
        make(np.ones((4, 4)), B).to_global(sbp=sbp)
