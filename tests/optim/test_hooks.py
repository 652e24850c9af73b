"""Optimizers' hooks: their order against PyTorch's, and in every way of training."""

import copy
import importlib
import math
import pickle

import pytest
import torch

import distrt as flow
from tests.layouts import RANK, B, make


def subclass_of(base):
    class Custom(base):
        def step(self, closure=None):
            return super().step(closure)

    return Custom


KINDS = [flow.optim.SGD, flow.optim.Muon, subclass_of(flow.optim.Adam)]


def calls_in(m):
    calls, module = [], importlib.import_module(f"{m.__name__}.optim.optimizer")
    optimizer = m.optim.SGD([m.ones(1)], lr=1.0)

    def note(name, result=None):
        def hook(given, *arguments):
            assert given is optimizer
            calls.append((name, [len(each) for each in arguments]))
            return result

        return hook

    optimizer.register_step_post_hook(note("post"))
    with (
        module.register_optimizer_step_post_hook(note("global post")),
        optimizer.register_step_pre_hook(note("pre", ((optimizer, lambda: 7), {}))),
        module.register_optimizer_step_pre_hook(note("global pre")),
    ):
        calls.append(optimizer.step(closure=lambda: 3))
    calls.append(optimizer.step())

    state = optimizer.state_dict()
    state["param_groups"][0]["lr"] = 0.5
    optimizer.register_state_dict_pre_hook(note("second"))
    optimizer.register_state_dict_pre_hook(note("first"), prepend=True)
    optimizer.register_state_dict_post_hook(note("saved", {"replaced": 1}))
    optimizer.register_load_state_dict_pre_hook(lambda _, given: given.clear() or state)
    optimizer.register_load_state_dict_post_hook(note("loaded"))
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    return [*calls, saved, optimizer.param_groups[0]["lr"]]


def test_order_and_arguments_are_pytorchs():
    assert calls_in(flow) == calls_in(torch)


def test_a_bad_result_is_refused_and_copies_have_no_hooks():
    optimizer = flow.optim.SGD([flow.ones(1)])
    optimizer.register_step_pre_hook(lambda *_: 1)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"None or \(args, kwargs\)"):
            optimizer.step()
    copy.deepcopy(optimizer).step()
    pickle.loads(pickle.dumps(optimizer)).step()


class Training(flow.nn.Graph):
    def __init__(self, kind, stage=1):
        super().__init__()
        self.model = flow.nn.ParameterList([flow.nn.Parameter(make([[1.0, 2.0]] * 3, B))])
        self.optimizer = kind(self.model.parameters(), lr=0.1)
        flow.nn.parallel.enable_zero(self.model, self.optimizer, stage=stage)
        self.add_optimizer(self.optimizer)
        self.set_grad_scaler(flow.amp.GradScaler(init_scale=4))

    def build(self, slope):
        (self.model[0] * slope).sum().backward()


@pytest.mark.mpi
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_hooks_run_once_for_each_step_that_is_not_skipped(kind, stage):
    graph, grads, weights, counted = Training(kind, stage), [], [], []
    weight = graph.model[0]
    graph.optimizer.register_step_pre_hook(lambda *_: grads.append(weight.grad.mean().item()))
    graph.optimizer.register_step_post_hook(lambda *_: weights.append((weight * 1).tolist()))
    for slope in (1.0, math.inf, 2.0):
        graph(make(slope, B))
    assert grads == [1, 2]
    assert len(weights) == 2
    assert weights[0] != weights[1] == weight.tolist()

    graph = Training(kind, stage)
    if RANK == 0:
        graph.optimizer.register_step_post_hook(lambda *_: counted.append(1))
    for slope in (1.0, math.inf, 2.0, math.inf):
        graph(make(slope, B))
    assert graph.model[0].tolist() == weights[1]
    assert len(counted) == 2 * (RANK == 0)


@pytest.mark.mpi
def test_a_checkpoint_calls_the_hooks_with_the_whole_state(folder):
    first, resumed, seen = Training(flow.optim.Adam), Training(flow.optim.Adam), []
    first(make(1.0, B))
    first.optimizer.register_state_dict_post_hook(lambda _, state: state | {"note": "kept"})
    flow.checkpoint.save(folder, {"graph": first})

    def before(optimizer, state):
        seen.append(state.pop("note"))
        state["state"][0]["exp_avg"] = state["state"][0]["exp_avg"] * 10

    def after(optimizer):
        seen.append(optimizer.state[resumed.model[0]]["exp_avg"].mean().item())

    resumed.optimizer.register_load_state_dict_pre_hook(before)
    resumed.optimizer.register_load_state_dict_post_hook(after)
    flow.checkpoint.load(folder, {"graph": resumed})
    assert seen == ["kept", pytest.approx(1)]
