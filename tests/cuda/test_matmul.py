"""Matrix products on cuBLASLt, in every memory layout, against NumPy in float64."""

import itertools

import numpy as np
import pytest

import distrt as flow
from distrt._backends.cuda import cublaslt, cuda_backend, switches
from distrt._backends.cuda.tuned import matmul as family
from tests.cuda.modes import HAS_GPU
from tests.nvidia_standins import cublaslt as standin

pytestmark = pytest.mark.nvidia

linear = flow.nn.functional.linear
#: Twice the error of one rounding, and room for float32's sums.
TOLERANCES = {flow.float16: 2**-10, flow.bfloat16: 2**-7, flow.float32: 1e-5, flow.float64: 1e-13}
every_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
LAYOUTS = {
    "dense": lambda make, shape: make(shape),
    "reversed": lambda make, shape: make(shape[::-1]).permute(*range(len(shape))[::-1]),
    "turned": lambda make, shape: make((*shape[:-2], *shape[:-3:-1])).mT,
    "gaps": lambda make, shape: make((*shape[:-1], shape[-1] + 3))[..., : shape[-1]],
    "shifted": lambda make, shape: make((*shape[:-1], shape[-1] + 1))[..., 1:],
    "stepped": lambda make, shape: make((*shape[:-1], 2 * shape[-1]))[..., ::2],
    "repeated": lambda make, shape: make((1, *shape[1:])).expand(*shape),
}


@pytest.fixture
def launches(cuda, monkeypatch):
    """The problem and the operands' addresses of each call that the library took."""
    made, launch = [], cublaslt.Plan.launch

    def recorded(plan, xp, a, b, *rest):
        if is_taken := launch(plan, xp, a, b, *rest):
            made.append((plan._problem, {a, b}))
        return is_taken

    monkeypatch.setattr(cublaslt.Plan, "launch", recorded)
    return made


def maker(dtype, seed=0):
    random = np.random.default_rng(seed)
    return lambda shape: flow.tensor(random.standard_normal(shape)).to(dtype).to("cuda")


def exact(tensor):
    return tensor.detach().cpu().double().numpy()


def check(found, expected, dtype):
    """Some of the library's algorithms round a product, here below 8, before they add a bias."""
    assert found.dtype is dtype
    tolerance = TOLERANCES[dtype]
    np.testing.assert_allclose(exact(found), expected, rtol=tolerance, atol=4 * tolerance)


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        ((5, 8), (8, 3), flow.float32),
        ((16, 24), (24, 8), flow.bfloat16),
        ((1, 4), (4, 1), flow.float64),
        ((3, 1), (1, 5), flow.float16),
        ((2, 5, 4), (4, 3), flow.float16),
        ((5, 4), (2, 4, 3), flow.float64),
        ((3, 5, 7), (3, 7, 3), flow.bfloat16),
        ((2, 1, 5, 4), (3, 4, 2), flow.float32),
    ],
    ids=str,
)
def test_every_pair_of_layouts(launches, first, second, dtype):
    make = maker(dtype)
    for one, other in itertools.product(LAYOUTS.values(), repeat=2):
        a, b = one(make, first), other(make, second)
        launches.clear()
        # The second call takes the route that the first one found.
        for _ in range(2):
            check(a @ b, exact(a) @ exact(b), dtype)
        assert len(launches) == 2


@every_dtype
def test_vectors_and_biases(launches, dtype):
    make = maker(dtype)
    a, b, vector, stack = make((5, 8)), make((8, 3)), make((8,)), make((2, 5, 8))
    check(flow.dot(vector, vector), exact(vector) @ exact(vector), dtype)
    check(flow.mv(a, vector), exact(a) @ exact(vector), dtype)
    check(flow.addmv(a[:, 0], a, vector), exact(a)[:, 0] + exact(a) @ exact(vector), dtype)
    rows = [make((3,)), make((3,)), make((4,))[1:], make((6,))[::2], make((1,)).expand(3)]
    for bias in rows:
        check(linear(stack, b.T, bias), exact(stack) @ exact(b) + exact(bias), dtype)
    for bias in [*rows, make((5, 1)), make((5, 3)), make((1, 3)), make((1,)), make((1,))[0]]:
        check(flow.addmm(bias, a, b), exact(a) @ exact(b) + exact(bias), dtype)
        found = flow.baddbmm(bias, stack, b.expand(2, 8, 3))
        check(found, exact(stack) @ exact(b) + exact(bias), dtype)
    assert len(launches) == 28


@pytest.mark.parametrize(
    "equation", ["bij,bjk->kbi", "abc,cbd->da", "bhqd,bhkd->bhqk", "ij,kl->ijkl", "bi,bi->b"]
)
def test_einsum(launches, equation):
    sizes, make = dict(zip("abcdhijklq", itertools.cycle([2, 3, 4, 5]))), maker(flow.float32)
    a, b = (make([sizes[x] for x in term]) for term in equation.split("->")[0].split(","))
    for _ in range(2):
        check(flow.einsum(equation, a, b), np.einsum(equation, exact(a), exact(b)), flow.float32)
    assert len(launches) == 2


@every_dtype
def test_a_linear_layer_and_its_gradients_are_three_products_without_copies(launches, dtype):
    make = maker(dtype)
    x, weight, bias = (make(shape).requires_grad_() for shape in [(2, 4, 8), (16, 8), (16,)])
    grad = make((2, 4, 16))
    linear(x, weight, bias).backward(grad)
    check(x.grad, exact(grad) @ exact(weight), dtype)
    check(weight.grad, np.einsum("bto,bti->oi", exact(grad), exact(x)), dtype)
    assert [problem.batch for problem, _ in launches] == [1, 1, 1]
    assert len(set.union(*(addresses for _, addresses in launches))) == 3


def test_sums_of_nothing(cuda):
    make = maker(flow.bfloat16)
    a, b, bias = make((2, 0)), make((0, 3)), make((3,))
    assert (a @ b).tolist() == [[0] * 3] * 2
    assert flow.addmm(bias, a, b).tolist() == [bias.tolist()] * 2


def test_half_precision_is_summed_in_float32(cuda):
    ones = flow.ones(8, 4096, dtype=flow.bfloat16, device="cuda")
    assert (ones @ ones.T).tolist() == [[4096] * 8] * 8


def test_large_odd_sizes_are_padded(launches):
    make, dtype = maker(flow.bfloat16), flow.bfloat16
    x, weight, bias = (make(s).requires_grad_() for s in [(512, 512), (4099, 512), (4099,)])
    grad = make((512, 4099))
    (out := linear(x, weight, bias)).backward(grad)
    for found, expected in (
        (out, exact(x) @ exact(weight).T + exact(bias)),
        (x.grad, exact(grad) @ exact(weight)),
        (weight.grad, exact(grad).T @ exact(x)),
    ):
        np.testing.assert_allclose(exact(found), expected, rtol=TOLERANCES[dtype], atol=0.05)
    assert [sorted((p.m, p.n, p.k)) for p, _ in launches] == [[512, 512, 4104]] * 3


def test_tf32_is_read_at_each_call(launches, monkeypatch):
    a = maker(flow.float32)((128, 128))
    errors = []
    for allowed in (False, True, False):
        monkeypatch.setattr(flow.backends.cuda.matmul, "allow_tf32", allowed)
        errors.append(np.abs(exact(a @ a) - exact(a) @ exact(a)).max())
    assert [problem.tf32 for problem, _ in launches] == [False, True, False]
    assert errors[0] == errors[2] < 1e-4 and errors[1] < 0.1


def test_the_product_for_other_formulas(cuda, launches):
    backend, random = cuda_backend(0), np.random.default_rng(0)
    a, b = (random.standard_normal(shape, np.float32) for shape in [(2, 3, 4, 5), (3, 5, 6)])
    left, right = backend.from_host(a), backend.from_host(b)
    out = cuda.empty((2, 4, 3, 6), np.float32).swapaxes(1, 2)
    assert backend.matmul(left, right, out=out) is out
    np.testing.assert_allclose(out.get(), a @ b, atol=1e-5)
    found = backend.matmul(left[::-1, 0, ::-1], right[:, :, ::-1][0])
    np.testing.assert_allclose(found.get(), a[::-1, 0, ::-1] @ b[0, :, ::-1], atol=1e-5)
    assert not backend.matmul(left[..., :0], right[:, :0]).get().any()
    assert len(launches) == 2


@pytest.mark.mpi
def test_replicas_ask_for_the_same_problem_whatever_their_memory_order(launches):
    a = maker(flow.float32)((8, 8))
    placement = flow.placement.all("cuda")
    whole = a.to_global(placement, flow.sbp.broadcast)
    for operand in (whole, whole.T):
        check((operand @ whole).to_local(), exact(operand.to_local()) @ exact(a), flow.float32)
    assert (launches[0][0] == launches[1][0]) == (flow.env.get_world_size() > 1)


def test_a_missing_library_warns_once(cuda, monkeypatch):
    def refuse():
        raise OSError("no such file")

    monkeypatch.setattr(cublaslt, "open_library", refuse)
    monkeypatch.setattr(cublaslt, "_libraries", {})
    monkeypatch.setattr(switches, "_reported", set())
    a, bias = maker(flow.bfloat16)((2, 3, 3)), maker(flow.bfloat16)((3,))
    with pytest.warns(UserWarning, match="cuBLASLt cannot be used") as caught:
        check(a @ a, exact(a) @ exact(a), flow.bfloat16)
        check(linear(a, a[0], bias), exact(a) @ exact(a[0]).T + exact(bias), flow.bfloat16)
    assert len(caught) == 1


def test_plans_and_routes_are_bounded(launches, monkeypatch):
    monkeypatch.setattr(cublaslt, "_libraries", {})
    monkeypatch.setattr(cublaslt, "_MOST_PLANS", 2)
    monkeypatch.setattr(family, "_MOST_LAYOUTS", 2)
    make = maker(flow.float32)
    for width in [*range(4, 9), 4]:
        a = make((4, width))[:, :4]
        check(a @ a, exact(a) @ exact(a), flow.float32)
    assert all(len(library._plans) <= 2 for library in cublaslt._libraries.values())


if not HAS_GPU:

    @pytest.mark.parametrize("call", ["declines_search", "declines_launch"])
    @pytest.mark.parametrize("only_biases", [False, True])
    def test_what_the_library_declines_is_computed_otherwise(launches, call, only_biases):
        setattr(standin.state, call, lambda how: bool(how.bias) or not only_biases)
        a, bias = maker(flow.float16)((4, 4)), maker(flow.float16)((4,))
        for _ in range(2):
            check(linear(a, a, bias), exact(a) @ exact(a).T + exact(bias), flow.float16)
        assert len(launches) == 2 * only_biases
        assert standin.state.searches == 2

    def test_only_a_launch_that_has_failed_on_the_gpu_is_an_error(cuda):
        standin.state.declines_launch = lambda how: True
        a = maker(flow.float32)((4, 4))
        invalid_value, wrong_architecture, execution_failed = 7, 8, 13
        for standin.state.refusal in (invalid_value, wrong_architecture):
            check(a @ a, exact(a) @ exact(a), flow.float32)
        standin.state.refusal = execution_failed
        with pytest.raises(RuntimeError, match="DISTRT_CUDA_OFF=matmul"):
            a @ a
