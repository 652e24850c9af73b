"""nn.init."""

import numpy as np
import pytest
import torch

import distrt as flow
from distrt import nn
from tests.layouts import B, P, S, make

RANDOM = [
    ("uniform_", {"a": -1, "b": 3}),
    ("normal_", {"mean": 1, "std": 0.5}),
    ("trunc_normal_", {"std": 0.02}),
    ("trunc_normal_", {"mean": 1, "a": 0.5, "b": 4}),
    ("xavier_uniform_", {"gain": 2}),
    ("xavier_normal_", {}),
    ("kaiming_uniform_", {"a": 0.5}),
    ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
    ("orthogonal_", {"gain": 3}),
]


@pytest.mark.parametrize(("name", "options"), RANDOM)
def test_distributions_are_pytorchs(name, options):
    def quantiles(m):
        m.manual_seed(0)
        weight = getattr(m.nn.init, name)(m.nn.Parameter(m.zeros(40, 90, 5)), **options)
        return np.quantile(weight.detach().numpy(), [0.05, 0.25, 0.5, 0.75, 0.95])

    expected = quantiles(torch)
    np.testing.assert_allclose(quantiles(flow), expected, atol=0.03 * np.ptp(expected))


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [("eye_", (3, 2), {}), ("dirac_", (6, 2, 3, 2), {"groups": 2}), ("constant_", (), {"val": 2})],
)
def test_fixed_patterns_are_pytorchs(name, shape, options):
    found, expected = (getattr(m.nn.init, name)(m.ones(shape), **options) for m in (flow, torch))
    assert found.tolist() == expected.tolist()


@pytest.mark.mpi
@pytest.mark.parametrize(("name", "options"), [*RANDOM[3:], ("eye_", {}), ("ones_", {})])
def test_values_do_not_depend_on_the_layout(name, options):
    results = []
    for sbp in (B, S(0), S(1), P):
        flow.manual_seed(1)
        weight = getattr(nn.init, name)(nn.Parameter(make(np.zeros((5, 3), "f"), sbp)), **options)
        assert weight.sbp == (sbp,) and weight.is_leaf
        results.append(weight.numpy())
    assert results[0].any()
    for result in results[1:]:
        np.testing.assert_allclose(result, results[0], atol=1e-6)


def test_bad_arguments():
    with pytest.raises(ValueError, match="at least 2 dimensions"):
        nn.init.xavier_normal_(flow.zeros(3))
    with pytest.raises(ValueError, match="fan_out"):
        nn.init.kaiming_normal_(flow.zeros(3, 3), mode="both")
    with pytest.raises(ValueError, match="swish"):
        nn.init.calculate_gain("swish")
