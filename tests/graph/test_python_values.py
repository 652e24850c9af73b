"""A graph uses the present value of whatever Python value its `build` reads."""

import argparse
import dataclasses
import functools
import random

import numpy as np
import pytest
import torch

import distrt as flow
from distrt import nn
from tests.graph.graphs import graph_of

pytestmark = pytest.mark.filterwarnings("error")

GAIN = 1.0
step = 0


@dataclasses.dataclass
class Config:
    scale: float = 1.0

    @property
    def factor(self):
        return self.scale


@dataclasses.dataclass(slots=True)
class Slotted:
    size: float = 1.0


def amplified(x, extra):
    return x * GAIN * extra["by"]


class Inner(nn.Module):
    default = 1.0

    def __init__(self):
        super().__init__()
        self.temperature, self.config, self.slotted = 1.0, Config(), Slotted()
        self.table, self.flags, self.array = {"a": [1.0]}, set(), np.ones(1)
        self.arguments, self.tensors = argparse.Namespace(rate=1.0), [flow.ones(1)]
        self.helper = functools.partial(amplified, extra={"by": 1.0})

    @flow.no_grad()
    def forward(self, x):
        x = x * self.temperature * self.config.factor * self.slotted.size * self.default
        x = x * sum(self.table["a"]) * (1 + len(self.flags)) * float(self.array[0])
        return self.helper(x) * self.arguments.rate * self.tensors[0]


class Outer(nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model, self.gain, self.builds = model, 1.0, 0

    def build(self, x):
        self.builds += 1
        return self.model(x) * self.gain


DOUBLINGS = {
    "graph": lambda graph, m, patch: setattr(graph, "gain", 2.0),
    "module": lambda graph, m, patch: setattr(m, "temperature", 2.0),
    "config": lambda graph, m, patch: setattr(m.config, "scale", 2.0),
    "new config": lambda graph, m, patch: setattr(m, "config", Config(2.0)),
    "slot": lambda graph, m, patch: setattr(m.slotted, "size", 2.0),
    "namespace": lambda graph, m, patch: setattr(m.arguments, "rate", 2.0),
    "hidden default": lambda graph, m, patch: setattr(m, "default", 2.0),
    "class": lambda graph, m, patch: patch.setattr(Inner, "default", 2.0),
    "item": lambda graph, m, patch: m.table["a"].__setitem__(0, 2.0),
    "append": lambda graph, m, patch: m.table["a"].append(1.0),
    "set": lambda graph, m, patch: m.flags.add("on"),
    "array": lambda graph, m, patch: m.array.fill(2),
    "tensor in a list": lambda graph, m, patch: m.tensors.__setitem__(0, flow.ones(1) * 2),
    "partial": lambda graph, m, patch: m.helper.keywords["extra"].update(by=2.0),
    "global": lambda graph, m, patch: patch.setitem(globals(), "GAIN", 2.0),
}


@pytest.mark.parametrize("name", DOUBLINGS)
@pytest.mark.parametrize("wrap", [nn.Sequential, nn.parallel.DistributedDataParallel])
def test_a_changed_value_is_used(name, wrap, monkeypatch):
    inner = Inner()
    inner.weight = nn.Parameter(flow.ones(1))
    graph, x = Outer(wrap(inner)), flow.ones(1)
    assert [graph(x).item(), graph(x).item(), graph.builds] == [1, 1, 1]
    DOUBLINGS[name](graph, inner, monkeypatch)
    assert [graph(x).item(), graph(x).item(), graph.builds] == [2, 2, 2]


def test_dropout_goes_back_to_its_earlier_recordings():
    model = nn.Sequential(nn.Sequential(nn.Dropout(0.0)))
    graph = Outer(model)
    for p in [0.0, 1.0] * 5:
        model[0][0].p = p
        assert graph(flow.ones(1)).item() == 1 - p
    assert graph.builds == 2


def test_closures_hooks_and_modules_that_the_graph_does_not_hold():
    factor, shift, dropout = 1.0, 0.0, nn.Dropout(0.0)
    dropout.register_forward_hook(lambda module, args, output: output + shift)
    graph, x = graph_of(lambda x: dropout(x) * factor), flow.ones(1)
    assert graph(x).item() == 1
    factor = 3.0
    assert graph(x).item() == 3
    shift = 1.0
    assert graph(x).item() == 6
    dropout.p = 1.0
    assert graph(x).item() == 3


def test_the_values_of_a_pytorch_module():
    model = flow.from_torch(torch.nn.Sequential(torch.nn.Dropout(0.0)))
    graph, x = Outer(model), flow.ones(1)
    assert [graph(x).item(), graph(x).item(), graph.builds] == [1, 1, 1]
    model[0].p = 1.0
    assert [graph(x).item(), graph(x).item(), graph.builds] == [0, 0, 2]


def test_what_only_the_loop_uses_or_only_build_changes_records_nothing(monkeypatch):
    model = Inner()
    model.history, model.step = [], 2
    graph = graph_of(lambda x: model(x) * model.step, model)
    for number in range(8):
        monkeypatch.setitem(globals(), "step", number)
        model.history.append(graph(flow.ones(1 + number % 2)))
        graph.calls = model.arguments.epoch = number
        model.config = Config()
    assert graph.builds == 2


def test_a_value_that_changes_at_every_call_is_named():
    graph, x = Outer(nn.Sequential(Inner())), flow.ones(1)
    with pytest.warns(UserWarning, match=r"model\.0\.temperature changes at every call") as caught:
        for value in range(7):
            graph.model[0].temperature = value
            assert graph(x).item() == value
    assert [each.filename for each in caught] == [__file__]
    with pytest.warns(UserWarning, match="a plain argument"):
        list(map(functools.partial(graph_of(lambda x, n: x * n), x), range(5)))


@pytest.mark.parametrize(
    "source",
    [random, np.random, random.Random(0), np.random.default_rng(0), np.random.RandomState(0)],
)
def test_a_draw_outside_distrt_warns(source):
    graph_of(lambda x: x * flow.rand(1) if source else x)(flow.ones(1))
    with pytest.warns(UserWarning, match="Use flow.rand"):
        graph_of(lambda x: x * source.random())(flow.ones(1))
