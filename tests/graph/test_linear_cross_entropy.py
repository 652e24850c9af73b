"""A graph runs a linear layer and its cross-entropy in chunks, and gives what eager gives."""

import tracemalloc

import numpy as np
import pytest

import distrt as flow
from distrt._backends.plans import forget_plans
from distrt._graph.passes import linear_cross_entropy as the_pass
from distrt._ops.losses import chunks
from distrt.utils.checkpoint import checkpoint
from tests.graph.graphs import graph_of, instructions
from tests.layouts import WORLD, B, S, everywhere, make, placements

F, nn = flow.nn.functional, flow.nn
BATCH, LENGTH, WIDTH, CLASSES = 12, 6, 4, 37
EARLY = ["linear_cross_entropy_with_gradients"]
AGAIN = ["linear_cross_entropy", "linear_cross_entropy_backward"]
SPLIT = ["linear_cross_entropy_blocks", "linear_cross_entropy_backward"]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(the_pass, "MIN_LOGITS", 1)
    monkeypatch.setattr(chunks, "CHUNK_LIMITS", {"cpu": (1, 8), "cuda": (1, 8)})
    yield
    forget_plans()


class Model(nn.Module):
    """A tied language model whose head and loss are given as `loss(model, hidden, labels)`."""

    def __init__(self, loss, width=WIDTH, classes=CLASSES):
        super().__init__()
        flow.manual_seed(0)
        self.loss, self.table = loss, nn.Embedding(classes, width)
        self.head, self.other = nn.Linear(width, classes), nn.Linear(classes, width)
        self.head.weight = self.table.weight
        self.register_buffer("weights", flow.rand(classes) + 0.5)

    def forward(self, tokens, labels):
        return self.loss(self, self.table(tokens).tanh(), labels)


def batch(seed, shape=(BATCH, LENGTH), classes=CLASSES):
    tokens, labels = np.random.default_rng(seed).integers(classes, size=(2, *shape))
    labels[::3, 1] = -100
    return tokens, labels


def chunked(graph):
    return [name for name in instructions(graph) if name.startswith("linear_cross_entropy")]


def compare(model, convert=flow.tensor, dtype=None, device="cpu", batches=None):
    """Holds a graph's losses and gradients to eager's. Returns its chunked instructions."""

    def step(tokens, labels):
        with flow.autocast(device, dtype=dtype, enabled=dtype is not None):
            loss = model(tokens, labels)
        if loss.requires_grad:
            loss.backward()
        return loss

    def results(run, inputs):
        model.zero_grad()
        loss = run(*map(convert, inputs))
        grads = [p.grad for p in model.parameters() if p.grad is not None]
        return [each.detach().float().cpu().numpy() for each in (loss, *grads)]

    graph, tolerance = graph_of(step, model), 1e-5 if dtype is None else 2e-2
    for inputs in batches or map(batch, range(3)):
        for got, wanted in zip(results(graph, inputs), results(step, inputs), strict=True):
            np.testing.assert_allclose(got, wanted, tolerance, tolerance * np.abs(wanted).max())
    return chunked(graph)


def flat(logits, labels, *args, **options):
    return F.cross_entropy(logits.reshape(-1, CLASSES), labels.reshape(-1), *args, **options)


def shifted(m, x, y):
    logits = m.head(x).float()[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, CLASSES), y[..., 1:].contiguous().view(-1))


def masked_mean(m, x, y):
    mask = (y % 2).flatten().float()
    return (flat(m.head(x), y, reduction="none") * mask).sum() / mask.sum()


def without_gradients(m, x, y):
    with flow.no_grad():
        return flat(m.head(x), y)


def frozen_head(m, x, y):
    return flat(F.linear(x, m.head.weight.detach()), y)


def two_heads(m, x, y):
    return flat(m.head(x), y) + 0.3 * flat(x[:, :-2] @ m.other.weight, y[:, 2:])


FORMS = {
    "reshape": (lambda m, x, y: flat(m.head(x), y), EARLY),
    "flatten": (lambda m, x, y: F.cross_entropy(m.head(x).flatten(0, 1), y.flatten()), EARLY),
    "matrix": (lambda m, x, y: F.cross_entropy(m.head(x.view(-1, WIDTH)), y.view(-1)), EARLY),
    "transpose": (lambda m, x, y: F.cross_entropy(m.head(x).transpose(1, 2), y), EARLY),
    "time first": (lambda m, x, y: F.cross_entropy(m.head(x).permute(1, 2, 0), y.T), EARLY),
    "shifted": (shifted, EARLY),
    "shifted view": (lambda m, x, y: F.cross_entropy(m.head(x)[:, :-1].mT, y[:, 1:]), EARLY),
    "every other": (lambda m, x, y: flat(m.head(x)[:, 1::2], y[:, ::2]), EARLY),
    "matmul": (lambda m, x, y: flat(x @ m.table.weight.T, y), EARLY),
    "matmul and bias": (lambda m, x, y: flat(m.head.bias + x @ m.table.weight.T, y), EARLY),
    "classes last": (lambda m, x, y: flat(x @ m.other.weight + m.head.bias, y), EARLY),
    "einsum": (lambda m, x, y: flat(flow.einsum("btd,vd->btv", x, m.table.weight), y), EARLY),
    "frozen": (frozen_head, EARLY),
    "scaled sum": (lambda m, x, y: flat(m.head(x), y, reduction="sum") / 7, EARLY),
    "mean of none": (lambda m, x, y: flat(m.head(x), y, reduction="none").mean(), EARLY),
    "weights": (lambda m, x, y: flat(m.head(x), y, m.weights), EARLY),
    "smoothing": (lambda m, x, y: flat(m.head(x), y, m.weights, label_smoothing=0.1), EARLY),
    "two heads": (two_heads, EARLY * 2),
    "masked mean": (masked_mean, AGAIN),
    "no gradients": (without_gradients, AGAIN[:1]),
    "recomputed": (lambda m, x, y: checkpoint(lambda x: flat(m.head(x), y), x), AGAIN[:1] + EARLY),
    "function": (
        lambda m, x, y: F.linear_cross_entropy(x.flatten(0, 1), m.head.weight, y.flatten()),
        EARLY,
    ),
}


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("dtype", [None, flow.bfloat16], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_the_forms_that_people_write(form, dtype):
    loss, expected = FORMS[form]
    assert compare(Model(loss), dtype=dtype) == expected


@pytest.mark.usefixtures("small_chunks")
def test_float16_waits_for_the_loss_scale():
    assert compare(Model(shifted), dtype=flow.float16) == AGAIN


@pytest.mark.usefixtures("small_chunks")
def test_a_batch_without_labels_has_gradients_of_zero():
    tokens, labels = batch(0)
    assert compare(Model(shifted), batches=[(tokens, labels * 0 - 100)]) == EARLY


def z_loss(m, x, y):
    logits = m.head(x)
    return flat(logits, y) + logits.logsumexp(-1).square().mean()


def overwritten(m, x, y):
    logits = m.head(x)
    logits[..., 0] = -5.0
    return flat(logits, y)


def hooked(m, x, y):
    logits = m.head(x)
    logits.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
    return flat(logits, y)


def input_changed_afterwards(m, x, y):
    with flow.no_grad():
        logits = m.head(x)
        x.zero_()
        return flat(logits, y) + x.sum()


DECLINED = {
    "z loss": z_loss,
    "overwritten": overwritten,
    "hooked": hooked,
    "input changed": input_changed_afterwards,
    "temperature": lambda m, x, y: flat(m.head(x) / 2, y),
    "some classes": lambda m, x, y: F.cross_entropy(m.head(x)[..., :30].mT, y.clamp(max=29)),
    "classes regrouped": lambda m, x, y: F.cross_entropy(m.head(x).view(BATCH, -1, LENGTH), y),
    "loss over time": lambda m, x, y: F.cross_entropy(m.head(x), y[:, :1].expand(-1, 37) % 6),
    "rounded": lambda m, x, y: flat(m.head(x).bfloat16().float(), y),
    "added per row": lambda m, x, y: flat(x @ m.table.weight.T + m.table.weight[:, :1].T, y),
}


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("form", DECLINED)
def test_logits_that_are_changed_or_needed_are_left_alone(form):
    assert compare(Model(DECLINED[form])) == []


@pytest.mark.usefixtures("small_chunks")
def test_logits_that_are_returned_are_left_alone():
    head, x, labels = nn.Linear(WIDTH, CLASSES), flow.randn(72, WIDTH), flow.arange(72) % CLASSES

    def build(x, labels):
        logits = head(x)
        F.cross_entropy(logits, labels).backward()
        return logits

    graph = graph_of(build, head)
    assert flow.equal(graph(x, labels), head(x))
    assert chunked(graph) == []


@pytest.mark.usefixtures("small_chunks")
def test_a_bad_label_still_raises():
    tokens, labels = batch(0)
    with pytest.raises(IndexError, match="target 37 is out of bounds"):
        compare(Model(shifted), batches=[(tokens, labels), (tokens, labels * 0 + CLASSES)])


@pytest.mark.mpi
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("form", ["shifted", "transpose", "smoothing", "matmul and bias"])
@pytest.mark.parametrize("splits_classes", [False, True])
def test_on_shards(form, splits_classes):
    for placement in placements():
        *outer, _ = by_sample = (S(0),) * placement.ranks.ndim
        by_class = (*[B] * len(outer), S(0))
        sbp = {"table.weight": by_class, "head.bias": by_class} if splits_classes else {}
        data = (*outer, B) if splits_classes else by_sample
        model = flow.distribute(Model(FORMS[form][0]), placement, sbp)
        found = compare(model, lambda x: make(x, data, placement), batches=[batch(0)])  # noqa: B023
        if flow.env.get_rank() in placement.ranks:
            assert found == (SPLIT if splits_classes else EARLY)


@pytest.mark.mpi
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("sequences", [1, WORLD + 1])
def test_uneven_and_empty_shards(sequences):
    model = flow.distribute(Model(FORMS["transpose"][0]), everywhere())
    found = compare(model, lambda x: make(x, S(0)), batches=[batch(0, (sequences, LENGTH))])
    assert found == (EARLY if flow.env.get_rank() < sequences else [])


@pytest.mark.mpi
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("dtype", [None, flow.bfloat16], ids=str)
@pytest.mark.parametrize("form", ["shifted", "matmul", "function"])
def test_a_weight_that_zero_gathers_again_for_backward(form, dtype):
    model = flow.distribute(Model(FORMS[form][0]), everywhere())
    nn.parallel.enable_zero(model, flow.optim.SGD(model.parameters(), 0.1), stage=3)
    assert compare(model, lambda x: make(x, S(0)), dtype, batches=[batch(0)]) == EARLY


def test_a_step_never_holds_all_the_logits():
    shape, classes = (8, 513), 4096
    model = Model(
        lambda m, x, y: F.cross_entropy(m.head(x)[:, :-1].reshape(-1, classes), y[:, 1:].flatten()),
        classes=classes,
    )
    graph = graph_of(lambda *inputs: model(*inputs).backward(), model)
    inputs = [flow.tensor(each) for each in batch(0, shape, classes)]
    graph(*inputs)
    tracemalloc.start()
    try:
        graph(*inputs)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.3 * 4096 * classes * 4
