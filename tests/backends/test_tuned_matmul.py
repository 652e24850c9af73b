"""Large matrix products on the CPU's register tiles."""

import numpy as np
import pytest

import distrt as flow
import distrt.nn.functional as F
from distrt._backends.cpu.tuned import matmul, parallel
from tests.backends.tuned import compared


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


@pytest.mark.parametrize("seed", range(12))
def test_any_memory_order_and_thread_count_gives_the_same_accurate_result(seed, monkeypatch):
    rows, inner, columns = np.random.default_rng(seed).choice([1, 15, 16, 17, 65, 97, 257, 600], 3)
    a, b, bias = normal(rows, inner), normal(inner, columns, seed=1), normal(columns)
    found = matmul.multiply(a, b, bias)
    error = (found - (a.astype(float) @ b + bias)) / (abs(a) @ abs(b) + abs(bias))
    assert abs(error).max() < 6 * 2.0**-24

    def among_nans(matrix):
        return np.pad(matrix, 3, constant_values=np.nan)[3:-3, 3:-3]

    orders = [np.asfortranarray, among_nans, lambda x: among_nans(x.T).T]
    orders.append(lambda x: x[::-1].copy()[::-1])
    monkeypatch.setattr(parallel, "GRAIN", 1)
    for threads, arrange in enumerate(orders, 2):
        monkeypatch.setattr(parallel, "get_num_threads", lambda threads=threads: threads)
        np.testing.assert_array_equal(matmul.multiply(arrange(a), b, bias), found)
        np.testing.assert_array_equal(matmul.multiply(a, arrange(b), bias), found)


@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16, flow.float16], ids=str)
def test_ops_and_their_gradients_give_the_plain_formulas_values(dtype, monkeypatch):
    def leaf(*shape):
        return flow.tensor(normal(*shape) / 3).to(dtype).requires_grad_()

    for limit in "_LEAST_WORK", "_LEAST_SIDE", "_LEAST_LANES":
        monkeypatch.setattr(matmul, limit, 1)
    with compared() as names:
        x, weight, bias = leaf(2, 19, 40), leaf(35, 40), leaf(35)
        results = [
            F.linear(x, weight, bias),
            x @ weight.T,
            flow.mm(x[0], weight.T),
            flow.addmm(leaf(19, 1), x[0], weight.T),
            flow.einsum("abk,nk->anb", x, weight),
        ]
        sum(result.sin().sum() for result in results).backward()
    assert names >= {"addmm", "einsum", "linear", "matmul", "mm"}


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_special_value_reaches_only_its_row_and_its_column(value):
    a, b = normal(67, 300), normal(300, 70)
    a[66, 299] = b[0, 69] = value
    is_special = ~np.isfinite(matmul.multiply(a, b, None))
    assert is_special[66].all() and is_special[:, 69].all() and not is_special[:66, :69].any()
