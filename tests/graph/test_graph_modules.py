"""A graph's settings for single modules, and recomputation inside `build`."""

import copy
import functools

import numpy as np
import pytest

import distrt as flow
from distrt import nn
from distrt.nn.graph import GraphModule
from distrt.utils.checkpoint import checkpoint
from tests.graph.graphs import graph_of, instructions
from tests.graph.staged import Staged, assert_same_state, eager_losses, peak_bytes, through


def block(width=3):
    return nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Tanh())


def squares(stages, x):
    return through(stages, x).square().mean()


@pytest.mark.parametrize("in_build", [False, True])
def test_recomputation_repeats_draws_and_writes_buffers_once(in_build):
    flow.manual_seed(0)
    stages = nn.ModuleList([block(), block()])
    reference = copy.deepcopy(stages)
    calls = [functools.partial(checkpoint, stage) for stage in stages] if in_build else stages
    loss = functools.partial(squares, calls)
    graph = Staged(stages, [], loss, 2, recomputed=[] if in_build else [stages])
    batches = [[np.random.default_rng(n).normal(size=(9, 3)).astype("float32")] for n in range(3)]
    flow.manual_seed(1)
    losses = [graph(flow.tensor(x)).numpy() for (x,) in batches]
    flow.manual_seed(1)
    expected = eager_losses(reference, functools.partial(squares, reference), batches, 2)
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    assert_same_state(stages, reference, 1e-4)
    assert instructions(graph).count("tanh") == 4


def test_recomputation_lowers_a_replays_peak():
    def peak(recomputes):
        stages = [nn.Sequential(*[nn.Tanh() for _ in range(8)]) for _ in range(8)]
        stages[0].insert(0, nn.Linear(16, 16))
        loss = functools.partial(squares, stages)
        graph = Staged(stages, [], loss, 1, recomputed=stages if recomputes else [])
        return peak_bytes(graph, flow.ones(1024, 16))

    assert peak(True) < 0.35 * peak(False)


def test_settings_belong_to_one_graph_and_apply_from_the_next_call():
    stages, x = [nn.Sequential(nn.Linear(2, 2), nn.Tanh())], flow.ones(2, 2)
    loss = functools.partial(squares, stages)
    first = Staged(stages, [], loss, 1)
    handle = stages[0].to(GraphModule)
    second = Staged(stages, [], loss, 1, recomputed=stages)

    def tanhs(graph):
        graph(x)
        return instructions(graph).count("tanh")

    assert (tanhs(first), tanhs(second)) == (1, 2)
    assert "forward" not in vars(stages[0]) and not handle.activation_checkpointing
    handle.activation_checkpointing = True
    assert tanhs(first) == 2
    with pytest.raises(RuntimeError, match="2 graphs hold this Sequential"):
        stages[0].to(GraphModule)


def test_a_copy_keeps_the_settings():
    class Step(nn.Graph):
        def __init__(self):
            super().__init__()
            self.model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
            self.model.to(GraphModule).activation_checkpointing = True

        def build(self, x):
            (loss := self.model(x).sum()).backward()
            return loss

    twin = copy.deepcopy(Step())
    twin(flow.ones(2))
    assert instructions(twin).count("tanh") == 2
    assert twin.model.to(GraphModule).activation_checkpointing
    assert twin.model.to(nn.Module) is twin.model


def test_bad_settings():
    with pytest.raises(TypeError, match=r"Call module.to\(GraphModule\)"):
        GraphModule(block())
    layer = nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match="0 graphs hold"):
        layer.to(GraphModule)
    graph = graph_of(lambda: layer.to(GraphModule), layer)
    handle = layer.to(GraphModule)
    with pytest.raises(ValueError, match="stage_id"):
        handle.set_stage(-1)
    with pytest.raises(TypeError, match="placement"):
        handle.set_stage(0, [0])
    with pytest.raises(TypeError, match="True or False"):
        handle.activation_checkpointing = "yes"
    with pytest.raises(AttributeError):
        handle.activation_checkpoint = True
    with pytest.raises(RuntimeError, match="build cannot change settings"):
        graph()


def test_bad_zero_settings():
    layer = nn.Linear(2, 2)
    graph = graph_of(lambda: layer.bias + 1, layer)
    with pytest.raises(ValueError, match="1, 2 or 3"):
        graph.config.enable_zero(True, stage=4)
    with pytest.raises(NotImplementedError, match="shard_restore_level=0"):
        graph.config.enable_zero(True, shard_restore_level=0)
    graph.config.enable_zero(True, stage=3, shard_min_size=1024)
    with pytest.raises(RuntimeError, match="is a local tensor"):
        graph()
    flow.distribute(layer, flow.placement.all("cpu"))
    graph()
    graph.config.enable_zero(False)
    with pytest.raises(RuntimeError, match="cannot be switched off"):
        graph()
