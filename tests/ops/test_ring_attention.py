"""Attention on a split sequence gives one rank's results, and keeps each rank to its share."""

import itertools
import tracemalloc

import numpy as np
import pytest

import distrt as flow
from distrt.nn.attention.bias import causal_lower_right
from tests.attention_masks import masks
from tests.layouts import (
    WORLD,
    B,
    P,
    S,
    assert_same_on_all_ranks,
    everywhere,
    make,
    only_on,
    placements,
    transfers,
)

pytestmark = pytest.mark.mpi
attend = flow.nn.functional.scaled_dot_product_attention
BY_POSITION = (S(2),) * 4


def arrays(queries, keys, heads=4, key_heads=2, width=4, batch=2):
    """A query, a key, a value and the output's gradient."""
    random = np.random.default_rng(0)
    query, grad = random.standard_normal((2, batch, heads, queries, width), np.float32)
    key, value = random.standard_normal((2, batch, key_heads, keys, width), np.float32)
    return query, key, value, grad


def results(query, key, value, grad, mask=None, *, function=attend, learns_mask=False, **options):
    """The output and the gradients."""
    flow.manual_seed(3)
    leaves = [x.requires_grad_() for x in (query, key, value, *[mask] * learns_mask)]
    out = function(query, key, value, mask, enable_gqa=True, **options)
    return [out, *flow.autograd.grad(out, leaves, grad)]


def assert_close(found, expected, tolerance=2e-5):
    for got, want in zip(found, expected, strict=True):
        assert got.dtype is want.dtype
        got, want = (x.detach().float().numpy() for x in (got, want))
        np.testing.assert_allclose(got, want, tolerance, tolerance, equal_nan=False)


def check(inputs, sbps=BY_POSITION, placement=None, tolerance=2e-5, **options):
    """Compare with local tensors. Returns the global results."""
    expected = results(*map(flow.tensor, inputs), **options)
    tensors = [make(x, sbp, placement) for x, sbp in zip(inputs, sbps, strict=True)]
    found = results(*tensors, **options)
    assert_close(found, expected, tolerance)
    return found


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("lengths", [(1, 1), (2, 7), (7, 2), (13, 13), (3, 0), (0, 3), (150, 150)])
def test_any_lengths(lengths, is_causal):
    for placement in placements():
        sbp = (S(2),) * placement.ranks.ndim
        inputs = arrays(*lengths, width=32 if lengths[0] > 100 else 4)
        found = check(inputs, [sbp] * 4, placement, is_causal=is_causal, dropout_p=0.25)
        assert [x.sbp for x in found] == [sbp] * 4


@pytest.mark.parametrize("lengths", [(3, 11), (11, 3)])
def test_queries_that_follow_cached_keys(lengths):
    check(arrays(*lengths), mask=causal_lower_right(*lengths))


@pytest.mark.parametrize("size", [(9, 11, 4), (136, 150, 32)], ids=["formula", "loops"])
@pytest.mark.parametrize("name", masks(2, 4, 40, 70))
def test_real_masks(name, size):
    queries, keys, width = size
    mask = masks(2, 4, queries, keys)[name]
    sbps = itertools.cycle([B, S(mask.ndim - 1), S(max(mask.ndim - 2, 0)), S(0)])
    for is_causal, sbp in zip([False, True] * 2, sbps, strict=False):
        check([*arrays(queries, keys, width=width), mask], [*BY_POSITION, sbp], is_causal=is_causal)


@pytest.mark.parametrize("shape", [(4, 7, 9), (2, 1, 1, 9), (7, 1), ()])
def test_the_gradient_of_a_mask(shape):
    mask = np.random.default_rng(1).standard_normal(shape, np.float32)
    check([*arrays(7, 9), mask], [*BY_POSITION, B], is_causal=True, learns_mask=True)


def test_a_key_with_a_score_and_a_value_of_zero_still_counts():
    query, key, value, grad = arrays(8, 8)
    check([0 * query, key, value * (np.arange(8) > 4)[:, None].astype("f"), grad], is_causal=True)


@pytest.mark.parametrize("others", [B, P, S(0), S(1), S(3)], ids=str)
def test_any_layout_beside_a_split_sequence(others):
    inputs = arrays(7, 9)
    assert check(inputs, [S(2), others, S(2), others], is_causal=True)[0].sbp == (S(2),)
    out = check(inputs, [others, S(2), S(2), B], is_causal=True)[0]
    if others is B:
        assert out.sbp == (B,)
        assert_same_on_all_ranks(out.to_local().detach().numpy())


@only_on(4)
@pytest.mark.parametrize(("heads", "key_heads"), [(4, 2), (3, 1), (3, 3), (6, 3), (1, 1)])
def test_a_mesh_with_the_batch_or_the_heads_on_its_other_axis(heads, key_heads):
    mask = np.random.default_rng(1).random((3, 1, 9, 9)) < 0.7
    inputs, mesh = [*arrays(9, 9, heads, key_heads, batch=3), mask], placements()[1]
    for sbp in [(S(0), S(2)), (S(2), S(1)), (B, S(2))]:
        found = check(inputs, [*[sbp] * 4, (B, B)], mesh, is_causal=True, dropout_p=0.25)
        assert found[0].sbp == sbp
    check(inputs, [(S(2), S(2)), (B, S(2)), (S(2), B), (B, P), (S(3), S(2))], mesh, is_causal=True)


def test_autocast():
    def function(*tensors, **options):
        with flow.autocast("cpu", flow.bfloat16):
            return attend(*tensors, **options)

    check(arrays(70, 70, width=32), tolerance=4e-2, function=function, is_causal=True)


def test_recomputation_drops_the_same_weights():
    def function(*tensors, **options):
        return flow.utils.checkpoint.checkpoint(attend, *tensors, use_reentrant=False, **options)

    check(arrays(9, 9), function=function, is_causal=True, dropout_p=0.5)


def test_second_derivatives():
    def curvature(*tensors):
        flow.manual_seed(3)
        leaves = [x.requires_grad_() for x in tensors[:3]]
        out = attend(*leaves, dropout_p=0.25, is_causal=True, enable_gqa=True)
        grads = flow.autograd.grad(out, leaves, tensors[3], create_graph=True)
        return flow.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)

    inputs = arrays(7, 7)
    found = curvature(*(make(x, S(2)) for x in inputs))
    assert_close(found, curvature(*map(flow.tensor, inputs)), 2e-4)


class Step(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.add_optimizer(flow.optim.SGD(model.parameters(), 0.1))

    def build(self, tokens, targets):
        loss = flow.nn.functional.cross_entropy(self.model(tokens).transpose(1, 2), targets)
        loss.backward()
        return loss


def test_a_graph_gives_the_losses_of_one_rank():
    tokens = np.random.default_rng(0).integers(11, size=(2, 2, 13))

    def losses(placement):
        flow.manual_seed(0)
        model = flow.models.GPT(11, 13, width=8, layers=1, heads=2, dropout=0.25)
        batch = [flow.tensor(x) if placement is None else make(x, S(1)) for x in tokens]
        step = Step(model if placement is None else flow.distribute(model, placement))
        flow.manual_seed(1)
        return [step(*batch).item() for _ in range(3)]

    np.testing.assert_allclose(losses(everywhere()), losses(None), 1e-5)


@only_on(2, 3, 4)
@pytest.mark.parametrize("is_causal", [False, True])
def test_no_transfer_brings_more_than_a_shard(is_causal):
    inputs = arrays(24, 24, key_heads=4)
    with transfers() as moved, flow.debug.trace() as trace:
        results(*(make(x, S(2)) for x in inputs), is_causal=is_causal)
    assert {each.kind for each in moved} == {"exchange"}
    assert max(each.nbytes for each in moved) <= 2 * inputs[0].nbytes // WORLD
    assert len(trace.events) == len(moved)
    for event in trace.events:
        assert (event.op, event.filename) == ("scaled_dot_product_attention", __file__)
        assert "from rank to rank" in event.reason


@only_on(4)
def test_a_rank_holds_about_its_share():
    def peak(inputs):
        results(*inputs, is_causal=True)
        tracemalloc.start()
        results(*inputs, is_causal=True)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    inputs = arrays(256, 256, heads=16, key_heads=16, width=32)
    # The output and three gradients are 4 shards. Gathered keys and values alone would be 8 more,
    # and their gradients another 8.
    assert peak([make(x, S(2)) for x in inputs]) < 16 * inputs[0].nbytes / WORLD


def test_a_ring_is_an_implicit_transfer():
    x = make(arrays(8, 8)[0], S(2))
    with flow.debug.no_implicit_transfers(), pytest.raises(flow.debug.ImplicitTransferError):
        attend(x, x, x)
