"""ZeRO-3 prefetches the parameters of a PyTorch module."""

import numpy as np
import pytest
import torch

import distrt as flow
from tests.layouts import WORLD, S, everywhere, make


@pytest.mark.mpi
def test_every_gather_is_prefetched_although_the_first_weight_is_used_twice():
    layers = [torch.nn.Linear(6, 6), torch.nn.LayerNorm(6), torch.nn.Linear(6, 6)]
    layers[2].weight = layers[0].weight
    model = flow.distribute(flow.from_torch(torch.nn.Sequential(*layers)), everywhere())
    flow.nn.parallel.enable_zero(model, None, 3)
    x = make(np.ones((4, 6), "float32"), S(0))
    for _ in range(2):
        model(x).sum().backward()
    with flow.debug.trace() as trace:
        model(x).sum().backward()
    found = [(e.in_backward, e.in_background) for e in trace.events if e.kind == "all_gather"]
    assert found == [(False, True), (False, True), (True, True)] * (WORLD > 1)
