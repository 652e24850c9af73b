"""Muon against PyTorch's, and the same steps in every way of training."""

import copy

import numpy as np
import pytest
import torch

import distrt as flow
from tests.layouts import B, S, assert_same_on_all_ranks, everywhere, make, placements, sbps

SHAPES = [(7, 4), (1, 6), (5, 5), (4, 9), (2, 1)]
_rng = np.random.default_rng(0)
# Multiples of 1/8 keep momentum exact, so that every layout rounds to the same bfloat16.
STARTS, *GRADS = [[(_rng.integers(-16, 16, s) / 8).astype("f") for s in SHAPES] for _ in range(4)]
OPTIONS = {"lr": 0.1, "momentum": 0.75}


def parameters_of(m, tensor):
    return [m.nn.Parameter(tensor(start)) for start in STARTS]


def values(parameters):
    return np.concatenate([parameter.detach().numpy().ravel() for parameter in parameters])


def loss_of(parameters, factors):
    return sum((p * factor).sum() for p, factor in zip(parameters, factors, strict=True))


def trained(optimizer, tensor, steps=GRADS):
    parameters = optimizer.param_groups[0]["params"]
    for grads in steps:
        optimizer.zero_grad()
        loss_of(parameters, map(tensor, grads)).backward()
        optimizer.step()
    return values(parameters)


def alone(m=flow, **options):
    return trained(m.optim.Muon(parameters_of(m, m.tensor), **OPTIONS | options), m.tensor)


def broadcast(array):
    return make(array, B)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "weight_decay": 0, "adjust_lr_fn": "match_rms_adamw"},
        {"ns_coefficients": (1.5, -0.5, 0.0), "ns_steps": 3, "eps": 8.0, "momentum": 0},
    ],
)
def test_values_are_pytorchs(options):
    # A bfloat16 update has an error of about 1%, and the rate is 0.1.
    np.testing.assert_allclose(alone(**options), alone(torch, **options), atol=1e-3)


@pytest.mark.mpi
def test_every_layout_gives_one_ranks_values():
    expected = alone()
    for placement in placements():
        for sbp in sbps(2, placement):

            def tensor(array, sbp=sbp, placement=placement):
                return make(array, sbp, placement)

            optimizer = flow.optim.Muon(parameters_of(flow, tensor), **OPTIONS)
            np.testing.assert_allclose(trained(optimizer, tensor), expected, atol=1e-5)


def under_zero(stage):
    model = flow.nn.ParameterList(parameters_of(flow, broadcast))
    optimizer = flow.optim.Muon(model.parameters(), **OPTIONS)
    flow.nn.parallel.enable_zero(model, optimizer, stage=stage)
    return model, optimizer


@pytest.mark.mpi
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_graph_with_zero_and_a_scaler(stage):
    class Training(flow.nn.Graph):
        def build(self, factors):
            loss_of(self.model, factors).backward()

    graph = Training()
    graph.model, optimizer = under_zero(stage)
    graph.add_optimizer(optimizer)
    graph.set_grad_scaler(flow.amp.GradScaler(init_scale=4))
    overflowing = [grad + np.inf for grad in GRADS[0]]
    for grads in (GRADS[0], overflowing, *GRADS[1:]):
        with flow.autocast("cpu", flow.float16):
            graph(list(map(broadcast, grads)))
    np.testing.assert_allclose(values(graph.model), alone(), atol=1e-5)
    assert all(state["momentum_buffer"].sbp != (B,) for state in optimizer.state.values())


@pytest.mark.mpi
def test_replicas_agree_under_ddp():
    flow.manual_seed(0)
    model = flow.nn.Linear(4, 3, bias=False)
    whole, replica = copy.deepcopy(model), flow.nn.parallel.DistributedDataParallel(model)
    x = make(np.arange(48, dtype="f").reshape(12, 4) % 5, S(0))
    for module, batch in [(replica, x.to_local()), (whole, flow.tensor(x.numpy()))]:
        (module(batch) * batch[:, :3]).mean().backward()
        flow.optim.Muon(module.parameters(), lr=0.1).step()
    assert_same_on_all_ranks(model.weight.numpy())
    np.testing.assert_allclose(model.weight.numpy(), whole.weight.numpy(), atol=1e-3)


@pytest.mark.mpi
def test_a_checkpoint_of_one_rank_resumes_on_all(folder):
    def on_one(array):
        return make(array, B, flow.placement("cpu", [everywhere().ranks.size - 1]))

    model = flow.nn.ParameterList(parameters_of(flow, on_one))
    optimizer = flow.optim.Muon(model.parameters(), **OPTIONS)
    trained(optimizer, on_one, GRADS[:1])
    flow.checkpoint.save(folder, {"model": model, "optimizer": optimizer})
    model, optimizer = under_zero(3)
    flow.checkpoint.load(folder, {"model": model, "optimizer": optimizer})
    np.testing.assert_allclose(trained(optimizer, broadcast, GRADS[1:]), alone(), atol=1e-5)


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"params": [flow.ones(3)]}, "only 2D"),
        ({"ns_steps": 100}, "ns_steps"),
        ({"ns_coefficients": (1, 2)}, "three numbers"),
        ({"adjust_lr_fn": "other"}, "adjust_lr_fn"),
        ({"momentum": -1}, "at least 0"),
    ],
)
def test_bad_settings(group, message):
    optimizer = flow.optim.Muon([flow.ones(2, 2)])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [flow.ones(2, 2)]} | group)
    assert len(optimizer.param_groups) == 1
