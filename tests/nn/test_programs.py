"""Unchanged PyTorch programs give PyTorch's results, whatever the layouts of their tensors."""

import random

import numpy as np
import pytest
import torch

import distrt as flow
from tests.layouts import B, make, placements, sbps
from tests.nn.programs import PROGRAMS
from tests.ops.compare import assert_matches, value_of

every_program = pytest.mark.parametrize("program", PROGRAMS)


class Data:
    """The same weights and inputs for each `m`. With a placement, in random layouts."""

    def __init__(self, m, placement=None, seed=0):
        self.m, self.placement = m, placement
        self.values, self.layouts = np.random.default_rng(0), random.Random(seed)

    def sbp(self, ndim):
        return self.layouts.choice(sbps(ndim, self.placement))

    def tensor(self, array):
        if self.placement is None:
            return self.m.tensor(array)
        return make(array, self.sbp(array.ndim), self.placement)

    def floats(self, *shape):
        return self.tensor(self.values.standard_normal(shape, np.float32))

    def ints(self, high, *shape):
        return self.tensor(self.values.integers(high, size=shape))

    def module(self, module):
        for parameter in module.parameters():
            parameter.data.copy_(self.floats(*parameter.shape) * 0.4)
        if self.placement is None:
            return module
        members = [*module.named_parameters(), *module.named_buffers()]
        return flow.distribute(module, self.placement, {n: self.sbp(t.ndim) for n, t in members})


def results(program, data):
    return {f"result {n}": value_of(tensor) for n, tensor in enumerate(program(data.m, data))}


@every_program
def test_local(program):
    assert_matches(results(program, Data(flow)), results(program, Data(torch)), 1e-4, "local")


@pytest.mark.mpi
@every_program
def test_random_layouts(program):
    expected = results(program, Data(torch))
    for seed, placement in enumerate([placements()[0], placements()[-1]]):
        with flow.utils.global_view.global_mode(True, placement, [B] * placement.ranks.ndim):
            found = results(program, Data(flow, placement, seed))
        assert_matches(found, expected, 1e-4, placement)
