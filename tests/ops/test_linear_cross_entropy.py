"""What `linear_cross_entropy` promises beyond the table: its work, memory and errors."""

import inspect
import tracemalloc

import numpy as np
import pytest
import torch

import distrt as flow
from distrt._backends import cpu_backend
from distrt._backends.plans import forget_plans
from distrt._ops.products.contraction import Product
from distrt._planning import costs
from tests.layouts import WORLD, B, S, assert_same_on_all_ranks, make, placements, transfers

F, nn = flow.nn.functional, flow.nn
SAMPLES, WIDTH, CLASSES = 24, 5, 101
IN_FIVES = nn.LinearCrossEntropyOptions(batch_chunk_size=5)
splits = pytest.mark.parametrize("splits_classes", [False, True])


def example(samples=SAMPLES, width=WIDTH, classes=CLASSES):
    """An input, a weight, a bias and labels."""
    rng = np.random.default_rng(0)
    layer = [rng.normal(size=s) for s in [(samples, width), (classes, width), (classes,)]]
    labels = rng.integers(classes, size=samples)
    labels[1::5] = -100
    return [*(each.astype(np.float32) for each in layer), labels]


def distributed(arrays, placement, splits_classes):
    """The last mesh axis splits the classes or the samples, and any other one the samples."""
    outer = placement.ranks.ndim - 1
    by_sample = (*[S(0)] * outer, B if splits_classes else S(0))
    by_class = (*[B] * outer, S(0) if splits_classes else B)
    pairs = zip(arrays, [by_sample, by_class, by_class, by_sample], strict=True)
    return [make(a, sbp, placement, requires_grad=a.dtype.kind == "f") for a, sbp in pairs]


def local(m, arrays):
    return [m.tensor(a, requires_grad=a.dtype.kind == "f") for a in arrays]


def step(m, tensors, dtype=None, **options):
    """The loss and the three gradients of a multiple of it."""
    x, table, bias, labels = tensors
    with m.autocast("cpu", dtype=getattr(m, dtype or "bfloat16"), enabled=dtype is not None):
        loss = m.nn.functional.linear_cross_entropy(x, table, labels, linear_bias=bias, **options)
    (loss.sum() * 3).backward()
    return [loss, x.grad, table.grad, bias.grad]


def assert_agree(ours, theirs, tolerance=1e-5):
    for got, wanted in zip(ours, theirs, strict=True):
        assert str(got.dtype).partition(".")[2] == str(wanted.dtype).partition(".")[2]
        got, wanted = (each.detach().float().numpy() for each in (got, wanted))
        atol = tolerance * np.abs(np.nan_to_num(wanted)).max(initial=0)
        np.testing.assert_allclose(got, wanted, tolerance, atol)


@pytest.mark.parametrize(
    "path",
    ["functional.linear_cross_entropy", "LinearCrossEntropyLoss", "LinearCrossEntropyOptions"],
)
def test_the_arguments_are_pytorchs(path):
    def arguments(found):
        for name in path.split("."):
            found = getattr(found, name)
        return [(p.name, p.kind, p.default) for p in inspect.signature(found).parameters.values()]

    assert arguments(nn) == arguments(torch.nn)


@pytest.mark.mpi
@splits
@pytest.mark.parametrize("dtype", [None, "bfloat16", "float16"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_under_autocast_on_shards(splits_classes, dtype, reduction):
    weight, options = np.linspace(0.5, 2, CLASSES, dtype=np.float32), {"reduction": reduction}
    options["label_smoothing"] = 0.1
    wanted = step(torch, local(torch, example()), dtype, weight=torch.tensor(weight), **options)
    for placement in placements():
        tensors = distributed(example(), placement, splits_classes)
        whole = make(weight, (B,) * placement.ranks.ndim, placement)
        got = step(flow, tensors, dtype, weight=whole, options=IN_FIVES, **options)
        assert_agree(got, wanted, {None: 1e-5, "bfloat16": 2e-2, "float16": 3e-3}[dtype])


@pytest.mark.mpi
@splits
@pytest.mark.parametrize(("samples", "classes"), [(0, 7), (1, 7), (7, 7), (12, 1), (12, 2)])
def test_uneven_and_empty_shards(splits_classes, samples, classes):
    arrays = example(samples, 1, classes)
    for placement in placements():
        got = step(flow, distributed(arrays, placement, splits_classes), options=IN_FIVES)
        assert_agree(got, step(torch, local(torch, arrays)))


@pytest.mark.mpi
@splits
def test_a_batch_without_labels_has_gradients_of_zero(splits_classes):
    arrays = [*example()[:3], np.full(SAMPLES, -100)]
    for placement in placements():
        loss, *grads = step(flow, distributed(arrays, placement, splits_classes))
        assert np.isnan(loss.item()) and not any(grad.numpy().any() for grad in grads)


@pytest.mark.mpi
@splits
def test_a_label_out_of_range_is_an_error_on_every_rank(splits_classes):
    arrays = example()
    arrays[3][-1] = CLASSES
    for placement in placements():
        with pytest.raises(IndexError, match=f"target {CLASSES} is out of bounds") as error:
            step(flow, distributed(arrays, placement, splits_classes), options=IN_FIVES)
        assert_same_on_all_ranks(str(error.value))


@pytest.mark.mpi
def test_with_split_classes_only_values_per_sample_move():
    for placement in placements():
        x, table, bias, labels = distributed(example(), placement, splits_classes=True)
        with transfers() as moved:
            F.linear_cross_entropy(x, table, labels, linear_bias=bias, options=IN_FIVES)
        assert all(each.nbytes <= 5 * 4 * WORLD for each in moved), moved


@pytest.fixture
def multiplications(monkeypatch):
    """A list that gets the floating point operations of each matrix product that runs."""
    counted, kernel = [], Product.kernel

    def count(op, ctx, *shards):
        counted.append(costs.flops(op, ctx))
        return kernel(op, ctx, *shards)

    forget_plans()
    monkeypatch.setattr(Product, "kernel", count)
    monkeypatch.setattr(Product, "shortcut", lambda *_: None)
    monkeypatch.setattr(type(cpu_backend), "tuned_kernel", lambda *_: None)
    yield counted
    forget_plans()


@pytest.mark.mpi
@splits
@pytest.mark.parametrize(("reduction", "products"), [("mean", 3), ("sum", 3), ("none", 4)])
def test_the_number_of_products(multiplications, splits_classes, reduction, products):
    placement = placements()[-1]
    tensors = distributed(example(classes=12), placement, splits_classes)
    step(flow, tensors, reduction=reduction, options=IN_FIVES)
    share = (flow.env.get_rank() in placement.ranks) / placement.ranks.size
    assert sum(multiplications) == pytest.approx(products * 2 * SAMPLES * WIDTH * 12 * share)


@pytest.mark.mpi
@splits
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_logits_are_never_all_held(splits_classes, reduction):
    samples, classes = 1200, 1200
    tensors = distributed(example(samples, 4, classes), placements()[0], splits_classes)
    options = {"reduction": reduction, "options": nn.LinearCrossEntropyOptions(batch_chunk_size=25)}
    step(flow, tensors, **options)
    tracemalloc.start()
    try:
        step(flow, tensors, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.4 * samples * classes * 4 / WORLD


def test_backward_can_be_repeated():
    x, table, _, labels = local(flow, example())
    loss = F.linear_cross_entropy(x, table, labels)
    loss.backward(retain_graph=True)
    once = table.grad.clone()
    loss.backward()
    assert flow.equal(table.grad, 2 * once)


@pytest.mark.parametrize("positions", [(), (2,)])
@pytest.mark.parametrize("method", ["auto", "aspect_ratio:2", None])
def test_the_module(positions, method):
    x, _, _, labels = example()
    labels = np.abs(labels if not positions else np.stack([labels, labels[::-1]], 1)) % 7
    ours, theirs = (
        m.nn.LinearCrossEntropyLoss(
            WIDTH, 7, out_features=positions, bias=True, weight=m.arange(1.0, 8.0), ignore_index=2
        )
        for m in (flow, torch)
    )
    ours.options = nn.LinearCrossEntropyOptions(chunking_method=method)
    theirs.load_state_dict({k: torch.tensor(v.numpy()) for k, v in ours.state_dict().items()})
    assert_agree([ours(*local(flow, [x, labels]))], [theirs(*local(torch, [x, labels]))])


BAD_CALLS = {
    "three dimensions": lambda m, f, x, w, y: f(x[None], w, y[None]),
    "features": lambda m, f, x, w, y: f(x, w[:, 1:], y),
    "vector": lambda m, f, x, w, y: f(x, w[0], y),
    "positions of one sample": lambda m, f, x, w, y: f(x[0], w[:, None], y[:1]),
    "dtypes": lambda m, f, x, w, y: f(x, w.double(), y),
    "samples": lambda m, f, x, w, y: f(x, w, y[1:]),
    "float labels": lambda m, f, x, w, y: f(x, w, y.float()),
    "bias": lambda m, f, x, w, y: f(x, w, y, linear_bias=m.ones(1)),
    "class weights": lambda m, f, x, w, y: f(x, w, y, weight=m.ones(2)),
    "reduction": lambda m, f, x, w, y: f(x, w, y, reduction="max"),
    "smoothing": lambda m, f, x, w, y: f(x, w, y, label_smoothing=2.0),
    "ignored probabilities": lambda m, f, x, w, y: f(x, w, x @ w.T, ignore_index=1),
    "chunk size": lambda m, *_: m.nn.LinearCrossEntropyOptions(batch_chunk_size=0),
    "chunking method": lambda m, *_: m.nn.LinearCrossEntropyOptions(chunking_method="rows"),
    "policy": lambda m, *_: m.nn.LinearCrossEntropyOptions(acc_policy="fast"),
}


@pytest.mark.parametrize("call", BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_input_raises_what_pytorch_raises(call):
    def run(m):
        x, table, _, labels = local(m, example())
        call(m, m.nn.functional.linear_cross_entropy, x, table, labels)

    with pytest.raises((RuntimeError, ValueError)) as expected:
        run(torch)
    with pytest.raises(expected.type, match=r"(?i)^linear\w*: "):
        run(flow)
