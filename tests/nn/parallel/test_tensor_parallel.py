"""Tensor-parallel layers move what Megatron-LM's do, and divide their work among the ranks."""

from collections import Counter

import numpy as np
import pytest

import distrt as flow
from distrt.nn import functional as F
from tests.layouts import WORLD, B, S, make, only_on

pytestmark = pytest.mark.mpi
WIDTH = 24
#: Two column-wise weights and a row-wise one, and a norm's.
SBPS = [S(0), S(0), S(1), B]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def blocks(x, weights, norm):
    gate, up, down, scale = weights
    for _ in range(3):
        hidden = norm(x, scale)
        x = x + F.linear(F.linear(hidden, gate).tanh() * F.linear(hidden, up), down)
    return x


NORMS = {
    "fused": lambda x, scale: F.layer_norm(x, (WIDTH,), scale),
    "composed": lambda x, scale: scale * (x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()),
}


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("length", [5, 600])
@pytest.mark.parametrize("sbp", [B, S(1)])
def test_a_block_has_one_pair_of_transfers_each_way(sbp, length, norm):
    values = [normal(WIDTH, WIDTH) / n for n in (5, 6, 7)] + [normal(WIDTH)]
    weights = [make(*pair, requires_grad=True) for pair in zip(values, SBPS, strict=True)]
    local = [flow.tensor(each, requires_grad=True) for each in values]
    x = normal(1, length, WIDTH)
    with flow.debug.trace() as trace:
        out = blocks(make(x, sbp, requires_grad=True).clone(), weights, NORMS[norm])
        out.backward(make(x, sbp))
    assert out.sbp == (sbp,)
    moves = Counter((e.kind, e.in_backward) for e in trace.events if e.nbytes >= x.nbytes)
    kinds = ["all_reduce"] if sbp is B else ["all_gather", "reduce_scatter"]
    assert moves == {(kind, back): 3 for kind in kinds for back in (False, True) if WORLD > 1}
    assert len(trace.events) <= moves.total() + 1

    blocks(flow.tensor(x), local, NORMS[norm]).backward(flow.tensor(x))
    for weight, reference in zip(weights, local, strict=True):
        expected = reference.grad.numpy()
        np.testing.assert_allclose(weight.grad.numpy(), expected, atol=1e-4 * abs(expected).max())


def expanded(x, count):
    batch, _, length, width = x.shape
    return x[:, :, None].expand(-1, -1, count, -1, -1).reshape(batch, -1, length, width)


@pytest.mark.parametrize("repeat", [expanded, lambda x, count: x.repeat_interleave(count, 1)])
def test_repeating_keys_moves_nothing_if_the_groups_divide_evenly(repeat):
    query = make(normal(1, 8 * WORLD, 5, 4), S(1), requires_grad=True)
    key = make(normal(1, WORLD, 5, 4), S(1), requires_grad=True)
    with flow.debug.trace() as trace:
        out = F.scaled_dot_product_attention(query, repeat(key, 8), repeat(key, 8))
        out.backward(out.detach())
    assert not trace.events
    assert out.sbp == key.grad.sbp == (S(1),)


@only_on(2, 4)
@pytest.mark.parametrize("length", [16, 512])
def test_heads_that_do_not_divide_evenly_leave_no_rank_idle(length):
    heads = make(normal(1, length, 72), S(2)).view(1, length, 9, 8).transpose(1, 2)
    out = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    for each in (heads, out):
        assert 0 < each.to_local().numel() <= 1.35 * each.numel() / WORLD
