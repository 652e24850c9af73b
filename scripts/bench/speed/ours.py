"""distrt's training steps."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable

import numpy as np

import distrt as flow
from speed import work
from speed.work import Case, Step

Loss = Callable[[flow.Tensor, flow.Tensor], flow.Tensor]


def new_model(name: str, dropout: float) -> flow.nn.Module:
    flow.manual_seed(0)
    if name in work.DECODERS:
        return work.DECODERS[name](flow, work.SIZES[name])
    if name == "GPT":
        return flow.models.GPT(*work.SIZES[name], dropout=dropout)
    return flow.models.resnet50()


#: The model that every contender starts from a copy of.
original = functools.cache(new_model)


def weights(case: Case) -> dict[str, np.ndarray]:
    state = original(case.model, case.dropout).state_dict()
    return {name: tensor.numpy() for name, tensor in state.items()}


class Training(flow.nn.Graph):
    def __init__(self, model: flow.nn.Module, optimizer: flow.optim.Optimizer, loss: Loss) -> None:
        super().__init__()
        self.model, self.loss = model, loss
        self.add_optimizer(optimizer)

    def build(self, inputs: flow.Tensor, labels: flow.Tensor) -> flow.Tensor:
        loss = self.loss(inputs, labels)
        loss.backward()
        return loss


def step(case: Case, mode: str, device: str, model: flow.nn.Module | None = None) -> Step:
    """`mode` is `EAGER` or `GRAPH`, and may end in `AUTOCAST`."""
    model = (model or copy.deepcopy(original(case.model, case.dropout))).to(device)
    tensors = [flow.tensor(a, device=device) for a in work.batch(case, flow.env.get_rank())]
    if case.parallel and isinstance(model, flow.models.GPT):
        # As the demo does it.
        placement, splits_model = flow.placement.all(device), case.parallel == "tensor"
        flow.distribute(model, placement, model.tensor_parallel_sbp() if splits_model else {})
        sbp = flow.sbp.broadcast if splits_model else flow.sbp.split(0)
        tensors = [tensor.to_global(placement, sbp) for tensor in tensors]
    elif case.parallel:
        model = flow.nn.parallel.DistributedDataParallel(model)
    kind, settings = case.optimizer
    optimizer = getattr(flow.optim, kind)(model.parameters(), **settings)
    casts = mode.endswith(work.AUTOCAST) or case.precision == "bfloat16"

    def loss_of(inputs: flow.Tensor, labels: flow.Tensor) -> flow.Tensor:
        with flow.autocast(device, dtype=flow.bfloat16, enabled=casts):
            logits = model(inputs)
            return flow.nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())

    def eager() -> flow.Tensor:
        optimizer.zero_grad()
        loss = loss_of(*tensors)
        loss.backward()
        optimizer.step()
        return loss.detach()

    if mode.startswith(work.EAGER):
        return eager
    graph = Training(model, optimizer, loss_of)
    return lambda: graph(*tensors)
