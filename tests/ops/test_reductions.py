"""Reductions, scans and sorting: transfers, accuracy and errors."""

import math
import weakref

import numpy as np
import pytest

import distrt as flow
from distrt._core.tensor import wrap
from tests.layouts import RANK, WORLD, B, P, S, make, placements, sbps, transfers


def partial(*addends):
    """A partial sum of `addends`, which are dealt out to the ranks."""
    addends = np.float32(addends)
    return wrap(np.asarray(addends[RANK::WORLD].sum(0)), make(addends[0], P)._spec)


@pytest.mark.mpi
def test_an_empty_shard_is_not_the_largest():
    x = make([-5.0, -2.0, -7.0], S(0), requires_grad=True)
    assert (x.max().item(), x.min().item(), x.argmax().item()) == (-2, -7, 1)
    x.max().backward()
    assert x.grad.tolist() == [0, 1, 0]


@pytest.mark.mpi
def test_a_number_added_to_a_partial_sum_counts_once():
    with transfers() as moved:
        result = make([1.0, 2.0, 3.0, 4.0], S(0)).sum()
    assert (result.sbp, moved) == ((P,), [])
    assert (result + 10).item() == 20


@pytest.mark.mpi
def test_a_partial_sum_is_added_up_before_what_is_not_linear():
    x = partial([5, -1], [-2, 5])
    assert (x.norm().item(), x.max().item(), x.prod().item()) == (5, 4, 12)
    assert (x.abs().tolist(), x.square().tolist()) == ([3, 4], [9, 16])
    assert partial([0.75], [0.75]).sum(dtype=flow.int64).item() == 1
    assert partial([1], [-1]).any().item() is False
    assert partial([1], [-1]).count_nonzero().item() == 0


@pytest.mark.mpi
def test_a_mean_weighs_elements_and_not_shards():
    x = make([1.0, 2.0, 9.0], S(0), requires_grad=True)
    assert x.mean().item() == 4
    x.mean().backward()
    assert x.grad.tolist() == [np.float32(1 / 3)] * 3


REDUCTIONS = {
    "sum": lambda x: x.sum(0),
    "mean": lambda x: x - x.mean(0, keepdim=True),
    "prod": lambda x: x.prod(0),
    "var": lambda x: x.var(0),
    "std": lambda x: x.std(),
    "max": lambda x: x.max(),
    "min with indices": lambda x: x.min(0).values,
    "amax": lambda x: x.amax(0),
    "argmax": lambda x: x.argmax(),
    "all": lambda x: x.all(0),
    "count_nonzero": lambda x: x.count_nonzero(),
    "logsumexp": lambda x: x.logsumexp(0),
    "norm": lambda x: x.norm(3, 0) + x.norm(math.inf) + x.norm(),
    "cosine_similarity": lambda x: flow.cosine_similarity(x, x, 0),
    "cumsum": lambda x: x.cumsum(0),
    "cumprod": lambda x: x.cumprod(0),
    "topk": lambda x: x.topk(2, 0).values,
}


@pytest.mark.mpi
@pytest.mark.parametrize("name", REDUCTIONS)
def test_only_small_results_move(name):
    values = np.random.default_rng(0).uniform(0.99, 1.01, (4001, 3)).astype(np.float32)
    for placement in placements():
        x = make(values, (S(0),) * placement.ranks.ndim, placement, requires_grad=True)
        with transfers() as moved:
            result = REDUCTIONS[name](x)
            if result.requires_grad:
                (result * result).sum().backward()
        assert sum(transfer.nbytes for transfer in moved) < 1000, moved


@pytest.mark.mpi
def test_topk_takes_the_first_of_ties_on_every_layout():
    values = np.float32([1, 3, 1, -np.inf, 3, 1, np.nan, 3, -np.inf, 3, -np.inf, 3])
    for placement in placements():
        for sbp in sbps(1, placement):
            x = make(values, sbp, placement)
            assert x.topk(3).indices.tolist() == [6, 1, 4]
            assert x.topk(2, largest=False).indices.tolist() == [3, 8]


@pytest.mark.mpi
def test_half_precision_is_rounded_once():
    ones = make(np.ones((3000, 2), np.float32), S(0)).bfloat16()
    assert ones.sum(0).tolist() == ones.cumsum(0).amax(0).tolist() == [3008, 3008]
    large = make(np.float16([60000, 60000, -60000, -59008]), S(0))
    assert (large.sum().item(), large.mean().item()) == (992, 248)
    assert make(np.float16([300, 400]), S(0)).norm().item() == 500
    assert make(np.float16([512, 512, 1 / 512, 1 / 256]), S(0)).prod().item() == 2


@pytest.mark.mpi
@pytest.mark.parametrize("sbp", [B, S(0)])
def test_a_large_mean_does_not_disturb_the_variance(sbp):
    assert make([1e7, 1e7 + 1, 1e7 + 1], sbp).var().item() == pytest.approx(1 / 3, rel=1e-6)
    assert make([0.1] * 7, sbp).std().item() == 0


def test_long_float32_sums_are_accurate_in_any_memory_order():
    count = 300_007
    columns = flow.ones(count, 2) * 0.1
    expanded = (flow.ones(1, 2) * 0.1).expand(count, 2)
    middle = (flow.ones(2, count, 2) * 0.1).sum((0, 1), keepdim=True).reshape(2) / 2
    sums = [columns.sum(0), columns.permute(1, 0).sum(1), expanded.sum(0), middle]
    for result in (*sums, columns.mean(0) * count, columns.cumsum(0).amax(0)):
        assert result.tolist() == pytest.approx([count * 0.1] * 2, rel=1e-5)


@pytest.mark.parametrize("reduce", [flow.amax, flow.prod, flow.cumprod])
def test_saved_tensors_are_checked_and_freed(reduce):
    leaf = flow.ones(3, requires_grad=True)
    x = leaf * 2
    result = reduce(x, 0).sum()
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        result.backward()
    result, shard = reduce(x, 0).sum(), weakref.ref(x._data)
    del x
    result.backward()
    assert shard() is None
    with pytest.raises(RuntimeError, match="a second time"):
        result.backward()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.sum(2), IndexError, "sum: dimension 2"),
        (lambda x: x.mean((0, -2)), RuntimeError, "more than once"),
        (lambda x: flow.sum([1]), TypeError, "must be a tensor"),
        (lambda x: x.sum(dtype="float"), TypeError, "dtype"),
        (lambda x: x.long().mean(), RuntimeError, "mean.*floating point"),
        (lambda x: x.long().var(), RuntimeError, "var.*floating point"),
        (lambda x: x.long().norm(), RuntimeError, "norm.*floating point"),
        (lambda x: x.var(unbiased=True, correction=0), TypeError, "not both"),
        (lambda x: x.norm("nuc"), NotImplementedError, "nuc"),
        (lambda x: x.norm("two"), RuntimeError, "must be a number"),
        (lambda x: x.max((0, 1)), TypeError, "must be an integer"),
        (lambda x: x.max(keepdim=True), TypeError, "with dim"),
        (lambda x: x.bool().argmax(), RuntimeError, "bool"),
        (lambda x: x.sum(dim=0, axis=1), TypeError, "given twice"),
        (lambda x: x.topk(4), RuntimeError, "k is 4"),
        (lambda x: x.sum_to_size(2), RuntimeError, "does not broadcast"),
        (lambda x: flow.ones(2, 0).max(), RuntimeError, "no element"),
        (lambda x: flow.ones(2, 0).amin(1), IndexError, "no element"),
        (lambda x: flow.ones(2, 0).argmax(), IndexError, "no element"),
        (lambda x: flow.ones(2, 0).norm(math.inf), RuntimeError, "needs an element"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(flow.ones(2, 3))
