"""Elementwise ops where they are delicate: special values, kinks, promotion and bad input."""

import itertools
import math
import operator

import ml_dtypes
import numpy as np
import pytest
import torch

import distrt as flow
from tests.layouts import WORLD, B, P, S, make, placements, transfers
from tests.ops.compare import assert_matches, reference, run, torch_tensor, value_of
from tests.ops.row import Row

F = flow.nn.functional

KINKS = [-6, -3, -2.5, -1, -0.5, -0.0, 0, 0.1, 0.5, 1, 1.5, 2, 3, 6]
EXTREMES = [-np.inf, -1e30, -100, -1e-20, 1e-20, 30, 100, 1e30, np.inf, np.nan]
HOST_DTYPES = [
    *(np.bool_, np.uint8, np.int8, np.int32, np.int64),
    *(np.float16, ml_dtypes.bfloat16, np.float32, np.float64),
]

UNARY = """
    abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor frac log
    log10 log1p log2 logit nan_to_num neg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt
    square tan tanh trunc
"""
ACTIVATIONS = """
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu6 selu
    silu softplus softshrink softsign tanhshrink
"""
BINARY = """
    add atan2 clamp_max clamp_min copysign div fmod hypot logaddexp maximum minimum mul pow
    remainder sub xlogy
"""


def calling(name):
    find = operator.attrgetter(f"nn.functional.{name}" if name in ACTIVATIONS.split() else name)
    return lambda m, *inputs: find(m)(*inputs)


def pairs(values, dtype=np.float32):
    return [column.astype(dtype) for column in np.array(list(itertools.product(values, values))).T]


def assert_same_values(function, *arrays, rtol):
    """Element by element, so that a large result does not excuse a small one."""
    found = value_of(function(flow, *map(flow.tensor, arrays)))
    expected = value_of(function(torch, *map(torch_tensor, arrays)))
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found.array, expected.array, rtol=rtol, atol=1e-37)


@pytest.mark.parametrize("name", (UNARY + ACTIVATIONS).split())
def test_unary_at_special_values(name):
    assert_same_values(calling(name), np.array(KINKS + EXTREMES), rtol=1e-6)
    row, arrays = Row(name, calling(name)), [np.array(KINKS, np.float32)]
    assert_matches(run(row, arrays), reference(row, arrays), 1e-5, name)


@pytest.mark.parametrize("name", BINARY.split())
def test_binary_at_special_values(name):
    assert_same_values(calling(name), *pairs(KINKS + EXTREMES, np.float64), rtol=1e-12)
    row, arrays = Row(name, calling(name)), pairs(KINKS)
    assert_matches(run(row, arrays), reference(row, arrays), 1e-5, name)


@pytest.mark.parametrize("mode", ["floor", "trunc"])
@pytest.mark.parametrize("dtype", [np.float64, np.int8])
def test_rounded_division(mode, dtype):
    values = KINKS + EXTREMES if dtype is np.float64 else [-127, -7, -2, -1, 1, 2, 3, 127]
    assert_same_values(
        lambda m, a, b: m.div(a, b, rounding_mode=mode), *pairs(values, dtype), rtol=1e-15
    )


@pytest.mark.parametrize("number", [-2, -1, -0.5, 0, 0.5, 1, 2, 3])
def test_powers_with_a_number(number):
    row = Row("pow", lambda m, x, y: (x**number, number**y))
    arrays = [np.array(KINKS, np.float32)] * 2
    assert_matches(run(row, arrays), reference(row, arrays), 1e-5, number)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 4e-7), (np.float64, 2e-13)])
def test_error_functions_keep_their_digits_in_the_tails(dtype, rtol):
    assert_same_values(calling("erfc"), np.linspace(-6, 9, 301, dtype=dtype), rtol=rtol)
    small = np.geomspace(np.finfo(dtype).eps, 0.9, 100, dtype=dtype)
    x = np.concatenate([small, small - 1])
    roots = flow.erfinv(flow.tensor(x)).tolist()
    for value, root in zip(x.tolist(), roots, strict=True):
        near_zero = abs(value) < 0.5
        miss = math.erf(root) - value if near_zero else math.erfc(abs(root)) - (1 - abs(value))
        slope = 2 / math.sqrt(math.pi) * math.exp(-root * root)
        assert abs(miss / slope) <= rtol * abs(root)


def outcome(function, *operands):
    try:
        return value_of(function(*operands))
    except RuntimeError:
        return None


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "and_"])
def test_promotion(name):
    function = getattr(operator, name)
    vectors = [np.array([1, 3, 7]).astype(dtype) for dtype in HOST_DTYPES]
    scalars = [np.array(3).astype(dtype) for dtype in HOST_DTYPES]
    numbers = [True, 3, 256, 1000, -1, 2.5, np.int64(3), np.float64(2.5)]
    for a, b in itertools.product([*vectors, scalars[2], scalars[5]], vectors + scalars + numbers):
        is_array = isinstance(b, np.ndarray)
        ours = (flow.tensor(a), flow.tensor(b) if is_array else b)
        theirs = (torch_tensor(a), torch_tensor(b) if is_array else b)
        found, expected = outcome(function, *ours), outcome(function, *theirs)
        assert (found is None) == (expected is None), (a, b)
        if expected is not None:
            assert_matches({name: found}, {name: expected}, 1e-6, (a, b))
        assert str(flow.result_type(*ours))[7:] == str(torch.result_type(*theirs))[6:]


def test_half_precision_is_compared_with_a_rounded_number_and_scaled_by_an_exact_one():
    x = flow.tensor([0.1], dtype=flow.float16)
    assert (x == 0.1).item()
    assert (x * 65536).item() == (x * flow.tensor(65536.0)).item() == 6552
    assert (x * 65536 / flow.tensor(65536.0)).item() == x.item()


def test_a_factor_that_is_a_tensor_gets_its_gradient():
    x, a, b = flow.ones(2), flow.tensor([2.0, 6.0]), flow.tensor([1.0, 2.0])
    factor = flow.tensor(3.0, requires_grad=True)
    results = [x.add(a, alpha=factor), x.sub(a, alpha=factor)]
    results += [x.addcmul(a, b, value=factor), x.addcdiv(a, b, value=factor)]
    assert [flow.autograd.grad(y.sum(), factor)[0].item() for y in results] == [8, -8, 14, 5]


def test_operators_leave_foreign_types_alone():
    class Foreign:
        def __radd__(self, other):
            return "reflected"

    x = flow.ones(2)
    assert operator.eq(x, None) is False
    assert operator.ne(x, "text") is True
    assert x + Foreign() == "reflected"
    assert {x: 1, flow.ones(2): 2}[x] == 1
    with pytest.raises(TypeError, match="unsupported operand"):
        x -= [1, 2]


FLOATS, INTEGERS, MASK = np.ones(3, np.float32), np.arange(3), np.arange(3) > 0


@pytest.mark.parametrize(
    ("values", "call", "error", "message"),
    [
        (FLOATS, lambda x: x + flow.ones(2), RuntimeError, r"add: the shapes \(3,\) and \(2,\)"),
        (FLOATS, lambda x: x * FLOATS, TypeError, "mul: .* flow.tensor"),
        (FLOATS, lambda x: FLOATS * x, TypeError, "mul: .* flow.tensor"),
        (FLOATS, lambda x: x.sub(None), TypeError, "sub: .* not None"),
        (FLOATS, lambda x: ~x, TypeError, "~ takes"),
        (FLOATS, lambda x: x.clamp(), RuntimeError, "min and max"),
        (FLOATS, lambda x: x.div(2, rounding_mode="up"), RuntimeError, "not 'up'"),
        (FLOATS, lambda x: x.masked_fill(x, 0), RuntimeError, "masked_fill: .* bool tensor"),
        (FLOATS, lambda x: x.masked_fill(x > 0, x), RuntimeError, "0-d"),
        (FLOATS, lambda x: x.half().masked_fill(x > 0, -1e9), RuntimeError, "overflow"),
        (FLOATS, lambda x: flow.where(x > 0, x), TypeError, "where"),
        (FLOATS, lambda x: x.lerp(x.double(), 0.5), RuntimeError, "one dtype"),
        (FLOATS, lambda x: x.allclose(x.double()), RuntimeError, "dtypes"),
        (FLOATS, lambda x: x.isclose(x, rtol=-1), RuntimeError, "negative"),
        (FLOATS, lambda x: F.gelu(x, approximate="fast"), RuntimeError, "not 'fast'"),
        (FLOATS, lambda x: F.hardtanh(x, 2, 1), ValueError, "min_val"),
        (FLOATS, lambda x: F.celu(x, 0), RuntimeError, "alpha"),
        (FLOATS, lambda x: F.softshrink(x, -1), RuntimeError, "lambd"),
        (FLOATS, lambda x: F.leaky_relu(x, x), TypeError, "expected a number"),
        (FLOATS, lambda x: F.prelu(x, x), RuntimeError, "one weight"),
        (FLOATS, F.glu, RuntimeError, "even size"),
        (INTEGERS, lambda x: x**-1, RuntimeError, "negative integer"),
        (INTEGERS, lambda x: x.add(x, alpha=0.5), RuntimeError, "alpha"),
        (INTEGERS, lambda x: x.div_(2), RuntimeError, "can't be cast"),
        (INTEGERS, lambda x: x.char().clamp(max=1000), RuntimeError, "overflow"),
        (INTEGERS, lambda x: x.addcdiv(x, x), RuntimeError, "cannot be divided"),
        (INTEGERS, F.silu, RuntimeError, "silu is not defined for distrt.int64"),
        (MASK, lambda x: 1 - x, RuntimeError, "Invert a mask"),
        (MASK, lambda x: -x, RuntimeError, "neg is not defined"),
    ],
)
def test_bad_input(values, call, error, message):
    x = flow.tensor(values)
    with pytest.raises(error, match=message):
        call(x)
    assert x.tolist() == values.tolist()


@pytest.mark.mpi
@pytest.mark.parametrize("divide", [operator.floordiv, operator.imod, flow.fmod])
def test_integer_division_by_zero_raises_on_every_rank(divide):
    for placement in placements():
        for sbp in (B, P, S(0)):
            layout = (sbp,) * placement.ranks.ndim
            x = make([7, 8, 9], layout, placement)
            for divisor in (make([1, 2, 0], layout, placement), 0):
                with pytest.raises(RuntimeError, match="ZeroDivisionError"):
                    divide(x, divisor)
            assert (x // make([1, 2, -2], layout, placement)).tolist() == [7, 4, -5]


@pytest.mark.mpi
def test_linear_ops_keep_partial_sums_and_others_keep_splits():
    partial, split, whole = (make([3.0, -4.0, 5.0], sbp) for sbp in (P, S(0), B))
    with transfers() as moved:
        sums = [partial + partial, partial - partial, -partial, partial * whole, partial / 2]
        pieces = [split + whole, split.exp(), split > 0, F.gelu(split), split.where(whole > 0, 1)]
    assert not moved
    assert {result.sbp for result in sums} == {(P,)}
    assert {result.sbp for result in pieces} == {(S(0),)}


@pytest.mark.mpi
def test_nonlinear_ops_see_the_sum_and_not_the_addends():
    x = make([3.0, -4.0], P)
    assert (x + 10).tolist() == [13, 6]
    assert x.abs().tolist() == [3, 4]
    assert x.square().tolist() == [9, 16]
    assert (x / 0).tolist() == (x / make([0.0, 0.0], B)).tolist() == [np.inf, -np.inf]
    assert (make([7, 9], P) // 2).tolist() == [3, 4]


@pytest.mark.mpi
def test_clamping_a_sum_in_place_reaches_every_reference():
    total = other = make([1.0, 2.0, 3.0, 4.0], S(0)).sum()
    total.clamp_(max=5)
    assert total.item() == other.item() == 5


@pytest.mark.mpi
def test_equal_and_allclose_see_a_difference_in_one_shard():
    values = np.arange(WORLD, dtype=np.float32)
    x, y = make(values, S(0)), make(values + (values == WORLD - 1), S(0))
    assert flow.equal(x, make(values, P)) is True
    assert flow.equal(x, y) is False
    assert flow.allclose(x, y) is False
    assert flow.allclose(x, y, atol=1) is True
