"""Elementwise kernels, casts and copies on a GPU."""

import ml_dtypes
import numpy as np
import pytest

import distrt as flow
import distrt.nn.functional as F
from distrt._backends.cuda import arrays, copies, elementwise
from tests.cuda.tuned import compare, declining, switched_off
from tests.graph.graphs import fused, graph_of

pytestmark = [pytest.mark.nvidia, pytest.mark.usefixtures("cuda")]

BF16 = ml_dtypes.bfloat16
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, 3, -3, 30, -30, 200, -200], "f4")


def values(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def as_nhwc(x):
    return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


def slope(activation):
    def function(a, b):
        a = a.detach().requires_grad_()
        return flow.autograd.grad(activation(a), a, b)[0]

    return function


def gelu_tanh(x):
    return F.gelu(x, approximate="tanh")


def arithmetic(a, b):
    total = a + b
    return [
        *(total, total - b, total * b, total / b, -total, total.abs(), total.sign()),
        *(total.add(b, alpha=3), total.sub(b, alpha=3), total.lerp(b, 0.25)),
    ]


def extremes(a, b):
    x = a * 1
    return [
        *(x.maximum(b), x.minimum(b), x.clamp(min=-1), x.clamp(max=1), x.clamp(-1, 1)),
        *(x.addcmul(a, b, value=2), x.addcdiv(a, b, value=2), x.lerp(b, 0.75)),
        *(x.div(b, rounding_mode="trunc"), x.floor(), x.ceil(), x.round(), x.fmod(b)),
    ]


def functions(a, b):
    x = a * 1
    names = "exp exp2 expm1 log log2 log1p sqrt rsqrt reciprocal erf"
    return [getattr(x, name)() for name in names.split()]


def powers(a, b):
    x = a * 1
    return [x**2, x**3, x**0.5, x**-0.5, x**1.5, x**b, x.sin(), x.cos(), x.tanh(), x.sigmoid()]


def activations(a, b):
    x = a * 1
    names = "leaky_relu hardtanh hardsigmoid hardswish elu softplus logsigmoid mish"
    return [getattr(F, name)(x) for name in names.split()]


def predicates(a, b):
    x = a * 1
    return [x == b, x != b, x < b, x <= b, x > b, x >= 1, x.isnan(), x.isinf(), x.isfinite()]


def selections(a, b):
    above = a > b
    return [flow.where(above, a, b), a.masked_fill(~above, 2), (above & (a > 0)) | (b < 0)]


@pytest.mark.parametrize(
    "group", [arithmetic, extremes, functions, powers, activations, predicates, selections]
)
def test_expressions_treat_special_values_as_the_formulas_do(group):
    """Each group is fused, so that a single kernel holds all its expressions."""
    a, b = (flow.tensor(x.copy(), device="cuda") for x in np.meshgrid(SPECIAL, SPECIAL))
    graph = graph_of(group)
    with switched_off("pointwise"):
        wanted = group(a, b)
    with switched_off("graphs"), declining("pointwise"):
        # Recording runs each op alone. The formulas do that without compiling a kernel for each.
        graph(a, b)
        got = graph(a, b)
    assert len(fused(graph)) == 1
    for index, (x, y) in enumerate(zip(got, wanted, strict=True)):
        assert x.dtype is y.dtype
        x, y = x.cpu().numpy(), y.cpu().numpy()
        np.testing.assert_allclose(x, y, rtol=2e-5, atol=1e-6, err_msg=f"result {index}")


@pytest.mark.parametrize(
    ("activation", "name", "dtype"),
    [
        (F.relu, "relu", np.float16),
        (F.gelu, "gelu", np.float32),
        (gelu_tanh, "gelu", BF16),
        (F.silu, "silu", np.float32),
        (flow.sigmoid, "sigmoid", np.float32),
        (flow.tanh, "tanh", np.float32),
    ],
)
def test_activations_and_their_gradients(activation, name, dtype):
    x = np.concatenate([SPECIAL, 3 * values(1029)]).astype(dtype)
    grad = np.roll(x, 2)
    both = lambda a, b: [activation(a), slope(activation)(a, b)]  # noqa: E731
    compare("pointwise", both, x, grad, ran=[name, f"{name}_backward"])


@pytest.mark.parametrize(
    "operands",
    [
        lambda x: (x, x),
        lambda x: (x, x[0, 0, 0]),
        lambda x: (x, x[0, :, :1, :1]),
        lambda x: (as_nhwc(x), x[0, :, :1, :1]),
        lambda x: (x.flatten()[1:-2], x.flatten()[3:]),
        lambda x: (x[:, ::2, 1:, 1:], x[:, 1::2, :-1, :-1]),
        lambda x: (x[:, :1], x[:1]),
        lambda x: (x, as_nhwc(x)),
        lambda x: (x[0, 0, 0, 0], x[1, 1, 1, 1]),
    ],
    ids=["dense", "bias", "channel", "nhwc", "unaligned", "gaps", "outer", "mixed", "0-d"],
)
def test_strides_and_alignments(operands):
    x = values(3, 8, 5, 16, dtype=BF16)
    compare("pointwise", lambda x: flow.sub(*operands(x)), x, ran=["sub"], rtol=0, atol=0)


def test_channels_last_is_kept():
    x = flow.tensor(values(3, 8, 5, 16, dtype=BF16), device="cuda")
    for result in (as_nhwc(x) - x[0, :, :1, :1], x - as_nhwc(x), as_nhwc(x).float()):
        assert arrays.is_channels_last(result._data)
    clone = as_nhwc(x).clone()
    assert arrays.is_channels_last(clone._data) and clone.tolist() == x.tolist()


def test_numbers_are_rounded_as_the_op_asks_and_compile_nothing():
    x = np.array([0.1, 0.3, 1000], np.float16)
    compare("pointwise", lambda x: [x * 1e-9 * 1e9, x == 0.1], x, rtol=0, atol=0)
    before = elementwise.generated.cache_info().misses
    compare("pointwise", lambda x: [x * 7, x == 0.3], np.tile(x, 5), rtol=0, atol=0)
    assert elementwise.generated.cache_info().misses == before


def test_other_dtypes_and_empty_tensors_keep_their_formulas():
    def function(x):
        return [x.double() + 1, x.long() * 3, x[:0] + 1]

    compare("pointwise", function, values(9), ran=())


@pytest.mark.parametrize(
    ("source", "target"), [("f4", BF16), ("f4", "f2"), (BF16, "f4"), ("?", "f4"), ("f4", "i8")]
)
def test_casts_are_exact(cuda, source, target):
    x = np.concatenate([SPECIAL[3:], 1e3 * values(1000)]).astype(source)
    got = copies.cast(cuda, cuda.asarray(x), np.dtype(target))
    assert got.dtype == target and got.get().tobytes() == x.astype(target).tobytes()


@pytest.mark.parametrize("shape", [(2, 40, 5, 7), (1, 16, 1, 33), (3, 3, 6, 6), (2, 0, 3, 3)])
def test_memory_orders_are_converted(cuda, shape):
    x = values(*shape, dtype=BF16)
    moved = copies.channels_last(cuda.asarray(x))
    back, wide = copies.dense(moved), copies.contiguous(moved, np.float32)
    assert arrays.is_channels_last(moved) and back.flags.c_contiguous and wide.flags.c_contiguous
    for each in (moved, back, wide):
        np.testing.assert_array_equal(each.get().astype("f4"), x.astype("f4"))


@pytest.mark.parametrize(
    ("target", "source"),
    [
        (lambda a: a[1:18, 3:23], lambda a, b: b[:20, 5:22].T),
        (lambda a: a[::-1, ::2], lambda a, b: b[:, 20:]),
        (lambda a: a[1:], lambda a, b: a[:-1]),
        (lambda a: a[2, 3, ...], lambda a, b: b[4, 5, ...]),
    ],
    ids=["transposed", "reversed", "overlapping", "0-d"],
)
def test_assignment_writes_the_target_alone(cuda, target, source):
    a = np.arange(1600).reshape(40, 40) * 2**33
    b = -a
    on_device = cuda.asarray(a), cuda.asarray(b)
    copies.assign(cuda, target(on_device[0]), source(*on_device))
    target(a)[...] = source(a, b)
    np.testing.assert_array_equal(on_device[0].get(), a)


@pytest.mark.parametrize("length", [1025, 1247, 1249, 1279, 1280])
def test_long_rows_that_packs_do_not_fit(cuda, length):
    x, wide = values(3, length, dtype=BF16), np.zeros((3, 1300), BF16)
    on_device = cuda.asarray(wide)
    copies.assign(cuda, on_device[:, 3 : 3 + length], cuda.asarray(x))
    wide[:, 3 : 3 + length] = x
    assert on_device.get().tobytes() == wide.tobytes()
    copies.assign(cuda, on_device[1, 1 : 1 + length], cuda.asarray(x[0]))
    wide[1, 1 : 1 + length] = x[0]
    assert on_device.get().tobytes() == wide.tobytes()
    odd = length | 1
    compare("pointwise", lambda x: x[:, 1 : 1 + odd] - x[:, 5:6], wide, ran=["sub"], rtol=0, atol=0)


def test_a_thread_takes_several_elements_of_padded_logits():
    shape, half = (16 * 1024, 50257), np.dtype(BF16)
    _, grid, block, _ = copies._plan(half, half, (shape, (100514, 2), 0), (shape, (100528, 2), 0))
    assert 7.9 < shape[0] * shape[1] / (grid * block) <= 8


def test_a_reshape_that_copies():
    x = values(2, 5, 3, 16, dtype=BF16)
    compare("pointwise", lambda x: x.transpose(1, 2).reshape(2, 3, 80), x, ran=["reshape"], atol=0)
    compare("pointwise", lambda x: [x.reshape(10, 48), x[:, :, 1].reshape(10, 16)], x, ran=())


@pytest.mark.mpi
@pytest.mark.parametrize("dim", [0, 1, 3])
def test_large_parts_are_joined(dim):
    x, placement = values(4, 16, 32, 32), flow.placement.all("cuda")

    def join(x):
        x = x.to_global(placement, flow.sbp.broadcast).to_global(sbp=flow.sbp.split(2))
        joined = flow.cat([x.narrow(dim, 1, 2), x.narrow(dim, 0, 0), as_nhwc(x), x], dim)
        assert arrays.is_channels_last(joined._data) or not copies._is_on()
        return joined

    compare("pointwise", join, x, ran=["cat"], rtol=0, atol=0)


def test_the_gradient_of_a_slice_is_placed_by_a_copy_kernel(monkeypatch):
    shapes, copy = [], copies._copy
    monkeypatch.setattr(copies, "_copy", lambda a, b: (shapes.append(a.shape), copy(a, b)))
    x = flow.zeros(2, 3, 8, device="cuda", requires_grad=True)
    grad = values(2, 2, 8)
    x[:, :-1].backward(flow.tensor(grad, device="cuda"))
    assert (2, 2, 8) in shapes
    np.testing.assert_array_equal(x.grad.cpu().numpy(), np.pad(grad, [(0, 0), (0, 1), (0, 0)]))


def test_structs_have_no_fields(cuda):
    """CuPy would have NumPy describe the fields on every launch."""
    number = arrays.scalar(1.5, np.float32)
    pointer = arrays.scalar(cuda.ones((), np.float64), np.float32)
    for argument in (arrays.struct(1, -2), number, pointer):
        assert (argument.shape, argument.itemsize, argument.dtype.fields) == ((1,), 16, None)
    assert np.frombuffer(number, np.float32)[2] == 1.5
    assert np.frombuffer(pointer, np.uint64)[0] == pointer.target.data.ptr
