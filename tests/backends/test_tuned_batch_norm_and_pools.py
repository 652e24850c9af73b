"""The tuned kernels between convolutions, against the plain formulas."""

import math

import numpy as np
import pytest

import distrt as flow
from distrt._backends.cpu.tuned.channels import is_channels_last
from tests.backends.test_tuned_kernels import NON_FINITE, backward, every_dtype, leaf, values
from tests.backends.tuned import compared
from tests.layouts import RANK, B, S, make

F = flow.nn.functional


@every_dtype
def test_sum_and_relu(dtype):
    x, y = values(3, 7, 11), values(3, 7, 11, seed=1)
    x[0, 0, :5], y[0, 0, :5] = [*NON_FINITE, 1, 0], [1, 1, math.inf, -1, 0]
    with compared() as names:
        backward((leaf(x, dtype) + leaf(y, dtype)).relu())
    assert names == {"add", "relu", "relu_backward"}


def test_sums_of_integers_or_in_float64_keep_their_formula():
    x = flow.tensor(values(9, 7))
    with compared() as names:
        x.double() + x[0], x.long() + x.long()
    assert not names


@every_dtype
@pytest.mark.parametrize("shape", [(3, 37, 7, 9), (2, 16, 5), (301, 5), (1, 4, 2, 1, 3)])
def test_batch_norm(dtype, shape):
    channels = shape[1]
    broken = values(*shape)
    broken[0, :3].reshape(3, -1)[:, 0] = NON_FINITE
    with compared() as names:
        for x, affine in ((values(*shape) + 1, True), (broken, False)):
            vectors = [leaf(values(channels, seed=seed)) for seed in (1, 2)] * affine
            running = flow.zeros(channels), flow.ones(channels)
            for training in (False, True):
                result = F.batch_norm(leaf(x, dtype), *running, *vectors, training=training)
                assert is_channels_last(result._data)
                backward(result)
    assert names >= {"batch_norm", "batch_norm_backward", "batch_norm_backward_reduce"}


@pytest.mark.parametrize("offset", [0, 1e4, -3e6])
def test_statistics_keep_their_digits_far_from_zero(offset):
    x = values(3, 8, 50, 41) + np.float32(offset)
    x[0, :, 0, 0] += 300
    mean, variance = flow.zeros(8), flow.ones(8)
    F.batch_norm(flow.tensor(x), mean, variance, training=True, momentum=1.0)
    exact = x.astype(np.float64)
    np.testing.assert_allclose(mean.numpy(), exact.mean((0, 2, 3)), rtol=2e-7, atol=1e-7)
    np.testing.assert_allclose(variance.numpy(), exact.var((0, 2, 3), ddof=1), rtol=2e-6)


@pytest.mark.mpi
def test_batch_norm_of_a_split_batch():
    x, weight = make(values(3, 19, 5, 4), S(0)), make(values(19), B)
    with compared() as names:
        backward(F.batch_norm(x.requires_grad_(), None, None, weight, training=True))
    tuned = {
        "batch_norm_stats",
        "batch_norm",
        "batch_norm_backward_reduce",
        "batch_norm_backward_elemt",
    }
    assert names == (tuned if RANK < 3 else set())


@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16], ids=str)
def test_max_pools(dtype):
    x = values(2, 19, 9, 8).round()
    x[0, 0], x[0, 1, 2:4, 3], x[0, 2, 1, 1] = -math.inf, math.nan, math.inf
    with compared() as names:
        backward(F.max_pool2d(leaf(x, dtype), 3, 2, 1))
        backward(F.max_pool2d(leaf(x, dtype), (2, 3), (3, 1), 1, (2, 3), ceil_mode=True))
        backward(F.adaptive_max_pool2d(leaf(x, dtype), (4, 11)))
        backward(F.max_pool1d(leaf(x[:, :, 2], dtype), 3, 2, 1))
    assert names == {"max_pool", "max_pool_backward"}


@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16], ids=str)
def test_average_pools(dtype):
    x = values(2, 19, 9, 8)
    x[0, :3, 4, 4] = NON_FINITE
    with compared() as names:
        backward(F.avg_pool2d(leaf(x, dtype), 3, 2, 1, ceil_mode=True, count_include_pad=False))
        backward(F.avg_pool2d(leaf(x, dtype), 2, 3))
        backward(F.adaptive_avg_pool2d(leaf(x, dtype), 1))
        backward(F.adaptive_avg_pool1d(leaf(x[:, :, 4], dtype), 5))
    assert names == {"average_pool"}
