"""Window arithmetic against PyTorch, promised layouts and transfers, and bad input."""

import random

import numpy as np
import pytest
import torch

import distrt as flow
from distrt.nn import functional as F
from tests.layouts import WORLD, B, P, S, make, placements, transfers


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def random_call(name, rng):
    """The operands' shapes and the keywords for one call, which may be invalid."""

    def pair(low, high):
        return rng.randint(low, high), rng.randint(low, high)

    def flag():
        return rng.random() < 0.5

    shapes = [(2, 4, *pair(1, 9))]
    if name == "grid_sample":
        modes = ["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"], [False, True]
        keywords = zip(["mode", "padding_mode", "align_corners"], modes, strict=True)
        return [*shapes, (2, *pair(1, 4), 2)], {key: rng.choice(among) for key, among in keywords}
    sliding = {"stride": pair(1, 3), "padding": pair(0, 2)}
    if name.startswith("conv"):
        groups = rng.choice([1, 2, 4])
        shapes.append((4, 4 // groups, *pair(1, 4)))
        options = {**sliding, "dilation": pair(1, 3), "groups": groups}
        if name == "conv_transpose2d":
            options["output_padding"] = rng.randint(0, 1), rng.randint(0, 2)
        elif flag():
            options |= {"stride": 1, "padding": "same"}
    elif name == "interpolate":
        options = {"mode": rng.choice(["nearest", "nearest-exact", "area", "bilinear", "bicubic"])}
        if options["mode"].startswith("bi"):
            options |= {"align_corners": flag(), "antialias": flag()}
        if flag():
            options["size"] = pair(1, 15)
        else:
            options["scale_factor"] = rng.choice([0.3, 0.5, 0.75, 1.5, 2.0, 2.6, 3.0])
            options["recompute_scale_factor"] = flag()
    elif name.startswith("adaptive"):
        options = {"output_size": pair(1, 10)}
    else:
        options = {**sliding, "padding": pair(0, 1), "kernel_size": pair(1, 4), "ceil_mode": flag()}
        if name == "avg_pool2d":
            options |= {
                "count_include_pad": flag(),
                "divisor_override": rng.choice([None, None, 5]),
            }
        else:
            options["dilation"] = pair(1, 2)
    return shapes, options


def outcome(m, name, shapes, options):
    inputs = [m.tensor(normal(*shape), requires_grad=True) for shape in shapes]
    try:
        out = getattr(m.nn.functional, name)(*inputs, **options)
    except RuntimeError:
        return None
    # PyTorch gives an empty result for some sizes, and -inf for a window of nothing but padding.
    if not out.numel() or out.isinf().any():
        return None
    # PyTorch's antialiasing repeats the first row in a result that has only one column.
    if options.get("antialias") and out.shape[-1] == 1:
        return None
    out.backward(m.tensor(normal(*out.shape)))
    return [out.detach().numpy(), *(each.grad.numpy() for each in inputs)]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "name",
    [
        *("conv2d", "conv_transpose2d", "max_pool2d", "avg_pool2d", "interpolate"),
        *("adaptive_max_pool2d", "adaptive_avg_pool2d", "grid_sample"),
    ],
)
def test_random_geometry_matches_pytorch(name):
    rng, valid = random.Random(name), 0
    for _ in range(150):
        call = random_call(name, rng)
        found, expected = outcome(flow, name, *call), outcome(torch, name, *call)
        assert (found is None) == (expected is None), call
        for got, want in zip(found or (), expected or (), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, err_msg=str(call))
        valid += found is not None
    assert valid > 30


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("function", "weight", "groups", "sbps", "expected"),
    [
        (F.conv2d, (12, 12), 1, (S(0), B, B), S(0)),
        (F.conv2d, (12, 12), 1, (B, S(0), S(0)), S(1)),
        (F.conv2d, (12, 12), 1, (S(1), S(1), B), P),
        (F.conv2d, (12, 1), 12, (S(1), S(0), S(0)), S(1)),
        (F.conv2d, (24, 1), 12, (S(1), S(0), S(0)), S(1)),
        (F.conv_transpose2d, (12, 12), 1, (S(0), B, B), S(0)),
        (F.conv_transpose2d, (12, 12), 1, (B, S(1), S(0)), S(1)),
        (F.conv_transpose2d, (12, 12), 1, (S(1), S(0), B), P),
        (F.conv_transpose2d, (12, 2), 12, (S(1), S(0), S(0)), S(1)),
    ],
)
def test_convolution_moves_nothing_that_fits(function, weight, groups, sbps, expected):
    channels = weight[0] if function is F.conv2d else weight[1] * groups
    arrays = normal(3, 12, 4, 4), normal(*weight, 3, 3), normal(channels)
    with transfers() as moved:
        out = function(*map(make, arrays, sbps), groups=groups)
    assert (out.sbp, moved) == ((expected,), [])
    want = getattr(torch, function.__name__)(*map(torch.tensor, arrays), groups=groups)
    np.testing.assert_allclose(out.numpy(), want.numpy(), atol=1e-4)


@pytest.mark.mpi
@pytest.mark.parametrize("sbp", [S(0), S(1)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool2d(x, 3, 2, 1),
        lambda x: F.adaptive_avg_pool2d(x, 1),
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda x: F.group_norm(x, 12),
        lambda x: F.instance_norm(x),
        lambda x: F.grid_sample(x, make(normal(3, 2, 2, 2), B)),
        lambda x: F.fold(x.flatten(2), (4, 4), 1),
        lambda x: F.max_pool3d(x.unflatten(2, (2, 2)), 2),
    ],
)
def test_batch_and_channel_splits_stay(function, sbp):
    x = make(normal(3, 12, 4, 4), sbp, requires_grad=True)
    with transfers() as moved:
        out = function(x)
        out.backward(out.detach())
    assert (out.sbp, moved) == ((sbp,), [])


@pytest.mark.mpi
@pytest.mark.parametrize(("sbp", "of_channels", "count"), [(S(0), B, 2), (S(1), S(0), 0)])
def test_batch_norm_moves_one_small_tensor_each_way(sbp, of_channels, count):
    x = make(normal(3, 4, 16, 16), sbp, requires_grad=True)
    running = [make(np.ones(4, np.float32), of_channels) for _ in range(2)]
    affine = [make(normal(4), of_channels, requires_grad=True) for _ in range(2)]
    with transfers() as moved:
        out = F.batch_norm(x, *running, *affine, training=True)
        out.backward(out.detach())
    assert out.sbp == (sbp,)
    assert [each.sbp for each in running] == [(of_channels,)] * 2
    assert len(moved) == (count if WORLD > 1 else 0)
    assert all(each.nbytes <= 4 * 3 * 8 * WORLD for each in moved)


@pytest.mark.mpi
@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e5), (np.float64, 1e11)])
def test_batch_variance_survives_a_large_mean(dtype, offset):
    values = normal(3, 2, 50, dtype=dtype) + dtype(offset)
    expected = (values.astype(np.float64) - offset).var(axis=(0, 2), ddof=1)
    for placement in placements():
        axes = placement.ranks.ndim
        for sbp in [(B,) * axes, (S(0),) * axes, (S(0), S(2))[-axes:]]:
            mean, variance = (make(np.zeros(2, dtype), (B,) * axes, placement) for _ in range(2))
            F.batch_norm(make(values, sbp, placement), mean, variance, training=True, momentum=1)
            np.testing.assert_allclose(variance.numpy(), expected, rtol=1e-5)


def test_grid_sample_reads_nothing_outside_the_image():
    image, grid = flow.tensor([[[[np.inf, 1.0]]]]), flow.tensor([[[[-9.0, 0.0], [1e30, -1e30]]]])
    for mode in "bilinear", "nearest", "bicubic":
        assert F.grid_sample(image, grid, mode).tolist() == [[[[0.0, 0.0]]]]


@pytest.mark.parametrize("name", ["batch_norm", "max_pool2d", "group_norm"])
def test_a_result_may_be_written_before_backward(name):
    arguments = {"batch_norm": (None, None, None, None, True)}.get(name, (2,))
    grads = []
    for m in (flow, torch):
        x = m.tensor(normal(3, 2, 4, 4), requires_grad=True)
        getattr(m.nn.functional, name)(x, *arguments).relu_().sum().backward()
        grads.append(x.grad.numpy())
    np.testing.assert_allclose(*grads, atol=1e-5)


def test_evaluation_keeps_the_statistics_that_it_used():
    x, mean, variance = flow.tensor([[1.0], [9.0]], requires_grad=True), flow.zeros(1), flow.ones(1)
    out = F.batch_norm(x, mean, variance, eps=0)
    F.batch_norm(x, mean, variance, training=True)
    out.sum().backward()
    assert x.grad.tolist() == [[1.0], [1.0]]


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, t: F.conv2d(x, t(2, 3, 1, 1)), RuntimeError, "conv2d.*takes 3 channels"),
        (lambda x, t: F.conv2d(x, t(2, 4, 6, 1)), RuntimeError, r"spans \(6, 1\)"),
        (lambda x, t: F.conv2d(x, t(2, 4, 1, 1), t(3)), RuntimeError, r"bias.*\(2,\)"),
        (lambda x, t: F.conv2d(x, t(3, 2, 1, 1), groups=2), RuntimeError, "groups"),
        (lambda x, t: F.conv2d(x, t(2, 4, 1, 1), stride=0), RuntimeError, "stride"),
        (lambda x, t: F.conv2d(x, t(2, 4, 1, 1), stride=1.5), TypeError, "stride"),
        (lambda x, t: F.conv2d(x, t(2, 4, 1, 1), None, 2, "same"), RuntimeError, "stride of 1"),
        (lambda x, t: F.conv2d(x.double(), t(2, 4, 1, 1)), RuntimeError, "one dtype"),
        (lambda x, t: F.conv1d(x, t(2, 4, 1)), RuntimeError, "conv1d.*3 dimensions"),
        (lambda x, t: F.conv_transpose2d(x, t(4, 1, 1, 1), None, 1, 0, 1), RuntimeError, "output_"),
        (lambda x, t: F.max_pool2d(x, 2, padding=2), RuntimeError, "half"),
        (lambda x, t: F.max_pool2d(x, 2, 1, 1, 6), RuntimeError, "nothing but padding"),
        (lambda x, t: F.avg_pool2d(x, 2, divisor_override=0), RuntimeError, "divisor"),
        (lambda x, t: F.adaptive_avg_pool2d(x, (1, 1, 1)), RuntimeError, "output_size"),
        (lambda x, t: F.interpolate(x), ValueError, "exactly one"),
        (lambda x, t: F.interpolate(x, (1, 2, 3)), ValueError, "one value for each"),
        (lambda x, t: F.interpolate(x, 2, align_corners=True), ValueError, "align_corners"),
        (lambda x, t: F.interpolate(x, 2, mode="linear"), NotImplementedError, "linear"),
        (lambda x, t: F.interpolate(x, 2, antialias=True), ValueError, "antialias"),
        (lambda x, t: F.interpolate(x, 2, mode="lanczos"), ValueError, "needs antialias"),
        (lambda x, t: F.grid_sample(x, t(2, 1, 1, 2)), RuntimeError, r"but are.*\(2, 1, 1, 2\)"),
        (lambda x, t: F.grid_sample(x, t(3, 1, 1, 2), "linear"), ValueError, "bilinear, nearest"),
        (lambda x, t: F.grid_sample(x, t(3, 1, 1, 2).double()), RuntimeError, "grid is"),
        (lambda x, t: F.affine_grid(t(3, 2, 2), x.shape), ValueError, r"\(N, 2, 3\)"),
        (lambda x, t: F.fold(t(3, 8, 5), 3, 2), RuntimeError, r"\(C \* 4, 4\)"),
        (lambda x, t: F.batch_norm(x, None, None), RuntimeError, "evaluation mode"),
        (lambda x, t: F.batch_norm(x, t(4), None, training=True), ValueError, "both"),
        (lambda x, t: F.batch_norm(x, t(3), t(4)), RuntimeError, "running_mean.*4 channels"),
        (lambda x, t: F.batch_norm(x, flow.ones(4), t(4)), RuntimeError, "local and global"),
        (lambda x, t: F.batch_norm(t(1, 4), t(4), t(4), training=True), ValueError, "more than 1"),
        (lambda x, t: F.batch_norm(x, t(4), t(4), None, None, True, None), TypeError, "momentum"),
        (lambda x, t: F.group_norm(x, 3), RuntimeError, "num_groups is 3"),
        (lambda x, t: F.instance_norm(t(3, 4, 1)), ValueError, "more than 1"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(make(normal(3, 4, 5, 5), S(0)), lambda *shape: make(normal(*shape), B))
