"""Runs a PyTorch module in PyTorch and through `from_torch`, and compares the two."""

import copy

import numpy as np
import torch

import distrt as flow
from tests.layouts import S, everywhere


def converted(reference, placement=None, sbp=flow.sbp.broadcast):
    """A global copy of a PyTorch module, which itself stays as it is."""
    return flow.distribute(
        flow.from_torch(copy.deepcopy(reference)), placement or everywhere(), sbp
    )


def split(tensor, placement=None):
    """A PyTorch batch as a global tensor that is split by rows."""
    placement = placement or everywhere()
    return flow.distribute(flow.from_torch(tensor), placement, [S(0)] * placement.ranks.ndim)


def assert_close(found, expected, tolerance=1e-5, name=""):
    """Within `tolerance` of the largest expected value."""
    expected = expected.detach().double().numpy()
    assert tuple(found.shape) == expected.shape, name
    limit = tolerance * max(np.abs(expected).max(initial=0), 1e-3)
    np.testing.assert_allclose(found.numpy(), expected, rtol=0, atol=limit, err_msg=name)


def assert_same_gradients(model, reference, tolerance=1e-4):
    for name, theirs in reference.named_parameters():
        ours = model.get_parameter(name)
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            assert_close(ours.grad, theirs.grad, tolerance, name)


def assert_agrees(reference, *inputs, placement=None):
    """The module gives PyTorch's output and gradients on a split batch. Returns the copy."""
    model = converted(reference, placement)
    found, expected = model(*(split(each, placement) for each in inputs)), reference(*inputs)
    assert_close(found, expected)
    found.square().sum().backward()
    expected.square().sum().backward()
    assert_same_gradients(model, reference)
    return model


class Net(torch.nn.Module):
    """A linear layer, and a `forward` that is `body(self, x)`."""

    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.body = torch.nn.Linear(4, 4), body

    def forward(self, x):
        return self.body(self, x)


def batch(*shape):
    return torch.randn(shape or (5, 4), generator=torch.Generator().manual_seed(1))
