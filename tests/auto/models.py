"""Small models for the search's tests."""

import distrt as flow
from distrt import nn


def mlp(width=256, hidden=2048):
    flow.manual_seed(0)
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


def squared_error(model, x):
    return nn.functional.mse_loss(model(x), x)


def gpt(layers=3):
    flow.manual_seed(0)
    return flow.models.GPT(23, 64, width=24, layers=layers, heads=12, dropout=0.1)


def next_token(model, ids):
    return nn.functional.cross_entropy(model(ids).transpose(1, 2), ids)


def train(model, loss_fn, batch, strategy=None, steps=3):
    """The losses of a few steps, on local tensors or else under `strategy`."""
    optimizer = flow.optim.AdamW(model.parameters(), 1e-3, eps=1e-5)
    if strategy is not None:
        strategy.apply(model, optimizer)
        batch = [flow.distribute(x, strategy.placement, strategy.batch_sbp) for x in batch]
    flow.manual_seed(1)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_fn(model, *batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
