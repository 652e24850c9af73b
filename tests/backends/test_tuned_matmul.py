"""Matrix products on AMX, against NumPy in float64.

On a processor without the unit, only the choice of it and the code around it are tested.
"""

import numpy as np
import pytest

import distrt as flow
from distrt._backends.cpu.tuned import amx, matmul
from distrt._backends.plans import forget_plans
from tests.backends.tuned import compared

needs_amx = pytest.mark.skipif(not matmul.has_amx(), reason="the processor has no AMX")
F = flow.nn.functional


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(matmul, "_LEAST_WORK", 1)
    monkeypatch.setattr(matmul, "_LEAST_SIDE", 1)


@needs_amx
@pytest.mark.parametrize("seed", range(12))
def test_any_shape_and_memory_order_gives_the_same_accurate_result(seed, monkeypatch):
    random = np.random.default_rng(seed)
    rows, inner, columns = random.choice([1, 15, 16, 17, 32, 33, 97, 257, 600], 3)
    a, b, bias = normal(rows, inner), normal(inner, columns, seed=1), normal(columns)
    found = amx.multiply(a, b, bias, 3)
    # Each of the six products of pieces is rounded as it is added.
    error = (found - (a.astype(float) @ b + bias)) / (abs(a) @ abs(b) + abs(bias))
    assert abs(error).max() < 6 * 2.0**-24

    def among_nans(matrix):
        return np.pad(matrix, 3, constant_values=np.nan)[3:-3, 3:-3]

    orders = [np.asfortranarray, among_nans, lambda x: among_nans(x.T).T]
    orders.append(lambda x: x[::-1].copy()[::-1])
    monkeypatch.setattr(amx.parallel, "GRAIN", 1)
    for threads, arrange in enumerate(orders, 2):
        monkeypatch.setattr(amx.parallel, "get_num_threads", lambda threads=threads: threads)
        np.testing.assert_array_equal(amx.multiply(arrange(a), b, bias, 3), found)
        np.testing.assert_array_equal(amx.multiply(a, arrange(b), bias, 3), found)


@needs_amx
def test_the_identity_keeps_every_bit():
    x, identity = normal(64, 64) * np.logspace(-9, 9, 64, dtype="f"), np.eye(64, dtype="f")
    np.testing.assert_array_equal(amx.multiply(x, identity, None, 3), x)
    np.testing.assert_array_equal(amx.multiply(identity, x, None, 3), x)


@pytest.fixture(params=[pytest.param("unit", marks=needs_amx), "stand-in"])
def unit(request, monkeypatch):
    def multiply(a, b, bias, pieces):
        return np.ascontiguousarray(a) @ np.ascontiguousarray(b) + (0 if bias is None else bias)

    if request.param == "stand-in":
        monkeypatch.setattr(matmul, "has_amx", lambda: True)
        monkeypatch.setattr(amx, "multiply", multiply)


@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16, flow.float16], ids=str)
def test_ops_and_their_gradients_give_the_plain_formulas_values(dtype, any_size, unit):
    def leaf(*shape):
        return flow.tensor(normal(*shape) / 3).to(dtype).requires_grad_()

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


@needs_amx
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, 3.4e38, 1e-37])
def test_extreme_values_give_what_blas_gives(value, side):
    operands = [normal(256, 256), normal(256, 256, seed=1)]
    if abs(value) < 1:
        operands[side] *= np.float32(value)
    else:
        operands[side][200, 100] = value
    a, b, bias = *operands, np.zeros(256, "f")
    with np.errstate(all="ignore"):
        expected = a @ b.T
    np.testing.assert_array_equal(F.linear(*map(flow.tensor, (a, b, bias))).numpy(), expected)


def test_a_processor_without_the_unit_uses_blas(monkeypatch):
    monkeypatch.setattr(matmul, "has_amx", lambda: False)
    forget_plans()
    a, b = normal(256, 300), normal(300, 256)
    np.testing.assert_array_equal((flow.tensor(a) @ flow.tensor(b)).numpy(), a @ b)
    forget_plans()
