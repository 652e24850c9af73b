"""Micro-batches with unequal numbers of labels that count give the whole batch's gradient."""

import copy

import numpy as np
import pytest

import distrt as flow
from distrt import nn
from distrt._graph.passes import linear_cross_entropy
from distrt.nn import functional as F
from distrt.nn.graph import GraphModule
from tests.graph.graphs import graph_of, instructions
from tests.layouts import RANK, WORLD, B, S, everywhere, make

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("error")]

X = np.random.default_rng(0).standard_normal((11, 4), np.float32)
#: In three micro-batches, of 4, 4 and 3 rows, one is all padding.
LABELS = {
    "first": np.array([-100] * 4 + [0, 1, 2, 1] + [2, -100, -100]),
    "last": np.array([0, 1, 2, 1] + [2, -100, -100, -100] + [-100] * 3),
}


def class_weights(like):
    return flow.arange(3.0, **({"placement": like.placement, "sbp": B} if like.is_global else {}))


LOSSES = {
    "plain": lambda m, h, y: F.cross_entropy(m(h), y),
    "scaled": lambda m, h, y: -(F.cross_entropy(m(h), y).mean() * 3 / -2).double().reshape(1),
    "weights": lambda m, h, y: F.cross_entropy(m(h), y, class_weights(h), label_smoothing=0.1),
    "nll": lambda m, h, y: F.nll_loss(m(h).log_softmax(1), y, class_weights(h)),
    "linear": lambda m, h, y: F.linear_cross_entropy(h, m.weight, y, linear_bias=m.bias),
}


def new_model():
    flow.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 3))


def stepped_eagerly(loss, labels, rate=1.0):
    model = new_model()
    value = loss(model[1], model[0](flow.tensor(X)), flow.tensor(labels))
    value.backward()
    flow.optim.SGD(model.parameters(), rate).step()
    return model, value.item()


def accumulating(model, loss):
    def build(x, y):
        loss(x, y).backward()

    graph = graph_of(build, model, optimizer=flow.optim.SGD(model.parameters(), 1.0))
    graph.config.set_gradient_accumulation_steps(3)
    return graph


def assert_close(model, reference):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        np.testing.assert_allclose(ours.detach().numpy(), theirs.detach().numpy(), atol=2e-6)


def on_stages(model):
    places = [flow.placement("cpu", [0]), flow.placement("cpu", list(range(WORLD))[WORLD > 1 :])]
    return [flow.distribute(*each) for each in zip(model, places, strict=True)], places


@pytest.mark.parametrize(
    ("name", "padding", "zero"),
    [
        *(("plain", "first", 0), ("scaled", "last", 1), ("weights", "last", 2)),
        *(("nll", "first", 3), ("linear", "first", 2), ("linear", "last", 0)),
    ],
)
def test_a_graph_gives_the_whole_batchs_gradient(name, padding, zero):
    loss, model = LOSSES[name], flow.distribute(new_model(), everywhere())
    graph = accumulating(model, lambda x, y: loss(model[1], model[0](x), y))
    graph.set_grad_scaler(flow.amp.GradScaler())
    graph.config.enable_zero(zero > 0, stage=zero or 1)
    graph(make(X, S(0)), make(LABELS[padding], S(0)))
    assert_close(model, stepped_eagerly(loss, LABELS[padding])[0])


def test_the_pass_that_leaves_out_the_logits_keeps_the_weights(monkeypatch):
    monkeypatch.setattr(linear_cross_entropy, "MIN_LOGITS", 0)
    monkeypatch.setattr(linear_cross_entropy, "_saves_memory", lambda match: True)
    loss, model = LOSSES["plain"], new_model()
    graph = accumulating(model, lambda x, y: loss(model[1], model[0](x), y))
    graph(flow.tensor(X), flow.tensor(LABELS["first"]))
    assert any("linear_cross_entropy" in name for name in instructions(graph))
    assert_close(model, stepped_eagerly(loss, LABELS["first"])[0])


def test_under_ddp_each_rank_has_its_own_count():
    model = nn.parallel.DistributedDataParallel(new_model())
    eager = nn.parallel.DistributedDataParallel(new_model())
    x, y = flow.tensor(X), flow.tensor(np.where(np.arange(11) < 2 * RANK + 5, -100, 1))
    accumulating(model, lambda x, y: F.cross_entropy(model(x), y))(x, y)
    F.cross_entropy(eager(x), y).backward()
    flow.optim.SGD(eager.parameters(), 1.0).step()
    assert_close(model, eager)


def test_inputs_hooks_and_constant_tensors():
    model, y, seen = new_model(), flow.tensor(LABELS["first"]), []
    model.register_buffer("factor", flow.tensor(0.5))
    eager, xs = copy.deepcopy(model), [flow.tensor(X, requires_grad=True) for _ in range(2)]
    model[0].bias.register_hook(lambda grad: seen.append(grad.numpy().copy()))
    accumulating(model, lambda x, y: model.factor * F.cross_entropy(model(x), y))(xs[0], y)
    (F.cross_entropy(eager(xs[1]), y) / 2).backward()
    np.testing.assert_allclose(xs[0].grad.numpy(), xs[1].grad.numpy(), atol=1e-6)
    np.testing.assert_allclose(seen, [eager[0].bias.grad.numpy()], atol=1e-6)


def test_a_batch_of_padding_changes_nothing():
    model = new_model()
    graph = accumulating(model, lambda x, y: F.cross_entropy(model(x), y))
    graph(flow.tensor(X), flow.full((11,), -100))
    assert_close(model, new_model())


@pytest.mark.parametrize("passes", [1, 2])
def test_another_loss_is_weighted_by_rows_with_a_warning(passes):
    def loss(model, x, y):
        if passes == 2:
            F.cross_entropy(model(x), y).backward()
            return model(x).mean()
        return F.cross_entropy(model(x), y) + model(x).mean()

    model, eager = new_model(), new_model()
    graph = accumulating(model, lambda x, y: loss(model, x, y))
    optimizer, x = flow.optim.SGD(eager.parameters(), 1.0), flow.tensor(X)
    labels = [flow.ones(11, dtype=flow.int64), flow.tensor(LABELS["last"])]
    graph(x, labels[0])
    with pytest.warns(UserWarning, match="weighted by rows"):
        graph(x, labels[1])
    for y in labels:
        optimizer.zero_grad()
        for rows, part in zip(x.tensor_split(3), y.tensor_split(3), strict=True):
            ((F.cross_entropy(eager(rows), part) + eager(rows).mean()) * len(rows) / 11).backward()
        optimizer.step()
    assert_close(model, eager)


def test_a_graph_of_stages():
    model = new_model()
    stages, places = on_stages(model)
    graph = accumulating(
        model, lambda x, y: F.cross_entropy(model(x), y.to_global(places[1], S(0)))
    )
    for number, stage in enumerate(stages):
        stage.to(GraphModule).set_stage(number)
    graph(make(X, B), make(LABELS["first"], B))
    assert_close(model, stepped_eagerly(LOSSES["plain"], LABELS["first"])[0])


@pytest.mark.parametrize("name", LOSSES)
def test_a_pipeline_gives_the_whole_batchs_loss_and_gradient(name):
    model, labels = new_model(), LABELS["last" if name == "scaled" else "first"]
    (first, head), _ = on_stages(model)
    last = nn.Identity()
    last.head = head
    pipeline = nn.parallel.Pipeline([first, last], lambda h, y: LOSSES[name](head, h, y), 3)
    optimizer, scaler = flow.optim.SGD(model.parameters(), 1.0), flow.amp.GradScaler()
    if name == "nll":
        nn.parallel.enable_zero(model, optimizer, stage=2)
    batch = make(X, S(0)), make(labels, S(0))
    with flow.no_grad():
        losses = [pipeline.step(*batch).item()]
    losses.append(pipeline.step(*batch, scaler=scaler).item())
    scaler.step(optimizer)
    reference, expected = stepped_eagerly(LOSSES[name], labels)
    assert losses == pytest.approx([expected] * 2, rel=1e-5)
    assert_close(model, reference)


@pytest.mark.parametrize("trains", [True, False])
def test_a_pipeline_warns_of_another_loss(trains):
    stages, _ = on_stages(new_model())
    pipeline = nn.parallel.Pipeline(stages, lambda x, y: F.cross_entropy(x, y) + x.mean(), 3)
    with flow.set_grad_enabled(trains):
        pipeline.step(make(X, B), make(np.ones(11, np.int64), B))
        with pytest.warns(UserWarning, match=r"return a pair \(sum, count\)"):
            pipeline.step(make(X, B), make(LABELS["last"], B))
