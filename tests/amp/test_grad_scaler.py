"""Loss scaling, with one decision for the whole job."""

import math

import numpy as np
import pytest
import torch

import distrt as flow
from tests.layouts import RANK, WORLD, B, P, S, make, transfers

pytestmark = pytest.mark.mpi

LAST = flow.placement("cpu", [WORLD - 1])
MAKERS = [
    flow.tensor,
    lambda values: make(values, S(0)),
    lambda values: make(values, B),
    lambda values: make(values, P),
    lambda values: make(values, B, LAST),
]


class Halving(flow.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        with flow.no_grad():
            for parameter in self.param_groups[0]["params"]:
                parameter -= parameter.grad / 2
        return "stepped"


class CountingSGD(flow.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        super().step()


def iterate(scaler, optimizer, losses):
    optimizer.zero_grad()
    for loss in scaler.scale(losses):
        loss.backward()
    result = scaler.step(optimizer)
    scaler.update()
    return result


@pytest.mark.parametrize(
    ("name", "options"),
    [("Adam", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5}), ("Adagrad", {"lr_decay": 0.5})],
)
def test_training_with_overflows_and_clipping_matches_pytorch(name, options):
    def run(m, makers):
        weights = [m.nn.Parameter(maker([1.0, -2.0, 3.0])) for maker in makers]
        optimizer = getattr(m.optim, name)(weights, lr=0.1, **options)
        scaler = m.amp.GradScaler("cpu", init_scale=1024, growth_interval=2)
        scales = []
        for spoiled in (1, None, None, None, 4, None, 3, None):
            optimizer.zero_grad()
            for index, weight in enumerate(weights):
                loss = (weight * weight).sum() * (math.inf if index == spoiled else index + 1)
                scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            m.nn.utils.clip_grad_norm_(weights, 40.0)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales, scaler.state_dict(), [weight.tolist() for weight in weights]

    *found, weights = run(flow, MAKERS)
    *expected, expected_weights = run(torch, [torch.tensor] * len(MAKERS))
    assert found == expected
    np.testing.assert_allclose(weights, expected_weights, atol=1e-5)


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_an_overflow_in_the_last_shard_makes_every_rank_skip(bad):
    weight = make([1.0] * 4, S(0), requires_grad=True)
    optimizer, scaler = flow.optim.AdamW([weight]), flow.amp.GradScaler(init_scale=1024)

    def snapshot():
        return [tensor.tolist() for tensor in (weight, *optimizer.state[weight].values())]

    iterate(scaler, optimizer, [weight.sum()])
    before = snapshot()
    iterate(scaler, optimizer, [(weight * make([1.0, 1.0, 1.0, bad], S(0))).sum()])
    assert snapshot() == before and optimizer.state[weight]["step"].item() == 1
    assert scaler.get_scale() == 512


def test_an_overflow_in_one_ranks_local_parameter_counts_for_all():
    weight = flow.ones(1, requires_grad=True)
    scaler = flow.amp.GradScaler(init_scale=8)
    loss = weight.sum() * (math.inf if RANK == WORLD - 1 else 1)
    iterate(scaler, flow.optim.SGD([weight], lr=1), [loss])
    assert (weight.item(), scaler.get_scale()) == (1, 4)


def test_optimizers_with_their_own_step():
    weight, scaler = make([1.0, 1.0], S(0), requires_grad=True), flow.amp.GradScaler()
    own, derived = Halving([weight]), CountingSGD([weight], lr=0.25)
    assert iterate(scaler, own, [weight.sum() * math.inf]) is None
    assert iterate(scaler, own, [weight.sum()]) == "stepped"
    iterate(scaler, derived, [weight.sum() * math.inf])
    iterate(scaler, derived, [weight.sum()])
    assert weight.tolist() == [0.25, 0.25] and derived.steps == 1


def test_one_small_transfer_for_any_number_of_parameters():
    makers = [maker for maker in MAKERS if maker is not MAKERS[3]] * 3
    weights = [maker([1.0, 2.0]) for maker in makers]
    for weight in weights:
        weight.grad = weight.clone()
    scaler = flow.amp.GradScaler()
    with transfers() as moved:
        scaler.step(flow.optim.Adam(weights))
        scaler.update()
        scaler.get_scale()
    assert len(moved) == (WORLD > 1)


def test_a_first_step_that_overflows_creates_no_state():
    weight = flow.ones(1, requires_grad=True)
    optimizer, scaler = flow.optim.Adam([weight]), flow.amp.GradScaler()
    scaler.scale(weight * float("inf")).backward()
    scaler.step(optimizer)
    assert (weight.item(), dict(optimizer.state)) == (1, {})


def test_state_dict_new_scale_and_the_largest_scale():
    weight = flow.ones(1, requires_grad=True)
    optimizer, scaler = flow.optim.SGD([weight]), flow.amp.GradScaler()
    saved = flow.amp.GradScaler(init_scale=2.0**126, growth_interval=1).state_dict()
    scaler.load_state_dict(saved)
    for _ in range(2):
        iterate(scaler, optimizer, [weight.sum()])
    assert scaler.get_scale() == 2.0**127
    scaler.update(4.0)
    assert scaler.state_dict() == saved | {"scale": 4.0}


def test_a_disabled_scaler_only_steps():
    weight, scaler = flow.ones(1, requires_grad=True), flow.amp.GradScaler(enabled=False)
    iterate(scaler, flow.optim.SGD([weight], lr=0.5), [weight.sum()])
    assert (weight.item(), scaler.get_scale(), scaler.state_dict()) == (0.5, 1, {})


def test_misuse():
    scaler, optimizer = flow.amp.GradScaler(), flow.optim.SGD([flow.ones(1, requires_grad=True)])
    with pytest.raises(RuntimeError, match="Call step"):
        scaler.update()
    with pytest.raises(RuntimeError, match="closure"):
        scaler.step(optimizer, closure=print)
    scaler.step(optimizer)
    for call in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match="already been called"):
            call(optimizer)
    with pytest.raises(ValueError, match="float16"):
        scaler.step(flow.optim.SGD([flow.ones(1).half().requires_grad_()]))
    with pytest.raises(ValueError, match="growth_factor"):
        flow.amp.GradScaler(growth_factor=1)
