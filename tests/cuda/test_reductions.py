"""The GPU's own sums and means."""

import ml_dtypes
import numpy as np
import pytest

import distrt as flow
from distrt._backends.cuda.copies import channels_last
from distrt._backends.cuda.tuned import reductions
from tests.cuda.tuned import compare

pytestmark = [pytest.mark.nvidia, pytest.mark.usefixtures("cuda")]


def whole_numbers(*shape, dtype=np.float32):
    """Their sums are exact in any order, so one missing or repeated term shows."""
    return np.random.default_rng(shape).integers(-8, 9, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((700, 264), (0,)),
        ((3, 301, 37), (0, 1)),
        ((70001,), (0,)),
        ((9, 8000), (0, 1)),
        ((130, 24), (1,)),
        ((5, 7, 6, 4), (0, 2, 3)),
        ((5, 7, 6, 4), (1, 3)),
        ((3, 2000), (0,)),
        ((1, 5), (0,)),
    ],
)
def test_sums(shape, dims, dtype):
    x = whole_numbers(*shape, dtype=dtype)
    sums = lambda x: [x.sum(dims), x.sum(dims, keepdim=True)]  # noqa: E731
    compare("reductions", sums, x, ran=["sum"], rtol=0, atol=0)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.permute(0, 3, 1, 2),
        lambda x: x.permute(3, 1, 0, 2),
        lambda x: x[:, ::2, 1:],
        lambda x: x[:1].expand(4, -1, -1, -1),
    ],
    ids=["nhwc", "shuffled", "gaps", "expanded"],
)
def test_sums_of_views(view):
    def sums(x):
        return [view(x).sum(dims) for dims in ((0, 2, 3), (2, 3), (0,), (0, 1, 2, 3))]

    compare("reductions", sums, whole_numbers(3, 6, 5, 8), ran=["sum"], rtol=0, atol=0)


def test_means_and_their_gradients():
    def function(x, weights):
        mean = x.requires_grad_().mean((0, 2))
        return [mean, *flow.autograd.grad((mean * weights).sum(), x)]

    x = whole_numbers(5, 6, 7)
    x[0, 0, 0], x[1, 1, 1] = np.inf, np.nan
    compare("reductions", function, x, whole_numbers(6), ran=["sum", "sum_backward"])


def test_the_address_does_not_change_the_bits():
    values = np.random.default_rng(0).standard_normal(4096).astype(np.float32)
    aligned = flow.tensor(values, device="cuda")
    shifted = flow.tensor(np.concatenate([values[:1], values]), device="cuda")[1:]
    assert aligned.sum().item() == shifted.sum().item()


@pytest.mark.parametrize("dims", [(0, 2, 3), (0, 1, 2, 3), (1,)])
def test_the_memory_order_does_not_change_the_bits(dims):
    values = np.random.default_rng(0).standard_normal((4, 24, 9, 8)).astype(np.float32)
    x, replica = (flow.tensor(values, device="cuda") for _ in range(2))
    replica._data = channels_last(replica._data)
    assert x.sum(dims).tolist() == replica.sum(dims).tolist()


def test_other_dtypes_and_empty_shards_keep_their_formulas():
    sums = lambda x: [x.double().sum(), x.long().sum(), x[:0].sum(0)]  # noqa: E731
    compare("reductions", sums, whole_numbers(4, 3), ran=())


@pytest.mark.parametrize(("rows", "columns"), [(8192, 768), (2**33, 1), (802816, 64), (64, 2**26)])
def test_large_sums_fill_the_gpu_in_few_launches(rows, columns):
    passes = reductions._passes(np.dtype(np.float16), [(rows, True), (columns, False)])
    assert len(passes) <= 2 and 132 <= passes[0].grid < 2**31 and passes[-1].size == columns
