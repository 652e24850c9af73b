"""When a graph records, and what its replays see."""

import copy
import tracemalloc
import types

import numpy as np
import pytest

import distrt as flow
from distrt import nn
from distrt._backends.cpu.tuned import MIN_ELEMENTS
from tests.graph.graphs import graph_of, instructions
from tests.layouts import S, make


def test_build_runs_once_per_signature():
    graph = graph_of(lambda x, *, scale: {"sum": [x["a"].sum() * scale], "scale": scale})
    calls = [((2,), 1), ((2,), 1), ((3,), 1), ((2,), 5), ((3,), 1)]
    results = [graph({"a": flow.ones(shape)}, scale=scale) for shape, scale in calls]
    assert [result["sum"][0].item() for result in results] == [2, 2, 3, 10, 3]
    assert (graph.builds, results[3]["scale"]) == (3, 5)


def test_objects_that_the_graph_cannot_see_into_are_refused():
    with pytest.raises(TypeError, match="cannot take or return a ndarray"):
        graph_of(lambda x: None)(np.ones(2))
    with pytest.raises(TypeError, match="cannot take or return a SimpleNamespace"):
        graph_of(lambda x: types.SimpleNamespace(y=x))(flow.ones(2))


def test_a_written_input_must_not_alias_another():
    x = flow.zeros(2)
    with pytest.raises(RuntimeError, match="shares its memory with another input"):
        graph_of(lambda a, b: a.add_(1) + b)(x, x[:1])


def test_replays_draw_the_numbers_that_eager_draws():
    def noisy(x):
        flow.rand(1)
        return nn.functional.dropout(x, 0.5) + flow.randn(8)

    flow.manual_seed(1)
    expected = [noisy(flow.ones(8)).tolist() for _ in range(3)]
    flow.manual_seed(1)
    graph = graph_of(noisy)
    assert [graph(flow.ones(8)).tolist() for _ in range(3)] == expected


def test_replays_follow_the_model():
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(1.0))
    graph, x = graph_of(model, model), flow.ones(2)
    assert graph(x).tolist() == [0, 0]
    changes = [
        model.eval,
        lambda: model.load_state_dict({"0.weight": flow.eye(2), "0.bias": flow.ones(2)}),
        lambda: setattr(model[0].bias, "data", flow.zeros(2)),
        lambda: setattr(model[0], "bias", nn.Parameter(flow.full((2,), 5.0))),
    ]
    for change, builds in zip(changes, [2, 2, 3, 4], strict=True):
        change()
        assert (graph(x).tolist(), graph.builds) == (model(x).tolist(), builds)


def test_a_result_is_never_overwritten_and_overwrites_nothing():
    counter = flow.zeros(2)

    def build(x):
        fresh = flow.tensor([1.0, 1.0])
        fresh += x
        return counter.add_(1), x, fresh, fresh[:1]

    graph, x = graph_of(build), flow.ones(2)
    first = graph(x)
    for result in graph(x):
        result.mul_(100)
    assert [result.tolist() for result in first] == [[1, 1], [1, 1], [2, 2], [2]]
    assert (counter.tolist(), x.tolist(), graph(x)[2].tolist()) == ([2, 2], [1, 1], [2, 2])


def test_writes_to_inputs_and_buffers_happen_once_per_call():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", flow.zeros(()))

        def forward(self, x):
            self.calls = self.calls + 1
            x.mul_(2)

    model, x = Counting(), flow.ones(2, 2).t()
    graph = graph_of(model, model)
    for _ in range(3):
        graph(x)
    assert (model.calls.item(), x.sum().item(), graph.builds) == (3, 32, 2)


def test_eager_code_sees_that_a_replay_wrote():
    weight = flow.ones(1, 1, requires_grad=True)
    graph = graph_of(lambda: weight.data.mul_(2))
    graph()
    with flow.autocast("cpu"):
        assert (weight @ weight).item() == 4
        graph()
        graph()
        assert (weight @ weight).item() == 64


@pytest.mark.mpi
def test_a_captured_view_that_had_to_move_is_not_stale():
    base = make([1.0, 2.0, 3.0, 4.0, 5.0, 6.0], S(0))
    view = base.reshape(1, 2, 3).transpose(1, 2)[0, 1:]
    graph = graph_of(lambda: view * 1)
    assert graph().tolist() == [[2, 5], [3, 6]]
    base.mul_(2)
    assert graph().tolist() == [[4, 10], [6, 12]]
    assert graph.builds == 1


@pytest.mark.parametrize(
    "read", [flow.Tensor.item, flow.Tensor.numpy, bool, flow.nonzero, np.from_dlpack]
)
def test_reading_values_names_the_line_and_undoes_the_recording(read):
    counter = flow.zeros(1)

    def build(x):
        counter.add_(flow.rand(1))
        return read(x)

    state = flow.get_rng_state().tolist()
    with pytest.raises(RuntimeError, match=r"test_graph.py:\d+: return read\(x\)"):
        graph_of(build)(flow.ones(1))
    assert (counter.item(), flow.get_rng_state().tolist()) == (0, state)


def test_what_a_training_graph_refuses():
    model = nn.Linear(1, 1)
    optimizer = flow.optim.SGD(model.parameters(), 0.1)

    def steps(x):
        model(x).sum().backward()
        optimizer.step()

    with pytest.raises(RuntimeError, match="must call backward"):
        graph_of(model, optimizer=optimizer)(flow.ones(1))
    with pytest.raises(RuntimeError, match=r"step changes.*optimizer.step\(\)"):
        graph_of(steps, optimizer=optimizer)(flow.ones(1))
    graph = graph_of(lambda x: model(x).sum().backward(), optimizer=optimizer)
    graph.config.set_gradient_accumulation_steps(3)
    with pytest.raises(RuntimeError, match=r"3 accumulation steps.*\(2, 1\)"):
        graph(flow.ones(2, 1))


def test_without_an_optimizer_gradients_accumulate_as_in_eager():
    weight, x = flow.ones(2, requires_grad=True), flow.ones(2, requires_grad=True)
    graph = graph_of(lambda x: ((weight + x).sum().backward(), (weight * 2).sum().backward()))
    graph(x)
    graph(x)
    assert (weight.grad.tolist(), x.grad.tolist()) == ([6, 6], [2, 2])


class Doubling(nn.Graph):
    def __init__(self):
        super().__init__()
        self.model = nn.Linear(1, 1, bias=False)

    def build(self, x):
        return self.model(x)


def test_a_copy_uses_its_own_parameters():
    graph = Doubling()
    before = graph(flow.ones(1)).item()
    other = copy.deepcopy(graph)
    graph.model.weight.data.zero_()
    assert (graph(flow.ones(1)).item(), other(flow.ones(1)).item()) == (0, before)


def test_dead_work_is_dropped():
    def build(x):
        x.exp().add_(1)
        y = x.sin()
        y[0].zero_()
        return y

    graph = graph_of(build)
    assert graph(flow.ones(2)).tolist() == [0, np.sin(np.float32(1))]
    assert "sin" in instructions(graph) and not {"exp", "add"} & set(instructions(graph))


@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16])
@pytest.mark.parametrize("arrange", [lambda y: y, lambda y: y.t().contiguous().t()])
def test_an_elementwise_chain_is_fused(dtype, arrange):
    def build(x, y, scale):
        product = x @ y[:5]
        middle = product * scale + arrange(y)
        return middle, (middle > 0).logical_or(product < -1), middle.sin() - product

    rows = 2 * MIN_ELEMENTS // 5 + 7
    graph = graph_of(build)
    for _ in range(2):
        inputs = [flow.randn(shape, dtype=dtype) for shape in [(rows, 5), (rows, 5), ()]]
        for found, expected in zip(graph(*inputs), build(*inputs), strict=True):
            assert found.dtype == expected.dtype
            np.testing.assert_array_equal(found.numpy(), expected.numpy())
    assert any(name.startswith("fused[") and "sin sub" in name for name in instructions(graph))


def test_memory_is_reused():
    def build(x):
        for _ in range(10):
            x = (x.flip(0) * 0.5 + 1).sqrt()
        return x

    graph, x = graph_of(build), flow.ones(2, 8 * MIN_ELEMENTS)
    graph(x)
    tracemalloc.start()
    graph(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The copy of the input, and a flip with its operand.
    assert peak < 3.5 * x.numel() * 4


def test_settings_without_effect_warn():
    layer = nn.Linear(2, 2)
    graph = graph_of(lambda x: layer(x).sum().backward(), layer)
    graph.config.set_gradient_accumulation_steps(2)
    with pytest.warns(UserWarning, match="Call add_optimizer"):
        graph(flow.ones(2, 2))
    with pytest.warns(UserWarning, match=r"enable_amp\(dtype=distrt.bfloat16\)"):
        graph.config.enable_amp(flow.bfloat16)
