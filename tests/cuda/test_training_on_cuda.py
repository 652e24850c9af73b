"""Optimizers, clipping and loss scaling with parameters on GPUs, alone and beside the CPU's."""

import math

import numpy as np
import pytest

import distrt as flow
from tests.layouts import WORLD, B, S, everywhere, make

pytestmark = pytest.mark.mpi


def train(devices):
    """With a split, a lone and a local parameter on each of `devices`."""
    start = [1.0, -2.0, 3.0]
    weights = [
        tensor.requires_grad_()
        for device in devices
        for tensor in (
            make(start, S(0), everywhere(device)),
            flow.tensor(start, device=device),
            *([make(start, B, flow.placement(device, [WORLD - 1]))] if len(devices) > 1 else []),
        )
    ]
    optimizer = flow.optim.AdamW(weights, lr=0.1)
    scaler, norms = flow.amp.GradScaler(init_scale=8, growth_interval=2), []
    for last_slope in (1, math.inf, 2, 3):
        optimizer.zero_grad()
        for weight in weights:
            slope = last_slope if weight is weights[-1] else 1
            scaler.scale((weight * weight).sum() * slope).backward()
        scaler.unscale_(optimizer)
        norms.append(flow.nn.utils.clip_grad_norm_(weights, 5.0).item())
        scaler.step(optimizer)
        scaler.update()
    return [scaler.get_scale(), *norms, *(value for weight in weights for value in weight.tolist())]


@pytest.mark.parametrize("devices", [["cuda"], ["cpu", "cuda"]], ids="+".join)
def test_training_gives_the_cpus_results(cuda, devices):
    np.testing.assert_allclose(train(devices), train(["cpu"] * len(devices)), rtol=1e-5)


@pytest.mark.parametrize("sbp", [None, S(0)])
def test_gradients_and_state_move_with_a_module(cuda, sbp):
    layer = flow.nn.Linear(2, 3)
    if sbp is not None:
        flow.distribute(layer, everywhere(), sbp)
    optimizer = flow.optim.Adam(layer.parameters())
    layer.weight.sum().backward()
    optimizer.step()
    layer.cuda()
    optimizer.step()
    state = optimizer.state[layer.weight]
    assert all(tensor.is_cuda for tensor in (layer.weight, layer.weight.grad, *state.values()))
    assert state["step"].item() == 2
    layer.load_state_dict({"weight": flow.ones(3, 2), "bias": flow.ones(3)})
    assert layer.bias.is_cuda and layer.cpu().bias.tolist() == [1, 1, 1]


@pytest.mark.mpi
def test_muon_agrees_with_the_cpu_within_bfloat16_rounding(cuda):
    def stepped(device):
        rng, placement = np.random.default_rng(0), flow.placement.all(device)
        weights = [make(np.zeros((9, 5), "f"), S(dim), placement) for dim in (0, 1)]
        for weight in weights:
            weight.grad = make(rng.normal(size=(9, 5)).astype("f"), weight.sbp, placement)
        flow.optim.Muon(weights, lr=1.0).step()
        return [weight.numpy() for weight in weights]

    np.testing.assert_allclose(stepped("cuda"), stepped("cpu"), atol=0.06)
