"""A graph freezes nothing of a PyTorch module without a word."""

import copy
import types

import pytest
import torch

import distrt as flow
from tests.layouts import placements
from tests.torch_bridge.pairs import Net, assert_close, batch, converted, split
from tests.torch_bridge.test_graphs import Call


class Memory:
    def __init__(self, total):
        self.total = total


def assigns(self, x):
    self.state = 0.5 * self.state + x.mean(0)
    return x + self.state


def adds_in_place(self, x):
    self.state += x.mean(0)
    return x + self.state


def writes(self, x):
    self.state[:2] += x.mean(0)[:2]
    return x + self.state


def assigns_a_tuple(self, x):
    old, _ = getattr(self, "pair", (0, 0))
    self.pair = old + x, x
    return x + old


def assigns_an_object(self, x):
    self.memory = Memory(x + self.memory.total if hasattr(self, "memory") else x)
    return self.memory.total


def caches(self, x):
    if not hasattr(self, "table"):
        self.table = torch.arange(4.0)
    return x * self.table


@pytest.mark.mpi
@pytest.mark.parametrize(
    "body", [assigns, adds_in_place, writes, assigns_a_tuple, assigns_an_object, caches]
)
def test_what_forward_keeps_in_attributes_is_carried_on(body):
    reference, placement = Net(body), placements()[-1]
    reference.state = torch.ones(4)
    graph = Call(model := converted(reference, placement))
    for step, call in enumerate([graph, graph, graph, model, graph, graph]):
        x = batch() + step
        assert_close(call(split(x, placement)), reference(x))


@pytest.mark.mpi
@pytest.mark.parametrize("ranks", [None, [0]])
def test_an_ordinary_tensor_may_be_written_or_replaced(ranks):
    reference = Net(lambda self, x: x @ self.table)
    reference.table = batch(4, 4).t()
    graph, x = Call(converted(reference, ranks and flow.placement("cpu", ranks))), batch()
    assert_close(graph(x), reference(x))
    for model in (graph.model, reference):
        model.table.numpy()[0] = 3
    assert_close(graph(x), reference(x))
    graph.model.table = reference.table = torch.eye(4)
    assert_close(graph(x), reference(x))


def test_a_tensor_that_is_stored_deeper_gets_a_warning():
    module = Net(lambda self, x: self.store.seen.append(x + 1))
    module.store = types.SimpleNamespace(seen=[])
    with pytest.warns(UserWarning, match="stores a tensor in .*store.seen"):
        Call(flow.from_torch(module))(batch())


def test_a_recurrent_layer_sees_its_new_weights():
    reference = torch.nn.GRU(4, 3)
    graph = Call(flow.from_torch(copy.deepcopy(reference)))
    for _ in range(3):
        assert_close(graph(batch())[0], reference(batch())[0])
        for model in (graph.model, reference):
            model.weight_ih_l0.data.mul_(2)


def test_pytorchs_hooks_may_come_and_go():
    module = Net(lambda self, x: self.linear(x))
    graph, x = Call(flow.from_torch(module)), batch()
    plain = flow.to_torch(graph(x))

    def doubled(layer, inputs, output):
        return 2 * output if layer is module.linear else None

    for register in (
        module.linear.register_forward_hook,
        torch.nn.modules.module.register_module_forward_hook,
    ):
        with register(doubled):
            assert_close(graph(x), 2 * plain)
        assert_close(graph(x), plain)


def test_pytorchs_autocast_around_a_call():
    graph = Call(flow.from_torch(torch.nn.Linear(4, 4)))
    assert graph(batch()).dtype is flow.float32
    with torch.autocast("cpu"):
        assert graph(batch()).dtype is flow.bfloat16


def test_a_draw_from_pytorch_outside_the_module_gets_a_warning():
    graph = Call(flow.from_torch(torch.nn.Linear(4, 4)))
    graph.build = lambda: graph.model(torch.randn(4))
    with pytest.warns(UserWarning, match="PyTorch's outside a module"):
        graph()


def test_is_compiling_holds_only_while_recording():
    inner, seen = flow.from_torch(torch.nn.Identity()), []

    def body(self, x):
        inner(x)
        seen.append(torch.compiler.is_compiling())
        raise KeyError

    model = flow.from_torch(Net(body))
    for call in (Call(model), model):
        with pytest.raises(KeyError):
            call(batch())
        assert not torch.compiler.is_compiling()
    assert seen == [True, False]
