"""The schedules against PyTorch's."""

import json

import numpy as np
import pytest
import torch

import distrt as flow
from tests.layouts import P, S, make

SCHEDULES = {
    "step": lambda s, o, **k: s.StepLR(o, 2, 0.5, **k),
    "multi_step": lambda s, o, **k: s.MultiStepLR(o, [0, 4, 4, 7], 0.5, **k),
    "exponential": lambda s, o, **k: s.ExponentialLR(o, 0.9, **k),
    "cosine": lambda s, o, **k: s.CosineAnnealingLR(o, 5, 0.01, **k),
    "linear": lambda s, o, **k: s.LinearLR(o, 0.2, 0.9, 6, **k),
    "linear_to_zero": lambda s, o, **k: s.LinearLR(o, 1.0, 0.0, 7, **k),
    "constant": lambda s, o, **k: s.ConstantLR(o, 0.3, 4, **k),
    "lambda": lambda s, o, **k: s.LambdaLR(o, [lambda t: t / 3, lambda t: 0.9**t], **k),
    "multiplicative": lambda s, o, **k: s.MultiplicativeLR(o, lambda t: 1 - 1 / (t + 2), **k),
    "polynomial": lambda s, o, **k: s.PolynomialLR(o, 9, 0.5, **k),
    "restarts": lambda s, o, **k: s.CosineAnnealingWarmRestarts(o, 3, eta_min=0.01, **k),
    "longer_restarts": lambda s, o, **k: s.CosineAnnealingWarmRestarts(o, 1, 2, **k),
    "one_cycle": lambda s, o, **k: s.OneCycleLR(o, [1.0, 0.5], 13, **k),
    "no_warm_up": lambda s, o, **k: s.OneCycleLR(o, 0.1, 14, pct_start=0.0, **k),
    "three_phases": lambda s, o, **k: s.OneCycleLR(
        o, 2.0, None, 3, 5, 0.35, "linear", base_momentum=[0.5, 0.6], three_phase=True, **k
    ),
    "cyclic": lambda s, o, **k: s.CyclicLR(o, [0.1, 0.2], 1.0, 2, 3, "triangular2", **k),
    "exp_range": lambda s, o, **k: s.CyclicLR(o, 0.1, 1.0, 3, mode="exp_range", gamma=0.9, **k),
    "scale_fn": lambda s, o, **k: s.CyclicLR(
        o, 0.1, 1.0, 2, scale_fn=lambda cycle: 1 / cycle, cycle_momentum=False, **k
    ),
}


def in_turn(*names):
    return lambda s, o: s.SequentialLR(o, [ALL[name](s, o) for name in names], [3, 8])


ALL = SCHEDULES | {
    "sequential": in_turn("linear", "cosine", "step"),
    "sequential_cycles": in_turn("linear", "one_cycle", "longer_restarts"),
    "sequential_factors": in_turn("exponential", "multiplicative", "polynomial"),
    "chained": lambda s, o: s.ChainedScheduler([ALL[n](s, o) for n in ("constant", "step")]),
}


def optimizer_of(m, name="SGD"):
    groups = [{"params": [m.ones(1)]}, {"params": [m.ones(1)], "lr": 0.3}]
    return getattr(m.optim, name)(groups, lr=1.0)


def rates(optimizer, schedulers, steps):
    """Each group's rate, and its momentum or betas, at each step."""
    found, groups = [], optimizer.param_groups
    for _ in range(steps):
        found.append([[g["lr"], *(g.get("betas") or [g["momentum"]])] for g in groups])
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
        assert schedulers[-1].get_last_lr() == [group["lr"] for group in groups]
    return found


def run(m, names, algorithm="SGD"):
    optimizer = optimizer_of(m, algorithm)
    return rates(optimizer, [ALL[name](m.optim.lr_scheduler, optimizer) for name in names], 13)


@pytest.mark.parametrize(
    "names", [*([name] for name in ALL), ["linear", "cosine", "step"]], ids=str
)
def test_rates_are_pytorchs(names):
    for algorithm in ("SGD", "Adam"):
        expected = run(torch, names, algorithm)
        np.testing.assert_allclose(run(flow, names, algorithm), expected, atol=1e-12)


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
    with pytest.raises(ValueError, match="total_steps, or epochs"):
        s.OneCycleLR(optimizer, 1.0, epochs=2)
    with pytest.raises(ValueError, match="3 values of max_momentum for 2"):
        s.OneCycleLR(optimizer, 1.0, 10, max_momentum=[0.9] * 3)
    with pytest.raises(ValueError, match="cycle_momentum=False"):
        s.CyclicLR(optimizer_of(flow, "Adagrad"), 0.1, 1.0)
    with pytest.raises(ValueError, match="T_mult must be a positive integer"):
        s.CosineAnnealingWarmRestarts(optimizer, 2, 1.5)
    with pytest.raises(ValueError, match="mode must be one of"):
        s.ReduceLROnPlateau(optimizer, "least")
    with pytest.raises(ValueError, match="needs a metric"):
        s.ChainedScheduler([s.ReduceLROnPlateau(optimizer)])
    with pytest.raises(ValueError, match="needs a metric"):
        flow.nn.Graph().add_optimizer(optimizer, s.ReduceLROnPlateau(optimizer))
    assert [(g["lr"], g["initial_lr"]) for g in optimizer.param_groups] == [(1, 1), (0.3, 0.3)]
    with pytest.raises(ValueError, match="step 4 times"):
        rates(optimizer, [s.OneCycleLR(optimizer, 1.0, 3)], 4)


@pytest.mark.parametrize("T_mult", [1, 3])
def test_warm_restarts_at_fractions_of_an_epoch(T_mult):
    def run(m):
        scheduler = m.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer_of(m), 2, T_mult)
        for epoch in (0.5, 1.75, 2, None, 7.5, 9.25, 1, None, None):
            scheduler.step(epoch)
            yield [scheduler.last_epoch, *scheduler.get_last_lr()]

    np.testing.assert_allclose(list(run(flow)), list(run(torch)))


METRICS = [5, 4, 3.9, 4, 4.5, float("nan"), 6, 2, 2, 7, 7, 7, 7, 1, 1, 1]


@pytest.mark.mpi
@pytest.mark.parametrize(
    "options",
    [
        {"patience": 1, "threshold": 0.1, "min_lr": [0.2, 0]},
        {"patience": 0, "cooldown": 2, "eps": 0.04},
        {"patience": 1, "mode": "max", "threshold_mode": "abs", "threshold": 1.5},
    ],
)
def test_plateaus_of_a_global_metric(options):
    def run(m, tensor):
        scheduler = m.optim.lr_scheduler.ReduceLROnPlateau(optimizer_of(m), factor=0.5, **options)
        for metric in METRICS:
            scheduler.step(tensor(float(metric)))
            yield scheduler.get_last_lr()

    assert list(run(flow, lambda value: make(value, P))) == list(run(torch, torch.tensor))


class Training(flow.nn.Graph):
    def __init__(self, name):
        super().__init__()
        flow.manual_seed(0)
        self.model = flow.distribute(flow.nn.Linear(2, 3), flow.placement.all("cpu"))
        groups = [{"params": [parameter]} for parameter in self.model.parameters()]
        self.optimizer = flow.optim.Adam(groups, lr=0.1)
        flow.nn.parallel.enable_zero(self.model, self.optimizer)
        self.scheduler = ALL[name](flow.optim.lr_scheduler, self.optimizer)
        self.add_optimizer(self.optimizer, self.scheduler)

    def build(self, x):
        self.model(x).square().mean().backward()


@pytest.mark.mpi
@pytest.mark.parametrize("name", ["one_cycle", "scale_fn", "sequential_cycles"])
def test_a_graph_resumed_from_a_checkpoint_follows_the_eager_run(name, folder):
    x = make([[1.0, 2.0], [3.0, -1.0], [0.5, 0.0]], S(0))
    eager, first, resumed = Training(name), Training(name), Training(name)
    for _ in range(6):
        eager.optimizer.zero_grad()
        eager.build(x)
        eager.optimizer.step()
        eager.scheduler.step()
    for _ in range(3):
        first(x)
    flow.checkpoint.save(folder, {"graph": first})
    flow.checkpoint.load(folder, {"graph": resumed})
    for _ in range(3):
        resumed(x)
    assert resumed.optimizer.param_groups[0]["betas"] == eager.optimizer.param_groups[0]["betas"]
    np.testing.assert_allclose(resumed.model.weight.numpy(), eager.model.weight.numpy(), 1e-4)


@pytest.mark.mpi
def test_a_plateau_goes_on_after_a_checkpoint(folder):
    first, resumed = (
        flow.optim.lr_scheduler.ReduceLROnPlateau(optimizer_of(flow), patience=2) for _ in range(2)
    )
    for metric in (1, 2, 2, 2):
        flow.checkpoint.save(folder, {"schedule": first})
        flow.checkpoint.load(folder, {"schedule": resumed})
        first.step(metric)
    resumed.step(2)
    assert resumed.get_last_lr() == first.get_last_lr() == [0.1, 0.03]


def test_a_step_inside_build_is_refused_because_no_replay_would_repeat_it():
    graph = Training("step")
    graph.build = graph.scheduler.step
    with pytest.raises(RuntimeError, match="changes the learning rate"):
        graph()
    assert graph.scheduler.last_epoch == 0
