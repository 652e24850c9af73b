"""The tuned convolutions against the plain formulas."""

import math
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import distrt as flow
from distrt._backends.cpu.tuned.convolution import depthwise, direct, winograd
from tests.backends.tuned import compared
from tests.layouts import B, S, everywhere, make

F = flow.nn.functional
PRIMITIVES = {"convolution", "transposed_convolution", "convolution_backward_weight"}

#: The method, the image's shape, the weight's, and the arguments.
CASES = {
    "pointwise": (direct, (2, 37, 5, 7), (83, 37, 1, 1), {}),
    "one pixel": (direct, (1, 1, 1, 1), (1, 1, 1, 1), {}),
    "many channels": (direct, (1, 1100, 2, 4), (530, 1100, 1, 1), {}),
    "many pixels": (direct, (3, 5, 23, 19), (18, 5, 1, 1), {}),
    "subsampling": (direct, (2, 20, 7, 8), (70, 20, 1, 1), {"stride": 2}),
    "padded pointwise": (direct, (2, 6, 4, 5), (7, 6, 1, 1), {"padding": (2, 1), "stride": (3, 1)}),
    "stem": (direct, (2, 3, 21, 18), (40, 3, 7, 7), {"stride": 2, "padding": 3}),
    "strided": (direct, (2, 48, 8, 9), (33, 48, 3, 3), {"stride": 2, "padding": 1}),
    "patches": (direct, (2, 3, 13, 14), (24, 3, 4, 4), {"stride": 4}),
    "stride beyond the image": (direct, (2, 4, 2, 3), (5, 4, 3, 2), {"stride": 5, "padding": 1}),
    "dilated": (direct, (1, 9, 11, 12), (17, 9, 3, 2), {"dilation": (2, 3), "stride": (2, 3)}),
    "uneven padding": (direct, (2, 5, 6, 7), (6, 5, 2, 4), {"padding": "same"}),
    "groups": (direct, (2, 42, 6, 5), (30, 7, 3, 3), {"groups": 6, "padding": 1}),
    "pointwise groups": (direct, (2, 36, 3, 5), (140, 18, 1, 1), {"groups": 2}),
    "multiplier": (direct, (2, 5, 6, 6), (10, 1, 3, 3), {"groups": 5}),
    "depthwise": (depthwise, (3, 37, 9, 7), (37, 1, 3, 3), {"groups": 37, "padding": 1}),
    "long depthwise": (depthwise, (2, 3, 60, 41), (3, 1, 2, 2), {"groups": 3}),
    "strided depthwise": (
        depthwise,
        (2, 16, 11, 12),
        (16, 1, 5, 2),
        {"groups": 16, "stride": (2, 3), "padding": 2, "dilation": (2, 1)},
    ),
    "3x3": (winograd, (2, 32, 7, 10), (48, 32, 3, 3), {"padding": 1}),
    "3x3 unpadded": (winograd, (3, 80, 10, 9), (192, 80, 3, 3), {}),
    "3x3 overpadded": (winograd, (2, 16, 5, 4), (32, 16, 3, 3), {"padding": (3, 7)}),
    "3x3 with many tiles": (winograd, (3, 80, 30, 33), (96, 80, 3, 3), {"padding": 1}),
    "3x3 with many of both": (winograd, (2, 144, 25, 26), (272, 144, 3, 3), {"padding": 1}),
}


@pytest.fixture(autouse=True)
def tolerance_of_a_long_sum(monkeypatch):
    """A sum's error depends on the size of its terms, for which the typical result stands."""

    def assert_close(op, actual, expected):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), op
        rounding = {"float16": 2.0**-10, "bfloat16": 2.0**-7}.get(actual.dtype.name, 0)
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        sizes = expected[np.isfinite(expected) & (expected != 0)]
        scale = math.sqrt(np.square(sizes).sum() / max(sizes.size, 1))
        np.testing.assert_allclose(actual, expected, rounding, 2e-5 * scale, err_msg=str(op))

    monkeypatch.setattr("tests.backends.tuned._assert_close", assert_close)


def values(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def leaf(array, dtype=flow.float32):
    return flow.tensor(array).to(dtype).requires_grad_()


def convolve(image, weight, arguments, dtype=flow.float32, spoil=lambda grad: grad):
    operands = (leaf(array, dtype) for array in (image, weight, values(len(weight))))
    out = F.conv2d(*operands, **arguments)
    out.backward(flow.tensor(spoil(values(*out.shape, seed=9))).to(dtype))


@pytest.mark.parametrize("case", CASES)
def test_all_three_passes(case):
    method, image, weight, arguments = CASES[case]
    with (
        compared() as names,
        mock.patch.object(method, "weight", wraps=method.weight) as chosen,
        mock.patch.object(direct, "image", wraps=direct.image) as fallback,
    ):
        convolve(values(*image), values(*weight), arguments)
    assert names >= PRIMITIVES
    assert chosen.called
    assert fallback.called == (method is direct)


@pytest.mark.parametrize("dtype", [flow.bfloat16, flow.float16], ids=str)
@pytest.mark.parametrize("case", ["pointwise", "strided", "depthwise", "3x3"])
def test_half_precision(case, dtype):
    _, image, weight, arguments = CASES[case]
    with compared() as names:
        convolve(values(*image), values(*weight), arguments, dtype)
    assert names >= PRIMITIVES


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("case", ["pointwise", "subsampling", "groups", "depthwise", "3x3"])
def test_a_non_finite_value_reaches_only_its_own_sums(case, value):
    _, image, weight, arguments = CASES[case]

    def spoil(array):
        array[0, 0, 0, 0], array[-1, -1, -1, 2] = value, -value
        return array

    with compared() as names:
        convolve(spoil(values(*image)), values(*weight), arguments, spoil=spoil)
    assert names >= PRIMITIVES


def test_values_that_would_overflow_in_a_transform():
    image, weight = np.zeros((2, 32, 8, 8), np.float32), values(32, 32, 3, 3) * 1e-3
    image[0, 0, 3:5, 3:5] = 3e38
    with compared(), mock.patch.object(direct, "feature_map", wraps=direct.feature_map) as fallback:
        assert F.conv2d(flow.tensor(image), flow.tensor(weight)).isfinite().all()
    assert fallback.called


def test_threads_may_convolve_at_once():
    weight = flow.tensor(values(64, 64, 3, 3))
    images = [flow.tensor(values(2, 64, 20, 20, seed=seed)) for seed in range(4)]

    def results(image):
        return [F.conv2d(image, weight, stride=stride).numpy() for stride in (1, 2) * 5]

    with ThreadPoolExecutor(len(images)) as pool:
        for image, together in zip(images, list(pool.map(results, images)), strict=True):
            for pair in zip(together, results(image), strict=True):
                np.testing.assert_array_equal(*pair)


@pytest.mark.parametrize(
    ("weight", "arguments"),
    [
        ((32, 48, 3, 3), {"padding": 1}),
        ((32, 5, 2, 3), {"stride": 3, "output_padding": (2, 1), "groups": 2}),
        ((32, 7, 3, 3), {"dilation": 3, "output_padding": 2, "padding": 4}),
        ((32, 1, 1, 4), {"stride": 2, "groups": 32}),
    ],
)
def test_transposed_convolution_with_a_bias(weight, arguments):
    bias = values(weight[1] * arguments.get("groups", 1))
    with compared() as names:
        operands = map(leaf, (values(2, 32, 6, 7), values(*weight), bias))
        out = F.conv_transpose2d(*operands, **arguments)
        out.backward(flow.tensor(values(*out.shape, seed=9)))
    assert names >= PRIMITIVES


def test_random_geometries():
    rng = np.random.default_rng(5)
    for _ in range(40):
        kernel, stride, dilation = rng.integers(1, 4, (3, 2))
        groups, features = map(int, rng.choice([1, 1, 2, 3, 15], 2))
        channels = int(rng.choice([1, 2, 17]))
        size = (kernel - 1) * dilation + rng.integers(1, 8, 2)
        arguments = {"stride": stride.tolist(), "dilation": dilation.tolist(), "groups": groups}
        arguments["padding"] = rng.integers(0, 4, 2).tolist()
        image = values(2, groups * channels, *size)
        with compared() as names:
            convolve(image, values(groups * features, channels, *kernel), arguments)
        assert names >= PRIMITIVES


@pytest.mark.parametrize("case", ["pointwise", "stem", "depthwise", "3x3"])
def test_images_come_out_channels_last_and_a_weight_in_its_own_order(case):
    _, image, weight, arguments = CASES[case]
    x, w = leaf(values(*image)), leaf(values(*weight))
    with compared():
        out = F.conv2d(x, w, **arguments)
        (grad,) = flow.autograd.grad(out.sum(), [w])
    assert out._data.transpose(0, 2, 3, 1).flags.c_contiguous
    assert grad._data.flags.c_contiguous


def test_integers_float64_and_empty_batches_keep_the_formula():
    with compared() as names:
        for batch, dtype in ((1, flow.int64), (1, flow.float64), (0, flow.float32)):
            out = F.conv2d(flow.ones(batch, 32, 6, 6).to(dtype), flow.ones(32, 32, 3, 3).to(dtype))
            assert out.flatten().tolist() == [288] * (batch * 32 * 16)
    assert not names & PRIMITIVES


@pytest.mark.mpi
@pytest.mark.parametrize(("image_sbp", "weight_sbp"), [(S(0), B), (B, S(0)), (S(1), S(1))], ids=str)
@pytest.mark.parametrize("weight_shape", [(96, 96, 3, 3), (96, 8, 3, 3), (96, 1, 3, 3)], ids=str)
def test_shards(weight_shape, image_sbp, weight_sbp):
    placement = everywhere()
    image = make(values(5, 96, 6, 7), image_sbp, placement).requires_grad_()
    weight = make(values(*weight_shape), weight_sbp, placement).requires_grad_()
    with compared() as names:
        out = F.conv2d(image, weight, padding=1, groups=96 // weight_shape[1])
        out.backward(make(values(*out.shape, seed=9), S(0), placement))
    assert names >= PRIMITIVES
