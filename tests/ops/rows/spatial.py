import ml_dtypes
import numpy as np

from tests.ops.row import Row, floats, ints, positive

NAN, INF = float("nan"), float("inf")
AWKWARD = np.float32(
    [[[NAN, 1, NAN, 2, -INF, -INF], [3, 3, 0, 2, -INF, -INF], [3, 1, 2, 2, INF, 0]]]
)


def row(name, function, *inputs, **options):
    """A row whose function gets `nn.functional`."""
    return Row(name, lambda m, *tensors: function(m.nn.functional, *tensors), *inputs, **options)


def convolution(name, function, x, weight, channels):
    inputs = floats(*x), floats(*weight), floats(channels)
    return row(name, function, *inputs, autocast="low")


def tracked(norm, x, mean, variance, *arguments):
    mean, variance = mean.clone(), variance.clone()
    return norm(x, mean, variance, *arguments), mean, variance


CONVOLUTIONS = [
    convolution(
        "conv2d",
        lambda f, x, w, b: (f.conv2d(x, w, b, 1, 1), f.conv2d(x, w, None, (2, 3), (0, 4), (2, 1))),
        *((3, 5, 5, 4), (2, 5, 3, 2), 2),
    ),
    convolution(
        "conv2d:pointwise",
        lambda f, x, w, b: (f.conv2d(x, w, b), f.conv2d(x.transpose(2, 3), w, b, 2)),
        *((1, 2, 3, 4), (3, 2, 1, 1), 3),
    ),
    convolution(
        "conv2d:unbatched",
        lambda f, x, w, b: (f.conv2d(x, w, b, padding="same"), f.conv2d(x, w, padding="valid")),
        *((1, 4, 5), (3, 1, 3, 3), 3),
    ),
    convolution(
        "conv2d:groups",
        lambda f, x, w, b: f.conv2d(x, w, b, groups=2),
        *((2, 6, 3, 3), (6, 3, 2, 2), 6),
    ),
    convolution(
        "conv2d:depthwise",
        lambda f, x, w, b: f.conv2d(x, w, b, padding=1, groups=3),
        *((2, 3, 3, 4), (3, 1, 3, 3), 3),
    ),
    convolution(
        "conv2d:multiplier",
        lambda f, x, w, b: f.conv2d(x, w, b, groups=4),
        *((1, 4, 3, 3), (8, 1, 2, 2), 8),
    ),
    convolution("conv2d:empty", lambda f, *args: f.conv2d(*args), (0, 2, 3, 3), (3, 2, 2, 2), 3),
    convolution(
        "conv1d",
        lambda f, x, w, b: (f.conv1d(x, w, b, 2, 1), f.conv1d(x[0], w, b, dilation=2)),
        *((3, 2, 7), (5, 2, 3), 5),
    ),
    row("conv1d:int", lambda f, x, w: f.conv1d(x, w), ints(3, 2, 5), ints(3, 2, 2)),
    convolution(
        "conv_transpose2d",
        lambda f, x, w, b: (
            f.conv_transpose2d(x, w, b, 2, 1, (1, 0)),
            f.conv_transpose2d(x[0], w, b, (1, 2), 0, (2, 1), 1, 3),
        ),
        *((3, 5, 2, 3), (5, 2, 3, 2), 2),
    ),
    convolution(
        "conv_transpose1d",
        lambda f, x, w, b: f.conv_transpose1d(x, w, b, 3, groups=2),
        *((3, 4, 3), (4, 3, 2), 6),
    ),
    convolution(
        "conv3d",
        lambda f, x, w, b: (f.conv3d(x, w, b, (1, 2, 1), 1), f.conv3d(x[0], w, dilation=(2, 1, 1))),
        *((3, 2, 3, 4, 3), (3, 2, 2, 3, 1), 3),
    ),
    convolution(
        "conv3d:groups",
        lambda f, x, w, b: f.conv3d(x, w, b, 2, groups=2),
        *((2, 4, 2, 2, 4), (6, 2, 2, 2, 2), 6),
    ),
    convolution(
        "conv3d:patches",
        lambda f, x, w, b: (f.conv3d(x, w, b, (2, 3, 2)), f.conv3d(x[0, :, :2, :, :2], w)),
        *((3, 2, 4, 3, 6), (5, 2, 2, 3, 2), 5),
    ),
    convolution(
        "conv_transpose3d",
        lambda f, x, w, b: f.conv_transpose3d(x, w, b, 2, (0, 1, 0), (1, 0, 1)),
        *((3, 3, 2, 2, 3), (3, 2, 2, 3, 1), 2),
    ),
]

POOLS = [
    row(
        "max_pool3d",
        lambda f, x: (
            f.max_pool3d(x, 2, (1, 2, 1), 1),
            *f.max_pool3d_with_indices(x[0], 2, ceil_mode=True),
            *f.adaptive_max_pool3d_with_indices(x, (2, None, 1)),
        ),
        floats(3, 2, 3, 4, 3),
        covers=[
            f"{kind}max_pool3d{ending}"
            for kind in ("", "adaptive_")
            for ending in ("", "_with_indices")
        ],
    ),
    row(
        "max_pool2d_with_indices",
        lambda f, x: (
            *f.max_pool2d_with_indices(x, 2),
            *f.max_pool1d_with_indices(x, 2, return_indices=False),
            *f.adaptive_max_pool2d_with_indices(x, 2),
            *f.adaptive_max_pool1d_with_indices(x, 2, True),
        ),
        floats(3, 3, 4),
        covers=[
            f"{name}_with_indices"
            for name in ("max_pool1d", "adaptive_max_pool1d", "adaptive_max_pool2d")
        ],
    ),
    row(
        "avg_pool3d",
        lambda f, x: (
            f.avg_pool3d(x, (2, 3, 2), 2, 1, True, False),
            f.avg_pool3d(x[0], 2, divisor_override=3),
            f.adaptive_avg_pool3d(x, (2, 3, None)),
        ),
        floats(3, 2, 3, 4, 3),
        covers=["adaptive_avg_pool3d"],
    ),
    row(
        "max_pool2d",
        lambda f, x: (
            f.max_pool2d(x, 3, 2, 1),
            *f.max_pool2d(x[0], 2, (2, 1), 0, (1, 2), True, True),
            *f.adaptive_max_pool2d(x, (3, None), return_indices=True),
        ),
        floats(3, 2, 5, 4),
        covers=["adaptive_max_pool2d"],
    ),
    row(
        "max_pool2d:ties",
        lambda f, x: (
            *f.max_pool2d(x, 2, 1, return_indices=True),
            *f.max_pool2d(x, 3, 1, 1, return_indices=True),
            *f.adaptive_max_pool2d(x, (2, 3), return_indices=True),
        ),
        AWKWARD,
    ),
    Row(
        "max_pool2d:gradient",
        lambda m, x, seed: m.autograd.grad(
            m.nn.functional.max_pool2d(x, 2, 1), x, seed, create_graph=True
        ),
        *(floats(3, 2, 3, 4), floats(3, 2, 2, 3)),
    ),
    row("max_pool2d:int", lambda f, x: f.max_pool2d(x, 2, 1, 1), ints(3, 3, 3, low=-9, high=0)),
    row(
        "max_pool1d",
        lambda f, x: (
            *f.max_pool1d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            *f.max_pool1d(x, 1, 2, return_indices=True),
            f.adaptive_max_pool1d(x[0], 4),
        ),
        floats(3, 2, 6, dtype=np.float16),
        covers=["adaptive_max_pool1d"],
    ),
    row(
        "avg_pool2d",
        lambda f, x: (
            f.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            f.avg_pool2d(x, (3, 2), 2, 1, True, False),
            f.avg_pool2d(x[0], 2, divisor_override=3),
            f.adaptive_avg_pool2d(x, 1),
            f.adaptive_avg_pool2d(x, (3, 7)),
        ),
        floats(3, 2, 5, 4),
        covers=["adaptive_avg_pool2d"],
    ),
    row("avg_pool2d:int", lambda f, x: f.avg_pool2d(x, 3, 2, 1, True, False), ints(3, 2, 4, 5)),
    row("avg_pool2d:infinite", lambda f, x: f.avg_pool2d(x, 3, 1, 1), AWKWARD),
    row(
        "avg_pool1d",
        lambda f, x: (f.avg_pool1d(x, 3, 2, 1), f.adaptive_avg_pool1d(x[0], 3)),
        floats(3, 2, 7, dtype=ml_dtypes.bfloat16),
        covers=["adaptive_avg_pool1d"],
    ),
]

INTERPOLATIONS = [
    row(
        "interpolate",
        lambda f, x: (
            f.interpolate(x, scale_factor=2),
            f.interpolate(x, (2, 7), mode="nearest-exact"),
            f.interpolate(x, scale_factor=(1.7, 0.6), mode="bilinear"),
            f.interpolate(x, 5, mode="bilinear", align_corners=True),
            f.interpolate(x, (7, 3), mode="bicubic"),
        ),
        floats(3, 2, 3, 4),
        autocast="float32",
    ),
    row(
        "interpolate:other_ranks",
        lambda f, x, y: (
            f.interpolate(x, scale_factor=1.5, mode="linear", recompute_scale_factor=True),
            f.interpolate(y, (3, 1, 4), mode="trilinear"),
        ),
        *(floats(3, 2, 3), floats(1, 3, 2, 2, 3)),
        autocast="float32",
    ),
    row(
        "interpolate:antialias",
        lambda f, x: (
            f.interpolate(x, (2, 7), mode="bilinear", antialias=True),
            f.interpolate(x, scale_factor=0.7, mode="bicubic", antialias=True),
            f.interpolate(x, (3, 2), mode="bicubic", align_corners=True, antialias=True),
            f.interpolate(x, (3, 6), mode="lanczos", antialias=True),
        ),
        floats(3, 2, 6, 5),
        autocast="float32",
    ),
    row("interpolate:area", lambda f, x: f.interpolate(x, (2, 3), mode="area"), floats(2, 1, 5, 4)),
    row("interpolate:bytes", lambda f, x: f.interpolate(x, 5), ints(2, 1, 3, 3, low=0, dtype="u1")),
]


def sampled(mode, ndim, padding_modes):
    def function(f, x, grid):
        return [
            f.grid_sample(x, grid, mode, padding_mode, align_corners)
            for padding_mode, align_corners in padding_modes
        ]

    inputs = floats(3, 2, *(2, 3, 4)[-ndim:]), floats(3, *(1, 3, 2)[-ndim:], ndim)
    # PyTorch has no second derivative to compare with.
    return row(f"grid_sample:{mode}{ndim}d", function, *inputs, twice=False)


GRIDS = [
    sampled("bilinear", 2, [("zeros", False), ("reflection", True)]),
    sampled("bilinear", 3, [("border", False)]),
    sampled("nearest", 2, [("zeros", True)]),
    sampled("bicubic", 2, [("reflection", False)]),
    row(
        "affine_grid",
        lambda f, a, b: (
            f.affine_grid(a, (3, 1, 2, 4), False),
            f.affine_grid(b, (1, 1, 2, 3, 2), True),
        ),
        *(floats(3, 2, 3), floats(1, 3, 4)),
    ),
]

NORMS = [
    row(
        "local_response_norm",
        lambda f, x: (f.local_response_norm(x, 2, 0.5), f.local_response_norm(x[0], 3, 2, 0.5, 3)),
        floats(3, 5, 2, 3),
        autocast=False,
    ),
    row(
        "batch_norm",
        lambda f, *args: tracked(f.batch_norm, *args, True, 0.25),
        *(floats(3, 5, 2, 3), floats(5), positive(5), floats(5), floats(5)),
        constant=(1, 2),
    ),
    row(
        "batch_norm:plain",
        lambda f, x, w: (
            f.batch_norm(x, None, None, training=True, eps=0.5),
            f.batch_norm(x.T, None, None, w, training=True),
        ),
        *(floats(5, 3), floats(5)),
    ),
    row(
        "batch_norm:eval",
        lambda f, x, mean, var, w, b: (
            f.batch_norm(x, mean, var, w, b),
            f.batch_norm(x, mean, var),
        ),
        *(floats(3, 2, 5), floats(2), positive(2), floats(2), floats(2)),
        constant=(1, 2),
    ),
    row(
        "batch_norm:mixed",
        lambda f, *args: tracked(f.batch_norm, *args, True),
        *(floats(3, 2, 5, dtype=np.float16), floats(2), positive(2), floats(2), floats(2)),
        constant=(1, 2),
        twice=False,
        tolerance=1e-3,
    ),
    row(
        "batch_norm:empty",
        lambda f, *args: tracked(f.batch_norm, *args, True),
        *(floats(0, 2, 3), floats(2), positive(2), floats(2), floats(2)),
        constant=(1, 2),
        twice=False,
    ),
    row(
        "group_norm",
        lambda f, x, w, b: (f.group_norm(x, 2, w, b), f.group_norm(x, 3, eps=0.5)),
        *(floats(3, 6, 2, 3), floats(6), floats(6)),
        autocast="float32",
    ),
    row(
        "instance_norm",
        lambda f, x, mean, var, w, b: (
            *tracked(f.instance_norm, x, mean, var, w, b),
            f.instance_norm(x, mean, var, w, b, use_input_stats=False),
        ),
        *(floats(3, 2, 5), floats(2), positive(2), floats(2), floats(2)),
        constant=(1, 2),
    ),
]

ROWS = [*CONVOLUTIONS, *POOLS, *INTERPOLATIONS, *GRIDS, *NORMS]
