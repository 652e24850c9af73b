"""The schedules against PyTorch's."""

import json

import numpy as np
import pytest
import torch

import distrt as flow

SCHEDULES = {
    "step": lambda s, o, **k: s.StepLR(o, 2, 0.5, **k),
    "multi_step": lambda s, o, **k: s.MultiStepLR(o, [0, 4, 4, 7], 0.5, **k),
    "exponential": lambda s, o, **k: s.ExponentialLR(o, 0.9, **k),
    "cosine": lambda s, o, **k: s.CosineAnnealingLR(o, 5, 0.01, **k),
    "linear": lambda s, o, **k: s.LinearLR(o, 0.2, 0.9, 6, **k),
    "linear_to_zero": lambda s, o, **k: s.LinearLR(o, 1.0, 0.0, 7, **k),
    "constant": lambda s, o, **k: s.ConstantLR(o, 0.3, 4, **k),
    "lambda": lambda s, o, **k: s.LambdaLR(o, [lambda t: t / 3, lambda t: 0.9**t], **k),
}
SEQUENTIAL = {
    "sequential": lambda s, o: s.SequentialLR(
        o, [SCHEDULES[name](s, o) for name in ("linear", "cosine", "step")], [3, 8]
    )
}
ALL = SCHEDULES | SEQUENTIAL


def optimizer_of(m):
    return m.optim.SGD([{"params": [m.ones(1)]}, {"params": [m.ones(1)], "lr": 0.3}], lr=1.0)


def rates(optimizer, schedulers, steps):
    found = []
    for _ in range(steps):
        found.append([group["lr"] for group in optimizer.param_groups])
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
        assert schedulers[-1].get_last_lr() == [group["lr"] for group in optimizer.param_groups]
    return found


def run(m, names):
    optimizer = optimizer_of(m)
    return rates(optimizer, [ALL[name](m.optim.lr_scheduler, optimizer) for name in names], 13)


@pytest.mark.parametrize(
    "names", [*([name] for name in ALL), ["linear", "cosine", "step"]], ids=str
)
def test_rates_are_pytorchs(names):
    np.testing.assert_allclose(run(flow, names), run(torch, names), atol=1e-12)


@pytest.mark.parametrize("name", ALL)
def test_resuming_gives_the_unbroken_rates(name):
    s, first = flow.optim.lr_scheduler, optimizer_of(flow)
    scheduler = ALL[name](s, first)
    rates(first, [scheduler], 4)
    expected = run(flow, [name])[4:]

    optimizer = optimizer_of(flow)
    resumed = ALL[name](s, optimizer)
    optimizer.load_state_dict(first.state_dict())
    resumed.load_state_dict(json.loads(json.dumps(scheduler.state_dict())))
    np.testing.assert_allclose(rates(optimizer, [resumed], 9), expected)

    if name in SCHEDULES:
        resumed = SCHEDULES[name](s, first, last_epoch=3)
        np.testing.assert_allclose(rates(first, [resumed], 9), expected)


def test_bad_arguments():
    s, optimizer = flow.optim.lr_scheduler, optimizer_of(flow)
    with pytest.raises(KeyError, match="initial_lr"):
        s.StepLR(optimizer, 2, last_epoch=3)
    with pytest.raises(ValueError, match="start_factor"):
        s.LinearLR(optimizer, 0)
    with pytest.raises(ValueError, match="milestones"):
        s.SequentialLR(optimizer, [s.StepLR(optimizer, 2)], [3])
    with pytest.raises(ValueError, match="1 functions for 2"):
        s.LambdaLR(optimizer, [abs])
