"""Attention: transfers, memory order, dropout and errors."""

import numpy as np
import pytest
import torch

import distrt as flow
from distrt.nn.attention.bias import causal_lower_right, causal_upper_left
from tests.attention_masks import masks
from tests.layouts import WORLD, B, S, make, placements, sbps, transfers

F = flow.nn.functional
attend = F.scaled_dot_product_attention
QUERY, KEY, VALUE, GRAD = np.random.default_rng(0).standard_normal((4, 3, 2, 5, 4), np.float32)


def run(function, query, key, value, grad, **options):
    """The output and the three gradients."""
    leaves = [x.requires_grad_() for x in (query, key, value)]
    out = function(*leaves, **options)
    return [out, *flow.autograd.grad(out, leaves, grad)]


def assert_close(found, expected):
    for got, want in zip(found, expected, strict=True):
        np.testing.assert_allclose(got.numpy(), want.detach().numpy(), atol=1e-5)


@pytest.mark.mpi
@pytest.mark.parametrize("dim", [0, 1])
def test_split_batches_and_heads_do_not_move(dim):
    tensors = [make(x, S(dim)) for x in (QUERY, KEY, VALUE, GRAD)]
    mask = make(np.tri(5, dtype=bool), B)
    with transfers() as moved:
        results = run(attend, *tensors, attn_mask=mask, dropout_p=0.25)
    assert ([x.sbp for x in results], moved) == ([(S(dim),)] * 4, [])


@pytest.mark.mpi
def test_split_queries_do_not_move():
    with transfers() as moved:
        out = attend(make(QUERY, S(2)), make(KEY, B), make(VALUE, B), None, 0.25, is_causal=True)
    assert (out.sbp, moved) == ((S(2),), [])


@pytest.mark.mpi
def test_groups_of_heads_do_not_move():
    query, key = (np.ones((heads * WORLD, 5, 4), np.float32) for heads in (3, 1))
    with transfers() as moved:
        run(attend, *(make(x, S(0)) for x in (query, key, key, query)), enable_gqa=True)
    assert moved == []


@pytest.mark.mpi
@pytest.mark.parametrize("heads", [1, 2, 3])
def test_grouped_heads_on_split_queries_or_heads(heads):
    random = np.random.default_rng(0)
    query, key = (random.standard_normal((count, 5, 4), np.float32) for count in (6, heads))
    arrays, options = (query, key, -key, query), {"is_causal": True, "enable_gqa": True}
    expected = run(attend, *map(flow.tensor, arrays), **options)
    for sbp in (S(0), S(1)):
        tensors = [make(x, each) for x, each in zip(arrays, (sbp, B, B, sbp), strict=True)]
        with transfers() as moved:
            out = attend(*tensors[:3], **options)
        assert (out.sbp, moved) == ((sbp,), [])
        assert_close(run(attend, *tensors, **options), expected)


@pytest.mark.mpi
@pytest.mark.parametrize(("queries", "keys"), [(1, 5), (3, 5), (5, 5), (5, 2)])
def test_a_causal_bias_is_its_mask(queries, keys):
    arrays = QUERY[:, :, :queries], KEY[:, :, :keys], VALUE[:, :, :keys], GRAD[:, :, :queries]
    for bias, diagonal in ((causal_upper_left, 0), (causal_lower_right, keys - queries)):
        mask = flow.tensor(np.tri(queries, keys, diagonal, dtype=bool))
        expected = run(attend, *map(flow.tensor, arrays), attn_mask=mask)
        tensors = [make(x, sbp) for x, sbp in zip(arrays, (S(2), B, B, S(2)), strict=True)]
        assert_close(run(attend, *tensors, attn_mask=bias(queries, keys)), expected)
        out = attend(*tensors[:3], bias(queries, keys))
        composed = flow.autograd.grad(out, tensors[:3], tensors[3], create_graph=True)
        assert_close([each.detach() for each in composed], expected[1:])


def test_a_causal_bias_that_does_not_fit_is_refused():
    x = flow.ones(5, 4)
    with pytest.raises(RuntimeError, match="for 4 queries and 5 keys, but there are 5 and 5"):
        attend(x, x, x, causal_lower_right(4, 5))
    with pytest.raises(ValueError, match="is_causal must be False"):
        attend(x, x, x, causal_lower_right(5, 5), is_causal=True)
    with pytest.raises(ValueError, match="seq_len_q"):
        causal_lower_right(-1, 5)


@pytest.mark.parametrize("name", masks(2, 4, 40, 70))
def test_real_masks_give_the_results_of_pytorch(name):
    """The operands are large enough for the tuned kernels, and the mask comes expanded."""
    random, mask = np.random.default_rng(0), masks(2, 4, 40, 70)[name]
    query, grad = random.standard_normal((2, 2, 4, 40, 64), np.float32)
    key, value = random.standard_normal((2, 2, 2, 70, 64), np.float32)
    leaves = [torch.tensor(x, requires_grad=True) for x in (query, key, value)]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        out = torch.nn.functional.scaled_dot_product_attention(
            *leaves, torch.tensor(mask), enable_gqa=True
        )
    expected = [out, *torch.autograd.grad(out, leaves, torch.tensor(grad))]
    options = {"attn_mask": flow.tensor(mask).expand(2, 4, 40, 70), "enable_gqa": True}
    assert_close(run(attend, *map(flow.tensor, (query, key, value, grad)), **options), expected)


@pytest.mark.mpi
def test_joining_the_heads_is_a_view_of_the_output():
    x = make(QUERY, S(0)).transpose(1, 2)
    out = attend(x, x, x)
    joined = out.transpose(1, 2).view(3, 2, 20)
    assert joined._data.size == 0 or np.shares_memory(joined._data, out._data)


def by_hand(query, key, value, dropout_p):
    return F.dropout((query @ key.transpose(-1, -2) / 2).softmax(-1), dropout_p) @ value


@pytest.mark.mpi
def test_dropout_is_that_of_the_weights_on_every_layout():
    arrays = (QUERY, KEY, VALUE, GRAD)
    flow.manual_seed(5)
    expected = run(by_hand, *map(flow.tensor, arrays), dropout_p=0.4)
    assert not np.allclose(expected[0].numpy(), attend(*map(flow.tensor, arrays[:3])).numpy())
    for placement in placements():
        for sbp in sbps(4, placement)[:: placement.ranks.ndim**2 + 1 if WORLD == 4 else 1]:
            flow.manual_seed(5)
            found = run(attend, *(make(x, sbp, placement) for x in arrays), dropout_p=0.4)
            assert_close(found, expected)


def test_second_derivatives_use_the_same_dropout():
    def curvature(function):
        flow.manual_seed(5)
        leaves = [flow.tensor(x, requires_grad=True) for x in (QUERY, KEY, VALUE)]
        out = function(*leaves, dropout_p=0.4)
        grads = flow.autograd.grad(out, leaves, flow.tensor(GRAD), create_graph=True)
        return flow.autograd.grad(sum(grad.sum() for grad in grads), leaves)

    assert_close(curvature(attend), curvature(by_hand))


def test_dropping_everything_gives_zeros():
    results = run(attend, *map(flow.tensor, (QUERY, KEY, VALUE, GRAD)), dropout_p=1.0)
    assert not any(x.numpy().any() for x in results)


def test_a_row_masked_by_the_least_float_has_the_gradient_of_equal_weights():
    mask = flow.full((5, 5), float(np.finfo(np.float32).min))
    *_, of_value = run(attend, *map(flow.tensor, (QUERY, KEY, VALUE, GRAD)), attn_mask=mask)
    expected = np.broadcast_to(GRAD.mean(-2, keepdims=True), GRAD.shape)
    np.testing.assert_allclose(of_value.numpy(), expected, atol=1e-6)


def test_a_mask_and_is_causal_both_apply():
    mask = np.array([[True, False, True, True, False]])
    inputs = (QUERY, KEY, VALUE, mask)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *map(torch.tensor, inputs), is_causal=True
    )
    assert_close([attend(*map(flow.tensor, inputs), is_causal=True)], [expected])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: attend(x[0, 0], x, x), "at least 2 dimensions"),
        (lambda x: attend(x, x[..., :2], x), "same last size"),
        (lambda x: attend(x, x, x[:, :2]), "as many values as keys"),
        (lambda x: attend(x, x[:2], x[:2]), "do not broadcast"),
        (lambda x: attend(x, x[:2], x[:2], enable_gqa=True), "must divide"),
        (lambda x: attend(x, x.double(), x, dropout_p=0.5), "one floating point dtype"),
        (lambda x: attend(x, x, x, flow.ones(5, 5).long()), "attn_mask must be bool"),
        (lambda x: attend(x, x, x, flow.ones(2, 3, 5, 5)), r"the scores, \(3, 5, 5\)"),
        (lambda x: attend(x, x, x, dropout_p=1.5), "from 0 to 1"),
    ],
)
def test_bad_input_is_refused_and_draws_nothing(call, message):
    first = flow.rand(1, generator=flow.manual_seed(1)).item()
    flow.manual_seed(1)
    with pytest.raises(RuntimeError, match=f"^scaled_dot_product_attention: .*{message}"):
        call(flow.ones(3, 5, 4))
    assert flow.rand(1).item() == first
