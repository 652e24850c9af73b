"""A model with optional parts, in distrt and in PyTorch, and batches for each rank."""

import numpy as np
import torch

import distrt as flow
from tests.layouts import RANK, WORLD, assert_same_on_all_ranks

DDP = flow.nn.parallel.DistributedDataParallel
#: Gives the model below several buckets.
SMALL = 40 / 2**20


def network(lib):
    class Net(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = lib.nn.ModuleDict({name: lib.nn.Linear(3, 3) for name in "abcd"})
            self.layers["d"].weight = self.layers["a"].weight
            self.gain = lib.nn.Parameter(lib.ones(3, dtype=lib.float64))

        def forward(self, x, path="abcd"):
            for name in path:
                x = self.layers[name](x).tanh()
            return (x * self.gain).square().mean()

    return Net()


def pair(device="cpu", **options):
    """The wrapped model, whose ranks began with different values, and PyTorch's with rank 0's."""
    model, reference = network(flow), network(torch)
    for target, lib, seed in ((model, flow, RANK), (reference, torch, 0)):
        rng = np.random.default_rng(seed)
        with lib.no_grad():
            for parameter in target.parameters():
                parameter.copy_(lib.tensor(rng.normal(size=tuple(parameter.shape))))
    return DDP(model.to(device), **options), reference


def batch(lib, step, rank=RANK):
    return lib.tensor(np.random.default_rng([step, rank]).normal(size=(4, 3)).astype(np.float32))


def reference_backward(reference, step, path_of=lambda rank: "abcd"):
    """One process's gradient for the batches of all the ranks."""
    losses = [reference(batch(torch, step, rank), path_of(rank)) for rank in range(WORLD)]
    (sum(losses) / WORLD).backward()


def assert_alike(model, reference, attribute="grad"):
    found, expected = (
        {name: getattr(p, attribute) for name, p in each.named_parameters()}
        for each in (model, reference)
    )
    found = {name: None if value is None else value.tolist() for name, value in found.items()}
    assert_same_on_all_ranks(repr(found))
    assert list(found) == list(expected)
    for name, value in expected.items():
        if value is None:
            assert found[name] is None, name
        else:
            np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=1e-6, err_msg=name)


def rotating(rank):
    """Other layers, in another order, on each rank. Nobody uses c."""
    return ["ab", "db", "bda", "a"][rank % 4]
