"""A graph casts each weight once per call, and never reads a stale copy."""

import copy

import numpy as np
import pytest

import distrt as flow
from distrt._backends.cpu import CpuBackend
from distrt.utils.checkpoint import checkpoint
from tests.graph.graphs import graph_of, instructions

F = flow.nn.functional
SHAPE = 7, 7


@pytest.fixture
def casts(monkeypatch):
    """Gets an entry whenever an array of the weight's shape is cast to bfloat16."""
    made, cast, copy_each = [], CpuBackend.cast, CpuBackend.copy_each

    def counting(backend, array, dtype):
        if array.shape == SHAPE and dtype is flow.bfloat16:
            made.append(array)
        return cast(backend, array, dtype)

    def counting_each(backend, targets, sources):
        made.extend(array for array in sources if array.shape == SHAPE)
        copy_each(backend, targets, sources)

    monkeypatch.setattr(CpuBackend, "cast", counting)
    monkeypatch.setattr(CpuBackend, "copy_each", counting_each)
    return made


def count(casts, layer):
    return sum(np.shares_memory(array, layer.weight._data) for array in casts)


def low(function):
    return flow.autocast("cpu", flow.bfloat16)(function)


def assert_same(found, expected):
    np.testing.assert_array_equal(found.detach().float().numpy(), expected.detach().float().numpy())


@pytest.mark.parametrize("pieces", [1, 3])
def test_one_cast_serves_all_uses_recomputation_and_micro_batches(casts, pieces):
    layer = flow.nn.Linear(*SHAPE)
    twin = copy.deepcopy(layer)
    optimizers = [flow.optim.SGD(each.parameters(), lr=0.5) for each in (layer, twin)]

    def loss_of(module, x):
        return low(lambda: checkpoint(module, module(x).tanh()))().float().square().mean()

    def build(x):
        loss = loss_of(layer, x)
        loss.backward()
        return loss

    graph = graph_of(build, layer, optimizer=optimizers[0])
    graph.config.set_gradient_accumulation_steps(pieces)
    for step in range(3):
        x = flow.randn(6, 7)
        casts.clear()
        graph(x)
        assert count(casts, layer) == 1 or step == 0
        optimizers[1].zero_grad()
        for piece in x.chunk(pieces):
            (loss_of(twin, piece) / pieces).backward()
        optimizers[1].step()
        np.testing.assert_allclose(*(m.weight.detach().numpy() for m in (layer, twin)), atol=1e-6)


def test_eager_autocast_casts_a_weight_once_until_it_changes(casts):
    layer, x = flow.nn.Linear(*SHAPE), flow.randn(3, 7)
    with flow.autocast("cpu", flow.bfloat16):
        for _ in range(2):
            layer(layer(x)).float().sum().backward()
        assert count(casts, layer) == 1
        flow.optim.SGD(layer.parameters(), lr=0.5).step()
        assert_same(layer(x), F.linear(x, layer.weight.bfloat16(), layer.bias))
        assert count(casts, layer) == 3


def test_a_weight_that_is_changed_between_calls():
    layer, x = flow.nn.Linear(*SHAPE).requires_grad_(False), flow.randn(3, 7)
    build = low(lambda x: layer(layer(x)))
    graph = graph_of(build, layer)
    changes = [
        lambda: layer.weight.mul_(2),
        lambda: layer.weight.data[1:].add_(1),
        lambda: layer.weight.numpy().fill(0.25),
        lambda: setattr(layer.weight, "data", flow.randn(SHAPE)),
    ]
    graph(x)
    for change in changes:
        change()
        assert_same(graph(x), build(x))
        assert instructions(graph)[0] == "prepare weights"


@pytest.mark.parametrize("through", ["itself", "a view from outside"])
def test_a_weight_that_build_writes(through):
    def program():
        flow.manual_seed(0)
        layer = flow.nn.Linear(*SHAPE).requires_grad_(False)
        target = layer.weight if through == "itself" else layer.weight[2:]

        @low
        def build(x):
            before = layer(x)
            target.mul_(1.5)
            return layer(layer(before))

        return build

    eager, graph, x = program(), graph_of(program()), flow.randn(3, 7)
    for _ in range(3):
        assert_same(graph(x), eager(x))


def test_a_cast_that_is_written_or_returned_is_the_callers_own():
    weight, x = flow.randn(SHAPE), flow.randn(3, 7).bfloat16()

    def build(x):
        written, returned = weight.bfloat16(), weight.bfloat16()
        written[1:].mul_(2)
        return F.linear(F.linear(x, written), returned) @ weight.bfloat16().T, returned

    graph = graph_of(build)
    earlier, expected = graph(x), build(x)
    weight.add_(1)
    for pair in zip([*graph(x), *earlier], [*build(x), *expected], strict=True):
        assert_same(*pair)


def test_recordings_for_other_shapes_share_the_copies(monkeypatch):
    layer, shapes, empty = flow.nn.Linear(*SHAPE, bias=False), [], CpuBackend.empty
    monkeypatch.setattr(
        CpuBackend, "empty", lambda *given: shapes.append(given[1]) or empty(*given)
    )
    build = low(lambda x: layer(layer(x)))
    graph = graph_of(build, layer)
    for rows in (1, 2, 3, 1):
        x = flow.randn(rows, 7)
        assert_same(graph(x), build(x))
    assert shapes.count(SHAPE) == 1


def test_a_weight_that_a_hook_has_stepped_is_cast_again():
    def step(layer, x):
        low(layer)(x).float().sum().backward()
        with flow.no_grad():
            y = low(layer)(x).float()
        (y * x).sum().backward()
        return y

    layer = flow.nn.Linear(*SHAPE)
    twin, x = copy.deepcopy(layer), flow.ones(2, 7, requires_grad=True)
    for each in (layer, twin):
        each.weight.register_post_accumulate_grad_hook(lambda p: (p.data.add_(1), None)[1])
    assert_same(graph_of(lambda x: step(layer, x), layer)(x), step(twin, x))
