"""The kernels of softmax and cross-entropy against their plain formulas."""

import functools

import numpy as np
import pytest

import distrt as flow
from tests.cuda.tuned import compare
from tests.layouts import B, S, everywhere, make

pytestmark = [pytest.mark.nvidia, pytest.mark.usefixtures("cuda")]
F = flow.nn.functional
LOSS = ["cross_entropy", "cross_entropy_backward"]
both = pytest.mark.parametrize("name", ["softmax", "log_softmax"])


def logits(shape, seed=0):
    return 3 * np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def check_softmax(name, x, dim=-1, dtype=flow.float32, view=lambda x: x):
    def run(x, grad):
        x = view(x.to(dtype)).detach().requires_grad_()
        result = getattr(flow, name)(x, dim)
        return result, *flow.autograd.grad(result, x, view(grad.to(dtype)))

    # Most probabilities of a long row are tiny, and would pass any fixed tolerance.
    atol = 1e-2 / x.shape[dim] if dtype is not flow.float32 else 1e-4 / x.shape[dim]
    grad = np.abs(logits(x.shape, 1)) / 8
    if name == "log_softmax":
        atol = None
    return compare("softmax", run, x, grad, ran=[name, f"{name}_backward"], atol=atol)


def check_loss(x, labels, dtype=flow.float32, ran=LOSS, weight=None, **options):
    def run(x, labels, weight):
        x = x.to(dtype).requires_grad_()
        loss = F.cross_entropy(x, labels, weight, **options)
        return loss, *flow.autograd.grad((loss * loss).sum(), x)

    return compare("softmax", run, x, labels, weight, ran=ran, atol=1e-6)


@both
@pytest.mark.parametrize(
    "shape", [(70, 1), (37, 3), (9,), (5, 33), (2, 3, 128), (5, 1031)], ids=str
)
def test_softmax(name, shape):
    check_softmax(name, logits(shape))


@both
@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16])
def test_a_long_odd_row_at_every_alignment(name, dtype):
    check_softmax(name, logits((8, 16411)), dtype=dtype)


@both
@pytest.mark.parametrize("dim", [0, 1])
def test_another_dimension(name, dim):
    check_softmax(name, logits((3, 33, 5)), dim)


@pytest.mark.parametrize("view", [lambda x: x[1:], lambda x: x[:, 2:], lambda x: x.T])
def test_strided_and_misaligned_operands(view):
    check_softmax("softmax", logits((33, 35)), dtype=flow.float16, view=view)


def awkward(width):
    x = logits((7, width))
    x[0] = -np.inf
    x[1, :-1] = -np.inf
    x[2, width // 2] = np.nan
    x[3, 0] = np.inf
    x[4] = np.finfo(np.float32).min
    x[5] += 1e4
    return x


@both
@pytest.mark.parametrize("width", [3, 33, 16411])
def test_infinities_and_nan(name, width):
    result, _ = check_softmax(name, awkward(width))
    assert np.isnan(result).any(1).tolist() == [True, False, True, True, False, False, False]


@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16, flow.float16])
def test_cross_entropy_over_a_vocabulary(dtype):
    labels = np.array([0, 50256, 1, -100, 50255, 3, 25000, 50250])
    check_loss(logits((8, 50257)), labels, dtype)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("shape", [(41, 10), (4, 33, 3, 2), (10,)], ids=str)
def test_cross_entropy(shape, reduction):
    dim = min(len(shape) - 1, 1)
    labels = np.random.default_rng(0).integers(0, shape[dim], shape[:dim] + shape[dim + 1 :])
    check_loss(logits(shape), np.asarray(labels), reduction=reduction, ignore_index=2)


def test_cross_entropy_with_weights_smoothing_and_small_labels():
    x, labels, weight = logits((12, 10)), np.arange(12) % 10, np.abs(logits(10))
    check_loss(x, labels.astype(np.uint8), weight=weight, ignore_index=3)
    check_loss(x, labels, label_smoothing=0.1, ignore_index=3)
    check_loss(x, labels, ran=(), weight=weight, label_smoothing=0.1)


def target_options(weight, kind):
    weight = weight if kind == "weights" else None
    return {"weight": weight, "label_smoothing": 0.1 * (kind == "smoothing")}


every_target = pytest.mark.parametrize("kind", ["plain", "weights", "smoothing"])


@every_target
@pytest.mark.parametrize(
    ("classes", "dtype"), [(10, flow.float32), (16411, flow.float32), (1031, flow.bfloat16)]
)
def test_cross_entropy_that_writes_its_gradient_over_the_logits(classes, dtype, kind):
    def run(x, table, labels, weight):
        layer = [each.to(dtype).requires_grad_() for each in (x, table)]
        options = target_options(weight.to(dtype), kind)
        loss = F.linear_cross_entropy(*layer, labels, reduction="sum", **options)
        return loss, *flow.autograd.grad(loss, layer)

    inputs = logits((5, 2)) / 3, logits((classes, 2), 1) / 3
    labels = np.array([0, classes - 1, -100, 3, classes // 2])
    compare("softmax", run, *inputs, labels, np.abs(logits(classes)), ran=LOSS[:1])


@pytest.mark.mpi
@every_target
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_cross_entropy_of_split_classes(kind, reduction):
    def run():
        place = functools.partial(make, placement=everywhere("cuda"))
        x, table = place(logits((5, 2)) / 3, B), place(logits((67, 2)), S(0), requires_grad=True)
        labels = place([0, 66, -100, 33, 34], B)
        options = target_options(place(np.abs(logits(67)), B), kind)
        loss = F.linear_cross_entropy(x, table, labels, reduction=reduction, **options)
        return loss, *flow.autograd.grad(loss.sum(), table)

    compare("softmax", run, ran=["cross_entropy_blocks", "cross_entropy_backward"])


@pytest.mark.parametrize("label", [32, -100])
def test_cross_entropy_of_infinities_and_nan(label):
    check_loss(awkward(33), np.full(7, label), reduction="none")


def test_what_the_kernels_decline():
    compare("softmax", lambda x: x.double().softmax(1), logits((3, 4)), ran=())
    check_loss(logits((0, 4)), np.zeros(0, np.int64), ran=(), reduction="sum")
