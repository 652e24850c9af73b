"""A language model's head and loss in the forms that people write, and their comparison."""

import contextlib
from unittest import mock

import numpy as np

import distrt as flow
from distrt._backends.plans import forget_plans
from distrt._graph.passes import linear_cross_entropy as the_pass
from distrt._ops.losses import chunks
from distrt.utils.checkpoint import checkpoint
from tests.graph.graphs import graph_of, instructions

F, nn = flow.nn.functional, flow.nn
BATCH, LENGTH, WIDTH, CLASSES = 12, 6, 4, 37
EARLY = ["linear_cross_entropy_with_gradients"]
AGAIN = ["linear_cross_entropy", "linear_cross_entropy_backward"]
SPLIT = ["linear_cross_entropy_blocks", "linear_cross_entropy_backward"]


@contextlib.contextmanager
def chunks_of_eight():
    """Inside, the pass takes logits of any size, and a chunk has eight samples."""
    with (
        mock.patch.object(the_pass, "MIN_LOGITS", 1),
        mock.patch.object(chunks, "CHUNK_LIMITS", {"cpu": (1, 8), "cuda": (1, 8)}),
    ):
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
