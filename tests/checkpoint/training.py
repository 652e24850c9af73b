"""A small run with Adam, dropout, a schedule, a loss scale, tied weights and shuffled batches."""

import numpy as np

import distrt as flow
from tests.layouts import B, S

SAMPLES, BATCH = 23, 5


class Shuffled:
    """Batches of sample numbers, in an order that each epoch draws from the global generator."""

    def __init__(self, placement):
        self.placement, self.left = placement, []

    def next(self):
        if not self.left:
            self.left = flow.rand(SAMPLES, placement=self.placement, sbp=B).argsort().tolist()
        batch, self.left = self.left[:BATCH], self.left[BATCH:]
        return batch

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, values):
        self.left = values["left"]


class MasterSGD(flow.optim.Optimizer):
    """Keeps a float32 master copy of each weight, and a count that belongs to no parameter."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.001})

    @flow.no_grad()
    def step(self):
        self.state["steps"] = self.state.get("steps", 0) + 1
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state.update(master=p.float().clone(), velocity=flow.zeros_like(p))
                state["velocity"] += p.grad
                state["master"] -= group["lr"] * state["velocity"].float()
                p.copy_(state["master"])


def start(sbp=None, seed=0, device="cpu", optimizer=flow.optim.Adam):
    flow.manual_seed(seed)
    nn, placement = flow.nn, flow.placement.all(device)
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.3), nn.LayerNorm(3), nn.Linear(3, 3))
    model[3].weight = model[0].weight
    flow.distribute(model, placement, sbp or {})
    optimizer = optimizer(model.parameters(), lr=0.05)
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": flow.optim.lr_scheduler.StepLR(optimizer, 2, 0.8),
        "scaler": flow.amp.GradScaler(init_scale=4, growth_interval=2),
        "batches": Shuffled(placement),
    }


def train(state, steps):
    """For each step its samples, its loss and the loss scale."""
    model, optimizer, scaler = state["model"], state["optimizer"], state["scaler"]
    data = np.sin(np.arange(SAMPLES * 3, dtype="f4")).reshape(SAMPLES, 3)
    log = []
    for _ in range(steps):
        batch = state["batches"].next()
        x = flow.tensor(data[batch], placement=state["batches"].placement, sbp=S(0))
        loss = flow.nn.functional.mse_loss(model(x), x)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        state["schedule"].step()
        log.append([batch, loss.item(), scaler.get_scale()])
    return log


class Step(flow.nn.Graph):
    def __init__(self, state):
        super().__init__()
        self.model = state["model"]
        self.add_optimizer(state["optimizer"], state["schedule"])
        self.set_grad_scaler(state["scaler"])

    def build(self, x):
        loss = flow.nn.functional.mse_loss(self.model(x), x)
        loss.backward()
        return loss


def assert_same_run(log, expected):
    assert [(batch, scale) for batch, _, scale in log] == [(b, s) for b, _, s in expected]
    np.testing.assert_allclose([step[1] for step in log], [step[1] for step in expected], rtol=2e-5)
