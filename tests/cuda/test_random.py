"""The GPU draws what the host draws."""

import itertools
import types

import numpy as np
import pytest

import distrt as flow
import distrt.nn.functional as F
from distrt._backends.cuda.tuned import random as family
from distrt._ops.creation.philox import philox
from tests.cuda.tuned import watching

pytestmark = [pytest.mark.nvidia, pytest.mark.usefixtures("cuda")]

DTYPES = [flow.float32, flow.float16, flow.bfloat16]


def on_both(function, name):
    """`function(device)` on the GPU, where the tuned kernel of `name` must run, and on the host."""
    results = []
    with watching("random") as calls:
        for device in ("cuda", "cpu"):
            flow.manual_seed(2**40 + 5)
            results.append(function(device).detach().cpu().double().numpy())
    assert name in calls
    return results


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("p", [0.3, 1.0])
def test_dropout_and_its_gradient(dtype, p):
    def function(device):
        x = flow.linspace(-3, 3, 1036).to(dtype)
        x[5] = float("inf")
        x = x.to(device).requires_grad_()
        dropped = [F.dropout(view, p) for view in (x[1:], x.view(28, 37).t())]
        (grad,) = flow.autograd.grad(dropped[0], x, x.detach()[:-1])
        return flow.cat([dropped[0], dropped[1].flatten(), grad])

    np.testing.assert_array_equal(*on_both(function, "dropout"))


@pytest.mark.parametrize("dtype", DTYPES)
def test_uniform(dtype):
    # Enough values to meet some that two roundings would get wrong.
    empty = lambda device: flow.empty(40001, dtype=dtype, device=device)  # noqa: E731
    np.testing.assert_array_equal(*on_both(lambda d: empty(d).uniform_(-0.3, 1.1), "uniform"))


def test_normal():
    drawn = on_both(lambda device: flow.empty(7, 143, device=device).normal_(1, 3), "normal")
    np.testing.assert_allclose(*drawn, rtol=2e-7)


def test_bernoulli():
    coins = lambda device: flow.empty(501, device=device).bernoulli_(0.3)  # noqa: E731
    np.testing.assert_array_equal(*on_both(coins, "bernoulli_scalar"))
    trials = lambda device: flow.linspace(0, 1, 502).to(device)[1:].bernoulli()  # noqa: E731
    np.testing.assert_array_equal(*on_both(trials, "bernoulli"))


@pytest.mark.parametrize("key_is_on_device", [False, True])
@pytest.mark.parametrize(
    ("shape", "box"),
    [
        ((), ()),
        ((9, 7), (range(3, 8), range(7))),
        ((5, 6, 7), (range(1, 4), range(6), range(2, 5))),
        ((3, 4, 16), (range(3), range(1, 2), range(5, 14))),
        ((2**20, 2**20 + 1), (range(2**20 - 2, 2**20), range(7, 8))),
    ],
)
def test_any_box_gets_its_part_of_the_stream(cuda, shape, box, key_is_on_device):
    seed, draw, p = 2**63 + 2**35 + 1, 2**33 + 9, 0.4
    output = types.SimpleNamespace(shape=shape, dtype=flow.bool)
    ctx = types.SimpleNamespace(xp=cuda, outputs=[output], box=box, shape=tuple(map(len, box)))
    key = [cuda.asarray(np.array(n, np.uint64)) if key_is_on_device else n for n in (seed, draw)]
    got = family.attention_mask(None, ctx)(*key, p).get()

    def is_kept(index):
        block, word = divmod(int(np.ravel_multi_index(index, shape)) if shape else 0, 4)
        counter = (block % 2**32, block >> 32, draw % 2**32, draw >> 32)
        return philox(counter, (seed % 2**32, seed >> 32))[word] >= p * 2**32

    assert got.shape == ctx.shape
    assert got.ravel().tolist() == [is_kept(index) for index in itertools.product(*box)]
