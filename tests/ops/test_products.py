"""Matrix products and einsum: layouts, transfers and errors."""

import random

import numpy as np
import pytest

import distrt as flow
from distrt._core.dispatch import dispatcher
from distrt._ops.products.linear import linear
from tests.layouts import B, P, S, make, transfers


def whole_numbers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("left", "right", "result"),
    [(S(0), B, S(0)), (B, S(1), S(1)), (S(1), S(0), P), (B, B, B), (P, B, P), (B, P, P)],
)
def test_operands_that_fit_do_not_move(left, right, result):
    a, b = whole_numbers(5, 3), whole_numbers(3, 2)
    with transfers() as moved:
        product = make(a, left) @ make(b, right)
    assert (product.sbp, moved) == ((result,), [])
    np.testing.assert_array_equal(product.numpy(), a @ b)


@pytest.mark.mpi
def test_a_bias_after_a_partial_product_counts_once():
    x, weight = make(np.ones((2, 5), np.float32), S(1)), make(np.ones((3, 5), np.float32), S(1))
    bias = make([10.0, 20.0, 30.0], B)
    with transfers() as moved:
        fused = linear(x, weight, bias)
    assert (fused.sbp, moved) == ((P,), [])
    for result in (fused, linear(x, weight) + bias, flow.addmm(bias, x, weight.permute(1, 0))):
        assert result.tolist() == [[15, 25, 35]] * 2


@pytest.mark.mpi
def test_an_uneven_batch_moves_nothing_but_the_gradients_of_weights():
    x = make(whole_numbers(5, 7, 3), S(0), requires_grad=True)
    weight = make(whole_numbers(2, 3), B, requires_grad=True)
    with transfers() as moved:
        linear(x, weight).sum().backward()
    assert sum(transfer.nbytes for transfer in moved) <= 2 * 3 * 4
    np.testing.assert_array_equal(weight.grad.numpy(), [whole_numbers(5, 7, 3).sum((0, 1))] * 2)


@pytest.mark.mpi
@pytest.mark.parametrize(("given", "result"), [(S(0), S(0)), (S(2), S(1))])
def test_einsum_keeps_batches_and_heads_split(given, result):
    q, k = (make(whole_numbers(3, n, 3, 2), given, requires_grad=True) for n in (4, 5))
    with transfers() as moved:
        scores = flow.einsum("bqhd,bkhd->bhqk", q, k)
        scores.sum().backward()
    assert (scores.sbp, moved) == ((result,), [])


@pytest.mark.parametrize(
    ("product", "shape"), [(linear, (4, 3)), (flow.matmul, (3, 4))], ids=["linear", "matmul"]
)
def test_a_layer_and_each_gradient_are_one_op_with_a_dense_result(product, shape, monkeypatch):
    x = flow.ones(2, 5, 3, requires_grad=True)
    weight = flow.ones(shape, requires_grad=True)
    seed = flow.ones(2, 5, 4)
    results = []
    wrap = dispatcher.wrap
    monkeypatch.setattr(
        dispatcher, "wrap", lambda data, *rest: results.append(data) or wrap(data, *rest)
    )
    product(x, weight).backward(seed)
    assert [result.shape for result in results] == [(2, 5, 4), (2, 5, 3), shape]
    assert all(result.flags.c_contiguous for result in results)


def test_random_equations_agree_with_numpy():
    rng = random.Random(0)
    for _ in range(200):
        sizes = {label: rng.choice([1, 2, 3]) for label in "abcde"}
        terms = ["".join(rng.sample("abcde", rng.randint(0, 4))) for _ in range(rng.randint(1, 4))]
        used = sorted(set("".join(terms)))
        equation = f"{','.join(terms)}->{''.join(rng.sample(used, rng.randint(0, len(used))))}"
        shapes = [[sizes[label] if rng.random() < 0.8 else 1 for label in term] for term in terms]
        arrays = [np.asarray(whole_numbers(*shape)) for shape in shapes]
        tensors = [flow.tensor(array, requires_grad=True) for array in arrays]
        result = flow.einsum(equation, *tensors)
        expected = np.einsum(equation, *arrays)
        np.testing.assert_array_equal(result.numpy(), expected, equation, strict=True)
        # The result is linear in each operand, so a gradient times its operand sums to the same.
        result.sum().backward()
        for tensor, array in zip(tensors, arrays, strict=True):
            assert (tensor.grad.numpy() * array).sum() == expected.sum(), equation


def test_half_precision_accumulates_in_float32():
    ones = flow.ones(3000, dtype=flow.bfloat16)
    assert (ones @ ones).item() == 3008


def test_autocast_reconciles_dtypes():
    with flow.autocast("cpu"):
        assert (flow.ones(2, 3) @ flow.ones(3).half()).dtype is flow.bfloat16
        assert flow.dot(flow.ones(3), flow.ones(3).bfloat16()).dtype is flow.float32


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x @ x, RuntimeError, r"matmul.*\(2, 3\) and \(2, 3\)"),
        (lambda x: x @ flow.ones(()), RuntimeError, "at least one dimension"),
        (lambda x: x @ 2, TypeError, "must be tensors"),
        (lambda x: x @ flow.ones(3).double(), RuntimeError, "same dtype"),
        (lambda x: x.bool() @ flow.ones(3).bool(), RuntimeError, "bool"),
        (lambda x: flow.ones(2, 1, 3) @ flow.ones(3, 3, 1), RuntimeError, "do not broadcast"),
        (lambda x: x.mm(flow.ones(3)), RuntimeError, "mm: expected a 2-D and a 2-D"),
        (lambda x: flow.ones(1, 1, 3).bmm(flow.ones(2, 3, 1)), RuntimeError, "equal batch sizes"),
        (lambda x: x.outer(x), RuntimeError, "outer.*1-D"),
        (lambda x: linear(x, flow.ones(3, 2)), RuntimeError, "linear.*in_features"),
        (lambda x: linear(x, x, flow.ones(3)), RuntimeError, "linear.*does not broadcast"),
        (lambda x: linear(x, x, flow.ones(2).double()), RuntimeError, "same dtype"),
        (lambda x: x.addmm(x, flow.ones(3, 1), alpha=2), RuntimeError, "addmm.*does not broadcast"),
        (lambda x: flow.ones(1).double().addmv(x, flow.ones(3), alpha=2), RuntimeError, "dtype"),
        (lambda x: flow.einsum("ij,jk", x, x), RuntimeError, "subscript j"),
        (lambda x: flow.einsum("ii", flow.ones(1, 3)), RuntimeError, "subscript i"),
        (lambda x: flow.einsum("ii", flow.ones(3, 1)), RuntimeError, "subscript i"),
        (lambda x: flow.einsum("ij,jk", x), RuntimeError, "2 operands"),
        (lambda x: flow.einsum("i", x), RuntimeError, "does not fit"),
        (lambda x: flow.einsum("i1", x), RuntimeError, "letters"),
        (lambda x: flow.einsum("ij->k", x), RuntimeError, "output subscript k"),
        (lambda x: flow.einsum("ij->ii", x), RuntimeError, "output subscript i"),
        (lambda x: flow.einsum("ij,ij->", x, x.double()), RuntimeError, "same dtype"),
        (lambda x: flow.einsum(x, [0, 99]), ValueError, "subscripts"),
        (lambda x: flow.tensordot(x, x, 1), RuntimeError, "do not match"),
        (lambda x: flow.tensordot(x, x, ([0, 0], [0, 0])), RuntimeError, "distinct"),
        (lambda x: flow.tensordot(x, x, 3), RuntimeError, "from 0 to 2"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(flow.ones(2, 3))


@pytest.mark.mpi
@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16])
def test_grouped_mm_ignores_rows_beyond_the_last_offset(dtype):
    rows = np.array([[1], [2], [3], [np.nan], [np.nan]], np.float32)
    a = make(rows, S(0)).to(dtype).requires_grad_()
    b = make(np.array([[[2]], [[np.nan]], [[5]]], np.float32), S(0)).to(dtype).requires_grad_()
    out = flow.nn.functional.grouped_mm(a, b, offs=make(np.array([1, 1, 3], np.int32), B))
    out.sum().backward()
    assert out.flatten().tolist() == [2, 10, 15, 0, 0]
    assert a.grad.flatten().tolist() == [2, 5, 5, 0, 0]
    assert b.grad.flatten().tolist() == [1, 0, 5]


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("offs", "message"),
    [([3, 2], "must not decrease"), ([2, 5], "an offset is 5"), ([4], "has 1 groups")],
)
def test_grouped_mm_refuses_bad_offsets(offs, message):
    a, b = make(np.ones((4, 2), np.float32), S(0)), make(np.ones((2, 2, 3), np.float32), B)
    with pytest.raises(RuntimeError, match=message):
        flow.nn.functional.grouped_mm(a, b, offs=make(np.array(offs, np.int32), S(0)))


@pytest.mark.mpi
def test_one_singular_matrix_is_an_error_on_every_rank():
    matrices = make(np.stack([np.eye(2), np.ones((2, 2))]), S(0))
    with pytest.raises(flow.linalg.LinAlgError, match="singular"):
        flow.linalg.inv(matrices)


@pytest.mark.mpi
def test_a_matrix_without_a_cholesky_factor_is_reported_on_every_rank():
    diagonals = [[1, 1, 1], [1, -1, 1], [1, 1, 0], [np.nan, 1, 1]]
    matrices = make(np.stack([np.diag(each) for each in np.array(diagonals)]), S(0))
    assert flow.linalg.cholesky_ex(matrices).info.tolist() == [0, 2, 3, 1]
    with pytest.raises(flow.linalg.LinAlgError, match="minor of order 2 is not positive"):
        flow.linalg.cholesky(matrices[:2])


def test_cholesky_is_float32_under_autocast():
    with flow.autocast("cpu"):
        assert flow.linalg.cholesky(flow.eye(2).bfloat16()).dtype is flow.float32
