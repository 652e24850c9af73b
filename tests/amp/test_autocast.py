import threading

import numpy as np
import pytest

import distrt as flow
from tests.layouts import RANK, WORLD, B, P, S, everywhere, make, transfers

pytestmark = pytest.mark.mpi


def product_dtype():
    return (flow.ones(2, 2) @ flow.ones(2, 2)).dtype


def test_global_tensors_on_one_rank_multiply_under_autocast():
    first = flow.placement("cpu", ranks=[0])
    a = flow.randn(2, 3).to_global(placement=first, sbp=flow.sbp.broadcast)
    b = flow.randn(3, 4).to_global(placement=first, sbp=flow.sbp.broadcast)
    with flow.autocast(device_type="cpu"):
        c = flow.matmul(a, b)
    assert (c.dtype, c.placement, c.shape) == (flow.bfloat16, first, (2, 4))
    np.testing.assert_allclose(c.numpy(), a.numpy() @ b.numpy(), atol=0.2)


@pytest.mark.parametrize("low", [flow.float16, flow.bfloat16])
@pytest.mark.parametrize("sbps", [(B, B, B), (S(0), B, S(0)), (S(1), S(0), P)])
def test_a_low_precision_product_has_float32_gradients(sbps, low):
    a = make(np.full((3, 5), 2, np.float32), sbps[0], requires_grad=True)
    b = make(np.full((5, 2), 3, np.float32), sbps[1], requires_grad=True)
    with flow.autocast("cpu", dtype=low):
        c = a @ b
    assert (c.dtype, c.placement, c.sbp) == (low, everywhere(), sbps[2:])
    c.sum().backward()
    assert a.grad.dtype == b.grad.dtype == flow.float32
    assert (c.tolist(), a.grad.tolist(), b.grad.tolist()) == (
        [[30] * 2] * 3,
        [[6] * 5] * 3,
        [[6] * 2] * 5,
    )


def test_scopes_nest_decorate_and_belong_to_their_thread_and_device_type():
    scope, elsewhere = flow.autocast("cpu", flow.float16), []
    with scope:
        with flow.autocast("cpu", enabled=False):
            assert product_dtype() == flow.float32
            assert not flow.is_autocast_enabled("cpu")
            with scope:
                assert product_dtype() == flow.float16
        thread = threading.Thread(target=lambda: elsewhere.append(product_dtype()))
        thread.start()
        thread.join()
        assert product_dtype() == flow.float16 == flow.get_autocast_dtype("cpu")
    assert elsewhere == [flow.float32] == [product_dtype()]
    assert flow.amp.autocast("cpu")(product_dtype)() == flow.bfloat16
    assert flow.autocast("cuda")(product_dtype)() == flow.float32


def test_what_is_never_cast():
    with flow.autocast("cpu"):
        for dtype in (flow.float64, flow.int64):
            assert (flow.ones(2, 2, dtype=dtype) @ flow.ones(2, 2, dtype=dtype)).dtype == dtype
        assert make([1.0, 2.0], S(0)).fill_(1 / 3).tolist() == [np.float32(1 / 3)] * 2
        assert flow.ones(2, dtype=flow.bfloat16).exp_().dtype == flow.bfloat16


def test_bad_arguments():
    with pytest.raises(ValueError, match="'tpu'"):
        flow.autocast("tpu")
    with pytest.raises(ValueError, match="float64"):
        flow.autocast("cpu", flow.float64)


def test_a_split_operand_is_cast_before_it_moves():
    a, b = make(np.ones((96, 12), np.float32), S(0)), make(np.ones((12, 12), np.float32), S(0))
    with transfers() as moved, flow.autocast("cpu"):
        a @ b
    assert [transfer.nbytes for transfer in moved] == [12 * 12 * 2] * (WORLD > 1)


def test_a_partial_operand_is_cast_after_it_is_reduced():
    addend = 1.0 if WORLD == 1 else [70000.0, -69999.0, 0.0, 0.0][RANK]
    x = flow.tensor([[addend]]).to_global(everywhere(), P)
    with flow.autocast("cpu", flow.float16):
        assert (x @ make([[1.0]], B)).item() == 1


def test_backward_uses_the_dtypes_of_the_forward_pass():
    x = make([[1 + 2**-12]], B)
    weight = make([[1.0]], B, requires_grad=True)
    y = x @ weight
    with flow.autocast("cpu"):
        y.backward()
    assert weight.grad.item() == 1 + 2**-12


def test_a_cast_made_under_no_grad_still_leads_to_the_weight():
    weight, x = make([[2.0]], B, requires_grad=True), make([[3.0]], S(0))
    with flow.autocast("cpu"):
        with flow.no_grad():
            assert not (x @ weight).requires_grad
        (x @ weight).sum().backward()
    assert weight.grad.item() == 3


WRITES = {
    "in place": lambda weight: weight.mul_(2),
    "a view": lambda weight: weight[0].mul_(2),
    "through data": lambda weight: weight.data.mul_(2),
    "new data": lambda weight: setattr(weight, "data", weight * 2),
    "to_local": lambda weight: weight.to_local().mul_(2),
    "an array": lambda weight: weight.to_local().numpy().fill(2),
}


@pytest.mark.parametrize("write", WRITES)
def test_the_weight_cache_is_never_stale(write):
    weight, x = make([[1.0]], B, requires_grad=True), make([[1.0]], B)
    with flow.autocast("cpu"):
        assert (x @ weight).item() == 1
        with flow.no_grad():
            WRITES[write](weight)
        assert (x @ weight).item() == 2


@pytest.mark.parametrize(("cache_enabled", "casts"), [(None, 2), (False, 4)])
def test_a_weight_is_cast_once_for_each_dtype(monkeypatch, cache_enabled, casts):
    weight = make([[1 + 2**-9]], B, requires_grad=True)
    real, sources = type(flow._backends.cpu_backend).cast, []

    def spy(backend, array, dtype):
        sources.append(array)
        return real(backend, array, dtype)

    monkeypatch.setattr(type(flow._backends.cpu_backend), "cast", spy)
    with flow.autocast("cpu", cache_enabled=cache_enabled):
        for _ in range(2):
            assert (make([[1.0]], B) @ weight).item() == 1
            with flow.autocast("cpu", flow.float16):
                assert (make([[1.0]], B) @ weight).item() == 1 + 2**-9
    assert sum(source is weight._data for source in sources) == casts


@pytest.mark.skipif(WORLD == 1, reason="needs ranks that can differ")
def test_ranks_in_different_scopes_get_an_error_when_the_result_moves():
    a, b = make(np.ones((4, 4), np.float32), S(0)), make(np.ones((4, 4), np.float32), B)
    with flow.autocast("cpu", enabled=RANK == 0):
        result = (a @ b).float() + 1
        untouched = a + 1
    with pytest.raises(RuntimeError, match="autocast"):
        result.numpy()
    assert untouched.numpy().sum() == 32


@pytest.mark.parametrize(("cast", "dtype"), [(None, flow.bfloat16), (flow.float32, flow.float32)])
def test_a_custom_backward_runs_in_its_forwards_scope(cast, dtype):
    seen = []

    class Product(flow.autograd.Function):
        @staticmethod
        @flow.amp.custom_fwd(device_type="cpu", cast_inputs=cast)
        def forward(ctx, x):
            return x @ x

        @staticmethod
        @flow.amp.custom_bwd(device_type="cpu")
        def backward(ctx, grad):
            seen.append(product_dtype())
            return grad

    with flow.autocast("cpu"):
        y = Product.apply(flow.ones(2, 2, dtype=flow.bfloat16, requires_grad=True))
    y.sum().backward()
    assert [y.dtype, *seen] == [dtype, dtype]
