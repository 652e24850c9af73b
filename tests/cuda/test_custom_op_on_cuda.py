"""Custom ops on a GPU: the manual's kernel, and a graph that is captured around one."""

import numpy as np
import pytest

import distrt as flow
from tests.cuda.captures import Trainer, rows
from tests.graph.staged import assert_same_state
from tests.layouts import B, S, everywhere, make
from tests.test_docs import ROOT, samples_of

pytestmark = pytest.mark.filterwarnings("error:nn.Graph")


@pytest.mark.mpi
@pytest.mark.nvidia
def test_the_manuals_kernel_agrees_with_the_cpus(cuda):
    names = {}
    for sample in samples_of(ROOT / "docs" / "custom-ops.md"):
        exec(sample.code, names)
    op, (x, decay) = names["decayed_sum"], names["examples"]
    flow.testing.check_op(op, x.cuda(), decay.cuda())
    found = []
    for placement in (everywhere("cuda"), everywhere("cpu")):
        pairs = (x, S(2)), (decay, B)
        operands = [make(each.numpy(), sbp, placement, requires_grad=True) for each, sbp in pairs]
        h = op(*operands)
        found.append([h, *flow.autograd.grad(h.square().sum(), operands)])
    for on_gpu, on_cpu in zip(*found, strict=True):
        np.testing.assert_allclose(on_gpu.numpy(), on_cpu.numpy(), 1e-4, 1e-5)


def test_the_function_runs_between_cuda_graphs(cuda):
    seen = []

    @flow.custom_op("bn,n->bn")
    def scaled(x, weight):
        seen.append(x.tolist())
        return (x * weight).tanh()

    class Model(flow.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = flow.nn.Parameter(flow.linspace(1, 2, 4))

        def forward(self, x):
            return scaled((x * self.weight).t().sin().t(), self.weight).exp() * 2

    eager, graph = (Trainer(Model().cuda(), is_graph) for is_graph in (False, True))
    for step in range(6):
        seen.clear()
        losses = [trainer(rows(step)).item() for trainer in (eager, graph)]
        np.testing.assert_allclose(*losses, 1e-5)
    np.testing.assert_allclose(*seen, 1e-5, 1e-6)
    assert_same_state(graph.model, eager.model)


def test_check_op_sees_a_kernel_that_writes_to_its_operand(cuda):
    @flow.custom_op("n->n")
    def clears(x):
        cuda.from_dlpack(x.detach()).fill(0)
        return x

    x = flow.ones(3, device="cuda")
    with pytest.raises(AssertionError, match="writes to operand 0"):
        flow.testing.check_op(clears, x)
    assert x.tolist() == [1, 1, 1]
