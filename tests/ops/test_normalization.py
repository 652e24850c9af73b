"""Softmax and the norms: transfers, errors and modules."""

import numpy as np
import pytest
import torch

import distrt as flow
from tests.layouts import WORLD, B, P, S, make, transfers

VALUES = np.random.default_rng(0).standard_normal((5, 301)).astype(np.float32)


@pytest.mark.mpi
@pytest.mark.parametrize("function", [flow.softmax, flow.log_softmax])
def test_softmax_along_a_split_moves_only_values_per_row(function):
    x = make(VALUES, S(1), requires_grad=True)
    with transfers() as moved:
        result = function(x, 1)
        result.backward(make(VALUES, S(1)))
    assert result.sbp == (S(1),)
    assert len(moved) <= 3
    assert all(each.nbytes <= 5 * 4 * WORLD for each in moved), moved


@pytest.mark.mpi
def test_a_split_batch_does_not_move():
    x, weight = make(VALUES, S(0), requires_grad=True), make(VALUES[0], B)
    with transfers() as moved:
        normal = flow.rms_norm(flow.layer_norm(x, (301,), weight, weight), (301,), weight)
        result = normal.softmax(1).log_softmax(1)
        result.backward(make(VALUES, B))
    assert (result.sbp, moved) == ((S(0),), [])


@pytest.mark.mpi
def test_a_partial_gradient_is_added_up_once_at_a_norm():
    x, weight = make(VALUES, B, requires_grad=True), make(VALUES[0], B, requires_grad=True)
    with transfers() as moved:
        flow.layer_norm(x, (301,), weight, weight).backward(make(VALUES, P))
    assert [each.nbytes for each in moved] == [VALUES.nbytes] * (WORLD > 1)


def test_layer_norm_keeps_its_accuracy_far_from_zero():
    result = flow.layer_norm(flow.tensor([1e5 - 1, 1e5 + 1]), (2,), eps=0)
    assert result.tolist() == [-1, 1]


@pytest.mark.parametrize("dtype", [flow.bfloat16, flow.float64], ids=str)
def test_the_weight_of_an_rms_norm_may_have_any_precision(dtype):
    weight = flow.full((2,), 3, dtype=dtype, requires_grad=True)
    result = flow.rms_norm(flow.tensor([4.0, -4.0]), (2,), weight, eps=0)
    result.sum().backward()
    assert (result.dtype, result.tolist(), weight.grad.tolist()) == (flow.float32, [3, -3], [1, -1])


def test_an_explicit_dtype_wins_over_autocast():
    with flow.autocast("cpu"):
        assert flow.ones(2).softmax(0, dtype=flow.float16).dtype is flow.float16


def test_softmax_without_a_dimension_warns_and_guesses():
    with pytest.warns(UserWarning, match="no dim"):
        assert flow.nn.Softmax()(flow.zeros(1, 2)).tolist() == [[0.5, 0.5]]


BAD_CALLS = {
    "dim": lambda m, x: x.softmax(2),
    "integers": lambda m, x: x.long().log_softmax(0),
    "features": lambda m, x: m.layer_norm(x, (2,)),
    "too many features": lambda m, x: m.rms_norm(x, (1, 2, 3)),
    "no features": lambda m, x: m.layer_norm(x, ()),
    "weight": lambda m, x: m.rms_norm(x, (3,), m.ones(2)),
    "bias": lambda m, x: m.layer_norm(x, (3,), None, m.ones(1, 3)),
    "weight dtype": lambda m, x: m.layer_norm(x, (3,), m.ones(3).double()),
    "integer input": lambda m, x: m.layer_norm(x.long(), (3,)),
}


@pytest.mark.parametrize("call", BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_input_raises_what_pytorch_raises(call):
    with pytest.raises((RuntimeError, IndexError, ValueError)) as expected:
        call(torch, torch.ones(2, 3))
    with pytest.raises(expected.type, match=r"^\w*(softmax|norm): "):
        call(flow, flow.ones(2, 3))


@pytest.mark.parametrize(
    "build",
    [
        lambda nn: nn.LayerNorm(301, eps=0.5),
        lambda nn: nn.LayerNorm([5, 301], bias=False),
        lambda nn: nn.LayerNorm(301, elementwise_affine=False),
        lambda nn: nn.RMSNorm(301),
        lambda nn: nn.RMSNorm((5, 301), 0.5, elementwise_affine=False),
        lambda nn: nn.Softmax(0),
        lambda nn: nn.LogSoftmax(-1),
    ],
)
def test_a_module_starts_as_in_pytorch(build):
    ours, theirs = build(flow.nn), build(torch.nn)
    assert (repr(ours), list(ours.state_dict())) == (repr(theirs), list(theirs.state_dict()))
    expected = theirs(torch.tensor(VALUES)).detach()
    np.testing.assert_allclose(ours(flow.tensor(VALUES)).numpy(), expected, atol=1e-5)
