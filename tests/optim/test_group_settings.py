"""A setting in a parameter group is honoured or refused, however it got there."""

import numpy as np
import pytest

import distrt as flow
from tests.layouts import S, make


def in_the_constructor(kind, weight, settings):
    return kind([{"params": [weight], "name": "mine"} | settings], lr=1.0)


def added(kind, weight, settings):
    optimizer = kind([flow.ones(1, 1)], lr=1.0)
    optimizer.add_param_group({"params": [weight]} | settings)
    return optimizer


def loaded(kind, weight, settings):
    optimizer = kind([weight], lr=1.0)
    state = optimizer.state_dict()
    state["param_groups"][0].update(settings)
    optimizer.load_state_dict(state)
    return optimizer


def set_later(kind, weight, settings):
    optimizer = kind([weight], lr=1.0)
    optimizer.param_groups[0].update(settings)
    return optimizer


def as_keywords(kind, weight, settings):
    return kind([weight], lr=1.0, **settings)


WAYS = [in_the_constructor, added, loaded, set_later]


@pytest.mark.mpi
@pytest.mark.parametrize("way", [*WAYS, as_keywords])
@pytest.mark.parametrize("kind", [flow.optim.Adam, flow.optim.AdamW])
def test_adam_without_bias_correction(kind, way):
    weight = flow.nn.Parameter(make(np.zeros(40_000, "f"), S(0)))
    settings = {"do_bias_correction": False, "contiguous_params": True, "weight_decay": 0}
    optimizer = way(kind, weight, settings)
    weight.grad = flow.ones_like(weight)
    optimizer.step()
    optimizer.step()
    expected = -0.1 / 0.001**0.5 - 0.19 / 0.001999**0.5
    np.testing.assert_allclose(weight.numpy(), expected, rtol=1e-4)
    assert optimizer.state[weight]["step"].item() == 2


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", [flow.optim.SGD, flow.optim.Muon])
@pytest.mark.parametrize("key", ["clip_grad_max_norm", "differentiable"])
def test_what_cannot_be_honoured_is_refused_before_a_step(key, kind, way):
    weight = flow.ones(1, 1, requires_grad=True)
    weight.grad = flow.ones(1, 1)
    with pytest.raises(NotImplementedError, match=key):
        way(kind, weight, {key: 1}).step()
    assert weight.item() == 1


def test_a_group_of_adamw_may_couple_its_decay_but_a_loaded_state_may_not():
    def stepped(way):
        weight = flow.ones(1, requires_grad=True)
        weight.grad = flow.zeros(1)
        way(flow.optim.AdamW, weight, {"decoupled_weight_decay": False}).step()
        return weight.item()

    assert stepped(in_the_constructor) == pytest.approx(0, abs=1e-5)
    assert stepped(loaded) == pytest.approx(0.99)
