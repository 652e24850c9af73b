"""Fusing batch norm with the sum and the ReLU after it."""

import copy

import numpy as np
import pytest

import distrt as flow
from tests.graph.graphs import assert_same, fused, graph_of
from tests.layouts import S, make

F = flow.nn.functional
CHANNELS = 21


def images(dtype=flow.float32):
    return flow.randn(3, CHANNELS, 17, 19).to(dtype)


def norm(x):
    """Its result is channels-last, as a convolution's is."""
    return F.batch_norm(x, None, None, training=True)


class Blocks(flow.nn.Module):
    """A block with a norm in its shortcut, and then one without."""

    def __init__(self, inplace):
        super().__init__()
        self.norms = flow.nn.ModuleList(flow.nn.BatchNorm2d(CHANNELS) for _ in range(5))
        self.relu = flow.nn.ReLU(inplace)
        self.join = flow.Tensor.add_ if inplace else flow.add
        for parameter in self.parameters():
            flow.nn.init.normal_(parameter)

    def forward(self, x):
        first, second, shortcut, third, fourth = self.norms
        x = norm(x)
        x = self.relu(self.join(second(self.relu(first(x))), shortcut(x)))
        return norm(self.relu(self.join(fourth(self.relu(third(x))), x)))


@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16], ids=str)
@pytest.mark.parametrize("inplace", [False, True])
def test_training_equals_eager(dtype, inplace):
    model = Blocks(inplace)
    twin = copy.deepcopy(model)
    optimizers = [flow.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (model, twin)]

    def loss_of(module, x, target):
        loss = (module(x) * target).mean()
        loss.backward()
        return loss

    graph = graph_of(lambda *batch: loss_of(model, *batch), model, optimizer=optimizers[0])
    for _ in range(3):
        batch = images(dtype), images(dtype)
        optimizers[1].zero_grad()
        assert_same([graph(*batch)], [loss_of(twin, *batch)])
        optimizers[1].step()
        assert_same(model.state_dict().values(), twin.state_dict().values())
    masked = "relu_backward batch_norm_backward"
    forward = ["batch_norm relu", "batch_norm add relu"] * 2
    found = [name for name in fused(graph) if "batch_norm" in name]
    assert found == [*forward, masked, masked, f"add {masked}", masked]


def test_evaluation_is_fused_too():
    model = Blocks(inplace=False).eval()
    graph, x = graph_of(model, model), images()
    with flow.no_grad():
        assert_same([graph(x)], [model(x)])
    assert fused(graph) == ["batch_norm relu", "batch_norm add relu"] * 2


@pytest.mark.mpi
def test_a_split_batch():
    x = make(np.random.default_rng(0).normal(size=(4, CHANNELS, 30, 31)).astype("f"), S(0))
    graph = graph_of(lambda x: norm(norm(x)).relu())
    assert_same([graph(x)], [norm(norm(x)).relu()])
    assert fused(graph) == ["batch_norm relu"]


def result_is_returned(x, y):
    out = norm(x)
    return out, out.relu()


def sum_is_read_later(x, y):
    out = norm(x) + y
    return out.relu(), out.sum()


def result_is_written_between(x, y):
    out = norm(x)
    out[0].neg_()
    return [out.relu()]


def addend_is_written_between(x, y):
    out = norm(x)
    y.neg_()
    return [(out + y).relu()]


def both_are_written_between(x, y):
    out = norm(x)
    x.neg_(), y.neg_()
    return (out + y).relu(), x


def operands_are_read_later(x, y):
    return (norm(x) + y).relu(), x.sum(), y.sum()


def operands_have_views(x, y):
    views = x[1], y.detach()
    return (norm(x) + y).relu(), *views


def input_is_the_addend(x, y):
    return [(x + norm(x)).relu()]


def result_is_added_to_itself(x, y):
    out = norm(x)
    return [(out + out).relu()]


def addend_broadcasts(x, y):
    return [(norm(x) + y[0]).relu()]


def addend_has_another_order(x, y):
    out = (norm(x) + y.transpose(2, 3).flip(0).reshape(y.shape)).relu()
    out.flatten(1).add_(1)
    return [out]


def another_reader_moves_past(x, y):
    return [(out + y * 2).relu() for out in (norm(x), norm(x))]


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (result_is_returned, 0),
        (sum_is_read_later, 0),
        (result_is_written_between, 0),
        (addend_is_written_between, 1),
        (both_are_written_between, 0),
        (operands_are_read_later, 1),
        (operands_have_views, 1),
        (input_is_the_addend, 1),
        (result_is_added_to_itself, 0),
        (addend_broadcasts, 0),
        (addend_has_another_order, 1),
        (another_reader_moves_past, 2),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_other_readers_and_writers_are_respected(function, count):
    def build(x, y):
        return function(norm(x) * 3 + 1, norm(y))

    graph = graph_of(build)
    for _ in range(2):
        inputs = images(), images()
        assert_same(graph(*inputs), build(*inputs))
    assert sum("batch_norm" in name for name in fused(graph)) == count


def test_a_gradient_that_is_handed_out_is_not_written_over():
    shift = flow.nn.Parameter(images())

    def build(x, target):
        hidden = norm(norm(x)).relu() + shift
        (norm(hidden) * target).sum().backward()

    found = []
    for run in (graph := graph_of(build), build):
        flow.manual_seed(0)
        x, shift.grad = images().requires_grad_(), None
        run(x, images())
        found.append((x.grad, shift.grad))
    assert_same(*found)
    assert "relu_backward batch_norm_backward" in fused(graph)
