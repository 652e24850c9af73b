import copy

import numpy as np
import pytest
import torch

import distrt as flow
from distrt.nn import _activations

#: Arguments other than the defaults, so that one that is dropped shows.
ARGUMENTS = {
    "CELU": (2.0,),
    "ELU": (0.5,),
    "GELU": ("tanh",),
    "GLU": (0,),
    "Hardshrink": (2.0,),
    "Hardtanh": (-2.0, 3.0),
    "LeakyReLU": (0.3,),
    "PReLU": (4, 0.1),
    "Softplus": (2.0, 3.0),
    "Softshrink": (2.0,),
    "Threshold": (1.0, -2.0),
}
VALUES = np.linspace(-7, 7, 16, dtype=np.float32).reshape(4, 4)


def layer(m, name, **options):
    return getattr(m.nn, name)(*ARGUMENTS.get(name, ()), **options)


@pytest.mark.parametrize("name", _activations.__all__)
def test_layer_matches_pytorch(name):
    ours, theirs = copy.deepcopy(layer(flow, name)), layer(torch, name)
    expected = theirs(torch.tensor(VALUES)).detach()
    np.testing.assert_allclose(ours(flow.tensor(VALUES)).detach().numpy(), expected, atol=2e-6)
    assert list(ours.state_dict()) == list(theirs.state_dict())


@pytest.mark.parametrize(
    "name", [name for name in _activations.__all__ if hasattr(layer(torch, name), "inplace")]
)
def test_inplace_layer_writes_its_input_and_keeps_the_gradient(name):
    x = flow.tensor(VALUES, requires_grad=True)
    expected = layer(flow, name)(x)
    target = x.clone()
    assert layer(flow, name, inplace=True)(target) is target
    assert flow.equal(target, expected)
    assert flow.equal(*(flow.autograd.grad(y.sum(), x)[0] for y in (target, expected)))


def test_repr_shows_the_settings():
    assert repr(flow.nn.LeakyReLU(0.2, True)) == "LeakyReLU(negative_slope=0.2, inplace=True)"
    assert repr(flow.nn.ReLU()) == "ReLU()"
