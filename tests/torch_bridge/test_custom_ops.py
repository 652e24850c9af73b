"""A PyTorch model may call a custom op, whose function may use PyTorch's own kernels."""

import numpy as np
import pytest
import torch

import distrt as flow
from tests.graph.graphs import graph_of
from tests.layouts import S, everywhere, make

pytestmark = pytest.mark.mpi


class Bessel(flow.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return flow.from_dlpack(torch.special.i0(torch.from_dlpack(x.detach())))

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * flow.from_dlpack(torch.special.i1(torch.from_dlpack(x.detach())))


@flow.custom_op("bn,n->b")
def score(x, weight):
    return (Bessel.apply(x) * weight).sum(1)


class Model(torch.nn.Linear):
    def forward(self, x, op):
        return op(super().forward(x), weight=self.bias).sum()


def test_values_and_gradients_are_pytorchs():
    torch.manual_seed(0)
    module, x = Model(3, 4), torch.randn(5, 3)
    expected = module(x, lambda x, weight: torch.special.i0(x) @ weight)
    gradients = torch.autograd.grad(expected, list(module.parameters()))
    model, x = flow.distribute(flow.from_torch(module), everywhere()), make(x.numpy(), S(0))
    loss = model(x, score)
    loss.backward()
    for found in (loss, graph_of(lambda x: model(x, score), model)(x)):
        assert found.item() == pytest.approx(expected.item(), 1e-5)
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        np.testing.assert_allclose(parameter.grad.numpy(), gradient, 1e-4, 1e-6)
