"""Random programs of ops, views, writes, redistributions and backward, against PyTorch."""

import os
import random

import numpy as np
import pytest
import torch

from tests.layouts import WORLD, make, placements, sbps

pytestmark = pytest.mark.mpi

SEEDS = int(os.environ.get("DISTRT_TEST_PROGRAMS", "40"))


def some_slice(rng, size):
    start = rng.randrange(size)
    return slice(start, rng.randint(start + 1, size), rng.choice([1, 1, 2]))


def some_index(rng, shape):
    return tuple(
        rng.choice([slice(None), some_slice(rng, size), rng.randrange(-size, size)])
        for size in shape
    )


def some_view(rng, x):
    """A function that takes a view of a tensor shaped like `x`, or a copy where PyTorch does."""
    index, order = some_index(rng, x.shape), rng.sample(range(x.ndim), x.ndim)
    rows = rng.choice([n for n in range(1, x.numel() + 1) if x.numel() % n == 0])
    dim = rng.randint(0, x.ndim)
    return rng.choice(
        [
            lambda t: t[index],
            lambda t: t[index],
            lambda t: t.permute(order),
            lambda t: t.reshape(rows, -1),
            lambda t: t.flatten(),
            lambda t: t.unsqueeze(dim) if t.ndim < 3 else t.squeeze(),
        ]
    )


def some_op(rng, x):
    dim = rng.randrange(max(x.ndim, 1))
    return rng.choice(
        [
            lambda a, b: a + b,
            lambda a, b: a * b,
            lambda a, b: a - 2 * b.tanh(),
            lambda a, b: a.sin().where(b > 0.3, b),
            lambda a, b: a.sum(dim) + 1,
            lambda a, b: (a * b).mean(dim, keepdim=True),
            lambda a, b: a.softmax(dim).contiguous(),
            lambda a, b: a.logsumexp(dim),
            lambda a, b: (a @ b.mT if a.ndim > 1 else a * b.sum()) / 4,
            lambda a, b: a.clone(),
        ]
    )


def some_write(rng, x):
    index = some_index(rng, x.shape)

    def assign(a, b):
        a[index] = b[index]

    return rng.choice(
        [
            assign,
            lambda a, b: a.add_(b, alpha=0.5),
            lambda a, b: a.mul_(b.tanh()),
            lambda a, b: a.copy_(b),
            lambda a, b: a[index].zero_(),
            lambda a, b: a.sub_(0.25),
        ]
    )


class Program:
    """Runs each step on both sides. A variable is a pair: ours and PyTorch's."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.values = np.random.default_rng(seed)
        self.placement = self.rng.choice(placements())
        self.leaves, self.variables = [], []

    def some_sbp(self, ndim):
        return self.rng.choice(sbps(ndim, self.placement))

    def new(self, shape):
        array = np.asarray(self.values.integers(-64, 64, shape) / 32)
        needs = self.rng.random() < 0.7
        ours = make(array, self.some_sbp(array.ndim), self.placement, requires_grad=needs)
        self.leaves.append((ours, torch.tensor(array, requires_grad=needs)))
        return tuple(leaf.clone() for leaf in self.leaves[-1])

    def partner(self, x):
        """A copy of a variable shaped like `x`. Copies keep later writes off what ops save."""
        alike = [pair for pair in self.variables if pair[1].shape == x.shape]
        pair = self.rng.choice(alike) if self.rng.random() < 0.5 else self.new(tuple(x.shape))
        return [tensor.clone() for tensor in pair]

    def step(self):
        rng = self.rng
        ours, theirs = rng.choice(self.variables[-4:] + self.variables)
        kind = rng.choice(["view", "view", "op", "write", "write", "move"])
        if kind == "view":
            view = some_view(rng, theirs)
            self.variables.append((view(ours), view(theirs)))
        elif kind == "move":
            elsewhere = rng.choice(placements())
            away = ours.to_global(elsewhere, rng.choice(sbps(ours.ndim, elsewhere)), copy=True)
            back = away.to_global(self.placement, self.some_sbp(ours.ndim))
            self.variables.append((back, theirs.clone()))
        elif kind == "op":
            op, others = some_op(rng, theirs), self.partner(theirs)
            pairs = zip((ours, theirs), others, strict=True)
            self.variables.append(tuple(op(a.clone(), b).clone() for a, b in pairs))
        else:
            write, others, sbp = some_write(rng, theirs), self.partner(theirs), ours.sbp
            write(ours, others[0])
            write(theirs, others[1])
            assert ours.sbp == sbp

    def check(self):
        for number, (ours, theirs) in enumerate(self.variables):
            assert ours.requires_grad == theirs.requires_grad, f"variable {number}"
            assert_close(ours, theirs, f"variable {number}")
        losses = [sum((pair[side] ** 2).sum() for pair in self.variables) for side in (0, 1)]
        if losses[1].requires_grad:
            for loss in losses:
                loss.backward()
        for number, (ours, theirs) in enumerate(self.leaves):
            if theirs.grad is not None and (ours.grad is not None or theirs.grad.any()):
                assert ours.grad.sbp == ours.sbp
                assert_close(ours.grad, theirs.grad, f"gradient {number}")


def assert_close(ours, theirs, name):
    expected = theirs.detach().numpy()
    np.testing.assert_allclose(ours.numpy(), expected, 1e-9, 1e-9, err_msg=name, strict=True)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_program_matches_pytorch(seed):
    program = Program(1000 * WORLD + seed)
    program.variables.append(program.new(program.rng.choice([(6, 4), (5, 3), (2, 3, 4), (7,)])))
    for _ in range(14):
        program.step()
    program.check()
